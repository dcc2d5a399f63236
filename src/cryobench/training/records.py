"""What a training leaves in the store."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from pydantic import BaseModel, Field

from cryobench.config.training import Precision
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


class Cuts(BaseModel):
    """A fitted threshold. `bands` has the index of one of the dataset's, or of the two whose
    normalised difference it cuts. `classes` has that of each interval, from low to high."""

    bands: list[int]
    cuts: list[float]
    classes: list[int]

    def formula(self, bands: Sequence[str], classes: Sequence[str]) -> str:
        """Such as `lake where (green - nir) / (green + nir) > 0.2, else land`."""
        first, *second = (bands[band] for band in self.bands)
        index = f"({first} - {second[0]}) / ({first} + {second[0]})" if second else first
        names, cuts = [classes[own] for own in self.classes], [f"{cut:.10g}" for cut in self.cuts]
        if not cuts:
            return f"{names[0]} everywhere"
        where = [f"{low} < {index} <= {high}" for low, high in pairwise(cuts)]
        where = [f"{index} <= {cuts[0]}", *where, f"{index} > {cuts[-1]}"]
        told = [f"{name} where {own}" for name, own in zip(names, where, strict=True)]
        # The first class is usually the background.
        rest = self.classes.index(min(self.classes))
        return ", ".join([*told[:rest], *told[rest + 1 :], f"else {names[rest]}"])


class AtPoints(BaseModel, frozen=True):
    """How models that learnt from this many `labels` did at held-out ones. In `counts`, rows are
    the labelled classes and columns the mapped ones, and a line or polygon is shared out as one."""

    labels: float
    counts: list[list[float]]


class TrainingRecord(Record):
    """A training that has ended. Divergence is an end too: it would only diverge again.

    `precision` is the one that it ran in. One that `is_earlier` is from before the rules of
    `best` changed, which is found as it is read.
    """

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
    # The trainings on its device when it began, with itself. Its seconds are longer for them.
    sharers: int = 1
    precision: Precision
    cuts: Cuts | None = None
    # Of a model that was cross-validated on chosen labels, from the fewest labels to the most.
    curve: tuple[AtPoints, ...] = ()
    is_earlier: bool = Field(default=False, exclude=True)
