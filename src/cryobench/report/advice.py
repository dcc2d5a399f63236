"""What would help next on one dataset, from its training and validation alone."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cryobench.config.protocols import FINETUNE, LR_SEARCH
from cryobench.core.progress import count
from cryobench.datasets.manifest import ENOUGH_TO_CHOOSE
from cryobench.experiment.jobs import Job
from cryobench.experiment.results import Result
from cryobench.metrics.intervals import ENOUGH_GROUPS
from cryobench.report.analysis import Analysis
from cryobench.report.standings import validation_miou

# In points of validation mIoU, between the largest share of the labels and all of them.
NOTABLE_GAIN = 2.0


class Step(NamedTuple):
    """Something to try, the evidence for it, and a `--set` that does it, if there is one."""

    title: str
    reason: str
    change: str = ""


def next_steps(analysis: Analysis, dataset: str) -> list[Step]:
    results = [r for r in analysis.results if r.cell.dataset == dataset and r.choice]
    if not results:
        return []
    return [
        *_longer(analysis, [result for result in results if not result.cell.protocol.probes]),
        *_rates(analysis, results),
        *_seeds(analysis),
        *_labels(analysis, dataset),
    ]


def _was_still_gaining(job: Job) -> bool:
    history = job.record.history
    # With none on the way, the last is the best whenever anything was learnt.
    return len(history.validations) > 2 and history.best is history.validations[-1]


def _longer(analysis: Analysis, results: Sequence[Result]) -> Iterator[Step]:
    # Protocols may share a training.
    jobs = {job.key: job for result in results if result.choice for job in result.choice.jobs}
    gaining = {key: job for key, job in jobs.items() if _was_still_gaining(job)}
    best = analysis.contenders[results[0].cell.dataset][0].best.chosen if results else None
    if gaining and (2 * len(gaining) >= len(jobs) or (best and best.key in gaining)):
        # A recipe that adapts may have set the length in steps.
        decisions = (own for job in gaining.values() for own in job.decisions)
        decided = [own.value for own in decisions if own.setting == "train.steps" and own.value]
        train = analysis.study.settings.train
        steps, epochs = max(decided, default=train.steps), train.epochs
        yield Step(
            "longer training",
            f"the last epoch (a round of training) was the best in {len(gaining):,} of "
            f"{count(len(jobs), 'training')}",
            f"train.steps={2 * steps}" if steps else f"train.epochs={2 * epochs}",
        )


def _winning_rates(result: Result) -> Iterator[float]:
    """Of each fold. A tie, as between models that learnt nothing, has no winner."""
    done = [job for job in result.candidates.values() if job and job.is_done]
    for job in result.choice.jobs if result.choice else ():
        own = [o.record.history.best.miou for o in done if o.training.part == job.training.part]
        if own.count(job.record.history.best.miou) == 1:
            yield job.training.lr


def _rates(analysis: Analysis, results: Sequence[Result]) -> Iterator[Step]:
    protocols, rates = analysis.study.protocols, analysis.study.settings.lr_search.rates
    searches = (result for result in results if result.cell.protocol.searches_rate)
    winners = [rate for result in searches for rate in _winning_rates(result)]
    for end, rate, further in (("highest", max(rates), 3), ("lowest", min(rates), 1 / 3)):
        if len(rates) > 1 and 2 * (wins := winners.count(rate)) > len(winners):
            often = "every time" if wins == len(winners) else f"{wins} times of {len(winners)}"
            wider = ",".join(f"{one:g}" for one in (*rates, float(f"{rate * further:.1g}")))
            yield Step(
                "a wider search",
                f"the {end} learning rate, {rate:g}, won {often}",
                f"lr_search.rates=[{wider}]",
            )
    is_pretrained = any(job.weights for result in results if (job := result.chosen))
    if is_pretrained and not any(protocol.trained == "all" for protocol in protocols):
        wanted = FINETUNE if analysis.study.settings.recipe_in_force.adapts else LR_SEARCH
        yield Step(
            "fine-tuning",
            "no pretrained encoder was trained in full",
            f"grid.protocols=[{','.join(map(str, (*protocols, wanted)))}]",
        )


def _seeds(analysis: Analysis) -> Iterator[Step]:
    if len(seeds := analysis.study.settings.grid.seeds) < 3:
        more = [*seeds, *(seed for seed in range(3) if seed not in seeds)][:3]
        yield Step(
            "more seeds",
            "three would show how much of a gap is the luck of one training",
            f"grid.seeds=[{','.join(map(str, more))}]",
        )


def _labels(analysis: Analysis, dataset: str) -> Iterator[Step]:
    manifest, reasons = analysis.data[dataset].manifest, []
    contenders = analysis.contenders[dataset]
    few = [own for own in contenders if own.best.cell.protocol.few_labels and own.best.choice]
    most = max((own.best.cell.fraction for own in few), default=1)
    # The best model that had few labels, against itself with all of them.
    if part := next((own for own in few if own.best.cell.fraction == most < 1), None):
        cell = part.best.cell
        wholes = (
            own
            for own in contenders
            if own.best.cell.encoder == cell.encoder and str(cell.protocol.plain) in own.boards
        )
        after = next((validation_miou(analysis, own) for own in wholes), None)
        if after and (gain := after - (validation_miou(analysis, part) or 0)) > NOTABLE_GAIN:
            reasons.append(
                f"going from {100 * most:g} % of them to all gained {cell.encoder} {gain:.0f} "
                "points on validation"
            )
    if manifest.validation_scenes < ENOUGH_TO_CHOOSE:
        reasons.append(f"a sound choice takes {ENOUGH_TO_CHOOSE} validation scenes")
    if analysis.data[dataset].test_places < ENOUGH_GROUPS:
        reasons.append(f"a sound interval takes {ENOUGH_GROUPS} independent places in the test")
    if reasons:
        yield Step("more labels", ", and ".join(reasons))
