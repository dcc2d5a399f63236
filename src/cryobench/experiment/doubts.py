"""Reasons to distrust a cell's score. They are shown with it, and do not change its status."""

from collections.abc import Iterable, Iterator

from cryobench.experiment.grid import Cell
from cryobench.experiment.jobs import Job
from cryobench.experiment.selection import Choice
from cryobench.experiment.study import NOT_FROZEN, Study


def training_doubts(
    study: Study, cell: Cell, choice: Choice, candidates: Iterable[Job | None]
) -> Iterator[str]:
    for job in candidates:
        if job and job.ending and not job.is_done:
            rate, ending = job.training.lr, job.record
            yield f"{_where(job)}lr {rate:g} {ending.status} and was left out: {ending.reason}"
    for job in choice.jobs:
        if job.record.history.best.epoch == 0:
            inherited = job.spec.model.inherits == "encoder and head"
            first = "the model that it started from" if inherited else "the untrained model"
            yield f"{_where(job)}training never improved on validation, so this is {first}"
    chosen = choice.jobs[0]
    setup = study.setups[cell.dataset, cell.encoder]
    if setup.is_bare_function and cell.protocol.trained != "all":
        yield NOT_FROZEN
    if setup.awaits_resolution and not chosen.data.pixel_metres:
        yield "the pixel size is not known, so the encoder kept its default resolution"
    if chosen.weights and (ancestor := chosen.weights.ancestor):
        source = chosen.weights.source
        same_data = all(job.data.version == ancestor.data_version for job in choice.jobs)
        if same_data and chosen.training.fraction < 1:
            yield f"it starts from {source}, which has seen more of these labels than this share"
        elif not same_data and ancestor.dataset == chosen.training.dataset:
            yield (
                f"it starts from {source}, which was trained on another version or split of "
                f"{ancestor.dataset}, and may have seen these test scenes"
            )


def _where(job: Job) -> str:
    part = job.training.part
    return f"in fold {part + 1}, " if isinstance(part, int) else ""
