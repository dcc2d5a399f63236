"""95 % intervals and tests that cover the choice of test places and, given several, of seeds.

All are from a jackknife, which leaves out each independent group of scenes in turn, but for the
paper's own bootstrap.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from string import ascii_letters
from typing import NamedTuple

import numpy as np
import scipy

from cryobench.metrics.confusion import class_totals, mious

ALPHA = 0.05
FEWEST_GROUPS = FEWEST_SCENES = 5
ENOUGH_GROUPS = 30
VALUES_AT_ONCE = 2**22
ROUNDING = 1e-9

# Makes a figure of totals, for each index of any axes before theirs.
Score = Callable[[np.ndarray], np.ndarray]
# A variance, and its degrees of freedom.
Variance = tuple[float, float]


class Interval(NamedTuple):
    """An estimate with its 95 % interval.

    `p` is for a true value of zero. With too few groups there is only the value.
    """

    value: float
    low: float | None = None
    high: float | None = None
    p: float | None = None
    covers: str = ""


def by_group(rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The scenes' rows, added up within each group. Groups come in the order of their numbers."""
    if (groups[1:] > groups[:-1]).all():
        return rows
    order = np.argsort(groups, kind="stable")
    return np.add.reduceat(rows[order], np.unique(groups[order], return_index=True)[1])


# One model's metrics. `rows` has the shape (seeds, groups, ...). A score is made from a seed's
# totals, and the value is its mean over the seeds.


def pooled_score(
    rows: np.ndarray, score: Score, limits: tuple[float, float] = (0, 100)
) -> Interval | None:
    """For a score that lies within some limits. None if it is not a number."""
    value, error, reach = _spread(rows, score)
    if value < limits[0] - ROUNDING or value > limits[1] + ROUNDING:
        raise ValueError(f"a score of {value:g} is outside {limits}. Give pooled_score its limits")
    if error is None:
        return Interval(value) if math.isfinite(value) else None
    low, high = value - reach * error, value + reach * error
    return Interval(value, max(low, limits[0]), min(high, limits[1]))


def pooled_mean(rows: np.ndarray) -> Interval | None:
    """Of a sum over a count, such as metres over distances. None if a seed has no count.

    The interval is even on a logarithmic scale, since a few bad scenes give most of an error.
    """
    if not rows[..., 1].any(axis=1).all():
        return None
    value, error, reach = _spread(rows, _ratio)
    if error is None:
        return Interval(value)
    factor = math.exp(reach * error / value) if value else 1.0
    return Interval(value, value / factor, value * factor)


def pooled_share(rows: np.ndarray) -> Interval | None:
    """In per cent, of a part over a whole, such as lakes found. None if there is no whole.

    It is Wilson's interval, for as many independent objects as would vary this much, and never
    more than there are. So finding all of ten lakes does not promise 100 %.
    """
    if not (objects := float(rows[0, :, 1].sum())):
        return None
    share, error, reach = _spread(rows, _ratio)
    if error is None:
        return Interval(100 * share)
    size = min(objects, share * (1 - share) / error**2) if error and 0 < share < 1 else objects
    return Interval(100 * share, *wilson(share, size, reach))


def wilson(share: float, size: float, reach: float = 1.959964) -> tuple[float, float]:
    """The ends of the interval of a share of independent objects, in per cent."""
    centre = share + reach**2 / (2 * size)
    half = reach * math.sqrt(share * (1 - share) / size + reach**2 / (4 * size**2))
    low, high = (100 * (centre + side) / (1 + reach**2 / size) for side in (-half, half))
    return max(low, 0), min(high, 100)


def area_bias(labelled: np.ndarray, mapped: np.ndarray) -> Interval | None:
    """In per cent of the labelled area, from each group's two areas. None if none is labelled.

    `mapped` may have a row for each seed. The interval is of the ratio's logarithm, so it stays
    above -100 %. With too few groups that have the class, there is only the value.
    """
    if not labelled.any():
        return None
    by_seed, mapped = np.atleast_2d(mapped).sum(axis=1), np.atleast_2d(mapped).mean(axis=0)
    ratio = float(mapped.sum() / labelled.sum())
    if np.count_nonzero(labelled) < FEWEST_GROUPS or np.count_nonzero(mapped) < 2:
        return Interval(100 * (ratio - 1))
    areas = np.column_stack([mapped, labelled])[(labelled > 0) | (mapped > 0)]
    without_each = np.log(_ratio(_without_each(areas)))
    factor = math.exp(math.prod(_error_and_reach(without_each, by_seed / by_seed.mean())))
    return Interval(100 * (ratio - 1), 100 * (ratio / factor - 1), 100 * (ratio * factor - 1))


def _ratio(totals: np.ndarray) -> np.ndarray:
    return totals[..., 0] / totals[..., 1]


def _spread(rows: np.ndarray, score: Score) -> tuple[float, float | None, float]:
    """The value, its standard error if it can be told, and how many of those an interval spans."""
    rows = rows[:, rows.any(axis=(0, *range(2, rows.ndim)))]
    with np.errstate(all="ignore"):
        by_seed = score(rows.sum(axis=1))
        without_each = np.mean([score(_without_each(own)) for own in rows], axis=0)
    if len(without_each) < FEWEST_GROUPS or not np.isfinite(without_each).all():
        return float(by_seed.mean()), None, 0.0
    return float(by_seed.mean()), *_error_and_reach(without_each, by_seed)


def _error_and_reach(without_each: np.ndarray, by_seed: np.ndarray) -> tuple[float, float]:
    """The standard error, and how many of those an interval spans.

    A few groups give most of the error of a front or an area, so each counts by its share of the
    variance. The reach is Cochran and Cox's mean of Student's t: Welch's covers only 91 % where
    three seeds give most of the variance.
    """
    variances, freedoms = np.transpose([_jackknife(without_each, 2), *_of_seeds(by_seed)])
    reaches = scipy.special.stdtrit(freedoms, 1 - ALPHA / 2)
    reach = np.average(reaches, weights=variances) if variances.any() else reaches[0]
    return math.sqrt(variances.sum()), float(reach)


def _without_each(groups: np.ndarray) -> np.ndarray:
    return groups.sum(axis=0) - groups


def _jackknife(without_each: np.ndarray, power: int, most_freedom: float = math.inf) -> Variance:
    """From a score with each group left out. A group's size is its deviation to this power."""
    freedom = _freedom(abs(without_each - without_each.mean()) ** power)
    return float((len(without_each) - 1) * without_each.var()), min(freedom, most_freedom)


def _of_seeds(by_seed: np.ndarray) -> list[Variance]:
    """Of their mean. Empty for one seed."""
    seeds = len(by_seed)
    return [(float(by_seed.var(ddof=1) / seeds), seeds - 1)] if seeds > 1 else []


def _freedom(sizes: np.ndarray) -> float:
    """From Kish's effective number of groups: a few large among many small ones count as few."""
    effective = sizes.sum() ** 2 / np.square(sizes).sum() if sizes.any() else len(sizes)
    return max(float(effective) - 1, 2.0)


# mIoU, on which models are compared.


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


def miou_without_each(counts: np.ndarray, skip_absent: bool = False) -> np.ndarray:
    """From each group's confusion matrix: the mIoU of all the others."""
    return mious(_without_each(counts), skip_absent)


def miou_freedom(counts: np.ndarray) -> float:
    """Every class weighs alike in mIoU, so a group's size is the sum of its shares of them."""
    labelled, _ = class_totals(counts)
    return _freedom((labelled / np.maximum(labelled.sum(axis=0), 1)).sum(axis=1))


def miou_draws(
    counts: Sequence[np.ndarray], draws: int, seed: int, skip_absent: bool = False
) -> np.ndarray:
    """A row for each model and a column for each draw. `counts` are each model's confusion
    matrices, one for each scene, on the same scenes in the same order."""
    scenes, classes, _ = counts[0].shape
    hits = np.hstack([matrix.diagonal(axis1=1, axis2=2) for matrix in counts], dtype=float)
    unions = np.hstack([np.add(*class_totals(matrix)) for matrix in counts]) - hits
    labelled = counts[0].sum(axis=2).astype(float)

    rng, result = np.random.default_rng(seed), []
    # Of the scenes alone, so that another model in the grid never changes a draw.
    at_once = max(1, VALUES_AT_ONCE // max(scenes, 4096))
    for start in range(0, draws, at_once):
        picks = rng.integers(scenes, size=(min(at_once, draws - start), scenes))
        picks += scenes * np.arange(len(picks))[:, None]
        # With how often each scene was drawn, all models' pooled counts are one product. It is
        # exact, since float64 holds whole numbers up to 9e15.
        times = np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape).astype(float)
        iou = 100 * (times @ hits) / np.maximum(times @ unions, 1)
        counted = np.count_nonzero(times @ labelled, axis=1)[:, None] if skip_absent else classes
        result.append(iou.reshape(len(times), -1, classes).sum(axis=2) / counted)
    return np.vstack(result).T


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
    left_out = zip(_paired(model, other, "without_each"), model, strict=True)
    parts = [_jackknife(own, 1, part.freedom) for own, part in left_out]
    error, freedom = _welch([*parts, *_between_seeds(model, other)])
    error /= len(model)
    p = 2 * scipy.special.stdtr(freedom, -abs(value) / error) if error else float(value == 0)
    reach = -float(scipy.special.stdtrit(freedom, ALPHA / 2 / comparisons)) * error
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
    reach = float(scipy.special.stdtrit(freedom, 1 - ALPHA / 2)) * error / len(model)
    if any(len(part.by_seed) > 1 for part in (*model, *other)):
        return Interval(value, value - reach, value + reach)
    # Plain percentiles cover only 92 to 93 % at 30 scenes. So go as far into the tails as
    # Student's t would, which is Hesterberg's expanded percentile interval.
    spread = math.sqrt(sum(own.var() for own in draws)) / len(model)
    tail = scipy.special.ndtr(-reach / spread) if spread else 0.5
    low, high = np.quantile(np.mean(draws, axis=0), [tail, 1 - tail]).tolist()
    return Interval(value, low, high)


def _paired(model: Sequence[Sampled], other: Sequence[Sampled], field: str) -> list[np.ndarray]:
    """On each dataset, the model's values minus the other's, if there is another."""
    ours = [getattr(part, field) for part in model]
    return [a - getattr(b, field) for a, b in zip(ours, other, strict=True)] if other else ours


def _value(model: Sequence[Sampled], other: Sequence[Sampled]) -> float:
    ours, theirs = ([part.by_seed.mean() for part in side] for side in (model, other))
    return float(np.mean(np.subtract(ours, theirs) if other else ours))


def _between_seeds(model: Sequence[Sampled], other: Sequence[Sampled]) -> list[Variance]:
    """For each model with several seeds, their variance and its degrees of freedom."""
    # A model compared with itself cannot differ, whatever the seed does to it.
    pairs = [pair for pair in zip(model, other, strict=False) if not _are_equal(*pair)]
    sides = list(zip(*pairs, strict=True)) if other else [model]
    # Summed first, because a seed's initial weights may help or harm on every dataset alike.
    totals = (np.sum([part.by_seed for part in side], axis=0) for side in sides)
    return [variance for own in totals for variance in _of_seeds(own)]


def _are_equal(first: Sampled, second: Sampled) -> bool:
    return np.array_equal(first.by_seed, second.by_seed) and np.array_equal(
        first.draws, second.draws
    )


def _welch(parts: Sequence[Variance]) -> tuple[float, float]:
    """The standard error of a sum, and its degrees of freedom after Welch and Satterthwaite."""
    total = sum(variance for variance, _ in parts)
    if not total:
        return 0.0, 1.0
    return math.sqrt(total), 1 / sum((variance / total) ** 2 / n for variance, n in parts)


def letters(ranked: Sequence[str], apart: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Two models share a letter exactly when they are not `apart`."""
    groups = {frozenset(ranked)}
    for pair in apart:
        split = {
            part
            for group in groups
            for part in ([group - {name} for name in pair] if group >= set(pair) else [group])
        }
        groups = {group for group in split if not any(group < larger for larger in split)}
    ordered = sorted(groups, key=lambda group: sorted(map(ranked.index, group)))

    def mark(index: int) -> str:
        turn, letter = divmod(index, len(ascii_letters))
        return f"{ascii_letters[letter]}{turn or ''}"

    return {
        name: "".join(mark(index) for index, group in enumerate(ordered) if name in group)
        for name in ranked
    }
