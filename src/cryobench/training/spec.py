"""What defines a training: its data, its model and its optimisation."""

from typing import Any

from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer, model_validator

from cryobench.config.training import Decay, Precision
from cryobench.core.hashing import content_key
from cryobench.models.spec import ModelSpec
from cryobench.training import flat

# Raise by hand when a change to the code alters what a training gives.
TRAINING_METHOD = 1


class AugmentSpec(BaseModel, frozen=True):
    """How crops are varied, and on which of the dataset's bands.

    The bands of each of `sensors` get one gain and one offset, and those of `radar` get speckle.
    """

    flips: bool = False
    scale: float = 0.0
    gain: float = 0.0
    offset: float = 0.0
    speckle: float = 0.0
    sensors: tuple[tuple[int, ...], ...] = ()
    radar: tuple[int, ...] = ()


class DataSpec(BaseModel, frozen=True):
    """The keys of the tiles that are trained on, validated on, and behind the band statistics,
    and how crops are drawn from them. A refit has no `val`."""

    train: str
    val: str
    statistics: str
    # Set only where an epoch is not one crop of each tile: for equal pixels, and in a probe.
    epoch_steps: int | None = None
    label_share: float = 1.0
    rare_crops: float = 0.0
    augment: AugmentSpec = AugmentSpec()
    # A probe's windows never move.
    fixed_windows: bool = False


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
    precision: Precision = "fp32"
    steps: int | None = None
    stop_after: int | None = None
    dice: float = 0.0
    class_weights: tuple[float, ...] = ()
    warmup: float = 0.0
    decay: Decay = "stepped"
    encoder_lr_factor: float = 1.0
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

    @property
    def key(self) -> str:
        """That of the training, which depends on all three parts."""
        return content_key(self.model_dump(mode="json", exclude_defaults=True))

    @model_serializer(mode="wrap")
    def _stored_flat(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return flat.flattened(dump(self))

    @model_validator(mode="before")
    @classmethod
    def _read_flat(cls, fields: Any) -> Any:
        return flat.nested(fields) if isinstance(fields, dict) and "model" not in fields else fields
