"""Every key of params.yaml, with `paper`'s defaults, and where a study departs from its recipe.

The string under a field is its meaning in docs/reference/settings.md, which `make docs` writes.
"""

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
    """Built-in names, or those that you describe under `datasets`. Yours wins over a built-in one
    of the same name."""
    encoders: Several[Text] = ()
    """The encoders and baselines to compare. `cryobench list encoders` names them. It is required,
    except under `best`, which then chooses."""
    protocols: Several[Annotated[str, AfterValidator(one_of("protocol", PROTOCOLS))]] = ("frozen",)
    """The ways of training: any of `frozen`, `few_shot`, `finetune`, `lr_search`, `lora` and
    `probe`. See docs/protocol.md."""
    seeds: Several[Seed] = (234,)
    """Each seed sets the initial weights, the crops and the few-shot subset. Use three before you
    trust a small gap."""


class SpeedSettings(Section):
    compile: bool = False
    """Compile the training step with `torch.compile`."""
    winograd: bool = False
    """Train wide 3x3 convolutions by Winograd's method, which is faster and rounds differently. It
    applies only on a CPU, in fp32 and without `compile`."""
    feature_cache_gb: Annotated[Number, Field(ge=0)] = 20
    """The disk space for a frozen encoder's features, which are then computed once. 0 keeps
    none."""
    checkpoint_minutes: Rate = CHECKPOINT_MINUTES
    """The most training that a killed process or pod can lose. A very large model on a slow bucket
    may want more."""


class FewShotSettings(Section):
    fractions: Several[Fraction] = (0.1,)
    """The shares of the training tiles to learn from. Each gets its own leaderboard."""


class LrSearchSettings(Section):
    rates: Several[Rate] = (1e-2, 1e-3, 1e-4, 1e-5)
    """The learning rates to try. These are our choice: the paper does not give its own."""
    halving: bool = False
    """Stop the rates that fall behind, which halves the cost. `best` turns it on."""


class ProbeSettings(Section):
    rates: Several[Rate] = (1e-1, 1e-2, 1e-3)
    """The learning rates to try. Validation picks one."""
    steps: Count = 300
    """The length of each fit. Raise it if you have thousands of windows and a rare class."""
    fractions: Several[Fraction] = (1.0,)
    """The shares of the training tiles to learn from. Each gets its own leaderboard."""


class LoraSettings(Section):
    rank: Count = 8
    """The size of an adapter: the short side of its two matrices."""
    alpha: Rate = 16
    """Its strength: the product of the matrices is scaled by alpha / rank."""


class EncoderSettings(Section):
    base: Text | None = None
    """Makes the block's name a new name for that encoder, so that two uses of it appear in one
    table."""
    variant: Text | None = None
    """`optical`, `sar` or `joint`, for every dataset. If unset, each dataset gets the variant that
    uses the most of its bands."""
    head: HeadName | None = None
    """Its own head, in place of `model.head`."""
    weights: Text = "pretrained"
    """Or `random`, to see what pre-training is worth: the encoder is still frozen where the
    protocol says so. Or the path of a checkpoint, or of an exported model."""
    bands: Literal["own", "all"] = "own"
    """`all` gives an encoder of red, green and blue every band of the dataset."""
    normalisation: Literal["dataset", "pretraining"] = "dataset"
    """`pretraining` standardises the bands with the statistics of the encoder's pre-training, and
    not with those of the training split."""
    taps: Several[Annotated[Integer, Field(ge=0)]] | None = None
    """One to four blocks that feed the head, counted from 0. Only for plain transformers."""
    band_map: dict[Text, Text | None] | None = None
    """Which band each of its channels asks for. `{B8A: B8}` feeds B8 to its B8A channel, and `null`
    asks for none. It replaces the recipe's map, so `{}` gives the official bands."""
    options: dict[Text, Number] = Field(default_factory=dict)
    """Settings that only this encoder has. Galileo has `patch` (1 to 8 px, by default 8), `month`
    (0 for January to 11, by default 5) and `resolution`, in metres a pixel. Scale-MAE has
    `resolution`."""


class ReportSettings(Section):
    draws: Annotated[Integer, Field(ge=1000, le=100_000)] = 10_000
    """The random draws behind the paper's interval, from 1,000 to 100,000. See docs/metrics.md."""
    synthetic: bool = False
    """Says that the scenes are generated, as the demo's are. The page, the captions and model cards
    then say so."""


class S3Settings(Section):
    endpoint: Address | None = None
    """The address of the S3 server, if it is not AWS."""
    region: Text | None = None
    """The bucket's region, if it is not the one in your AWS settings."""


class PinSettings(S3Settings):
    """data.dvc and its remote, for a pod that has no checkout. `compile` writes this."""

    md5: Annotated[str, Field(pattern=r"^[0-9a-f]{32}\.dir$")]
    """The checksum in data.dvc."""
    remote: Address
    """The address of the DVC remote."""


class WandbSettings(Section):
    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$")] | None = None
    """The project that the runs go to. W&B is off without one."""
    entity: Text | None = None
    """The team or user that owns the project."""
    mode: Literal["online", "offline"] = "online"
    """Or `offline`, which writes to `wandb/` in the study's folder. `WANDB_MODE=offline` or
    `disabled` overrides it."""
    timeout: Rate = 60
    """The seconds that a stage waits for a run to get through, once its own work is done."""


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
    """Where everything that is computed goes: a folder, or `s3://bucket/prefix`."""
    s3: S3Settings = Field(default_factory=S3Settings)
    """The server of a store in a bucket. Credentials come from the usual AWS variables or files,
    and are never settings. See docs/sharing.md."""
    pin: PinSettings | None = None
    """Leave it out. `compile` fills in the data's pin and its remote, for pods."""
    resolved: dict[Text, Text] = Field(default_factory=dict)
    """Leave it out. `compile` fills in what each `hf:` name and each path of weights stands for,
    for pods."""
    recipe: Annotated[str, AfterValidator(one_of("recipe", RECIPES))] = "paper"
    """`paper` is the published protocol, `fair` removes its biases, and `best` aims at a good map.
    See docs/protocol.md and docs/best.md."""
    rules: RuleSettings = Field(default_factory=RuleSettings)
    """Each rule removes one bias of the published protocol. An unset one is the recipe's: all are
    off under `paper` and on under `fair`, and `best` has all but the first. See
    docs/protocol.md."""
    device: Annotated[str, AfterValidator(_device)] = "auto"
    """`cpu`, `cuda`, `cuda:<number>` or `mps`. `auto` takes CUDA, then MPS, then the CPU. A named
    device that is absent is an error."""
    hardware: Literal["auto", HardwareName] = "auto"
    """`cpu`, `small_gpu` or `gpu`: what `best` sizes its trainings for."""
    upgrade: bool = False
    """Train by today's rules of `best`, where the store has trainings by earlier ones."""
    workers: Annotated[int | str, BeforeValidator(_workers)] | None = None
    """The most trainings that run at once: a number, or `auto`. If unset, one runs on a CPU, and up
    to four share a GPU as its memory allows. See docs/running.md."""
    grid: GridSettings
    """What to run. Every combination of these lists is trained and tested."""
    train: TrainSettings = Field(default_factory=TrainSettings)
    """How a model is trained. With 80 training tiles, the defaults give 80 epochs of 10 steps, and
    validate after every fifth epoch. Changing any of these trains the models again. docs/best.md
    says when those that are off in the paper help."""
    inference: InferenceSettings = Field(default_factory=InferenceSettings)
    """How a trained model is run on the test split and on new scenes. Changing these trains nothing
    again."""
    few_shot: FewShotSettings = Field(default_factory=FewShotSettings)
    """For the protocol `few_shot`, which learns from a share of the labels."""
    lr_search: LrSearchSettings = Field(default_factory=LrSearchSettings)
    """For the protocol `lr_search`, which fine-tunes at several learning rates."""
    probe: ProbeSettings = Field(default_factory=ProbeSettings)
    """For the protocol `probe`, which screens encoders quickly."""
    lora: LoraSettings = Field(default_factory=LoraSettings)
    """For the protocol `lora`, which trains small adapters inside a fixed encoder."""
    model: ModelSettings = Field(default_factory=ModelSettings)
    """The head, which turns an encoder's features into a map. See docs/encoders.md."""
    # A shard is DATASET/ENCODER, and a pod may get several with commas between them.
    encoders: dict[Annotated[str, Field(pattern="^[^,]+$")], EncoderSettings] = Field(
        default_factory=dict
    )
    """Settings for one entry of `grid.encoders`, under its name. What is unset is the recipe's. See
    docs/encoders.md."""
    datasets: dict[Annotated[str, AfterValidator(_dataset_name)], DatasetSettings] = Field(
        default_factory=dict
    )
    """Your own datasets, each under its name. A block that has only `split` cuts a built-in dataset
    anew. See docs/data.md."""
    speed: SpeedSettings = Field(default_factory=SpeedSettings)
    """These change neither the model nor the protocol, and finished work is kept."""
    report: ReportSettings = Field(default_factory=ReportSettings)
    """Changing these trains nothing again. See docs/report.md."""
    wandb: WandbSettings = Field(default_factory=WandbSettings)
    """Mirrors the study to Weights & Biases. See docs/sharing.md."""
    cluster: ClusterSettings = Field(default_factory=ClusterSettings)
    """What the pods of a Kubeflow run ask for. The resources and the placement here are those of
    the pods that train and evaluate. See docs/kubeflow.md."""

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
