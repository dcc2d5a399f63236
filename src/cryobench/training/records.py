"""What defines a training, and what a training and an evaluation leave in the store."""

from typing import Literal

from pydantic import BaseModel

from cryobench.config.schema import Precision
from cryobench.core.bands import Channel
from cryobench.core.hashing import content_key
from cryobench.datasets.statistics import Normalisation
from cryobench.inference.records import Machine
from cryobench.models.encoders.declaration import Decoder, EncoderConfig
from cryobench.storage import Record

# Raise by hand when a change to the code alters what a training gives.
TRAINING_METHOD = 1

Counts = list[list[int]]


class TrainingSpec(BaseModel, frozen=True):
    """All that affects a trained model, and nothing else: no path, name of a dataset or device.

    A field added later needs a default that means the old behaviour. Defaults are left out of
    the key, so stored work keeps its key.
    """

    method: int
    train_data: str
    val_data: str
    statistics_data: str
    classes: int
    encoder: str
    encoder_version: str
    variant: str
    options: dict[str, float]
    weights_sha256: str | None
    tensors_sha256: str | None
    channels: tuple[Channel, ...]
    taps: tuple[int, ...]
    window: tuple[int, int]
    decoder: Decoder
    width: int
    frozen: bool
    seed: int
    lr: float
    weight_decay: float
    epochs: int
    batch_size: int
    eval_interval: int
    # Set only where equal pixels need other steps than one crop of each tile would give.
    epoch_steps: int | None = None
    label_share: float = 1.0
    precision: Precision = "fp32"

    @property
    def encoder_config(self) -> EncoderConfig:
        bands = tuple(channel.name for channel in self.channels)
        wavelengths = tuple(c.wavelength for c in self.channels if c.wavelength)
        return EncoderConfig(
            self.encoder, self.variant, bands, self.taps, self.options, wavelengths, self.width
        )

    @property
    def borrows_encoder(self) -> bool:
        """The encoder stays as it is in the store's weights, so the model need not hold it."""
        return self.frozen and self.weights_sha256 is not None

    def steps_per_epoch(self, tiles: int) -> int:
        return self.epoch_steps or max(1, tiles // self.batch_size)

    @property
    def shape_key(self) -> str:
        """Equal for models that differ only in their weights."""
        parts = {"encoder", "encoder_version", "variant", "taps", "window", "decoder", "width"}
        return content_key(self.model_dump(include=parts), self.classes, len(self.channels))

    @property
    def key(self) -> str:
        return content_key(self.model_dump(mode="json", exclude_defaults=True))


class Validation(BaseModel):
    """After `epoch` whole epochs."""

    epoch: int
    miou: float
    counts: Counts


class History(BaseModel):
    steps: int = 0
    seconds: float = 0.0
    losses: list[float] = []
    validations: list[Validation] = []

    @property
    def best(self) -> Validation:
        """The earliest of the highest."""
        return max(self.validations, key=lambda validation: validation.miou)


class TrainingRecord(Record):
    """Divergence is an outcome like any other: the same training would diverge again."""

    spec: TrainingSpec
    status: Literal["done", "diverged"]
    reason: str = ""
    history: History
    normalisation: Normalisation
    subset: list[str] | None
    parameters: int
    model_file: str = ""
    model_size: int = 0
    machine: Machine
    compiled: bool = False
