"""Every key of params.yaml. The defaults are the `paper` recipe's."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from cryobench.bands import canonical
from cryobench.config.values import (
    Count,
    Integer,
    Label,
    Number,
    Rate,
    Section,
    Seed,
    Several,
    Text,
    as_list,
    one_of,
)
from cryobench.errors import unknown

PROTOCOLS = ("frozen", "few_shot", "finetune", "lr_search")
RECIPES = ("paper",)

# Class indices are stored in a byte, whose two highest values mark pixels that are not scored.
MOST_CLASSES = 254
# A backbone with a stride of 32 has no feature left below this.
SMALLEST_CROP = 32


class GridSettings(Section):
    datasets: Several[Text]
    encoders: Several[Text]
    protocols: Several[Annotated[str, AfterValidator(one_of("protocol", PROTOCOLS))]] = ("frozen",)
    seeds: Several[Seed] = (234,)


class TrainSettings(Section):
    epochs: Count = 80
    batch_size: Count = 8
    lr: Rate = 1e-4
    weight_decay: Annotated[Number, Field(ge=0)] = 0.05
    eval_interval: Count = 5
    crop: Annotated[Integer, Field(ge=SMALLEST_CROP)] | None = None


class FewShotSettings(Section):
    fractions: Several[Annotated[Number, Field(gt=0, le=1)]] = (0.1,)


class LrSearchSettings(Section):
    # Our choice: the paper does not give its grid of rates.
    rates: Several[Rate] = (1e-2, 1e-3, 1e-4, 1e-5)


class ModelSettings(Section):
    decoder_channels: Count = 512
    unet_width: Count = 64


class EncoderSettings(Section):
    """How one entry of grid.encoders is used. What is unset is the recipe's."""

    base: Text | None = None
    variant: Text | None = None
    weights: Literal["pretrained", "random"] = "pretrained"
    normalisation: Literal["dataset", "pretraining"] = "dataset"
    taps: Several[Annotated[Integer, Field(ge=0)]] | None = None
    band_map: dict[Text, Text | None] | None = None
    options: dict[Text, Number] = Field(default_factory=dict)


class SplitSettings(Section):
    """How the splits that the folders lack are cut from the training data."""

    seed: Seed = 0
    val: Several[Text] | None = None
    test: Several[Text] | None = None

    @model_validator(mode="after")
    def _no_group_in_both(self) -> Self:
        if both := set(self.val or ()) & set(self.test or ()):
            raise ValueError(f"{', '.join(sorted(both))} is named for both val and test")
        return self


class FolderSettings(Section):
    """A user's dataset: images and masks that are paired by name."""

    images: Text
    masks: Text
    bands: Several[Text]
    classes: dict[Text, Several[Integer]]
    ignore: Annotated[tuple[Integer, ...], BeforeValidator(as_list)] = ()
    group: Text | None = None
    split: SplitSettings = Field(default_factory=SplitSettings)
    band_map: dict[Text, Text] = Field(default_factory=dict)
    wavelengths: dict[Text, Annotated[Number, Field(gt=0, lt=100)]] = Field(default_factory=dict)

    @field_validator("images", "masks")
    @classmethod
    def _one_stem(cls, pattern: str) -> str:
        pattern = pattern.replace("\\", "/")
        if pattern.count("*") + pattern.count("{stem}") != 1:
            raise ValueError(
                f"'{pattern}' must hold exactly one * or {{stem}}, which stands for the name "
                "that pairs an image with its mask, as in data/lakes/images/*.tif"
            )
        return pattern

    @field_validator("bands")
    @classmethod
    def _distinct_bands(cls, bands: tuple[str, ...]) -> tuple[str, ...]:
        seen: dict[str, str] = {}
        for band in bands:
            if seen.setdefault(canonical(band), band) != band:
                raise ValueError(f"{seen[canonical(band)]} and {band} name the same band")
        return bands

    @field_validator("classes", mode="before")
    @classmethod
    def _names_then_values(cls, classes: Any) -> Any:
        if isinstance(classes, list):
            raise ValueError("give each class its value in the mask files: {ice: 0, lake: 255}")
        if isinstance(classes, dict) and classes and all(isinstance(k, int) for k in classes):
            raise ValueError("write the name first, then its value: {ice: 0, lake: 255}")
        return classes

    @field_validator("group")
    @classmethod
    def _valid_expression(cls, group: str | None) -> str | None:
        try:
            re.compile(group or "")
        except re.error as error:
            raise ValueError(f"'{group}' is not a regular expression: {error}") from error
        return group

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not 2 <= len(self.classes) <= MOST_CLASSES:
            raise ValueError(
                f"classes must name 2 to {MOST_CLASSES} classes, the background among them"
            )
        meaning: dict[int, str] = dict.fromkeys(self.ignore, "ignore")
        for name, values in self.classes.items():
            for value in values:
                if value in meaning:
                    raise ValueError(f"mask value {value} is in both {meaning[value]} and {name}")
                meaning[value] = name
        if "{split}" in self.masks and "{split}" not in self.images:
            raise ValueError("masks has {split} but images has not; add it there too")
        for key, named in (("band_map", self.band_map.values()), ("wavelengths", self.wavelengths)):
            for band in named:
                if canonical(band) not in map(canonical, self.bands):
                    raise ValueError(f"{key}: {unknown('band', band, self.bands)}")
        return self


class VolumeSettings(Section):
    """A ReadWriteMany claim that holds the study's folder, for every pod."""

    claim: Text
    mount_path: Annotated[str, Field(pattern="^/")] = "/study"


class ClusterSettings(Section):
    image: Text = "cryobench:latest"
    gpu_type: Text = "nvidia.com/gpu"
    gpu_count: Annotated[Integer, Field(ge=0, le=1)] = 1
    node_selector: dict[Text, Label] = Field(default_factory=dict)
    max_parallel: Count = 8
    volume: VolumeSettings | None = None


def _dataset_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w .+()-]{0,63}", name):
        raise ValueError(
            "a dataset's name has at most 64 letters, digits, spaces or any of _ . + - ( ), "
            "and starts with a letter or a digit"
        )
    if name == "average":
        raise ValueError("'average' names the mean over datasets in the report; choose another")
    return name


def _device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise ValueError(unknown("device", name, ["auto", "cpu", "cuda", "cuda:<number>", "mps"]))
    return name


class Settings(Section):
    store: Text = "runs"
    recipe: Annotated[str, AfterValidator(one_of("recipe", RECIPES))] = "paper"
    device: Annotated[str, AfterValidator(_device)] = "auto"
    grid: GridSettings
    train: TrainSettings = Field(default_factory=TrainSettings)
    few_shot: FewShotSettings = Field(default_factory=FewShotSettings)
    lr_search: LrSearchSettings = Field(default_factory=LrSearchSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    encoders: dict[Text, EncoderSettings] = Field(default_factory=dict)
    datasets: dict[Annotated[str, AfterValidator(_dataset_name)], FolderSettings] = Field(
        default_factory=dict
    )
    cluster: ClusterSettings = Field(default_factory=ClusterSettings)
