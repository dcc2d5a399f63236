"""Which of a study's models an export holds. Only validation has a say."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from cryobench.core.errors import DataError, SettingsError, unknown
from cryobench.core.progress import count, log
from cryobench.datasets.patches import is_patched
from cryobench.evaluation.criteria import CRITERIA, Criterion
from cryobench.evaluation.results import Result, result_of
from cryobench.evaluation.scores import validation_measures
from cryobench.experiment.grid import Cell, cells
from cryobench.experiment.jobs import Job, stored_ending
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.scheduler import refit_job
from cryobench.experiment.selection import Choice, merit
from cryobench.experiment.weights import provide_weights


@dataclass(frozen=True)
class Pick:
    """`jobs` are the models that are exported, or before `refitted` those that chose
    their settings. `results` are those of the cell that they are
    from, one for each seed that is used. `by` is what chose it, if not mIoU, and `among` is
    the number of candidates."""

    results: list[Result]
    jobs: list[Job]
    by: Criterion | None = None
    among: int = 1

    @property
    def is_refit(self) -> bool:
        return self.jobs[0].training.part == "all"

    @property
    def is_tested(self) -> bool:
        return all(result.scores for result in self.results)

    @property
    def validated(self) -> list[Job]:
        """Its own models, or for a refit those that chose its settings."""
        return (
            [job for choice in self.choices for job in choice.jobs] if self.is_refit else self.jobs
        )

    @property
    def choices(self) -> list[Choice]:
        return [result.choice for result in self.results if result.choice]


def pick(
    ledger: Ledger,
    dataset: str,
    wanted: dict[str, object],
    ensemble: bool,
    refit: bool,
    by: str = "miou",
) -> Pick:
    """`wanted` has the values that a cell's fields must have, or None."""
    among = _matching(ledger, dataset, wanted)
    criterion = _criterion(ledger, dataset, by)
    standing = partial(_standing, ledger, criterion)
    if refit and not (among := [cell for cell in among if cell.fraction == 1]):
        raise SettingsError("--refit trains on all labels, and these cells use only a share")
    results = [result_of(ledger, cell) for cell in among]
    rivals = defaultdict(list)
    for result in results:
        if result.choice:
            rivals[replace(result.cell, seed=0) if ensemble else result.cell].append(result)
    if not rivals:
        raise SettingsError(
            f"{results[0].cell} has no model: {results[0].reason}. Run `cryobench run` first"
        )
    if lacking := sum(not result.choice for result in results):
        log.warning("%s had no model to choose", count(lacking, "cell"))
    best = max(
        (Pick(own, [], criterion) for own in rivals.values()), key=lambda p: standing(p.choices)
    )
    jobs = [job for choice in best.choices for job in choice.jobs]
    if ensemble and len(best.choices if refit else jobs) == 1:
        folds = "" if refit else ", or set `split.folds`"
        raise SettingsError(
            f"--ensemble: {best.results[0].cell} has one model, and so nothing to average. Add "
            f"seeds to grid.seeds{folds}, and run again"
        )
    if not (ensemble or refit):
        jobs = [max(jobs, key=lambda job: standing([Choice((job,))]))]
    return replace(best, jobs=jobs, among=len(rivals))


def refitted(ledger: Ledger, picked: Pick) -> Pick:
    """With its settings trained on all labels. That is done here, unless the store has it."""
    return replace(picked, jobs=[_refitted(ledger, choice) for choice in picked.choices])


def _criterion(ledger: Ledger, dataset: str, by: str) -> Criterion | None:
    # As it is written in the report, or as its column in results.csv.
    name = re.sub(r"[\s-]+", "_", by.strip().lower()).removesuffix("_m")
    if name == "miou":
        return None
    if name not in CRITERIA:
        raise SettingsError(f"--by: {unknown('measure', by, ['miou', *CRITERIA])}")
    if (data := ledger.data(dataset)) and (lacking := CRITERIA[name].lacking(data)):
        raise SettingsError(f"--by {name} does not suit {dataset}: {lacking}")
    return CRITERIA[name]


def _standing(ledger: Ledger, by: Criterion | None, choices: Sequence[Choice]) -> tuple[float, ...]:
    """Higher is better. mIoU settles a tie."""
    counts = np.sum([choice.val_counts for choice in choices], axis=0)
    is_sound, miou = merit(counts)
    if by is None:
        return is_sound, miou
    jobs = [job for choice in choices for job in choice.jobs]
    records = [validation_measures(ledger.study, job) for job in jobs]
    # One fold's validation may hold nothing to measure, and that fold then comes last.
    demerit = by.demerit(records)
    if demerit is None and len(choices[0].jobs) >= jobs[0].data.manifest.folds:
        raise DataError(
            f"--by {by.name}: the validation labels of {jobs[0].training.dataset} hold nothing "
            f"to measure {by.words} on. Choose others with `split.val`"
        )
    return is_sound, *(-value for value in demerit or [np.inf]), miou


def _matching(ledger: Ledger, dataset: str, wanted: dict[str, object]) -> list[Cell]:
    among = cells(ledger.study, dataset)
    for key, value in wanted.items():
        valid = dict.fromkeys(str(getattr(cell, key)) for cell in among)
        # An encoder with random weights is known by a longer label.
        named = [name for name in valid if str(value) in (name, name.partition(" (random")[0])]
        if value is not None and not named:
            left_out = "".join(f". {exclusion}" for exclusion in ledger.study.exclusions)
            raise SettingsError(f"--{key}: {unknown(key, value, valid)}{left_out}")
        among = [cell for cell in among if value is None or str(getattr(cell, key)) in named]
    return among


def _refitted(ledger: Ledger, choice: Choice) -> Job:
    from cryobench.experiment.fitting import train_job
    from cryobench.inference.devices import choose_device

    store, settings = ledger.study.store, ledger.study.settings
    if (job := refit_job(ledger, choice)) is None:
        raise SettingsError(
            f"--refit: {choice} never improved on validation, so there is no training to repeat"
        )
    if not job.ending:
        if not is_patched(store, job.data.manifest):
            raise DataError("--refit needs the patches. Run `cryobench patch`")
        if job.weights:
            provide_weights(store, job.encoder)
        train_job(store, job, choose_device(settings.device), settings.speed, str(job.training))
        job = replace(job, ending=stored_ending(store, job))
    if not job.is_done:
        raise DataError(f"--refit: {job.training} diverged: {job.record.reason}. Lower train.lr")
    return job
