"""All that is known of what earlier versions stored. No other module knows their forms.

A record is brought up to date as it is read. Nothing is written back, so the version that made a
store can still read it. This module lies beneath the records' classes, and so goes by their names.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from statistics import fmean
from typing import Any

import numpy as np

Fields = dict[str, Any]


def up_to_date(kind: str, fields: Fields) -> Fields:
    """The JSON fields of a record of this class, as they would be written today."""
    for migrate in MIGRATIONS.get(kind, ()):
        migrate(fields)
    return fields


def contradiction(record: Any) -> str:
    """What is impossible in a record, if anything. The first stores have no checksums, and this
    is all that can tell of damage there."""
    check = CHECKS_WITHOUT_CHECKSUM.get(type(record).__name__)
    return next((fault for fault, holds in check(record).items() if holds), "") if check else ""


def miscount(labelled: Mapping[str, np.ndarray], evaluation: Any) -> str:
    """Likewise for an evaluation, given each test scene's labelled pixels by class."""
    scenes = evaluation.scenes
    is_right = sorted(scenes.names) == sorted(labelled) and np.array_equal(
        scenes.counts.sum(axis=2), [labelled[name] for name in scenes.names]
    )
    return "" if is_right else "its counts do not add up to the test scenes' pixels"


def _training_faults(training: Any) -> dict[str, bool]:
    def miou(counts: np.ndarray) -> float:
        union = counts.sum(axis=0) + counts.sum(axis=1) - counts.diagonal()
        return float(100 * np.mean(counts.diagonal() / np.maximum(union, 1)))

    validations = training.history.validations
    pixels = {tuple(map(sum, validation.counts)) for validation in validations}
    return {
        "a validation's score is not that of its counts": any(
            not math.isclose(one.miou, miou(np.array(one.counts))) for one in validations
        ),
        "its validations count different pixels": len(pixels) > 1,
    }


def _measures_faults(measures: Any) -> dict[str, bool]:
    labelled, predicted = np.sum(measures.areas or [[0, 0]], axis=0)
    return {"its predicted and labelled areas differ in all": not math.isclose(labelled, predicted)}


def _model_faults(model: Any) -> dict[str, bool]:
    trained_as = str(model.provenance["training"]).partition(",")[0]
    by_class, statistics = model.scores.get("test_iou"), model.normalisation
    return {
        "its settings are not those of its training": not trained_as.endswith(model.spec.key),
        "its classes are not its head's": len(model.classes) != model.spec.model.head.classes,
        "a band lacks its statistics": min(statistics.std) <= 0
        or not len(statistics.mean) == len(statistics.std) == len(model.bands),
        "its test mIoU is not the mean of its classes'": bool(by_class)
        and not math.isclose(fmean(by_class.values()), model.scores["test_miou"]),
    }


def _guess_places(ingested: Fields) -> None:
    """Version 0.1 did not look at the labels, so any start that some names share may be a place."""
    manifest = ingested.get("manifest")
    if not manifest or manifest.get("places_by_name") is not None:
        return
    if all(tile["group"] == tile["scene"] for tile in manifest["tiles"]):
        starts = Counter(re.split(r"[_\- .]", source["name"])[0] for source in manifest["sources"])
        manifest["guessed_places"] = [word for word, n in starts.items() if 3 <= n < starts.total()]


def _keep_inspections(cache: Fields) -> None:
    """Version 4 changed only the form of what label files tell, so the rest need no decoding."""
    for entry in cache.get("entries", {}).values():
        if entry.get("version") == 3 and not entry.get("label_notes"):
            entry["version"] = 4


def _measures_by_scene(fields: Fields) -> None:
    """The first measures had only totals. They become one row of no scene, which gives no
    interval, until `evaluate` measures the stored masks again."""
    if fields.get("scenes") is None:
        totals = {name: fields.get(name) for name in ("boundaries", "lakes")}
        rows = {name: own and [np.ravel(own).tolist()] for name, own in totals.items()}
        fields["scenes"] = {"names": [], **rows}


def unrecorded_model(record: bytes, code: Iterable[str]) -> list[str]:
    """The files that version 0.1 exported, without noting their checksums, beside a model.json
    of this content. Empty if it is not ours. `code` names those that a plug-in would have."""
    if not re.search(rb'"(tensors_sha256|spec|provenance)":', record):
        return []
    has_code = b'"python:' in record
    return ["model.json", "model.safetensors", "README.md", *(code if has_code else ())]


# Each changes a record's fields in place, and leaves today's alone.
MIGRATIONS: dict[str, list[Callable[[Fields], None]]] = {
    "InspectionCache": [_keep_inspections],
    "Ingested": [_guess_places],
}
CHECKS_WITHOUT_CHECKSUM: dict[str, Callable[[Any], dict[str, bool]]] = {
    "TrainingRecord": _training_faults,
    "MeasuresRecord": _measures_faults,
    "ModelRecord": _model_faults,
}
