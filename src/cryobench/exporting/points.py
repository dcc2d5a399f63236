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
# In per cent of the held-out labels.
FEW_ERRORS, SMALL_GAIN, MOST_CHANCE = 2, 2, 12


def score_in_words(result: Result) -> str:
    """Such as "Right at 71 of 80 held-out labels, or 89 % (80 to 94): land 37 of 40, ..."."""
    if (counts := result.at_points) is None or not result.data:
        if result.status != "done":
            return f"It has no score: {result.reason}."
        return "It has no score, and its areas may be far off: label each class in more places."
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
    curve = result.curve
    if len(curve) < 2 or result.at_points is None:
        return ""
    first, *_, whole = (accuracy(own.counts) for own in curve)
    steps = [f"{accuracy(own.counts):.0f} % with {own.labels:,.0f}" for own in curve]
    trend = f"By the labels that it learnt from, it got {listed(steps)}"
    # The standard error of a share, at its largest.
    chance = 50 / np.sum(curve[-1].counts) ** 0.5
    if min(first, whole) >= 100 - FEW_ERRORS and chance < MOST_CHANCE:
        return f"{trend}. These are too easy to show a gain: add labels where the map is wrong."
    if whole - first > chance and whole > accuracy(curve[-2].counts) and chance < MOST_CHANCE:
        return f"{trend}. It is still rising, so more should help."
    if chance > SMALL_GAIN:
        return (
            f"{trend}. So few are held out that chance moves this by {chance:.0f} points. More "
            "labels usually help, and most where the map is wrong."
        )
    return f"{trend}. It has levelled off, so more labels like these will help little."
