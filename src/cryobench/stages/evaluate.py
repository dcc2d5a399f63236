"""Evaluate: read the test split once for each cell's chosen model, and for no other."""

from cryobench.encoders.weights import fetch_weights, has_weights
from cryobench.grid import cells
from cryobench.ledger import Chosen, Ledger
from cryobench.metrics.confusion import scores
from cryobench.progress import log
from cryobench.stages.guards import isolated, stop_unless, with_patches
from cryobench.study import Study
from cryobench.tracking.mirror import Mirror


def evaluate(
    study: Study, dataset: str | None = None, shard: str | None = None, keep_going: bool = False
) -> bool:
    """Whether every cell now has a score."""
    selected = cells(study, dataset, shard)
    ledger = Ledger(study)
    results = [ledger.result(cell) for cell in selected]
    left = {r.chosen.evaluation_key: r.chosen for r in results if r.chosen and not r.evaluation}
    ready = with_patches(
        ledger, (c.job.training.dataset for c in left.values()), ["test"], keep_going
    )
    for key, chosen in left.items():
        if chosen.job.training.dataset in ready:
            with isolated(study.store, "evaluate", key, chosen.job.training, keep_going):
                _evaluate(study, chosen)
    if not left:
        log.info("evaluate: nothing to evaluate")
    with Mirror(study) as mirror:
        mirror.catch_up(selected)

    untrained = [r for r in results if r.status == "pending" and not r.chosen]
    advice = "Run `cryobench run`, or the earlier stages first"
    stop_unless(keep_going, [f"{r.cell}: {r.reason}. {advice}" for r in untrained[:1]])
    ledger = Ledger(study)
    return all(ledger.result(cell).status == "done" for cell in selected)


def _evaluate(study: Study, chosen: Chosen) -> None:
    from cryobench.training.devices import choose_device
    from cryobench.training.testing import evaluate_model

    job = chosen.job
    if job.spec.borrows_encoder and not has_weights(study.store, job.encoder):
        fetch_weights(study.store, [job.encoder])
    record = evaluate_model(study.store, chosen, choose_device(study.settings.device))
    log.info("evaluate %s: test mIoU %.1f", job.training, scores(record.counts).miou)
