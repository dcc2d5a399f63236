"""What defines a training, and what a training and an evaluation leave in the store."""

import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, PlainSerializer, PlainValidator

from cryobench.bands import Channel
from cryobench.config.schema import Precision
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
    compiled: bool = False


class Profile(Record):
    """Of one window's forward pass. Operations are None for a model that cannot be counted."""

    multiply_adds: int | None
    seconds: float
    peak_bytes: int


@dataclass(frozen=True)
class SceneCounts:
    """Stored as a list of scenes, but held as one array: a grid has millions of them."""

    names: tuple[str, ...]
    counts: np.ndarray

    def __len__(self) -> int:
        return len(self.names)


def _from_list(scenes: Any) -> SceneCounts:
    if isinstance(scenes, SceneCounts):
        return scenes
    names = tuple(sys.intern(scene["scene"]) for scene in scenes)
    return SceneCounts(names, np.array([scene["counts"] for scene in scenes], np.int64))


def _to_list(scenes: SceneCounts) -> list[dict[str, Any]]:
    pairs = zip(scenes.names, scenes.counts.tolist(), strict=True)
    return [{"scene": name, "counts": counts} for name, counts in pairs]


class EvaluationRecord(Record):
    """`training` is empty for masks made by another tool."""

    training: str
    data_version: str
    data_pin: str | None
    scenes: Annotated[SceneCounts, PlainValidator(_from_list), PlainSerializer(_to_list)]
    masks_file: str
    machine: Machine

    @cached_property
    def counts(self) -> np.ndarray:
        return self.scenes.counts.sum(axis=0)
