"""Which of a study's models an export holds. Only validation has a say."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from cryobench.core.errors import DataError, SettingsError, unknown
from cryobench.core.progress import log
from cryobench.core.text import count
from cryobench.datasets.patches import is_patched
from cryobench.evaluation.measuring import on_validation
from cryobench.evaluation.metrics import METRICS, Metric
from cryobench.evaluation.results import Result, result_of
from cryobench.experiment.earlier import is_kept
from cryobench.experiment.grid import Cell, cells
from cryobench.experiment.jobs import Job, stored_record
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.selection import default_model, merit
from cryobench.experiment.study import Study
from cryobench.experiment.weights import provide_weights


@dataclass(frozen=True)
class Pick:
    """The models that are exported, or before `refitted` those that chose their settings.

    `results` are those of their cell, one for each seed that is used. `by` is what chose it, if
    not mIoU, and `among` is the number of candidates. One that `is_default` was kept although
    another is ahead on a thin validation.
    """

    results: list[Result]
    jobs: list[Job]
    by: Metric | None
    among: int
    is_default: bool = False

    @property
    def chosen_by(self) -> str | None:
        """In words, unless it is the best mIoU on validation."""
        if self.results[0].is_cross_validated:
            return "default, since it suits few labels"
        if self.is_default:
            return "default, since validation has too few places to choose by"
        return f"{self.by.title} on validation" if self.by else None

    @property
    def is_refit(self) -> bool:
        return self.jobs[0].training.part == "all"

    @property
    def is_tested(self) -> bool:
        return all(result.scores for result in self.results)

    @property
    def lacks_labels(self) -> bool:
        """Its models held out corrections, or chosen labels that take only seconds to learn."""
        return any(
            tile.corrections or (job.spec.data.is_chosen and job.training.fitting.cross_validates)
            for job in self.jobs
            if job.training.fraction == 1
            for tile in (*job.data.manifest.split("val"), *job.data.manifest.split("test"))
        )

    @property
    def validated(self) -> list[Job]:
        """Its own models, or for a refit those that chose its settings."""
        return [job for own in self.results for job in own.jobs] if self.is_refit else self.jobs


def pick(
    ledger: Ledger,
    dataset: str,
    wanted: dict[str, object],
    ensemble: bool,
    refit: bool,
    by: str = "miou",
) -> Pick:
    """`wanted` has the values that a cell's fields must have, or None."""
    study, recipe = ledger.study, ledger.study.settings.recipe_in_force
    among, is_narrowed = (
        _matching(ledger, dataset, wanted),
        any(v is not None for v in wanted.values()),
    )
    metric = _metric(ledger, dataset, by)
    standing = partial(_standing, ledger, metric)
    if refit and not (among := [cell for cell in among if cell.fraction == 1]):
        raise SettingsError("--refit trains on all labels, and these models use only a share")
    results = [result_of(ledger, cell) for cell in among]
    rivals = defaultdict(list)
    for result in results:
        if result.jobs:
            rivals[replace(result.cell, seed=0) if ensemble else result.cell].append(result)
    if not rivals:
        raise SettingsError(
            f"{results[0].cell} has no model: {results[0].reason}. Run `cryobench run` first"
        )
    if lacking := sum(not result.jobs for result in results):
        log.warning("the choice leaves out %s that did not train", count(lacking, "model"))
    default = (
        None if metric else default_model(study, {r.cell: r.jobs[0] for r in results if r.jobs})
    )
    found = {cell: standing([own.jobs for own in seeds]) for cell, seeds in rivals.items()}

    def with_head_start(cell: Cell) -> tuple[float, ...]:
        is_default = default is not None and replace(cell, seed=default.seed) == default
        return *found[cell][:-1], found[cell][-1] + recipe.head_start * is_default

    best = rivals[chosen := max(found, key=with_head_start)]
    jobs = [job for result in best for job in result.jobs]
    if ensemble and len(best if refit else jobs) == 1:
        folds = "" if refit else ", or set `split.folds`"
        raise SettingsError(
            f"--ensemble: {best[0].cell} has one model, and so nothing to average. Add "
            f"seeds to grid.seeds{folds}, and run again"
        )
    if is_narrowed and not metric and recipe.head_start:
        # The report's command names the model that it recommends.
        free = pick(ledger, dataset, {}, ensemble=False, refit=False)
        if free.is_default and free.results[0].cell in (result.cell for result in best):
            return Pick(best, jobs, metric, free.among, is_default=True)
    return Pick(best, jobs, metric, len(rivals), found[chosen] < max(found.values()))


def models_exported(study: Study, result: Result) -> int:
    """By default. One fold's model has met only some labels, so all are averaged. A recipe that is
    after a good map repeats their training on all labels instead, which gives one quick model."""
    first, adapts = result.jobs[0], study.settings.recipe_in_force.adapts
    return 1 if adapts and first.training.fraction == 1 and not is_kept(first) else len(result.jobs)


def refitted(ledger: Ledger, picked: Pick) -> Pick:
    """With its settings trained on all labels. That is done here, unless the store has it."""
    return replace(picked, jobs=[_refitted(ledger, result) for result in picked.results])


def _metric(ledger: Ledger, dataset: str, by: str) -> Metric | None:
    """None for mIoU. A metric goes by its option, or by its name in measures.csv."""
    name = re.sub(r"[\s-]+", "_", by.strip().lower())
    if name == "miou":
        return None
    if (data := ledger.data(dataset)) and data.has_chosen_labels:
        raise SettingsError(f"--by {by} does not suit {dataset}: its labels are chosen points")
    options = {m.option: m for m in METRICS if not m.is_auxiliary}
    for option, metric in options.items():
        if name in (option.lower(), metric.name.lower()):
            if (data := ledger.data(dataset)) and (lacking := metric.why_not(data)):
                raise SettingsError(f"--by {option} does not suit {dataset}: {lacking}")
            return metric
    raise SettingsError(f"--by: {unknown('measure', by, ['miou', *options])}")


def _standing(
    ledger: Ledger, by: Metric | None, seeds: Sequence[Sequence[Job]]
) -> tuple[float, ...]:
    """Of a model, from each seed's jobs. Higher is better, and mIoU settles a tie."""
    counts = np.sum([job.record.history.best.counts for jobs in seeds for job in jobs], axis=0)
    is_sound, miou = merit(counts)
    if by is None:
        return is_sound, miou
    data = seeds[0][0].data
    demerit = by.rank(on_validation(ledger.study, by, seeds), data)
    if demerit is None:
        raise DataError(
            f"--by {by.option}: the validation labels of {data.dataset.name} hold "
            f"nothing to measure {by.title} on. Choose others with `split.val`"
        )
    return is_sound, *(-value for value in demerit), miou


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


def _refitted(ledger: Ledger, result: Result) -> Job:
    from cryobench.evaluation.running import device_for
    from cryobench.experiment.fitting import train_job

    store, settings = ledger.study.store, ledger.study.settings
    if result.is_cross_validated:
        return result.jobs[0]
    if (job := ledger.refit(result.jobs)) is None:
        raise SettingsError(
            f"{result.title} never improved on validation, so there is no training to repeat on "
            "all labels"
        )
    if not job.stored_record:
        rather = ". --ensemble averages the folds instead" * (len(result.jobs) > 1)
        if not is_patched(store, job.data.manifest):
            raise DataError(f"a refit needs the patches. Run `cryobench patch`{rather}")
        log.info("training %s%s", job.training, rather)
        if job.weights:
            provide_weights(store, job.encoder)
        train_job(store, job, device_for(ledger.study, job), settings.speed, str(job.training))
        job = replace(job, stored_record=stored_record(store, job))
    if not job.is_done:
        raise DataError(f"{job.training} diverged: {job.record.reason}. Lower train.lr")
    return job
