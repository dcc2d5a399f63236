"""The files of an exported model."""

from os import PathLike
from typing import Any

from cryobench.datasets.declaration import FrontClasses
from cryobench.datasets.statistics import Normalisation
from cryobench.geo.values import ValueRules
from cryobench.storage import Record
from cryobench.training.records import TrainingSpec

File = str | PathLike[str]

RECORD, TENSORS, CARD = "model.json", "model.safetensors", "README.md"


class ModelRecord(Record):
    """`bands` are the dataset's, and `spec.channels` says which of them the encoder takes.
    `band_ranges` and `pixel_metres` are the least and the most that it has seen."""

    spec: TrainingSpec
    tensors_sha256: str
    bands: tuple[str, ...]
    classes: tuple[str, ...]
    values: ValueRules
    normalisation: Normalisation
    band_ranges: list[tuple[float, float]]
    pixel_metres: tuple[float, float] | None
    front: FrontClasses | None
    # For people: nothing reads these back.
    scores: dict[str, Any]
    provenance: dict[str, Any]
    licence: dict[str, str]
    warnings: list[str]
