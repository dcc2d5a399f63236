"""What is recorded of running a model: how its input is scaled, on which machine, at what cost."""

from pydantic import BaseModel

from cryobench.storage import Record


class Machine(BaseModel):
    """The hardware and library versions that a model ran on. Not part of any key."""

    device: str
    threads: int
    versions: dict[str, str]


class Profile(Record):
    """The cost of one window's forward pass. A model that cannot be counted has no operations."""

    multiply_adds: int | None
    seconds: float
    peak_bytes: int


class Normalisation(BaseModel, frozen=True):
    """For each band of the dataset."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
