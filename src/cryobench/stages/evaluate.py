"""Evaluate: read the test split once for each cell's chosen model, or for another tool's masks."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from cryobench.core import __version__
from cryobench.core.errors import DataError, SettingsError, bullets, unknown
from cryobench.core.hashing import content_key
from cryobench.core.labels import UndeclaredValuesError
from cryobench.core.progress import log
from cryobench.datasets.manifest import Tile
from cryobench.datasets.patches import Patches, is_patched
from cryobench.evaluation.results import (
    ExternalRecord,
    Result,
    external_records,
    external_results,
    record_name,
    result_of,
)
from cryobench.experiment.data import IngestedDataset
from cryobench.experiment.evaluations import (
    EvaluationRecord,
    MeasuresRecord,
    TestedTile,
    write_predictions,
)
from cryobench.experiment.grid import Cell, cells, dataset_names
from cryobench.experiment.ledger import Ledger, note_changes
from cryobench.experiment.study import Study
from cryobench.inference.records import Machine
from cryobench.integrations.tracking.mirror import Mirror
from cryobench.models.encoders.registry import encoder_names
from cryobench.runtime.cleaning import claim, work_used
from cryobench.runtime.failures import isolated, not_ingested, stop_unless
from cryobench.runtime.heartbeat import Heartbeat
from cryobench.stages.ingest import ingest
from cryobench.stages.patch import patch, with_patches
from cryobench.storage import Store
from cryobench.storage.folder import FolderStore

LONGEST_NAME = 64
MASK_SUFFIXES = (".png", ".tif", ".tiff")


def evaluate(
    study: Study, dataset: str | None = None, shard: str | None = None, keep_going: bool = False
) -> bool:
    """Test each chosen model that has no score yet. Returns whether every cell has one."""
    ledger = Ledger(study)
    selected = cells(study := ledger.study, dataset, shard)
    note_changes(ledger, dict.fromkeys(cell.dataset for cell in selected))
    with Heartbeat(study, "evaluate", selected):
        claim(study, work_used(ledger, selected))
        _evaluate_all(ledger, selected, keep_going)
        ledger.refresh()
        results = [result_of(ledger, cell) for cell in selected]
        datasets = [] if shard else dataset_names(study, dataset)
        entered = [result for result in external_results(ledger) if result.cell.dataset in datasets]
        _measure_all(ledger, [*results, *entered], keep_going)
    with Mirror(study) as mirror:
        mirror.catch_up(selected)

    untrained = [r for r in results if r.status == "pending" and not r.chosen]
    advice = "Run `cryobench run`, or the earlier stages first"
    stop_unless(keep_going, [f"{r.cell}: {r.reason}. {advice}" for r in untrained[:1]])
    return all(result.status == "done" for result in results)


def _evaluate_all(ledger: Ledger, selected: Sequence[Cell], keep_going: bool) -> None:
    study, results = ledger.study, [result_of(ledger, cell) for cell in selected]
    left = {r.evaluation_key: r for r in results if r.jobs and r.status != "done"}
    ready = with_patches(ledger, (r.cell.dataset for r in left.values()), ["test"], keep_going)
    for key, result in left.items():
        if result.cell.dataset in ready:
            with isolated(study.store, "evaluate", key, result.title, keep_going):
                from cryobench.evaluation.running import evaluate_chosen

                miou = study.scores(evaluate_chosen(study, result).counts).miou
                score = "done" if result.is_at_points else f"test mIoU {miou:.1f}"
                log.info("evaluate %s: %s", result.title, score)
    if not left:
        log.info("evaluate: nothing to evaluate")


def _measure_all(ledger: Ledger, results: Sequence[Result], keep_going: bool) -> None:
    """Add the metrics that these results lack. That needs their masks, and no model."""
    from cryobench.evaluation.measuring import is_complete, measure

    def is_left(result: Result) -> bool:
        if result.is_at_points:
            return False
        if not (result.measured and result.data):
            return bool(result.evaluation)
        record = ledger.store.read(result.measures_file, MeasuresRecord)
        is_whole = record and is_complete(record)
        # What it has is still good, so deleted patches are no error.
        return not is_whole and is_patched(ledger.store, result.data.manifest, ["test"])

    store, left = ledger.study.store, {r.measures_file: r for r in results if is_left(r)}
    ready = with_patches(ledger, (r.cell.dataset for r in left.values()), ["test"], keep_going)
    for name, result in left.items():
        if result.cell.dataset in ready and (data := result.data) and result.evaluation:
            masks = result.evaluation.masks_file
            with isolated(store, "measure", result.evaluation_key, result.cell, keep_going):
                store.write(name, measure(store, data.dataset, data.manifest, masks))


def score_masks(study: Study, dataset: str, predictions: Path, name: str) -> None:
    """Replaces what was entered under this name for this dataset."""
    _check_name(study, name)
    [dataset] = dataset_names(study, dataset)
    store, ledger = study.store, Ledger(study)
    if not ledger.is_as_ingested(dataset):
        ingest(study, dataset)
        ledger = Ledger(study)
    patch(study, dataset)
    if (data := ledger.data(dataset)) is None:
        raise DataError(not_ingested(ledger, dataset))
    if data.is_tested_at_points:
        raise DataError(
            f"{dataset} has chosen points for labels, which give no mIoU. Check each map with "
            "`cryobench sample` and `cryobench assess`"
        )
    with_patches(ledger, [dataset], ["test"], keep_going=False)

    # Every file is checked before anything is stored, and the masks are keyed by their content.
    digest = hashlib.sha256()

    def hashed() -> Iterator[TestedTile]:
        for tile, labels, mask in _read_predictions(store, data, predictions):
            digest.update(mask.tobytes())
            yield tile, labels, mask

    with tempfile.TemporaryDirectory() as temporary:
        scratch = FolderStore(Path(temporary))
        scenes = write_predictions(scratch, "masks.zip", hashed(), len(data.dataset.classes))
        folder = f"evaluations/{content_key(digest.hexdigest(), data.test_key)}"
        with store.writing(f"{folder}/masks.zip") as target:
            shutil.copyfile(scratch.local_path("masks.zip"), target)
    evaluation = EvaluationRecord(
        training="",
        data_version=data.version,
        data_pin=data.pin,
        scenes=scenes,
        masks_file=f"{folder}/masks.zip",
        machine=Machine(device="", threads=0, versions={"cryobench": __version__}),
    )
    store.write(f"{folder}/evaluation.json", evaluation)
    record = ExternalRecord(name=name, dataset=dataset, test_key=data.test_key, folder=folder)
    store.write(record_name(dataset, name, data.test_key), record)

    ledger.refresh()
    entered = [r for r in external_results(ledger) if r.folder == folder]
    _measure_all(ledger, entered, keep_going=False)
    if scores := entered[0].scores:
        log.info("score %s/%s: test mIoU %.1f", dataset, name, scores.miou)


def withdraw_masks(study: Study, dataset: str, name: str) -> None:
    records = [record for record in external_records(study.store) if record.dataset == dataset]
    if name not in (names := [record.name for record in records]):
        raise SettingsError(f"--name: {unknown('name', name, names or ['none'])}")
    for record in records:
        if record.name == name:
            study.store.delete(record_name(dataset, name, record.test_key))


def _check_name(study: Study, name: str) -> None:
    if not (0 < len(name) <= LONGEST_NAME and name.isprintable() and name == name.strip()):
        raise SettingsError(
            f"--name takes 1 to {LONGEST_NAME} printable characters, with no space at either end"
        )
    if name in (*study.encoders, *study.settings.encoders, *encoder_names()):
        raise SettingsError(f"--name: {name} is an encoder's name, so tables would confuse the two")


def _read_predictions(store: Store, data: IngestedDataset, folder: Path) -> Iterator[TestedTile]:
    """Each test tile with its labels and its mask. Raises at the end if any file was unusable."""
    from cryobench.datasets.pairs import open_prediction

    patches, sources = Patches(store, data.manifest, "test"), data.manifest.sources_of("test")
    tiles: dict[str, list[Tile]] = {}
    for tile in patches.tiles:
        tiles.setdefault(tile.sample, []).append(tile)
    files, problems = _find_files(folder, list(tiles))
    classes = len(data.dataset.classes)
    for sample, path in files.items():
        try:
            with open_prediction(path, sources[sample], data.dataset.legend) as prediction:
                for tile in tiles[sample]:
                    labels, mask = patches.read(tile).labels, prediction.read(tile.box)
                    if gaps := np.count_nonzero((mask >= classes) & (labels < classes)):
                        raise DataError(
                            f"{path} gives no class to {gaps:,} labelled pixels. Leaving them out "
                            "would flatter its score: give each a class, and check its nodata tag"
                        )
                    yield tile, labels, mask
        except UndeclaredValuesError as error:
            problems.append(f"{error.fact}. Save the mask with those values")
        except DataError as error:
            problems.append(str(error))
    if problems:
        raise DataError(bullets(f"the masks in {folder} cannot be scored", problems))


def _find_files(folder: Path, stems: list[str]) -> tuple[dict[str, Path], list[str]]:
    if not folder.is_dir():
        raise DataError(f"--predictions: {folder} is not a folder")
    found: dict[str, list[Path]] = {}
    for path in sorted(folder.rglob("*")):
        if path.suffix.lower() in MASK_SUFFIXES:
            found.setdefault(path.relative_to(folder).with_suffix("").as_posix(), []).append(path)
    problems = [
        f"{stem} has two masks, {' and '.join(path.name for path in found[stem])}; keep one"
        if stem in found
        else f"{stem}.png or {stem}.tif is absent. Every test image needs a mask"
        for stem in stems
        if len(found.get(stem, ())) != 1
    ]
    return {stem: found[stem][0] for stem in stems if stem in found}, problems
