"""Evaluate: read the test split once for each cell's chosen model, and for no other."""

from collections.abc import Sequence

from cryobench.core.progress import log
from cryobench.datasets.packs import is_patched
from cryobench.experiment.changes import note_changes
from cryobench.experiment.claims import claim, work_used
from cryobench.experiment.grid import Cell, cells, dataset_names
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.measures import MeasuresRecord
from cryobench.experiment.results import Result, external_results, result_of
from cryobench.experiment.selection import Choice
from cryobench.experiment.study import Study
from cryobench.integrations.tracking.mirror import Mirror
from cryobench.stages.guards import isolated, stop_unless
from cryobench.stages.mending import with_patches
from cryobench.stages.pulse import Pulse


def evaluate(
    study: Study, dataset: str | None = None, shard: str | None = None, keep_going: bool = False
) -> bool:
    """Test each chosen model that has no score yet. Returns whether every cell has one."""
    selected = cells(study, dataset, shard)
    ledger = Ledger(study)
    note_changes(ledger, dict.fromkeys(cell.dataset for cell in selected))
    with Pulse(study, "evaluate", selected):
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
    from cryobench.experiment.evaluating import evaluate_choice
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
            from cryobench.experiment.measuring import measure

            dataset, masks = study.datasets[result.cell.dataset], result.evaluation.masks_file
            with isolated(study.store, "measure", result.evaluation_key, result.cell, keep_going):
                study.store.write(name, measure(study.store, dataset, result.data.manifest, masks))


def _lacks_scenes(ledger: Ledger, result: Result) -> bool:
    """Totals alone give no interval, so they are measured again while the patches are there."""
    record = ledger.store.read(result.measures_file, MeasuresRecord) if result.measured else None
    if not (record and record.scenes is None and result.data):
        return False
    return is_patched(ledger.store, result.data.manifest, ["test"])
