"""What earlier versions stored, and how it is read today.

`Store.read` passes every record through `up_to_date`, so other modules see only today's fields.
This module lies beneath the records' classes, and so goes by their names.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from cryobench.core.bands import USUAL_NUMBERING, covers, in_words, renumbered
from cryobench.core.hashing import content_key, file_sha256
from cryobench.core.labels import classes_of_interest

Fields = dict[str, Any]

# For the overwrite guard, the checksum of a file from a version that noted none. The file goes to
# kept/ when it is replaced, and stops nothing.
NOT_NOTED = ""

# How version 0.1 said in a model's warnings that it was unfit.
_FAILING = re.compile(r"(with seed -?\d+, )?((predicts one class|scores no better than) .*)")

# What the `best` of version 0.1 left in its trainings.
_ALWAYS_IN_BEST = {
    "model.head": "unet",
    "train.precision": "fp32",
    "train.average": 0.1,
    "train.augment.flips": True,
    "train.augment.gain": 0.2,
    "train.augment.offset": 0.3,
    "inference.overlap": 0.25,
    "inference.flips": True,
}
# The crop, the batch, the width and the lengths.
_SIZES_OF_BEST = {
    "cpu": (128, 4, 8, range(400, 2001, 100)),
    "small_gpu": (256, 4, 16, range(1000, 10_001, 100)),
    "gpu": (256, 8, 32, range(1000, 20_001, 100)),
}


# Records whose fields have changed.


def up_to_date(kind: str, fields: Fields) -> Fields:
    """The JSON fields of a record of this class, as they would be written today."""
    for migrate in MIGRATIONS.get(kind, ()):
        migrate(fields)
    return fields


def _guess_places(ingested: Fields) -> None:
    """Version 0.1 did not look at the labels, so any start that some names share may be a place."""
    manifest = ingested.get("manifest")
    if not manifest or manifest.get("places_by_name") is not None:
        return
    if all(tile["group"] == tile["scene"] for tile in manifest["tiles"]):
        starts = Counter(re.split(r"[_\- .]", source["name"])[0] for source in manifest["sources"])
        manifest["guessed_places"] = [word for word, n in starts.items() if 3 <= n < starts.total()]


def _measures_by_scene(fields: Fields) -> None:
    """The first measures had only totals. They become one row of no scene, which gives no
    interval, until `evaluate` measures the stored masks again."""
    if fields.get("scenes") is None:
        totals = {name: fields.get(name) for name in ("boundaries", "lakes")}
        rows = {name: own and [np.ravel(own).tolist()] for name, own in totals.items()}
        fields["scenes"] = {"names": [], **rows}


def _unfit_in_warnings(model: Fields) -> None:
    if failings := list(filter(None, map(_FAILING.fullmatch, model["warnings"]))):
        model["unfit"] = model.get("unfit") or [f"{one[1] or ''}it {one[2]}" for one in failings]
        model["warnings"] = [text for text in model["warnings"] if not _FAILING.fullmatch(text)]


def _model_bias(model: Fields) -> None:
    if bias := model.get("area_bias"):
        model["area_bias"] = bias_without_background(bias, model["classes"], model["front"])


def bias_without_background(
    bias: Fields, classes: Sequence[str], front: Sequence[Any] | None
) -> Fields:
    """An area bias, of a model or in a map's tags. Version 0.1 gave it for every class."""
    if bias.get("background") is not None:
        return bias
    wanted = classes_of_interest(classes, front and front[:2])
    kept = {name: figures for name, figures in dict(bias["classes"]).items() if name in wanted}
    return bias | {"classes": kept, "background": [name for name in classes if name not in wanted]}


def _precision_of_training(training: Fields) -> None:
    """One that does not say in which it ran is also from before `best` changed."""
    if "precision" not in training:
        training |= {"precision": training["spec"].get("precision", "fp32"), "is_earlier": True}


def choices_of_first_best(spec: Fields, hardware: str, tile_side: int, tiles: int) -> Fields:
    """The settings that the first `best` chose, if a training with this stored spec was its work.

    A value that it never chose was a user's, for one command perhaps. Another stands in for it, so
    that the training is found only by settings that give that value.
    """
    crop, batch_size, width, lengths = _SIZES_OF_BEST[hardware]
    epochs, usual = spec["epochs"], max(tiles // spec["batch_size"], 1)
    own = spec["epoch_steps"] or usual
    steps = (spec["optimisation.steps"] or epochs * own) * usual / own
    stored_and_possible = {
        # With equal pixels, the stored length was rounded up.
        "train.steps": (round(steps, -2) if own != usual else steps, lengths),
        "train.eval_interval": (spec["eval_interval"], (epochs, math.ceil(epochs / 8))),
        "train.augment.scale": (spec["data.augment"]["scale"], (0.5, 0.2)),
        "train.rare_crops": (spec["data.rare_crops"], (0, 0.3)),
        "train.encoder_lr_factor": (spec["optimisation.encoder_lr_factor"], (0.33, 0.1, 0.01)),
    }
    return {
        "train.crop": min(crop, max(tile_side, 32)),
        "train.batch_size": batch_size,
        "model.unet_width": width,
        **_ALWAYS_IN_BEST,
        **{k: own[own.index(v) if v in own else 0] for k, (v, own) in stored_and_possible.items()},
    }


# Each changes a record's fields in place, and leaves today's alone.
MIGRATIONS: dict[str, list[Callable[[Fields], None]]] = {
    "MeasuresRecord": [_measures_by_scene],
    "ModelRecord": [_model_bias, _unfit_in_warnings],
    "Ingested": [_guess_places],
    "TrainingRecord": [_precision_of_training],
}


def first_profile_file(spec: Fields, device: str) -> str:
    """Where the first release filed the profile of a training with this stored spec. Its key
    overlooked an encoder's options."""
    names = "encoder", "encoder_version", "variant", "taps", "window", "decoder", "width"
    key = content_key({name: spec[name] for name in names}, spec["classes"], len(spec["channels"]))
    return f"profiles/{content_key(key, spec['precision'], device)}.json"


# The first stores have no checksums. There, only what is impossible can tell of damage.


def contradiction(record: Any) -> str:
    """What is impossible in a record, if anything."""
    check = CHECKS_WITHOUT_CHECKSUM.get(type(record).__name__)
    return next((fault for fault, holds in check(record).items() if holds), "") if check else ""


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


CHECKS_WITHOUT_CHECKSUM: dict[str, Callable[[Any], dict[str, bool]]] = {
    "TrainingRecord": _training_faults,
    "MeasuresRecord": _measures_faults,
    "ModelRecord": _model_faults,
}


def miscount(labelled: Mapping[str, np.ndarray], evaluation: Any) -> str:
    """Likewise for an evaluation, given each test scene's labelled pixels by class."""
    scenes = evaluation.scenes
    is_right = sorted(scenes.names) == sorted(labelled) and np.array_equal(
        scenes.counts.sum(axis=2), [labelled[name] for name in scenes.names]
    )
    return "" if is_right else "its counts do not add up to the test scenes' pixels"


def checkpoint_fits(parts: Mapping[str, Fields], learned: Fields) -> bool:
    """All that can be checked of a checkpoint that has no checksum, given its model's tensors."""
    import torch

    def shapes(tensors: Fields) -> Fields:
        return {name: tensor.shape for name, tensor in tensors.items()}

    try:
        torch.Generator().set_state(parts["random"]["cpu"])
    except RuntimeError:
        return False
    moments = [own for part, own in parts.items() if re.fullmatch(r"adam\.\d+", part)]
    others = {"model", "best", "average", "random", "progress"} & parts.keys()
    return (
        len(parts) == len(moments) + len(others)
        and "epoch_loss" in parts["progress"]
        and shapes(parts["model"]) == shapes(learned)
        and shapes(parts["best"]) in ({}, shapes(learned))
        and all(own.keys() == {"step", "exp_avg", "exp_avg_sq"} for own in moments)
    )


# The first models do not say which sensor they were trained on.


def numbering_without_origin(
    bands: Sequence[str],
    given: Sequence[str] | None,
    own: Sequence[str],
    sensor: str,
    meant: tuple[Sequence[str], Sequence[str]],
) -> tuple[bool, list[str]]:
    """A model that recorded no origin may number its `bands` as a file's `sensor` does, or not.

    `given` is --bands, `own` are the file's names, and `meant` is what `bands` and `own` are on
    that sensor. Returns whether numbers are to be matched as they are written, and the warnings.
    """
    messages = []
    if covers(given or own, bands):
        if changed := renumbered(bands, meant[0]):
            messages.append(
                f"in {sensor}, {', '.join(f'{b} is {m}' for b, m in changed)}, and the model "
                "does not say whose numbers it was trained on. Check that, or export it again"
            )
        if given or list(meant[0]) != list(bands):
            return True, messages
    if changed := renumbered(own, meant[1]):
        messages.append(
            f"its band numbers are read as {sensor}'s: "
            f"{', '.join(f'{b} is {m}' for b, m in changed)}. If the model was trained on such "
            "files by an earlier version, which took them for Sentinel-2's, train it again"
        )
    return False, messages


def product_numbering_without_origin(bands: Sequence[str]) -> str:
    """The warning that such a model gets with a product that numbers its bands in its own way."""
    pairs = ", ".join(f"{band} is {in_words(band)}" for band in bands)
    return f"the model's band numbers are taken for {USUAL_NUMBERING}'s: {pairs}"


# Version 0.1 kept no record of the files that it wrote, so they are known by what they hold.


def unnoted(names: Iterable[str], source: str = "") -> Fields:
    """What the overwrite guard takes for the record of some files that were written without one."""
    return {"source": source, "checksums": dict.fromkeys(names, NOT_NOTED)}


def unrecorded_model(record: bytes, code: Iterable[str]) -> list[str]:
    """The files that version 0.1 exported, without noting their checksums, beside a model.json
    of this content. Empty if it is not ours. `code` names those that a plug-in would have."""
    if not re.search(rb'"(tensors_sha256|spec|provenance)":', record):
        return []
    has_code = b'"python:' in record
    return ["model.json", "model.safetensors", "README.md", *(code if has_code else ())]


def unrecorded_map(
    path: Path,
    tags: Mapping[str, str],
    is_intact: bool,
    extras: Iterable[str],
    checksum: Callable[[str], str | None],
) -> Fields | None:
    """Of a map of version 0.1, whose tags hold hashes of its other files, or one copied alone."""
    if "SCENE_KEY" not in tags:
        return None
    checksums = {path.name: NOT_NOTED if is_intact else "edited"}
    hashes = json.loads(tags.get("EXTRAS_SHA256", "{}"))
    for name in extras:
        if name in hashes and (found := checksum(name)):
            is_same = file_sha256(path.with_name(name)) == hashes[name]
            checksums[name] = found if is_same else "edited"
        elif "PIXELS_CRC" in tags:
            checksums[name] = NOT_NOTED
    return {"source": tags["SCENE_KEY"], "checksums": checksums}


def unrecorded_series(folder: Path) -> Fields | None:
    """Version 0.1 kept a checksum of the front lines alone."""
    marks = {
        "series.html": b"Made by cryobench",
        "series.csv": b"date,zone,class,area_km2,observed,used,",
    }
    if not any((folder / n).is_file() and m in (folder / n).read_bytes() for n, m in marks.items()):
        return None
    names = [*marks, "series.trends.csv", "series.fronts.csv", "series.methods.md"]
    lines = "series.fronts.gpkg"
    with suppress(FileNotFoundError):
        if (folder / f".{lines}.sha256").read_text() == file_sha256(folder / lines):
            names.append(lines)
    return unnoted(names)


def unrecorded_assessment(earlier: Fields, facts: Fields, source: str) -> Fields | None:
    """From the earlier assessment.json and the new one. Version 0.1 noted only names, and a map of
    the same name would have had other counts."""
    if not earlier:
        return None
    is_same = all(earlier.get(key) == facts.get(key) for key in ("map", "points", "reference"))
    try:
        is_same = is_same and all(
            earlier["counts"][mapped][true] <= number
            for mapped, row in facts["counts"].items()
            for true, number in row.items()
        )
    except (LookupError, TypeError):
        is_same = False
    names = "assessment.csv", "assessment.json", "assessment.zones.csv", "assessment.methods.md"
    return unnoted(names, source if is_same else "another")


def have_same_zones(maps: Sequence[Mapping[str, str]]) -> bool:
    """Given each map's tags. Version 0.1 named only the file of a map's zones, and kept only the
    folder's latest. Those are every map's if none shows that there were others."""
    settings = [json.loads(tags.get("SETTINGS", "{}")) for tags in maps]
    kinds = {(own["zones"], own.get("buffer")) for own in settings if "zones" in own}
    keys = {tags["ZONES_KEY"] for tags in maps if "ZONES_KEY" in tags}
    was_warned = any("zones or buffer are not" in tags.get("WARNINGS", "") for tags in maps)
    return len(kinds) <= 1 and len(keys) <= 1 and not was_warned


def is_unindexed_table(first_line: bytes, columns: Sequence[str]) -> bool:
    """An areas.csv or zones.csv of version 0.1 is in no index, and had the same first columns."""
    return all(name.encode() in first_line for name in columns[:6])
