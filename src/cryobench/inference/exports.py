"""The folder of an exported model: its files, and how they are read."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, Field

from cryobench.config.training import InferenceSettings
from cryobench.core.errors import File, WeightsError
from cryobench.core.labels import FrontClasses
from cryobench.geo.values import BandsOfOrigin, Derivation, Origin, ValueRules
from cryobench.inference.distribution import TrainingDistribution
from cryobench.inference.labelled import LabelledPixels
from cryobench.inference.records import Normalisation
from cryobench.models.encoders import hugging_face
from cryobench.models.spec import TrainingSpec
from cryobench.models.weights import EXPORTED_TENSORS
from cryobench.storage import Record
from cryobench.storage.folder import FolderStore
from cryobench.storage.guard import recover

if TYPE_CHECKING:
    from torch import Tensor

RECORD, TENSORS, CARD = "model.json", EXPORTED_TENSORS, "README.md"
# Holds the source of an encoder that was named as python:FILE:FUNCTION.
CODE = "code"
ONNX = "model.onnx"
MEMBERS = "members."

UNFIT = "the model is not fit for use: {}"


class AreaBias(BaseModel, frozen=True):
    """By how much a model's areas exceeded the labelled ones, on labels that it never met.

    `classes` has per cent of the labelled area, and the ends of its 95 % interval. Those are None
    with too few independent groups, and a class that no held-out scene has is left out. So are
    those of the `background`, whose bias only mirrors that of the lakes or the ice.
    """

    classes: dict[str, tuple[float, float | None, float | None]]
    measured_on: str
    background: tuple[str, ...] = ()


class Calibration(BaseModel, frozen=True):
    """`temperature` divides the logits, which changes no class. The errors are on test, in
    percentage points. One that `is_borrowed` is that of the models which this one stands for."""

    temperature: float = Field(gt=0)
    error_before: float | None
    error_after: float | None
    is_borrowed: bool


class Ground(BaseModel, frozen=True):
    """Polygons in one coordinate system, as WKT that is compressed by zlib and then in Base64."""

    crs: str
    shapes: str


class ModelRecord(Record, BandsOfOrigin):
    """All that an exported model needs beside its tensors.

    `bands` are the dataset's, and the channels in `spec` say which of them the encoder takes.
    `band_ranges` and `pixel_metres` are the least and the most that it has seen. `package` is what
    must be installed for its encoder, if anything. `origin`, `familiar`, `calibration` and
    `area_bias` are None if they were not recorded. `inference` is how it was run for its test
    score, and how it maps by default. `unfit` says why it should not be used, if it was exported
    by force. `trained_on` is where its training and validation labels lie, if that is known.
    In an ensemble, `spec` and `normalisation` are the first member's, and `other_members` has the
    normalisation of each of the rest.
    """

    spec: TrainingSpec
    tensors_sha256: str
    bands: tuple[str, ...]
    classes: tuple[str, ...]
    values: ValueRules
    normalisation: Normalisation
    band_ranges: list[tuple[float, float]]
    pixel_metres: tuple[float, float] | None
    front: FrontClasses | None
    package: str = ""
    origin: Origin | None = None
    familiar: TrainingDistribution | None = None
    inference: InferenceSettings = InferenceSettings()
    other_members: tuple[Normalisation, ...] = ()
    calibration: Calibration | None = None
    unfit: tuple[str, ...] = ()
    trained_on: tuple[Ground, ...] | None = None
    # The study's setting, for a model that keeps the features of what it maps.
    feature_cache_gb: float = 0
    labelled: LabelledPixels | None = None
    # For people: no map depends on these.
    scores: dict[str, Any]
    area_bias: AreaBias | None = None
    provenance: dict[str, Any]
    licence: dict[str, str]
    warnings: list[str]


def scene_bands(model: ModelRecord) -> Derivation:
    """What a scene must give, and what the model makes of that."""
    if not (derivation := model.origin and model.origin.derivation):
        return Derivation(read=model.bands, meanings=model.meanings)
    pairs = zip(derivation.read, derivation.meanings, strict=True)
    used = {band: meaning for band, meaning in pairs if band not in derivation.unused}
    layers = tuple(name for name in derivation.layers if name not in derivation.unused)
    return derivation.model_copy(
        update={"read": tuple(used), "meanings": tuple(used.values()), "layers": layers}
    )


def input_bands(model: ModelRecord) -> tuple[str, ...]:
    """Those of its ONNX file and its torch module, which have no grid from which to get a slope."""
    wanted = scene_bands(model)
    slopes = (formula.name for formula in wanted.formulas if formula.kind == "slope")
    return *wanted.read, *wanted.layers, *slopes


def open_export(folder: File) -> tuple[FolderStore, ModelRecord]:
    """Of a folder, or of hf:OWNER/MODEL[@REVISION]."""
    name = Path(folder).as_posix()
    is_on_hub = name.startswith(hugging_face.PREFIX) and not Path(folder).is_dir()
    place = hugging_face.files_of(name, [RECORD, TENSORS, f"{CODE}/*"]) if is_on_hub else folder
    files = FolderStore(Path(place), if_damaged="Export the model again")
    recover(files.folder)
    record = files.read(RECORD, ModelRecord) if files.folder.is_dir() else None
    if record is None:
        raise WeightsError(f"{folder} holds no {RECORD}. Name a folder made by `cryobench export`")
    return files, record


def read_export_tensors(files: FolderStore, record: ModelRecord) -> dict[str, "Tensor"]:
    from cryobench.storage.tensors import sound_tensors

    if (tensors := sound_tensors(files.local_path(TENSORS), record.tensors_sha256)) is None:
        raise WeightsError(f"{files.address(TENSORS)} is absent or damaged. Export the model again")
    return tensors


def joined(members: Iterable[dict[str, "Tensor"]]) -> dict[str, "Tensor"]:
    """The first's tensors, and those of each other that differ: a frozen encoder is kept once."""
    members = iter(members)
    tensors = next(members)
    for number, own in enumerate(members, 1):
        tensors |= {f"{MEMBERS}{number}.{k}": v for k, v in own.items() if not v.equal(tensors[k])}
    return tensors


def of_member(tensors: Mapping[str, "Tensor"], number: int) -> dict[str, "Tensor"]:
    return {
        name: tensors.get(f"{MEMBERS}{number}.{name}", tensor)
        for name, tensor in tensors.items()
        if not name.startswith(MEMBERS)
    }
