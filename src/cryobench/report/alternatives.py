"""Reasons to consider another model than the one that validation chose."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cryobench.experiment.criteria import AREA_BIAS, FRONT_ERROR, LAKES_FOUND
from cryobench.experiment.selection import merit
from cryobench.mapping.commands import export_command, model_folder, options_for
from cryobench.render.words import duration
from cryobench.report.analysis import Analysis
from cryobench.report.comparisons import LOCAL, WITHHELD
from cryobench.report.contenders import Contender
from cryobench.report.efficiency import Cost, cost_of
from cryobench.report.field_words import figure_for
from cryobench.report.glaciology import Glaciology
from cryobench.report.sureness import gap_on_test, validated

# A cheaper model takes at most this share of the arithmetic.
CHEAPER = 2 / 3
# In points of validation mIoU. Noisy seeds widen the first, but never beyond the second.
AS_GOOD, FURTHEST_BEHIND = 2.0, 4.0


@dataclass(frozen=True)
class Remark:
    """One line of an answer, the same in fewer words, and a command that acts on it."""

    heading: str
    text: str
    gist: str = ""
    command: str = ""


def disagreement(
    analysis: Analysis, glaciology: Glaciology, chosen: Contender, rivals: Sequence[Contender]
) -> Iterator[Remark]:
    """Of the first glaciological measure by which another model is notably better on test."""
    ours, dataset = chosen.best, chosen.best.cell.dataset
    data, sound = analysis.data[dataset], [own.best for own in rivals if not own.best.cautions]
    for criterion in (FRONT_ERROR, LAKES_FOUND, AREA_BIAS):
        ranked = [
            (demerit, result)
            for result in (ours, *sound)
            if (found := glaciology.measured(result)) and (demerit := criterion.demerit(found))
        ]
        if not ranked or ranked[0][1] is not ours:
            continue
        least, rival = min(ranked, key=lambda pair: pair[0])
        if not (criterion.matters(ranked[0][0], least) and rival.scores and ours.scores):
            continue
        opening = f"mIoU and {criterion.words} disagree"
        if rival.scores.miou >= ours.scores.miou:
            opening = f"Validation's mIoU and the test's {criterion.words} disagree"
        figures = " against ".join(
            figure_for(criterion, data, glaciology.of(r)) for r in (rival, ours)
        )
        facts = (
            f"{opening}. On test, {rival.cell.model} has {figures}, with an mIoU of "
            f"{rival.scores.miou:.1f}."
        )
        options = ["--by", criterion.name] + ["--ensemble"] * bool(data.manifest.folds)
        yield Remark(
            "But",
            f"{facts} If that matters most to you, let validation choose by it. It may then pick "
            "either, or a third:",
            f"{facts} Export with --by {criterion.name} to choose by that on validation.",
            export_command(
                analysis.study, dataset, model_folder(dataset, criterion.name), *options
            ),
        )
        return


def entered_masks(analysis: Analysis, chosen: Contender) -> Iterator[Remark]:
    """If some score higher: another tool may then serve better than any model."""
    others = analysis.contenders[chosen.best.cell.dataset]
    entered = [(own.entry.mean, own.name) for own in others if not own.best.choice]
    score, name = max(((mean, n) for mean, n in entered if mean is not None), default=(0.0, ""))
    if chosen.best.scores and score > chosen.best.scores.miou:
        text = f"The masks entered as {name} score higher on test: {score:.1f}."
        yield Remark("Entered", text, text)


def cheaper(
    analysis: Analysis, costs: list[Cost], chosen: Contender, rivals: Sequence[Contender]
) -> Iterator[Remark]:
    ours, study = cost_of(costs, chosen.best.cell), analysis.study
    offers = [
        (share, rival, cost)
        for rival in rivals
        if ours
        and (cost := cost_of(costs, rival.best.cell))
        and (share := _share_of_cost(cost, ours))
        and _is_as_good(analysis, chosen, rival)
    ]
    if not offers:
        return
    share, rival, cost = min(offers, key=lambda offer: offer[0])
    cell, folds = rival.best.cell, analysis.data[cost.dataset].manifest.folds or 1
    behind = validated(analysis, chosen.best) - validated(analysis, rival.best)
    text = (
        f"{rival.name}{'†' * bool(rival.best.cautions)} is only {behind:.1f} behind on validation, "
        f"needs {100 * share:.2g} % of the arithmetic, and maps {cost.extent} in about "
        f"{duration(folds * (cost.mapping_seconds or 0))}."
    )
    if (gap := gap_on_test(analysis, rival, chosen)) and gap.limit != WITHHELD:
        opening = {
            "behind": "On test, though, it is clearly behind",
            "not apart": "On test the two cannot be told apart",
            "ahead": "On test it is even ahead",
            LOCAL: f"On test, {LOCAL}, it differs by this much",
        }
        text += f" {opening[gap.verdict]}: {gap.in_words(1)}."
    folder = model_folder(cell.dataset, "cheaper")
    command = export_command(study, cell.dataset, folder, *options_for(study, cell))
    yield Remark("Cheaper", text, f"Cheaper: {text}", command)


def _is_as_good(analysis: Analysis, chosen: Contender, rival: Contender) -> bool:
    choice = rival.best.choice
    if not (choice and merit(choice.val_counts)[0]) or choice.epoch == 0:
        return False
    by_seed = (
        [validated(analysis, result) for result in own.entry.results if result.choice]
        for own in (chosen, rival)
    )
    noise = sum(statistics.variance(own) / len(own) for own in by_seed if len(own) > 1)
    behind = validated(analysis, chosen.best) - validated(analysis, rival.best)
    return behind <= min(max(AS_GOOD, 2 * math.sqrt(noise)), FURTHEST_BEHIND)


def _share_of_cost(cost: Cost, other: Cost) -> float | None:
    """None unless it is cheaper by the count, and not slower by the clock."""
    if not (cost.per_megapixel and other.per_megapixel):
        return None
    share = cost.per_megapixel * cost.passes / (other.per_megapixel * other.passes)
    is_slower = (cost.mapping_seconds or 0) > (other.mapping_seconds or 0)
    return None if share > CHEAPER or (is_slower and cost.device == other.device) else share
