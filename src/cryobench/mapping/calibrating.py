"""Fit an exported model's temperature on validation, and see on test what it is worth."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy.special import log_softmax

from cryobench.core.progress import log
from cryobench.datasets.declaration import Split
from cryobench.datasets.packs import packs
from cryobench.experiment.exports import Calibration
from cryobench.experiment.jobs import Job
from cryobench.experiment.study import Study
from cryobench.mapping.picking import Pick
from cryobench.metrics.calibration import calibration_error, fit_temperature


def calibrate(study: Study, pick: Pick, tests: bool) -> Calibration | None:
    """A refit, or an ensemble of folds, has met every label. It takes the temperature of the
    models that it stands for, each run on the labels that it was kept from. If it `tests`, the
    errors on test are measured too."""
    by_split = defaultdict(list)
    for job in pick.validated:
        by_split[job.training.part].append(job)
    groups = list(by_split.values())
    if (validation := _sample(study, groups, "val")) is None:
        log.warning(
            "the validation patches are gone, so its probabilities are not calibrated. For that, "
            "run `cryobench patch` and export again"
        )
        return None
    if not carries_over(*validation):
        log.info(
            "no temperature suits both halves of validation, so it keeps its own probabilities"
        )
        return None
    temperature = fit_temperature(*validation)
    test = _sample(study, groups, "test") if tests and pick.is_tested else None
    return Calibration(
        temperature=temperature,
        error_before=test and calibration_error(*test),
        error_after=test and calibration_error(*test, temperature),
        is_borrowed=pick.is_refit or len(groups) > 1,
    )


def carries_over(logits: np.ndarray, truth: np.ndarray) -> bool:
    """Whether the temperature of each half of the pixels, which come tile by tile, makes the other
    half's labels likelier. If not, it describes those tiles rather than the model."""
    halves, gain = list(zip(np.array_split(logits, 2), np.array_split(truth, 2), strict=True)), 0.0
    for fitted, (own, labels) in zip(halves, halves[::-1], strict=True):
        change = log_softmax(own / fit_temperature(*fitted), axis=1) - log_softmax(own, axis=1)
        gain += change[np.arange(len(labels)), labels].sum()
    return gain > 0


def _sample(
    study: Study, groups: Sequence[Sequence[Job]], split: Split
) -> tuple[np.ndarray, np.ndarray] | None:
    from cryobench.experiment.evaluating import sampled_logits
    from cryobench.inference.devices import choose_device

    needed = (pack for jobs in groups for pack in packs(jobs[0].data.manifest, [split]))
    if not all(pack.record(study.store) for pack in needed):
        return None
    device = choose_device(study.settings.device)
    parts = [sampled_logits(study.store, jobs, device, split, 1 / len(groups)) for jobs in groups]
    logits, truth = map(np.concatenate, zip(*parts, strict=True))
    return (logits, truth) if len(truth) > 1 else None
