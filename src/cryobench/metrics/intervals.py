"""95 % intervals that cover the choice of test places and, given several seeds, the seed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

ALPHA = 0.05
FEWEST_GROUPS = FEWEST_SCENES = 5
ENOUGH_GROUPS = 30


@dataclass(frozen=True)
class Sampled:
    """A model on a dataset: its score under each seed, and their mean under resampling.

    `draws` are of the bootstrap over its `scenes`. `without_each` leaves out each independent
    group in turn, and `freedom` is what those groups are worth.
    """

    by_seed: np.ndarray
    draws: np.ndarray
    scenes: int
    without_each: np.ndarray
    freedom: float


class Interval(NamedTuple):
    """An estimate with its 95 % interval.

    `p` is for a true value of zero. With too few groups there is only the value.
    """

    value: float
    low: float | None = None
    high: float | None = None
    p: float | None = None
    covers: str = ""


def interval(
    model: Sequence[Sampled], other: Sequence[Sampled] = (), comparisons: int = 1
) -> Interval:
    """Of a model's mean over some datasets, or of that minus another model's on the same ones.

    It is a jackknife over the independent groups. The interval and `p` both allow for the number
    of `comparisons` that are made, after Bonferroni, so `p` is under ALPHA exactly when the
    interval excludes zero.
    """
    value = _value(model, other)
    if min(len(part.without_each) for part in model) < FEWEST_GROUPS:
        return Interval(value)
    left_out = _paired(model, other, "without_each")
    parts = [
        ((len(own) - 1) * own.var(), min(part.freedom, degrees_of_freedom(abs(own - own.mean()))))
        for own, part in zip(left_out, model, strict=True)
    ]
    error, freedom = _welch([*parts, *_between_seeds(model, other)])
    error /= len(model)
    p = 2 * special.stdtr(freedom, -abs(value) / error) if error else float(value == 0)
    reach = -float(special.stdtrit(freedom, ALPHA / 2 / comparisons)) * error
    units = "scenes" if all(len(s.without_each) == s.scenes for s in model) else "places"
    seeded = [len(side[0].by_seed) > 1 for side in (model, other) if side]
    seeds = " and seeds" if all(seeded) else " and one model's seeds" * any(seeded)
    corrected = min(1.0, float(p) * comparisons)
    return Interval(value, value - reach, value + reach, corrected, units + seeds)


def scene_interval(model: Sequence[Sampled], other: Sequence[Sampled] = ()) -> Interval:
    """The paper's: a paired bootstrap that takes every scene as independent, for one comparison."""
    value = _value(model, other)
    if min(part.scenes for part in model) < FEWEST_SCENES:
        return Interval(value)
    draws = _paired(model, other, "draws")
    parts = [
        (own.var() * part.scenes / (part.scenes - 1), part.scenes - 1.0)
        for own, part in zip(draws, model, strict=True)
    ]
    error, freedom = _welch([*parts, *_between_seeds(model, other)])
    reach = float(special.stdtrit(freedom, 1 - ALPHA / 2)) * error / len(model)
    if any(len(part.by_seed) > 1 for part in (*model, *other)):
        return Interval(value, value - reach, value + reach)
    # Plain percentiles cover only 92 to 93 % at 30 scenes. So go as far into the tails as
    # Student's t would, which is Hesterberg's expanded percentile interval.
    spread = math.sqrt(sum(own.var() for own in draws)) / len(model)
    tail = special.ndtr(-reach / spread) if spread else 0.5
    low, high = np.quantile(np.mean(draws, axis=0), [tail, 1 - tail]).tolist()
    return Interval(value, low, high)


def _paired(model: Sequence[Sampled], other: Sequence[Sampled], field: str) -> list[np.ndarray]:
    """On each dataset, the model's values minus the other's, if there is another."""
    ours = [getattr(part, field) for part in model]
    return [a - getattr(b, field) for a, b in zip(ours, other, strict=True)] if other else ours


def _value(model: Sequence[Sampled], other: Sequence[Sampled]) -> float:
    ours, theirs = ([part.by_seed.mean() for part in side] for side in (model, other))
    return float(np.mean(np.subtract(ours, theirs) if other else ours))


def _between_seeds(model: Sequence[Sampled], other: Sequence[Sampled]) -> list[tuple[float, float]]:
    """For each model with several seeds, their variance and its degrees of freedom."""
    # A model compared with itself cannot differ, whatever the seed does to it.
    pairs = [pair for pair in zip(model, other, strict=False) if not _are_equal(*pair)]
    sides = list(zip(*pairs, strict=True)) if other else [model]
    # Summed first, because a seed's initial weights may help or harm on every dataset alike.
    totals = (np.sum([part.by_seed for part in side], axis=0) for side in sides)
    return [(own.var(ddof=1) / len(own), len(own) - 1) for own in totals if len(own) > 1]


def degrees_of_freedom(sizes: np.ndarray) -> float:
    """From Kish's effective number of groups: a few large among many small ones count as few."""
    effective = sizes.sum() ** 2 / np.square(sizes).sum() if sizes.any() else len(sizes)
    return max(float(effective) - 1, 2.0)


def _are_equal(first: Sampled, second: Sampled) -> bool:
    return np.array_equal(first.by_seed, second.by_seed) and np.array_equal(
        first.draws, second.draws
    )


def _welch(parts: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """The standard error of a sum, and its degrees of freedom after Welch and Satterthwaite."""
    total = sum(variance for variance, _ in parts)
    if not total:
        return 0.0, 1.0
    return math.sqrt(total), 1 / sum((variance / total) ** 2 / n for variance, n in parts)


def error_and_reach(parts: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """From variances with their degrees of freedom: the standard error of their sum, and how many
    of those an interval spans.

    That is Cochran and Cox's mean of Student's t. Welch's covers only 91 % where three seeds give
    most of the variance.
    """
    variances, freedoms = np.transpose(parts)
    reaches = special.stdtrit(freedoms, 1 - ALPHA / 2)
    reach = np.average(reaches, weights=variances) if variances.any() else reaches[0]
    return math.sqrt(variances.sum()), float(reach)
