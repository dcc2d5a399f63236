"""Evaluate: read the test split once for each cell's chosen model, or for another tool's masks."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from cryobench.core import __version__
from cryobench.core.errors import DataError, SettingsError, unknown
from cryobench.core.hashing import content_key
from cryobench.core.progress import log
from cryobench.datasets.patches import is_patched
from cryobench.evaluation.results import (
    ExternalRecord,
    Result,
    external_records,
    external_results,
    read_predictions,
    record_name,
    result_of,
)
from cryobench.experiment.evaluations import EvaluationRecord, MeasuresRecord, write_predictions
from cryobench.experiment.grid import Cell, cells, dataset_names
from cryobench.experiment.ledger import Ledger, note_changes
from cryobench.experiment.selection import Choice
from cryobench.experiment.study import Study
from cryobench.inference.records import Machine
from cryobench.integrations.tracking.mirror import Mirror
from cryobench.models.encoders.registry import encoder_names
from cryobench.runtime.cleaning import claim, work_used
from cryobench.runtime.failures import isolated, not_ingested, stop_unless
from cryobench.runtime.heartbeat import Heartbeat
from cryobench.stages.ingest import ingest
from cryobench.stages.patch import patch, with_patches

LONGEST_NAME = 64


def evaluate(
    study: Study, dataset: str | None = None, shard: str | None = None, keep_going: bool = False
) -> bool:
    """Test each chosen model that has no score yet. Returns whether every cell has one."""
    selected = cells(study, dataset, shard)
    ledger = Ledger(study)
    note_changes(ledger, dict.fromkeys(cell.dataset for cell in selected))
    with Heartbeat(study, "evaluate", selected):
        claim(study, work_used(ledger, selected))
        _evaluate_all(ledger, selected, keep_going)
        ledger.refresh()
        results = [result_of(ledger, cell) for cell in selected]
        datasets = [] if shard else dataset_names(study, dataset)
        entered = [result for result in external_results(ledger) if result.cell.dataset in datasets]
        measure_all(ledger, [*results, *entered], keep_going)
    with Mirror(study) as mirror:
        mirror.catch_up(selected)

    untrained = [r for r in results if r.status == "pending" and not r.chosen]
    advice = "Run `cryobench run`, or the earlier stages first"
    stop_unless(keep_going, [f"{r.cell}: {r.reason}. {advice}" for r in untrained[:1]])
    return all(result.status == "done" for result in results)


def _evaluate_all(ledger: Ledger, selected: Sequence[Cell], keep_going: bool) -> None:
    study, results = ledger.study, [result_of(ledger, cell) for cell in selected]
    left = {r.choice.evaluation_key: r for r in results if r.choice and not r.evaluation}
    ready = with_patches(ledger, (r.cell.dataset for r in left.values()), ["test"], keep_going)
    for key, result in left.items():
        if result.choice and result.cell.dataset in ready:
            with isolated(study.store, "evaluate", key, result.choice, keep_going):
                _evaluate(study, result.choice)
    if not left:
        log.info("evaluate: nothing to evaluate")


def _evaluate(study: Study, choice: Choice) -> None:
    from cryobench.evaluation.testing import evaluate_choice
    from cryobench.inference.devices import choose_device

    device = choose_device(study.settings.device)
    record = evaluate_choice(study.store, choice, device, study.settings.speed)
    miou = study.scores(record.counts).miou
    log.info("evaluate %s: test mIoU %.1f", choice, miou)


def measure_all(ledger: Ledger, results: Sequence[Result], keep_going: bool) -> None:
    """Add the glaciological scores that these results lack. That needs masks, and no model."""
    study = ledger.study
    left = {r.measures_file: r for r in results if r.evaluation and not r.measured}
    left |= {r.measures_file: r for r in results if _lacks_scenes(ledger, r)}
    ready = with_patches(ledger, (r.cell.dataset for r in left.values()), ["test"], keep_going)
    for name, result in left.items():
        if result.cell.dataset in ready and result.data and result.evaluation:
            from cryobench.evaluation.scores import measure

            dataset, masks = study.datasets[result.cell.dataset], result.evaluation.masks_file
            with isolated(study.store, "measure", result.evaluation_key, result.cell, keep_going):
                study.store.write(name, measure(study.store, dataset, result.data.manifest, masks))


def _lacks_scenes(ledger: Ledger, result: Result) -> bool:
    """Totals alone give no interval, so they are measured again while the patches are there."""
    record = ledger.store.read(result.measures_file, MeasuresRecord) if result.measured else None
    if not (record and record.scenes is None and result.data):
        return False
    return is_patched(ledger.store, result.data.manifest, ["test"])


def score_masks(study: Study, dataset: str, predictions: Path, name: str) -> None:
    """Replaces what was entered under this name for this dataset."""
    _check_name(study, name)
    ingest(study, dataset)
    patch(study, dataset)
    store, ledger = study.store, Ledger(study)
    if (data := ledger.data(dataset)) is None:
        raise DataError(not_ingested(ledger, dataset))
    with_patches(ledger, [dataset], ["test"], keep_going=False)

    # A first pass checks every file before anything is stored, and keys the masks by content.
    digest = hashlib.sha256()
    for _, _, mask in read_predictions(store, data, predictions):
        digest.update(mask.tobytes())
    folder = f"evaluations/{content_key(digest.hexdigest(), data.test_key)}"
    masks = read_predictions(store, data, predictions)
    evaluation = EvaluationRecord(
        training="",
        data_version=data.version,
        data_pin=data.pin,
        scenes=write_predictions(store, f"{folder}/masks.zip", masks, len(data.dataset.classes)),
        masks_file=f"{folder}/masks.zip",
        machine=Machine(device="", threads=0, versions={"cryobench": __version__}),
    )
    store.write(f"{folder}/evaluation.json", evaluation)
    record = ExternalRecord(name=name, dataset=dataset, test_key=data.test_key, folder=folder)
    store.write(record_name(dataset, name, data.test_key), record)

    ledger.refresh()
    entered = [r for r in external_results(ledger) if r.folder == folder]
    measure_all(ledger, entered, keep_going=False)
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
