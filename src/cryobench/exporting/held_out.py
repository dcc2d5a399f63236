"""What an exported model may claim: its scores and calibration, on labels that it never met."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import optimize, special

from cryobench.core.progress import log
from cryobench.core.text import count
from cryobench.datasets.declaration import Split
from cryobench.datasets.patches import is_patched, packs
from cryobench.evaluation.measuring import Scorer
from cryobench.evaluation.metrics import AREA_BIAS, MeasureId
from cryobench.experiment.evaluations import SceneCounts
from cryobench.experiment.jobs import Job
from cryobench.experiment.study import Study
from cryobench.exporting import points
from cryobench.exporting.choosing import Pick
from cryobench.inference.exports import AreaBias, Calibration
from cryobench.metrics.confusion import accuracy

CONFIDENCE_BINS = 15
# With no error on validation, the best temperature would be zero.
COLDEST, HOTTEST = 0.25, 20.0


class HeldOut:
    """What is known of a pick's models from labels that they were kept from."""

    def __init__(self, study: Study, pick: Pick) -> None:
        self._study, self._pick, self._whole = study, pick, pick.jobs[0].data.whole.manifest
        self._own = _own_test(study, pick) if pick.is_tested else None

    @property
    def scores(self) -> dict[str, Any]:
        """Keys that start with `test_` are its own. `quoted_miou` is that of other models, and
        `quoted_from` says which."""
        study, pick, manifest = self._study, self._pick, self._whole
        if (first := pick.results[0]).is_at_points:
            score = points.score_in_words(first)
            told = {"at_points": f"{score} {points.NO_SAMPLE}", "how": points.how_held_out(first)}
            held = first.at_points
            return told | ({} if held is None else {"held_out_accuracy": accuracy(held)})
        counts = [job.record.history.best.counts for job in pick.validated]
        found: dict[str, Any] = {"val_miou": study.scores(np.sum(counts, axis=0)).miou}
        if self._own is not None:
            own = study.scores(self._own.counts.sum(axis=0))
            iou = zip(manifest.classes, own.iou.tolist(), own.counted, strict=True)
            found |= {
                "test_miou": own.miou,
                "test_iou": {name: value for name, value, is_counted in iou if is_counted},
                "test_scenes": len(self._own),
                "tested_on": manifest.in_words(len(self._own)),
            }
        if pick.is_tested and (manifest.folds or pick.is_refit or len(pick.jobs) > 1):
            mious = [result.scores.miou for result in pick.results if result.scores]
            found |= {"quoted_miou": statistics.fmean(mious), "quoted_from": self._whose()}
        return found

    @property
    def area_bias(self) -> AreaBias | None:
        """Its own if it has a test. Otherwise that of the models that it stands for."""
        if not self._pick.is_tested:
            return None
        others = [result.evaluation.scenes for result in self._pick.results if result.evaluation]
        tests = [self._own] if self._own is not None else others
        data, names, manifest = self._pick.jobs[0].data.whole, tests[0].names, self._whole
        # It stands for all its seeds at once, so their variance is no part of its interval.
        mean, scorer = SceneCounts(names, np.mean([t.counts for t in tests], axis=0)), Scorer(data)
        measures = scorer.measures([scorer.sums(mean)])
        wanted = [name for name in manifest.classes if name in data.classes_of_interest]
        found = {name: measures[MeasureId(AREA_BIAS.name, name)] for name in wanted}
        whose = "the model before its refit" if self._pick.is_refit else "its members"
        whose = "the folds' models" if manifest.folds else whose
        scenes, places = manifest.in_words(len(names)), len(set(data.groups_of(names)))
        if places < len(names) and manifest.scenes_known and len(manifest.sources) > 1:
            scenes += f" of {count(places, 'place')}"
        scenes += " (with a leak between splits)" * data.has_leak
        return AreaBias(
            classes={
                name: (bias.value, None, None) if data.has_leak else bias[:3]
                for name, bias in found.items()
                if bias
            },
            background=tuple(name for name in manifest.classes if name not in found),
            measured_on=scenes if self._own is not None else f"{scenes}, with {whose}",
        )

    def _whose(self) -> str:
        manifest, results = self._whole, self._pick.results
        scenes = manifest.in_words(len({tile.scene for tile in manifest.split("test")}))
        seeds = ", ".join(str(result.cell.seed) for result in results)
        of_seeds = f"the mean of seeds {seeds}" if len(results) > 1 else f"seed {seeds}"
        if manifest.folds:
            return (
                f"the models of the {manifest.folds} folds ({of_seeds}), each tested alone on "
                f"labels that it never met, over all {scenes}"
            )
        return (
            f"the single model ({of_seeds}) that learnt from the training split, tested on {scenes}"
        )


def _own_test(study: Study, pick: Pick) -> SceneCounts | None:
    from cryobench.evaluation.running import device_for, ensemble_scenes

    manifest, evaluation = pick.jobs[0].data.manifest, pick.results[0].evaluation
    if pick.is_refit or not evaluation or len({job.training.part for job in pick.jobs}) > 1:
        return None
    if len(pick.jobs) == 1:
        return evaluation.scenes
    if not is_patched(study.store, manifest, ["test"]):
        log.warning("to test the ensemble, run `cryobench patch` and export again")
        return None
    return ensemble_scenes(study.store, pick.jobs, device_for(study, pick.jobs[0]))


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


def fit_temperature(logits: np.ndarray, truth: np.ndarray) -> float:
    """The divisor of the logits, as (pixels, classes), that makes the labels likeliest."""
    true = logits[np.arange(len(truth)), truth]

    def loss(inverse: float) -> float:
        return float(np.mean(special.logsumexp(inverse * logits, axis=1) - inverse * true))

    bounds = 1 / HOTTEST, 1 / COLDEST
    found = optimize.minimize_scalar(loss, bounds=bounds, options={"xatol": 1e-4})
    return float(f"{1 / found.x:.3g}")


def calibration_error(logits: np.ndarray, truth: np.ndarray, temperature: float = 1.0) -> float:
    """The mean gap between confidence and accuracy, in percentage points, over bins of equal
    width in the confidence of the likeliest class."""
    confidence = special.softmax(logits / temperature, axis=1).max(axis=1)
    bins = np.minimum((confidence * CONFIDENCE_BINS).astype(int), CONFIDENCE_BINS - 1)
    gaps = np.bincount(bins, confidence - (logits.argmax(axis=1) == truth))
    return float(100 * np.abs(gaps).sum() / len(truth))


def carries_over(logits: np.ndarray, truth: np.ndarray) -> bool:
    """Whether the temperature of each half of the pixels, which come tile by tile, makes the other
    half's labels likelier. If not, it describes those tiles rather than the model."""
    halves, gain = list(zip(np.array_split(logits, 2), np.array_split(truth, 2), strict=True)), 0.0
    for fitted, (own, labels) in zip(halves, halves[::-1], strict=True):
        scaled = own / fit_temperature(*fitted)
        change = special.log_softmax(scaled, axis=1) - special.log_softmax(own, axis=1)
        gain += change[np.arange(len(labels)), labels].sum()
    return gain > 0


def _sample(
    study: Study, groups: Sequence[Sequence[Job]], split: Split
) -> tuple[np.ndarray, np.ndarray] | None:
    from cryobench.evaluation.running import sampled_logits

    needed = (pack for jobs in groups for pack in packs(jobs[0].data.manifest, [split]))
    if not all(pack.record(study.store) for pack in needed):
        return None
    parts = [sampled_logits(study, jobs, split, 1 / len(groups)) for jobs in groups]
    logits, truth = map(np.concatenate, zip(*parts, strict=True))
    return (logits, truth) if len(truth) > 1 else None
