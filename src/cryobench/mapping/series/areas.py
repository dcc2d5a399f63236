"""Each class's area on each date, on ground that is the same for all of them.

A gap is filled from the dates before and after it, so that it shows no change of its own.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import shapely

from cryobench.core.boxes import Box
from cryobench.core.labels import NOT_PREDICTED
from cryobench.core.progress import task
from cryobench.core.tiling import abutting
from cryobench.geo.vectors.globe import polygons_in
from cryobench.mapping.caveats import percent
from cryobench.mapping.series.stack import Stack
from cryobench.mapping.zoning import Zoning, covered
from cryobench.metrics.trends import bridge

VALUES_AT_ONCE = 2**23
# With fewer pixels of outline, the share that was seen says nothing.
SHORTEST_OUTLINE = 10
# Of the share that may be hidden. Before a pixel's first sight or after its last, no change shows.
OPEN_ENDED_SHARE = 0.1


@dataclass(frozen=True)
class AreasThroughTime:
    """Of one zone. `areas` are by date and class, in the unit of `pixel_areas`. On a date that is
    used, `filled` is the part of each that comes from other dates. On one that is not, `areas` are
    only what was seen, and `reasons` says why."""

    areas: np.ndarray
    filled: np.ndarray
    observed: np.ndarray
    reasons: list[str]

    @property
    def used(self) -> np.ndarray:
        return np.array([not reason for reason in self.reasons])


class AreaTally:
    """Its arrays are by zone, with the whole as the last. `set_aside` has, for each date, a reason
    not to believe it at all or an empty one."""

    def __init__(self, stack: Stack, zoning: Zoning | None, set_aside: Sequence[str]) -> None:
        self._stack, self._zoning, self._set_aside = stack, zoning, set_aside
        self._trusted = np.array([not reason for reason in set_aside])
        shape = len(zoning.zones.names) + 1 if zoning else 1, len(stack.dates)
        self._seen, self._filled = np.zeros((2, *shape, len(stack.classes)))
        self._hidden = np.zeros(shape)
        # In pixels: all of the outlines, those seen, and those hidden with no sight on one side.
        self._outlines = np.zeros((3, *shape))
        trusted = np.flatnonzero(self._trusted).tolist()
        self._ground = _common_ground(list(map(stack.footprint, trusted)))
        self.ever_seen = self.compared = 0.0

    def add_all(self) -> Iterator[tuple[Box, np.ndarray]]:
        """Yields each tile as it is counted, with its classes by date."""
        stack, whole = self._stack, Box(0, 0, *self._stack.surface.shape)
        side = 2 ** max(int(math.log2(VALUES_AT_ONCE / len(stack.dates)) / 2), 6)
        with task(f"compare {len(stack.dates)} dates", whole.height * whole.width) as advance:
            for box in abutting(whole.height, whole.width, side):
                # One more pixel down and across, for the outlines that run along a tile's edge.
                wide = box._replace(height=box.height + 1, width=box.width + 1)
                values = np.stack([stack.read(index, wide) for index in range(len(stack.dates))])
                self._add(box, values)
                yield box, values[:, :-1, :-1]
                advance(box.height * box.width)

    def of_zone(self, zone: int, least_observed: float) -> AreasThroughTime:
        """-1 is the whole."""
        beyond = self._zoning.beyond[zone] if self._zoning and zone >= 0 else 0
        seen, filled = self._seen[zone], self._filled[zone]
        total = seen.sum(axis=1)
        observed = total / np.where(total > 0, total + self._hidden[zone] + beyond, 1)

        def reason(index: int) -> str:
            outline, visible, open_ended = self._outlines[:, zone, index]
            if not observed[index] or observed[index] < least_observed:
                return f"{percent(observed[index])} observed"
            if outline >= SHORTEST_OUTLINE and visible < least_observed * outline:
                return f"{percent(visible / outline)} of the outlines observed"
            if open_ended > max(OPEN_ENDED_SHARE * (1 - least_observed) * outline, 1):
                share = percent(open_ended / outline)
                return f"{share} of the outlines hidden, with no clear date on one side"
            return ""

        reasons = [own or reason(index) for index, own in enumerate(self._set_aside)]
        filled = filled * np.array([not reason for reason in reasons])[:, None]
        return AreasThroughTime(seen + filled, filled, observed, reasons)

    def _add(self, box: Box, wide: np.ndarray) -> None:
        is_seen = wide != NOT_PREDICTED
        is_known = is_seen[self._trusted].any(axis=0)
        before, after, weight = self._bridged(wide, is_seen, is_known)
        likelier = np.where(weight > 0.5, after, before)
        sights = is_seen & self._trusted[:, None, None]
        is_flanked = np.logical_or.accumulate(sights) & np.logical_or.accumulate(sights[::-1])[::-1]
        edges = _outlines(likelier, is_known, is_seen, is_flanked)
        wide, before, after, weight = (a[:, :-1, :-1] for a in (wide, before, after, weight))
        is_known, sizes = is_known[:-1, :-1], self._stack.surface.pixel_areas(box)
        shared = is_known & covered(self._ground, box)
        self.ever_seen += sizes[is_known].sum()
        self.compared += sizes[shared].sum()

        zones = self._zoning.members(box) if self._zoning else ()
        for zone, slices, mask in ((-1, np.s_[:, :], shared), *zones):
            values, own = wide[:, *slices][:, mask], sizes[slices][mask]
            dates, pixels = np.nonzero(values == NOT_PREDICTED)
            self._seen[zone] += self._by_class(np.arange(len(values))[:, None], values, own)
            self._hidden[zone] += np.bincount(dates, own[pixels], len(values))
            rows, cols = (places[pixels] for places in np.nonzero(mask))
            earlier, later, share = (
                a[:, *slices][dates, rows, cols] for a in (before, after, weight)
            )
            self._filled[zone] += self._by_class(dates, earlier, own[pixels] * (1 - share))
            self._filled[zone] += self._by_class(dates, later, own[pixels] * share)
            self._outlines[:, zone] += np.count_nonzero(edges[..., *slices] & mask, axis=(2, 3))

    def _bridged(
        self, values: np.ndarray, is_seen: np.ndarray, is_known: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each pixel's class at the sights before and after each date, and the later's weight."""
        before, after, weight = values.copy(), values.copy(), np.zeros(values.shape, np.float32)
        has_gap = is_known & ~is_seen.all(axis=0)
        found = bridge(self._stack.days, is_seen[:, has_gap] & self._trusted[:, None])
        for classes, dates in (before, found.before), (after, found.after):
            classes[:, has_gap] = np.take_along_axis(values[:, has_gap], dates, axis=0)
        weight[:, has_gap] = found.weight
        return before, after, weight

    def _by_class(self, dates: np.ndarray, values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        number, classes = self._seen.shape[1:]
        keys = dates * (classes + 1) + np.minimum(values, classes)
        weights = np.broadcast_to(sizes, keys.shape).ravel()
        return np.bincount(keys.ravel(), weights, number * (classes + 1)).reshape(number, -1)[
            :, :-1
        ]


def _common_ground(footprints: Sequence[shapely.Geometry]) -> shapely.Geometry:
    """What the footprints of most dates share. An odd one narrows it only if the date that is
    gained is worth more than the ground that is lost."""
    typical = shapely.box(*np.median(shapely.bounds(footprints), axis=0))
    ordered = sorted(footprints, key=lambda own: -(own & typical).area)
    shared = list(enumerate(accumulate(ordered, shapely.intersection), 1))
    _, ground = max(shared[len(shared) // 2 :], key=lambda pair: pair[0] * pair[1].area)
    return (
        shapely.multipolygons(polygons_in(np.array([ground]))[0])
        if ground.area
        else shapely.Polygon()
    )


def _outlines(
    classes: np.ndarray, is_known: np.ndarray, is_seen: np.ndarray, is_flanked: np.ndarray
) -> np.ndarray:
    """The pixels with another class below or to the right, those of them where that was seen, and
    those where it was not seen both on or before and on or after that date."""
    here = np.s_[..., :-1, :-1]
    edges = np.zeros((3, *classes[here].shape), bool)
    for there in np.s_[..., 1:, :-1], np.s_[..., :-1, 1:]:
        differs = (classes[here] != classes[there]) & is_known[here] & is_known[there]
        edges[0] |= differs
        edges[1] |= differs & is_seen[here] & is_seen[there]
        edges[2] |= differs & ~(is_flanked[here] & is_flanked[there])
    return edges
