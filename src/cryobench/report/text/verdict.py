"""How sure it is that the model which validation chose is the one to use."""

from collections.abc import Sequence
from typing import NamedTuple

from cryobench.evaluation.results import Result, unfit_reasons
from cryobench.render.words import listed
from cryobench.report.stats.analysis import Analysis
from cryobench.report.stats.comparisons import Gap
from cryobench.report.stats.leaderboard import Contender

UNFIT, DOUBTFUL, NO_VERDICT = "Not fit for use", "In doubt", "No verdict"
MOST_ENCODERS_NAMED = 2


class Verdict(NamedTuple):
    """A verdict in a word or two, its reason, and the figures behind it."""

    verdict: str
    reason: str
    evidence: str = ""


def validated(analysis: Analysis, result: Result) -> float:
    return analysis.study.scores(result.choice.val_counts).miou if result.choice else float("nan")


def gap_on_test(analysis: Analysis, ours: Contender, theirs: Contender) -> Gap | None:
    """Our mIoU minus theirs, over all seeds, as one of the comparisons with every rival."""
    dataset = ours.best.cell.dataset
    first, second = (analysis.resampled.of_entry(own.entry) for own in (ours, theirs))
    tested = sum(bool(own.best.choice and own.entry.values) for own in analysis.contenders[dataset])
    limit = analysis.resampled.limit(dataset)
    return Gap(first, second, tested - 1, limit) if first and second else None


def verdict_on(analysis: Analysis, chosen: Contender, rivals: Sequence[Contender]) -> Verdict:
    result, has_seeds = chosen.best, len(chosen.entry.results) > 1
    data = analysis.data[result.cell.dataset]
    if unfit_reasons([result]):
        return Verdict(UNFIT, "it is the best on validation, and fails on test")
    if data.has_leak:
        return Verdict(
            NO_VERDICT,
            "the audit found a leak into the test, where a model can score by remembering. Mend "
            "the split and run again",
        )
    if not rivals:
        return Verdict("No rival", "it is the only model that has been trained")

    def evidence(rival: Contender) -> str:
        """Against the rival that the verdict turns on."""
        lead = validated(analysis, result) - validated(analysis, rival.best)
        text = f"Its mIoU minus that of {rival.name} is {lead:+.1f} on validation"
        text += ", between their best seeds" * has_seeds
        if gap := gap_on_test(analysis, chosen, rival):
            text += f". On test{', over all seeds,' * has_seeds} it is {gap.in_words(1)}"
        return f"{text}."

    second = rivals[0]
    gaps = [(rival, gap) for rival in rivals if (gap := gap_on_test(analysis, chosen, rival))]
    if not gaps or gaps[0][0] is not second:
        return Verdict("Not known", "it or the next best lacks a test score", evidence(second))
    if data.few_places:
        higher = [rival for rival, gap in gaps if gap.difference.value < 0]
        there = f"it scores below {_named(higher)}" if higher else "no other model scores higher"
        reason = f"{data.few_places}. There, {there}"
        return Verdict("For these places only", reason, evidence([*higher, second][0]))
    if better := [rival for rival, gap in gaps if gap.verdict == "behind"]:
        return Verdict(DOUBTFUL, f"the test clearly favours {_named(better)}", evidence(better[0]))
    if close := [rival for rival, gap in gaps if not gap.told_apart]:
        reason = f"the test cannot tell it apart from {_named(close)}"
        return Verdict("A close call", reason, evidence(close[0]))
    own = (r for r in analysis.results if r.cell.dataset == result.cell.dataset)
    others = "model that has a score" if any(r.status != "done" for r in own) else "trained model"
    but = "" if has_seeds else ", though with one seed"
    reason = f"it beats every other {others} beyond chance{but}"
    return Verdict("A clear lead", reason, evidence(second))


def _named(rivals: Sequence[Contender]) -> str:
    """The first few encoders, each with its protocols."""
    boards: dict[str, list[str]] = {}
    for rival in rivals:
        boards.setdefault(rival.best.cell.encoder, []).append(rival.boards[0])
    first = list(boards.items())[:MOST_ENCODERS_NAMED]
    rest = len(rivals) - sum(len(own) for _, own in first)
    named = [f"{encoder} under {listed(own)}" for encoder, own in first]
    return "; ".join(named + [f"and {rest} more"] * bool(rest))
