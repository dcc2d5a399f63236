"""What defines a training, and what a training and an evaluation leave in the store."""

from typing import Literal

import numpy as np
from pydantic import BaseModel

from cryobench.bands import Channel
from cryobench.datasets.statistics import Normalisation
from cryobench.encoders.declaration import Decoder, EncoderConfig
from cryobench.hashing import content_key
from cryobench.store import Record

# Raise by hand when a change to the code alters what a training, or only an evaluation, gives.
TRAINING_METHOD = 1
EVALUATION_METHOD = 1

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


class Machine(BaseModel):
    """Recorded for the reader. It is in no key."""

    device: str
    threads: int
    versions: dict[str, str]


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


class SceneCounts(BaseModel):
    scene: str
    counts: Counts


class EvaluationRecord(Record):
    training: str
    data_version: str
    data_pin: str | None
    scenes: list[SceneCounts]
    masks_file: str
    machine: Machine

    @property
    def counts(self) -> np.ndarray:
        return np.sum([scene.counts for scene in self.scenes], axis=0)
