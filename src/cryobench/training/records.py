"""What a training leaves in the store."""

from typing import Literal

from pydantic import BaseModel

from cryobench.inference.records import Machine, Normalisation
from cryobench.models.spec import TrainingSpec
from cryobench.storage import Record

Counts = list[list[int]]

CHECKPOINT_FILE = "checkpoint.safetensors"


class Validation(BaseModel):
    """The score on the validation split after `epoch` whole epochs."""

    epoch: int
    miou: float
    counts: Counts


class History(BaseModel):
    """The course of a training so far. `losses` has the mean of each epoch."""

    steps: int = 0
    seconds: float = 0.0
    losses: list[float] = []
    validations: list[Validation] = []

    @property
    def best(self) -> Validation:
        """The earliest of the highest."""
        return max(self.validations, key=lambda validation: validation.miou)

    @property
    def validations_without_gain(self) -> int:
        return sum(later.epoch > self.best.epoch for later in self.validations)


class RungRecord(Record):
    """The best validation of a paused training, by the step of each pause. None for a step that
    it had passed before it was asked to pause there."""

    counts: dict[int, Counts | None]


class TrainingRecord(Record):
    """A training that has ended. Divergence is an end too: it would only diverge again."""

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
    winograd: bool = False
