"""What defines a trained model: its data, its network and its optimisation.

A spec is stored and keyed as one flat record. There, a field that `_NAMES` lacks goes by its path,
as in `model.adapters`.
"""

from typing import Any, Literal, Self

from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer, model_validator

from cryobench.config.heads import HEAD_KINDS
from cryobench.config.protocols import Trained
from cryobench.config.training import AugmentSpec, Decay, LayerKind, WantedPrecision
from cryobench.core.bands import RGB, Channel
from cryobench.core.hashing import content_key
from cryobench.models.encoders.declaration import EncoderConfig

_PARTS = ("data", "model", "model.encoder", "model.head", "optimisation")
_SAME_NAME = {
    "data": ("epoch_steps", "label_share"),
    "model": ("window",),
    "model.encoder": ("variant", "options", "weights_sha256", "tensors_sha256", "channels", "taps"),
    "model.head": ("width", "classes"),
    "optimisation": (
        *("seed", "lr", "weight_decay", "epochs", "batch_size", "eval_interval", "precision"),
    ),
}
_NAMES = {f"{part}.{name}": name for part, names in _SAME_NAME.items() for name in names} | {
    "data.train": "train_data",
    "data.val": "val_data",
    "data.statistics": "statistics_data",
    "model.encoder.name": "encoder",
    "model.encoder.version": "encoder_version",
    "model.head.kind": "decoder",
}
_PATHS = {name: path for path, name in _NAMES.items()}

# Raise by hand when a change to the code alters what a training gives.
TRAINING_METHOD = 1


class EncoderSpec(BaseModel, frozen=True):
    """An encoder as one model uses it: its code, its first weights, and what it is fed.

    `weights_sha256` is of the checkpoint and `tensors_sha256` of its conversion. `is_widened`
    says that an RGB encoder's first layer takes all the channels.
    """

    name: str
    version: str
    variant: str
    options: dict[str, float]
    weights_sha256: str | None
    tensors_sha256: str | None
    channels: tuple[Channel, ...]
    taps: tuple[int, ...]
    width: int
    architecture: str = ""
    is_widened: bool = False

    @property
    def config(self) -> EncoderConfig:
        """What the encoder's builder is given."""
        bands = RGB if self.is_widened else tuple(channel.name for channel in self.channels)
        wavelengths = tuple(c.wavelength for c in self.channels if c.wavelength)
        return EncoderConfig(
            *(self.name, self.variant, bands, self.taps, self.options, wavelengths, self.width),
            architecture=self.architecture,
        )


class HeadSpec(BaseModel, frozen=True):
    """A head as one model uses it. `kind` is that of a declaration in config/heads.py."""

    kind: str
    width: int
    classes: int


class AdapterSpec(BaseModel, frozen=True):
    """The size and the strength of low-rank adapters."""

    rank: int
    alpha: float


class ModelSpec(BaseModel, frozen=True):
    """All that is needed to build a model. `window` is the size of its input.

    `inherits` says how much of it starts as a model that was exported earlier. `larger_window` is
    set where it is validated, tested and mapped in other windows than it is trained on.
    """

    encoder: EncoderSpec
    head: HeadSpec
    trained: Trained
    window: tuple[int, int]
    adapters: AdapterSpec | None = None
    inherits: Literal["encoder", "encoder and head"] | None = None
    larger_window: tuple[int, int] | None = None

    @property
    def as_mapped(self) -> Self:
        window = self.larger_window or self.window
        return self.model_copy(update={"window": window, "larger_window": None})

    @property
    def borrows_encoder(self) -> bool:
        """The encoder's weights stay as the store has them, so a training need not keep them."""
        return self.trained != "all" and self.encoder.weights_sha256 is not None

    @property
    def keeps_features(self) -> bool:
        return HEAD_KINDS[self.head.kind].keeps_features

    @property
    def merged(self) -> Self:
        """The same model once its adapters are folded into the encoder."""
        update = {"trained": "head", "adapters": None} if self.adapters else {}
        return self.model_copy(update=update)

    @property
    def architecture_key(self) -> str:
        """Equal for models that differ only in their weights, and so cost the same to run."""
        encoder = self.encoder.model_dump(exclude={"weights_sha256", "tensors_sha256", "channels"})
        bands = [channel.name for channel in self.encoder.channels]
        return content_key(encoder, bands, self.head.model_dump(), self.window)


class DataSpec(BaseModel, frozen=True):
    """The keys of the tiles that are trained on, validated on, and behind the band statistics,
    and how crops are drawn from them. A refit has no `val`.

    `is_chosen` says that the labels were chosen, so that the classes' shares of them say nothing
    of the ground. `pieces` is the key of the tiles' places and corrections, where those matter.
    """

    train: str
    val: str
    statistics: str
    # Set only where an epoch is not one crop of each tile: for equal pixels, or fixed windows.
    epoch_steps: int | None = None
    label_share: float = 1.0
    rare_crops: float = 0.0
    labelled_crops: bool = False
    augment: AugmentSpec = AugmentSpec()
    fixed_windows: bool = False
    is_chosen: bool = False
    pieces: str = ""


class OptimisationSpec(BaseModel, frozen=True):
    """How the weights are started, moved and checked.

    `steps` is set where the schedule ends within its last epoch. `stop_after` cuts a training
    short of its schedule, as validation did for the one that it repeats.
    """

    seed: int
    lr: float
    weight_decay: float
    epochs: int
    batch_size: int
    eval_interval: int
    precision: WantedPrecision = "fp32"
    steps: int | None = None
    stop_after: int | None = None
    dice: float = 0.0
    class_weights: tuple[float, ...] = ()
    warmup: float = 0.0
    decay: Decay = "stepped"
    encoder_lr_factor: float = 1.0
    frozen_layers: tuple[LayerKind, ...] = ()
    average: float = 0.0
    patience: int = 0


class TrainingSpec(BaseModel, frozen=True):
    """All that affects a trained model, and nothing else: no path, name of a dataset or device.

    A field added later, to any part, needs a default that means the old behaviour. Defaults are
    left out of the key, so stored work keeps its key.
    """

    method: int
    data: DataSpec
    model: ModelSpec
    optimisation: OptimisationSpec

    def steps_per_epoch(self, tiles: int) -> int:
        return self.data.epoch_steps or max(1, tiles // self.optimisation.batch_size)

    def scheduled_steps(self, tiles: int) -> int:
        return self.optimisation.steps or self.optimisation.epochs * self.steps_per_epoch(tiles)

    def changed(self, **parts: dict[str, Any]) -> Self:
        """A copy with other values in some fields of these parts."""
        update = {name: getattr(self, name).model_copy(update=own) for name, own in parts.items()}
        return self.model_copy(update=update)

    @property
    def key(self) -> str:
        """That of the training, which depends on all three parts."""
        return content_key(self.model_dump(mode="json", exclude_defaults=True))

    @model_serializer(mode="wrap")
    def _stored_flat(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return _flattened(dump(self))

    @model_validator(mode="before")
    @classmethod
    def _read_flat(cls, fields: Any) -> Any:
        return _nested(fields) if isinstance(fields, dict) and "model" not in fields else fields


def _flattened(spec: dict[str, Any]) -> dict[str, Any]:
    flat = dict(spec)
    for part in _PARTS:
        flat |= {f"{part}.{name}": value for name, value in flat.pop(part).items()}
    flat["frozen"] = flat.pop("model.trained") != "all"
    if flat["model.encoder.width"] == flat["model.head.width"]:
        del flat["model.encoder.width"]
    return {_NAMES.get(path, path): value for path, value in flat.items()}


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    fields = {_PATHS.get(name, name): value for name, value in flat.items()}
    fixed = "adapters" if fields.get("model.adapters") else "head"
    fields["model.trained"] = fixed if fields.pop("frozen") else "all"
    fields.setdefault("model.encoder.width", fields["model.head.width"])
    spec: dict[str, Any] = {}
    for path, value in fields.items():
        *parts, name = path.split(".")
        place = spec
        for part in parts:
            place = place.setdefault(part, {})
        place[name] = value
    return spec
