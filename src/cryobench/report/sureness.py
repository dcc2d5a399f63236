"""How sure it is that the model which validation chose is the one to use."""

from collections.abc import Sequence
from typing import NamedTuple

from cryobench.core.progress import count
from cryobench.experiment.fitness import unfit_reasons
from cryobench.experiment.results import Result
from cryobench.metrics.groups import holm
from cryobench.metrics.intervals import ALPHA, FEWEST_SCENES, Interval, interval
from cryobench.render.words import listed, with_interval
from cryobench.report.analysis import Analysis
from cryobench.report.contenders import Contender

UNFIT, DOUBTFUL = "Not fit for use", "In doubt"
MOST_ENCODERS_NAMED = 2


class Sureness(NamedTuple):
    """A verdict in a word or two, its reason, and the figures behind it."""

    verdict: str
    reason: str
    evidence: str = ""


def validated(analysis: Analysis, result: Result) -> float:
    return analysis.study.scores(result.choice.val_counts).miou if result.choice else float("nan")


def gap_on_test(analysis: Analysis, ours: Contender, theirs: Contender) -> Interval | None:
    """Our mIoU minus theirs, over all seeds."""
    first, second = (analysis.resampled.of_entry(own.entry) for own in (ours, theirs))
    return interval(first, second) if first and second else None


def sureness(analysis: Analysis, chosen: Contender, rivals: Sequence[Contender]) -> Sureness:
    result = chosen.best
    if unfit_reasons([result]):
        return Sureness(UNFIT, "it is the best on validation, and fails on test")
    if not rivals:
        return Sureness("No rival", "it is the only model that has been trained")
    has_seeds, second = len(chosen.entry.results) > 1, rivals[0]
    lead = validated(analysis, result) - validated(analysis, second.best)
    evidence = f"Its mIoU minus that of {second.name} is {lead:+.1f} on validation"
    evidence += ", between their best seeds" * has_seeds
    gaps = [(rival, gap) for rival in rivals if (gap := gap_on_test(analysis, chosen, rival))]
    if not gaps or gaps[0][0] is not second:
        return Sureness("Not known", "it or the next best lacks a test score", f"{evidence}.")
    first = gaps[0][1]
    evidence += f", and {with_interval(first, '+.1f')} on test{', over all seeds' * has_seeds}."
    if first.low is None:
        reason = f"it takes {FEWEST_SCENES} test scenes to rule out chance"
        return Sureness("Not known", reason, evidence)

    are_apart = [p < ALPHA for p in holm([1 if gap.p is None else gap.p for _, gap in gaps])]
    judged = list(zip(gaps, are_apart, strict=True))
    if better := [rival for (rival, gap), is_apart in judged if is_apart and gap.value < 0]:
        return Sureness(DOUBTFUL, f"the test clearly favours {_named(better)}", evidence)
    if close := [rival for (rival, _), is_apart in judged if not is_apart]:
        allowing = f"allowing for {count(len(gaps), 'comparison')}, " * (len(gaps) > 1)
        reason = f"{allowing}the test cannot tell it apart from {_named(close)}"
        return Sureness("A close call", reason, evidence)
    own = (r for r in analysis.results if r.cell.dataset == result.cell.dataset)
    others = "model that has a score" if any(r.status != "done" for r in own) else "trained model"
    but = "" if has_seeds else ", though with one seed"
    return Sureness("A clear lead", f"it beats every other {others} beyond chance{but}", evidence)


def _named(rivals: Sequence[Contender]) -> str:
    """The first few encoders, each with its protocols."""
    boards: dict[str, list[str]] = {}
    for rival in rivals:
        boards.setdefault(rival.best.cell.encoder, []).append(rival.boards[0])
    first = list(boards.items())[:MOST_ENCODERS_NAMED]
    rest = len(rivals) - sum(len(own) for _, own in first)
    named = [f"{encoder} under {listed(own)}" for encoder, own in first]
    return "; ".join(named + [f"and {rest} more"] * bool(rest))
