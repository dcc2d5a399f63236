"""The scores that an exported model may claim: its own only on labels that it never met."""

import statistics
from typing import Any

import numpy as np

from cryobench.core.progress import count, log
from cryobench.datasets.patches import packs
from cryobench.experiment.ledger import Ledger
from cryobench.mapping.picking import Pick


def held_out_scores(ledger: Ledger, pick: Pick) -> dict[str, Any]:
    """Keys that start with `test_` are its own. `quoted_miou` is that of other models, and
    `quoted_from` says which."""
    study, manifest = ledger.study, pick.jobs[0].data.manifest
    validated = [job for choice in pick.choices for job in choice.jobs]
    counts = [job.record.history.best.counts for job in (validated if pick.is_refit else pick.jobs)]
    found: dict[str, Any] = {"val_miou": study.scores(np.sum(counts, axis=0)).miou}
    mious = [result.scores.miou for result in pick.results if result.scores]
    if len(mious) < len(pick.results):
        return found
    if (tested := _own_test(ledger, pick)) is not None:
        own = study.scores(tested)
        iou = zip(manifest.classes, own.iou.tolist(), own.counted, strict=True)
        found |= {
            "test_miou": own.miou,
            "test_iou": {name: value for name, value, is_counted in iou if is_counted},
            "test_scenes": len({tile.scene for tile in manifest.split("test")}),
        }
    if manifest.folds or pick.is_refit or len(pick.jobs) > 1:
        found |= {"quoted_miou": statistics.fmean(mious), "quoted_from": _whose(pick)}
    return found


def _own_test(ledger: Ledger, pick: Pick) -> np.ndarray | None:
    from cryobench.experiment.evaluating import ensemble_counts
    from cryobench.inference.devices import choose_device

    manifest, evaluation = pick.jobs[0].data.manifest, pick.results[0].evaluation
    if pick.is_refit or not evaluation or len({job.training.part for job in pick.jobs}) > 1:
        return None
    if len(pick.jobs) == 1:
        own = {tile.scene for tile in manifest.split("test")}
        return evaluation.scenes.counts[[name in own for name in evaluation.scenes.names]].sum(0)
    store = ledger.study.store
    if not all(pack.record(store) for pack in packs(manifest, ["test"])):
        log.warning("to test the ensemble, run `cryobench patch` and export again")
        return None
    return ensemble_counts(store, pick.jobs, choose_device(ledger.study.settings.device))


def _whose(pick: Pick) -> str:
    manifest = pick.jobs[0].data.whole.manifest
    scenes = count(len({tile.scene for tile in manifest.split("test")}), "scene")
    seeds = ", ".join(str(result.cell.seed) for result in pick.results)
    of_seeds = f"the mean of seeds {seeds}" if len(pick.results) > 1 else f"seed {seeds}"
    if manifest.folds:
        return (
            f"the models of the {manifest.folds} folds ({of_seeds}), each tested alone on scenes "
            f"that it never met, over all {scenes}"
        )
    return f"the single model ({of_seeds}) that learnt from the training split, tested on {scenes}"
