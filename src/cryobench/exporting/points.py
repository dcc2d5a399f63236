"""What may be said of a model whose labels are chosen points: how many held-out ones it gets right,
and whether more would help."""

import numpy as np

from cryobench.evaluation.results import Result
from cryobench.metrics.confusion import accuracy
from cryobench.metrics.intervals import wilson
from cryobench.render.words import listed

NO_SAMPLE = (
    "Chosen labels are no sample of the ground, so they give no mIoU and no area bias, and the map "
    "may be much worse than this. For an area, run `cryobench sample` and `cryobench assess`."
)
# With fewer held-out labels, a trend is one or two of them.
FEWEST_FOR_A_TREND = 20
# Of the held-out labels, in number and in per cent.
LEAST_GAIN, LEAST_GAIN_PERCENT = 2, 1
FEW_ERRORS_PERCENT = 2


def score_in_words(result: Result) -> str:
    """Such as "Right at 71 of 80 held-out labels, or 89 % (80 to 94): land 37 of 40, ..."."""
    if (counts := result.at_points) is None or not result.data:
        if result.status != "done":
            return f"It has no score: {result.reason}."
        return "It has no score: label each class in two or more parts of the ground."
    names, totals = result.data.manifest.classes, counts.sum(axis=1)
    share, unit = f"{accuracy(counts):.0f} %", "pixels"
    # The pixels of a line or polygon are far from independent, and would make it too narrow.
    if result.is_cross_validated:
        low, high = wilson(accuracy(counts) / 100, counts.sum())
        share, unit = f"{share} ({low:.0f} to {high:.0f})", "labels"
    each = [
        f"{name} {right:,.0f} of {total:,.0f}" if total else f"{name} not scored"
        for name, right, total in zip(names, counts.diagonal(), totals, strict=True)
    ]
    right = f"Right at {np.trace(counts):,.0f} of {counts.sum():,.0f} held-out {unit}"
    return f"{right}, or {share}: {listed(each)}."


def how_held_out(result: Result) -> str:
    if result.is_cross_validated:
        return (
            "The model learnt from all labels. For the score, each place's labels were mapped by a "
            "model that had met none there. A point, line or polygon counts once. Corrections are "
            "learnt from and not scored, and nor is a class that lies in one place only."
        )
    return "The score is from the labelled pixels of the test split."


def whether_more_would_help(result: Result) -> str:
    """Empty if it has no curve."""
    curve = result.jobs[0].record.curve if result.is_cross_validated else ()
    if len(curve) < 2:
        return ""
    half, whole = (accuracy(own.counts) for own in curve[-2:])
    if (scored := np.sum(curve[-1].counts)) < FEWEST_FOR_A_TREND:
        return (
            "Too few labels are held out to show a trend, and with so few, more nearly always help."
        )
    trend = f"With half of the labels it got {half:.0f} % right, and with all {whole:.0f} %"
    if whole - half >= max(LEAST_GAIN_PERCENT, 100 * LEAST_GAIN / scored):
        return f"{trend}. It is still rising, so more should help."
    if whole >= 100 - FEW_ERRORS_PERCENT:
        return (
            f"{trend}. These labels are too easy to show a gain: add some where the map is wrong."
        )
    return f"{trend}. That is no clear gain: labels where it errs should help more than easy ones."
