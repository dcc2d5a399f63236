"""Every key of params.yaml, with `paper`'s defaults, and where a study departs from its recipe."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from cryobench.config.cluster import ClusterSettings
from cryobench.config.datasets import BuiltInSettings, DatasetSettings
from cryobench.config.heads import HeadName, ModelSettings
from cryobench.config.protocols import PROTOCOLS
from cryobench.config.recipes import RECIPES, Recipe, Rules, RuleSettings
from cryobench.config.training import InferenceSettings, TrainSettings
from cryobench.config.values import (
    Address,
    Count,
    Integer,
    Number,
    Rate,
    Section,
    Seed,
    Several,
    Text,
    one_of,
)
from cryobench.core.errors import unknown

MOST_WORKERS = 256
CHECKPOINT_MINUTES = 3.0
Fraction = Annotated[Number, Field(gt=0, le=1)]
HardwareName = Literal["cpu", "small_gpu", "gpu"]

_BLOCKS = {
    *("rules", "train", "inference", "model", "encoders"),
    *("few_shot", "lr_search", "lora", "probe"),
}


class GridSettings(Section):
    datasets: Several[Text]
    encoders: Several[Text] = ()
    protocols: Several[Annotated[str, AfterValidator(one_of("protocol", PROTOCOLS))]] = ("frozen",)
    seeds: Several[Seed] = (234,)


class SpeedSettings(Section):
    """These change neither the model nor the protocol, and are in no key."""

    compile: bool = False
    winograd: bool = False
    feature_cache_gb: Annotated[Number, Field(ge=0)] = 20
    checkpoint_minutes: Rate = CHECKPOINT_MINUTES


class FewShotSettings(Section):
    fractions: Several[Fraction] = (0.1,)


class LrSearchSettings(Section):
    # Our choice: the paper does not give its grid of rates.
    rates: Several[Rate] = (1e-2, 1e-3, 1e-4, 1e-5)
    halving: bool = False


class ProbeSettings(Section):
    rates: Several[Rate] = (1e-1, 1e-2, 1e-3)
    steps: Count = 300
    fractions: Several[Fraction] = (1.0,)


class LoraSettings(Section):
    """An adapter adds to a weight the product of two thin matrices, times alpha / rank."""

    rank: Count = 8
    alpha: Rate = 16


class EncoderSettings(Section):
    """How one entry of grid.encoders is used. What is unset is the recipe's."""

    base: Text | None = None
    variant: Text | None = None
    head: HeadName | None = None
    # Or the path of a checkpoint, or of an exported model.
    weights: Text = "pretrained"
    bands: Literal["own", "all"] = "own"
    normalisation: Literal["dataset", "pretraining"] = "dataset"
    taps: Several[Annotated[Integer, Field(ge=0)]] | None = None
    band_map: dict[Text, Text | None] | None = None
    options: dict[Text, Number] = Field(default_factory=dict)


class ReportSettings(Section):
    draws: Annotated[Integer, Field(ge=1000, le=100_000)] = 10_000
    synthetic: bool = False


class S3Settings(Section):
    """Credentials are never settings: they come from the usual AWS variables or files."""

    endpoint: Address | None = None
    region: Text | None = None


class PinSettings(S3Settings):
    """data.dvc and its remote, for a pod that has no checkout. `compile` writes this."""

    md5: Annotated[str, Field(pattern=r"^[0-9a-f]{32}\.dir$")]
    remote: Address


class WandbSettings(Section):
    """W&B is off unless there is a project."""

    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$")] | None = None
    entity: Text | None = None
    mode: Literal["online", "offline"] = "online"
    timeout: Rate = 60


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


def _workers(value: Any) -> int | str:
    typed = str(value).strip().lower()
    if typed != "auto" and not (typed.isdecimal() and 1 <= int(typed) <= MOST_WORKERS):
        raise ValueError(f"expected auto, or a whole number from 1 to {MOST_WORKERS}")
    return typed if typed == "auto" else int(typed)


class Settings(Section):
    store: Address = "runs"
    s3: S3Settings = Field(default_factory=S3Settings)
    pin: PinSettings | None = None
    # For a pod: what each `hf:` name and each path of weights stands for. `compile` writes this.
    resolved: dict[Text, Text] = Field(default_factory=dict)
    recipe: Annotated[str, AfterValidator(one_of("recipe", RECIPES))] = "paper"
    rules: RuleSettings = Field(default_factory=RuleSettings)
    device: Annotated[str, AfterValidator(_device)] = "auto"
    hardware: Literal["auto", HardwareName] = "auto"
    upgrade: bool = False
    workers: Annotated[int | str, BeforeValidator(_workers)] | None = None
    grid: GridSettings
    train: TrainSettings = Field(default_factory=TrainSettings)
    inference: InferenceSettings = Field(default_factory=InferenceSettings)
    few_shot: FewShotSettings = Field(default_factory=FewShotSettings)
    lr_search: LrSearchSettings = Field(default_factory=LrSearchSettings)
    probe: ProbeSettings = Field(default_factory=ProbeSettings)
    lora: LoraSettings = Field(default_factory=LoraSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    # A shard is DATASET/ENCODER, and a pod may get several with commas between them.
    encoders: dict[Annotated[str, Field(pattern="^[^,]+$")], EncoderSettings] = Field(
        default_factory=dict
    )
    datasets: dict[Annotated[str, AfterValidator(_dataset_name)], DatasetSettings] = Field(
        default_factory=dict
    )
    speed: SpeedSettings = Field(default_factory=SpeedSettings)
    report: ReportSettings = Field(default_factory=ReportSettings)
    wandb: WandbSettings = Field(default_factory=WandbSettings)
    cluster: ClusterSettings = Field(default_factory=ClusterSettings)

    @model_validator(mode="before")
    @classmethod
    def _with_presets(cls, typed: Any) -> Any:
        recipe = isinstance(typed, dict) and RECIPES.get(str(typed.get("recipe")).strip())
        for preset in recipe.presets if recipe else ():
            typed = preset.filled_into(typed)
        return typed

    @property
    def recipe_in_force(self) -> Recipe:
        return RECIPES[self.recipe]

    @property
    def head(self) -> str:
        """That of every encoder whose own block names none."""
        is_given = "head" in self.model.model_fields_set
        return self.model.head if is_given else self.recipe_in_force.head or self.model.head

    @property
    def rules_in_force(self) -> Rules:
        given = self.rules.model_dump(exclude_none=True)
        return self.recipe_in_force.rules.model_copy(update=given)


def changed_settings(settings: Settings) -> dict[str, object]:
    """By dotted key."""
    recipe = settings.recipe_in_force
    # The paper's default is a change too, where the recipe would have chosen.
    changed = settings.model_dump(
        mode="json",
        include=_BLOCKS,
        exclude_unset=recipe.adapts,
        exclude_defaults=not recipe.adapts,
    )
    changed["datasets"] = {
        name: block.model_dump(mode="json", exclude_defaults=True)
        for name, block in settings.datasets.items()
        if isinstance(block, BuiltInSettings) and name in settings.grid.datasets
    }
    usual = {decision.setting: decision.value for decision in recipe.presets}
    usual |= {f"rules.{name}": holds for name, holds in recipe.rules}
    flat = {f"{block}.{k}": value for block, keys in changed.items() for k, value in keys.items()}
    return {k: value for k, value in flat.items() if value != {} and usual.get(k, ...) != value}


def changes_in_words(settings: Settings) -> str:
    """Such as "train.epochs: 30, train.lr: 0.001". Empty if there are none."""
    return ", ".join(
        f"{key}: {json.dumps(value, ensure_ascii=False)}".replace('"', "")
        for key, value in changed_settings(settings).items()
    )
