"""The registry of metrics. To add one, declare a `Metric` and list it in `METRICS`.

A `Tally` says what each scene adds, and a `Metric` says how those sums become a number. The
evaluation, the report and `export --by` know metrics only through these declarations.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cryobench.core.labels import class_pixels
from cryobench.datasets.declaration import Dataset
from cryobench.evaluation.stitching import StitchedScene
from cryobench.experiment.data import IngestedDataset
from cryobench.metrics.confusion import mious
from cryobench.metrics.intervals import Interval, area_bias, pooled_mean, pooled_score, pooled_share
from cryobench.metrics.shapes import (
    boundary_counts,
    boundary_f1,
    counted_size,
    front_error,
    lake_counts,
)


class MeasureId(NamedTuple):
    """A metric's name, and a class or a size of lake as its `part`. `by` and `subset` name some
    scenes, as in sensor and ERS."""

    measure: str
    part: str = ""
    by: str = ""
    subset: str = ""


# A model's figures. None is a metric that applies, but has nothing to measure.
Measures = dict[MeasureId, Interval | None]
# Lower is better, compared from the left.
SortKey = tuple[float, ...]


@dataclass(frozen=True)
class Tally:
    """Numbers that each scene adds to a sum. They are stored under `name`, so rename a tally when
    you change what it counts.

    `of_mask` gives them, in an array of one shape for all scenes. Without it, they come from the
    confusion matrices. `why_not` says why it does not apply to a dataset, or is empty. One that is
    `in_metres` also needs the pixel size of every scene.
    """

    name: str
    of_mask: Callable[[StitchedScene, np.ndarray], ArrayLike] | None = None
    why_not: Callable[[Dataset], str] = lambda _: ""
    in_metres: bool = False


@dataclass
class Metric:
    """One kind of row in measures.csv.

    Attributes:
        name: What measures.csv calls it.
        tally: What it is made from.
        estimate: Makes the number from the sums, which have the shape (seeds, independent groups,
            ...). metrics/intervals.py has functions that add the interval.
        title: What a sentence calls it.
        unit: Follows its numbers.
        best: Its direction.
        form: The format of its numbers. Counts need none.
        definition: A sentence for the methods paragraph, and for the note under its table.
        is_auxiliary: It only stands beside another: it has no table, and cannot choose a model.
        option: What `export --by` calls it, if not by its name.
        demerit: How it orders models, if by more than its own value.
        matters: Whether the first of two demerits is enough worse to tell the report's reader.
        scenes: Whether it is given for all scenes together, for each subset of them, or both.
        over_parts: Joins the sums of a tally's parts, for a figure beside those of each part.
    """

    name: str
    tally: Tally
    estimate: Callable[[np.ndarray], Interval | None]
    title: str = ""
    unit: str = ""
    best: Literal["highest", "lowest", "zero"] = "highest"
    form: str = ""
    definition: str = ""
    is_auxiliary: bool = False
    option: str = ""
    demerit: Callable[[Measures], SortKey | None] | None = None
    matters: Callable[[SortKey, SortKey], bool] = lambda *_: False
    scenes: Literal["all", "subsets", "both"] = "all"
    over_parts: Callable[[np.ndarray], np.ndarray] | None = None

    def __post_init__(self) -> None:
        self.option = self.option or self.name

    @property
    def key(self) -> MeasureId:
        return MeasureId(self.name)

    @property
    def heading(self) -> str:
        return f"{self.title}, {self.unit}" if self.unit else self.title

    def why_not(self, data: IngestedDataset) -> str:
        """Why it does not apply to a dataset, or empty."""
        no_size = self.tally.in_metres and not data.pixel_metres
        no_metres = "its pixel size is not known. Give `pixel_size`" * no_size
        return self.tally.why_not(data.dataset) or no_metres

    def worst_first(self, found: Measures, data: IngestedDataset) -> list[tuple[str, Interval]]:
        """By part: its one figure, or else one for each class of interest."""
        parts = [""] if self.key in found else data.classes_of_interest
        figures = [(part, own) for part in parts if (own := found.get(MeasureId(self.name, part)))]
        return sorted(figures, key=lambda pair: -self._badness(pair[1]))

    def rank(self, found: Measures, data: IngestedDataset) -> SortKey | None:
        """Where the figures that the report shows put a model. None if it has none."""
        worst = [self._badness(figure) for _, figure in self.worst_first(found, data)[:1]]
        demerit = self.demerit(found) if self.demerit else worst
        # So that rounding errors break no tie.
        return tuple(round(value, 9) for value in demerit) if demerit else None

    def _badness(self, figure: Interval) -> float:
        value = figure.value
        return {"highest": -value, "lowest": value, "zero": abs(value)}[self.best]


def _mean(by_seed: Sequence[float]) -> Interval:
    """One seed's count stays a whole number."""
    return Interval(by_seed[0] if len(by_seed) == 1 else float(np.mean(by_seed)))


def _total(column: int, kind: type = int) -> Callable[[np.ndarray], Interval]:
    return lambda sums: _mean(sums[..., column].sum(axis=1).astype(kind).tolist())


def _by_five_points(ours: SortKey, theirs: SortKey) -> bool:
    return round(ours[0] - theirs[0], 9) >= 5


_auxiliary = partial(Metric, is_auxiliary=True)


# Pixels. A scene adds its confusion matrix, whose rows are the truth.

COUNTS = Tally("counts")
MIOU_OF_SUBSETS = _auxiliary(
    "miou",
    COUNTS,
    # A class may well be absent from one region.
    lambda sums: _mean(mious(sums.sum(axis=1), skip_absent=True).tolist()),
    title="mIoU",
    form=".2f",
    definition="Each mean is over the classes that its scenes have.",
    scenes="subsets",
)


# Outlines. A scene adds its edge pixels, as `boundary_counts` counts them.

BOUNDARIES = Tally(
    "boundaries", lambda scene, mask: boundary_counts(scene.truth, mask, len(scene.dataset.classes))
)
BOUNDARY_F1 = Metric(
    "boundary_f1", BOUNDARIES, partial(pooled_score, score=boundary_f1), "boundary F1", form=".2f"
)


# Calving fronts. A scene adds metres, the distances that they sum, fronts and missed fronts.


def _fronts(scene: StitchedScene, mask: np.ndarray) -> ArrayLike:
    assert scene.size
    labelled, predicted = scene.labelled_front(), scene.front_in(mask)
    has_front = bool(len(labelled))
    error = front_error(predicted, labelled, scene.size)
    return *error, has_front, has_front and not len(predicted)


def _missed_then_error(found: Measures) -> SortKey | None:
    """Missed fronts come first, since leaving out the hard ones lowers the error."""
    labelled, missed, error = (found.get(m.key) for m in (ALL_FRONTS, MISSED_FRONTS, FRONT_ERROR))
    if not (labelled and labelled.value and missed):
        return None
    return missed.value, error.value if error else math.inf


_NO_FRONT = "it has no calving front. Name the two classes that meet at one with `front`"
FRONTS = Tally("fronts", _fronts, lambda own: "" if own.scores_fronts else _NO_FRONT, True)
FRONT_ERROR = Metric(
    "front_error_m",
    FRONTS,
    lambda sums: pooled_mean(sums[..., :2]),
    title="front error",
    unit="m",
    best="lowest",
    form=",.0f",
    option="front_error",
    demerit=_missed_then_error,
    matters=lambda ours, theirs: ours[0] > theirs[0] or 0.9 * ours[1] > theirs[1],
    scenes="both",
)
MISSED_FRONTS = _auxiliary(
    "missed_fronts", FRONTS, _total(3), "missed fronts", best="lowest", scenes="both"
)
ALL_FRONTS = _auxiliary("fronts", FRONTS, _total(2), scenes="both")


# Lakes. For each size, a scene adds the labelled lakes, those found, and the false ones.


def _lakes(scene: StitchedScene, mask: np.ndarray) -> ArrayLike:
    lake = scene.dataset.classes.index(str(scene.dataset.lakes))
    pixel_m2 = scene.size and scene.size.area
    return lake_counts(scene.truth == lake, scene.scored(mask) == lake, pixel_m2)


def lakes_counted(found: Measures, metric: Metric) -> tuple[float, str]:
    """A count over the lakes that the share found is of, and their size in words."""
    by_size = {key.part: own for key, own in found.items() if key.measure == metric.name}
    unit = "px" if any(size.endswith("px") for size in by_size) else "km2"
    return sum(own.value for own in list(by_size.values())[1:] if own), counted_size(unit)


def _found_then_false(found: Measures) -> SortKey | None:
    share = found.get(LAKES_FOUND.key)
    return (-share.value, lakes_counted(found, FALSE_LAKES)[0]) if share else None


_NO_LAKES = "it has no class of lakes. Name one with `lakes`"
LAKES = Tally("lakes", _lakes, lambda dataset: "" if dataset.lakes else _NO_LAKES)
ALL_LAKES = _auxiliary("lakes", LAKES, _total(0))
MATCHED_LAKES = _auxiliary("lakes_found", LAKES, _total(1))
FALSE_LAKES = _auxiliary("false_lakes", LAKES, _total(2), best="lowest")
LAKES_FOUND = Metric(
    "lakes_found_percent",
    LAKES,
    lambda sums: pooled_share(sums[..., 1::-1]),
    title="share of lakes found",
    unit="%",
    form=".0f",
    definition="A lake was found if a predicted one overlapped it with an IoU over a half, and the "
    f"share found is of lakes of {counted_size('km2')} ({counted_size('px')} with no pixel size).",
    option="lakes_found",
    demerit=_found_then_false,
    matters=_by_five_points,
    over_parts=lambda by_size: by_size[:, :, 1:].sum(axis=2),
)


# Areas. For each class, a scene adds the labelled area and the mapped one.


def _square_kilometres(scene: StitchedScene, mask: np.ndarray) -> ArrayLike:
    assert scene.size
    classes = len(scene.dataset.classes)
    pixels = [class_pixels(own, classes) for own in (scene.truth, scene.scored(mask))]
    return np.transpose(pixels) * scene.size.area / 1e6


AREAS_KM2 = Tally("areas", _square_kilometres, in_metres=True)
LABELLED_KM2 = _auxiliary("labelled_km2", AREAS_KM2, _total(0, float))
BIAS_KM2 = _auxiliary(
    "area_bias_km2",
    AREAS_KM2,
    lambda sums: _mean(np.diff(sums.sum(axis=1))[:, 0].tolist()),
    best="zero",
    form="+,.3g",
)
# These are from the confusion matrices, so that they need no pixel size.
CLASS_AREAS = Tally("class_areas")
AREA_BIAS = Metric(
    "area_bias_percent",
    CLASS_AREAS,
    lambda sums: area_bias(sums[0, :, 0], sums[..., 1]),
    title="area bias",
    unit="%",
    best="zero",
    form="+.1f",
    option="area_bias",
    matters=_by_five_points,
)


# In the order of measures.csv.
METRICS = [
    MIOU_OF_SUBSETS,
    BOUNDARY_F1,
    *(FRONT_ERROR, MISSED_FRONTS, ALL_FRONTS),
    *(LABELLED_KM2, BIAS_KM2),
    *(ALL_LAKES, MATCHED_LAKES, FALSE_LAKES, LAKES_FOUND),
    AREA_BIAS,
]
