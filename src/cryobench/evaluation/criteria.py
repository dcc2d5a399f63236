"""The glaciological measures by which one model can be preferred to another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from cryobench.experiment.data import Data
from cryobench.experiment.evaluations import MeasuresRecord
from cryobench.metrics.objects import boundary_f1, counted

# A model's measures on a split, with a record for each fold.
Measured = Sequence[MeasuresRecord]
# Lower is better, compared from the left. None if the split has nothing to measure.
Demerit = tuple[float, ...] | None


@dataclass(frozen=True)
class Criterion:
    """`export --by` calls it `name`. `lacking` says why a dataset has none, or is empty.

    `matters` says whether the first of two demerits is enough worse to tell a reader of.
    """

    name: str
    words: str
    demerit: Callable[[Measured], Demerit]
    matters: Callable[[Sequence[float], Sequence[float]], bool]
    lacking: Callable[[Data], str] = lambda _: ""


def _front_error(found: Measured) -> Demerit:
    """Missed fronts come first, since leaving out the hard ones lowers the error."""
    scenes = [scene for record in found for scene in record.fronts.values()]
    metres, distances, labelled, missed = np.sum([(0, 0, 0, 0), *scenes], axis=0).tolist()
    return (missed, metres / distances if distances else np.inf) if labelled else None


def _lakes_found(found: Measured) -> Demerit:
    totals = [counted(np.array(own.lakes)).tolist() for own in found if own.lakes]
    labelled, matched, false = np.sum([(0, 0, 0), *totals], axis=0).tolist()
    return (100 - 100 * matched / labelled, false) if labelled else None


def class_areas(
    data: Data, counts: np.ndarray, pixel_areas: np.ndarray
) -> dict[str, tuple[float, float]]:
    """Each class of interest's labelled and mapped area, from the scenes' confusion matrices."""
    areas = np.tensordot(pixel_areas, counts, 1)
    return {
        name: (float(areas[index].sum()), float(areas[:, index].sum()))
        for index, name in enumerate(data.manifest.classes)
        if name in data.classes_of_interest
    }


def _area_bias(found: Measured) -> Demerit:
    """That of the class of interest which is furthest off, in per cent of its labelled area."""
    areas = np.sum([list(record.class_areas.values()) for record in found], axis=0)
    biases = [100 * abs(mapped / labelled - 1) for labelled, mapped in areas.tolist() if labelled]
    return (max(biases),) if biases else None


def _boundary_f1(found: Measured) -> Demerit:
    score = boundary_f1(np.sum([record.boundaries for record in found], axis=0))
    return None if score is None else (100 - score,)


def _by_a_tenth(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    return ours[0] > theirs[0] or 0.9 * ours[1] > theirs[1]


def _by_five_points(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    return ours[0] - theirs[0] >= 5


def _lacks_fronts(data: Data) -> str:
    if not data.dataset.scores_fronts:
        return "it has no calving front. Name the two classes that meet at one with `front`"
    return "" if data.pixel_metres else "its pixel size is not known. Give `pixel_size`"


def _lacks_lakes(data: Data) -> str:
    return "" if data.dataset.lakes else "it has no class of lakes. Name one with `lakes`"


FRONT_ERROR = Criterion("front_error", "front error", _front_error, _by_a_tenth, _lacks_fronts)
LAKES_FOUND = Criterion(
    "lakes_found", "share of lakes found", _lakes_found, _by_five_points, _lacks_lakes
)
AREA_BIAS = Criterion("area_bias", "area bias", _area_bias, _by_five_points)
BOUNDARY_F1 = Criterion("boundary_f1", "boundary F1", _boundary_f1, _by_five_points)

CRITERIA = {one.name: one for one in (FRONT_ERROR, LAKES_FOUND, AREA_BIAS, BOUNDARY_F1)}
