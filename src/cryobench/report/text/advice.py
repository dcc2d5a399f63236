"""What would help next on a dataset, and the reasons to consider another model."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cryobench.config.protocols import FINETUNE, LR_SEARCH
from cryobench.core.text import count
from cryobench.datasets.manifest import ENOUGH_TO_CHOOSE
from cryobench.evaluation.metrics import METRICS
from cryobench.evaluation.results import Result
from cryobench.experiment.jobs import Job
from cryobench.experiment.selection import merit
from cryobench.exporting.card import export_command, model_folder, options_for
from cryobench.exporting.choosing import models_exported
from cryobench.metrics.intervals import ENOUGH_GROUPS
from cryobench.render.tables import OF_A_SCORE
from cryobench.render.words import duration
from cryobench.report.stats.analysis import Analysis, Cost
from cryobench.report.stats.comparisons import LOCAL, WITHHELD
from cryobench.report.stats.leaderboard import Contender
from cryobench.report.text.field_scores import worst_figure

# In points of validation mIoU, between the largest share of the labels and all of them.
NOTABLE_GAIN = 2.0
# A cheaper model takes at most this share of the arithmetic.
CHEAPER = 2 / 3
# In points of validation mIoU. Noisy seeds widen the first, but never beyond the second.
AS_GOOD, FURTHEST_BEHIND = 2.0, 4.0


class Line(NamedTuple):
    """One line of an answer, the same in fewer words, and a command that acts on it."""

    heading: str
    text: str
    gist: str = ""
    command: str = ""


class Step(NamedTuple):
    """Something to try, the evidence for it, and a `--set` that does it, if there is one."""

    title: str
    reason: str
    change: str = ""


def next_steps(analysis: Analysis, dataset: str) -> list[Step]:
    results = [r for r in analysis.results if r.cell.dataset == dataset and r.jobs]
    if not results:
        return []
    return [
        *_longer(
            analysis, [result for result in results if not result.cell.protocol.fitting.steps]
        ),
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
    jobs = {job.key: job for result in results for job in result.jobs}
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
    for job in result.jobs:
        own = [o.record.history.best.miou for o in done if o.training.part == job.training.part]
        if own.count(job.record.history.best.miou) == 1:
            yield job.training.lr


def _rates(analysis: Analysis, results: Sequence[Result]) -> Iterator[Step]:
    protocols, rates = analysis.study.protocols, analysis.study.settings.lr_search.rates
    searches = (
        result
        for result in results
        if result.cell.protocol.searches_rate and result.jobs[0].training.lr
    )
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
    few = [own for own in contenders if own.best.cell.protocol.few_labels and own.best.jobs]
    most = max((own.best.cell.fraction for own in few), default=1)
    # The best model that had few labels, against itself with all of them.
    if part := next((own for own in few if own.best.cell.fraction == most < 1), None):
        cell = part.best.cell
        wholes = (
            own
            for own in contenders
            if own.best.cell.encoder == cell.encoder and str(cell.protocol.plain) in own.boards
        )
        after = next((analysis.validation_miou(*own.entry.results) for own in wholes), 0)
        if (gain := after - analysis.validation_miou(*part.entry.results)) > NOTABLE_GAIN:
            reasons.append(
                f"going from {100 * most:g} % of them to all gained {gain:.0f} points on "
                f"validation for {cell.called}"
            )
    if manifest.validation_scenes < ENOUGH_TO_CHOOSE:
        reasons.append(f"a sound choice takes {ENOUGH_TO_CHOOSE} validation scenes")
    if analysis.data[dataset].test_places < ENOUGH_GROUPS:
        reasons.append(f"a sound interval takes {ENOUGH_GROUPS} independent places in the test")
    if reasons:
        yield Step("more labels", ", and ".join(reasons))


def disagreement(
    analysis: Analysis, chosen: Contender, rivals: Sequence[Contender]
) -> Iterator[Line]:
    """Of the first metric by which another model is notably better on test."""
    ours, dataset = chosen.best, chosen.best.cell.dataset
    data, sound = analysis.data[dataset], [own.best for own in rivals if not own.best.flagged]
    for metric in METRICS:
        ranks = ((metric.rank(analysis.measures(own), data), own) for own in (ours, *sound))
        ranked = [(demerit, result) for demerit, result in ranks if demerit]
        if not ranked or ranked[0][1] is not ours:
            continue
        least, rival = min(ranked, key=lambda pair: pair[0])
        if not (metric.matters(ranked[0][0], least) and rival.scores and ours.scores):
            continue
        opening = f"mIoU and {metric.title} disagree"
        if rival.scores.miou >= ours.scores.miou:
            opening = f"Validation's mIoU and the test's {metric.title} disagree"
        figures = " against ".join(
            worst_figure(metric, data, analysis.measures(own)) for own in (rival, ours)
        )
        facts = (
            f"{opening}. On test, {rival.cell.model} (mIoU {rival.scores.miou:.1f}) has {figures}."
        )
        options = "--by", metric.option
        yield Line(
            "But",
            f"{facts} If that matters most to you, let validation choose by it. It may then pick "
            "either, or a third:",
            f"{facts} Export with --by {metric.option} to choose by that on validation.",
            export_command(analysis.study, dataset, model_folder(dataset, metric.option), *options),
        )
        return


def entered_masks(analysis: Analysis, chosen: Contender) -> Iterator[Line]:
    """If some score higher: another tool may then serve better than any model."""
    others = analysis.contenders[chosen.best.cell.dataset]
    entered = [(own.entry.mean, own.best.cell.encoder) for own in others if not own.best.jobs]
    score, name = max(((mean, n) for mean, n in entered if mean is not None), default=(0.0, ""))
    if chosen.best.scores and score > chosen.best.scores.miou:
        text = f"The masks entered as {name} score higher on test: {score:.1f}."
        yield Line("Entered", text, text)


def cheaper(analysis: Analysis, chosen: Contender, rivals: Sequence[Contender]) -> Iterator[Line]:
    ours, study = analysis.cost_of(chosen.best.cell), analysis.study
    offers = [
        (share, rival, cost)
        for rival in rivals
        if ours
        and (cost := analysis.cost_of(rival.best.cell))
        and (share := _share_of_cost(cost, ours))
        and _is_as_good(analysis, chosen, rival)
    ]
    # A validation that cannot choose cannot say what is as good either.
    if not offers or chosen.overtaken_by:
        return
    share, rival, cost = min(offers, key=lambda offer: offer[0])
    cell, folds = rival.best.cell, models_exported(study, rival.best)
    behind = analysis.validation_miou(chosen.best) - analysis.validation_miou(rival.best)
    text = (
        f"{rival.name}{OF_A_SCORE * rival.best.flagged}. It is only {behind:.1f} behind on "
        f"validation, needs {100 * share:.2g} % of the arithmetic, and maps {cost.extent} in about "
        f"{duration(folds * (cost.mapping_seconds or 0))}."
    )
    if (gap := analysis.gap_on_test(rival, chosen)) and gap.limit != WITHHELD:
        opening = {
            "behind": "On test, though, it is clearly behind",
            "not apart": "On test the two cannot be told apart",
            "ahead": "On test it is even ahead",
            LOCAL: f"On test, {LOCAL}, it differs by this much",
        }
        text += f" {opening[gap.verdict]}: {gap.in_words(1)}."
    folder = model_folder(cell.dataset, "cheaper")
    command = export_command(study, cell.dataset, folder, *options_for(study, cell))
    yield Line("Cheaper", text, f"Cheaper: {text}", command)


def _is_as_good(analysis: Analysis, chosen: Contender, rival: Contender) -> bool:
    if not merit(rival.best.val_counts)[0] or rival.best.epoch == 0:
        return False
    by_seed = (
        [analysis.validation_miou(result) for result in own.entry.results if result.jobs]
        for own in (chosen, rival)
    )
    noise = sum(statistics.variance(own) / len(own) for own in by_seed if len(own) > 1)
    behind = analysis.validation_miou(chosen.best) - analysis.validation_miou(rival.best)
    return behind <= min(max(AS_GOOD, 2 * math.sqrt(noise)), FURTHEST_BEHIND)


def _share_of_cost(cost: Cost, other: Cost) -> float | None:
    """None unless it is cheaper by the count, and not slower by the clock."""
    if not (cost.per_megapixel and other.per_megapixel):
        return None
    share = cost.per_megapixel * cost.passes / (other.per_megapixel * other.passes)
    is_slower = (cost.mapping_seconds or 0) > (other.mapping_seconds or 0)
    return None if share > CHEAPER or (is_slower and cost.device == other.device) else share
