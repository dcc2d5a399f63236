"""Each class's area on each date, on ground that is the same for all of them.

A gap is filled from the dates before and after it, so that it shows no change of its own.
"""

import math
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import accumulate, compress
from typing import Any, NamedTuple

import numpy as np
import scipy
import shapely

from cryobench.analysis.timeseries.cloud import CLOUDY, OddDates, Screen
from cryobench.analysis.timeseries.stack import Stack
from cryobench.core.errors import DataError
from cryobench.core.labels import NOT_PREDICTED, classes_of_interest
from cryobench.core.progress import progress_bar
from cryobench.core.tiling import Box, abutting
from cryobench.geo.vectors.globe import polygons_in
from cryobench.metrics.trends import bridge
from cryobench.predict.map_files import Thumbnail
from cryobench.predict.zonal import NEGLIGIBLE, Member, Zoning, covered
from cryobench.render.words import percent

# The zone that is all of the ground.
WHOLE = "all"
# The sum of the areas that are held for each zone, date and class.
MOST_ROWS = 20_000_000
VALUES_AT_ONCE = 2**23
THUMBNAIL_SIDE = 256
# With fewer pixels of outline, the share that was seen says nothing.
SHORTEST_OUTLINE = 10
FRINGE_PIXELS = 2
# Of the share that may be hidden. Before a pixel's first sight or after its last, no change shows.
OPEN_ENDED_SHARE = 0.1
# Cloud is looked for where it changes a class by this share of its area, and by as many pixels.
LEAST_CLOUD_SHARE, LEAST_CLOUD_PIXELS = 0.02, 10


@dataclass(frozen=True)
class AreasThroughTime:
    """Of one zone. `seen` and `filled` are by date and class, in the unit of `pixel_areas`: what
    the date's map shows, and what other dates show in its gaps. `known` is the share of the zone
    that some date of its pass saw. `reasons` say why a date is not used, and a `doubtful` one is
    used though it stands out."""

    seen: np.ndarray
    filled: np.ndarray
    observed: np.ndarray
    known: np.ndarray
    reasons: list[str]
    doubtful: np.ndarray

    @cached_property
    def used(self) -> np.ndarray:
        return np.array([not reason for reason in self.reasons])

    @property
    def areas(self) -> np.ndarray:
        """On the ground that is known. NaN on a date that is not used."""
        return np.where(self.used[:, None], self.seen + self.filled, np.nan)

    @property
    def whole_areas(self) -> np.ndarray:
        """In all of the zone. NaN also where the ground that no date saw could change one."""
        areas = self.areas
        unknown = areas.sum(axis=1, keepdims=True) * (
            1 / np.where(self.known, self.known, 1)[:, None] - 1 - 1e-9
        )
        return np.where(unknown <= NEGLIGIBLE * areas, areas, np.nan)


class Tallied(NamedTuple):
    """`areas` has the whole and then each zone by its name. `thumbnails` are by date. The whole is
    the share of the ground that was ever seen which is `compared`."""

    areas: dict[str, AreasThroughTime]
    thumbnails: list[Thumbnail]
    compared: float


def tally_areas(
    stack: Stack, zoning: Zoning | None, set_aside: Sequence[str], least: float, screen: Screen
) -> Tallied:
    """Each pass by itself, so that none fills another's gaps or makes its dates look cloudy."""
    ground = _common_ground(list(compress(stack.footprints, [not why for why in set_aside])))
    passes = list(stack.by_pass.values())
    tallies = [
        _AreaTally(stack.only(own), zoning, [set_aside[n] for n in own], ground) for own in passes
    ]
    each = [t.screened(least, screen.only(own)) for t, own in zip(tallies, passes, strict=True)]
    order = np.argsort(np.concatenate(passes))

    def in_order(zone: str) -> AreasThroughTime:
        joined: dict[str, Any] = {
            own.name: np.concatenate([getattr(areas[zone], own.name) for areas in each])[order]
            for own in fields(AreasThroughTime)
        }
        return AreasThroughTime(**joined | {"reasons": joined["reasons"].tolist()})

    thumbnails = [thumbnail for tally in tallies for thumbnail in tally.thumbnails]
    return Tallied(
        {zone: in_order(zone) for zone in each[0]} if len(passes) > 1 else each[0],
        [thumbnails[index] for index in order],
        min(tally.compared / (tally.ever_seen or 1) for tally in tallies),
    )


class _AreaTally:
    """Tallies each zone by date, for one pass. Its arrays have the whole as a last zone.

    `set_aside` has, for each date, a reason not to believe it at all or an empty one. `thumbnails`
    are by date. Of the area that was `ever_seen`, the whole is the part that is `compared`.
    """

    def __init__(
        self,
        stack: Stack,
        zoning: Zoning | None,
        set_aside: Sequence[str],
        ground: shapely.Geometry,
    ) -> None:
        self._stack, self._zoning, self._set_aside = stack, zoning, set_aside
        self._names = zoning.zones.names if zoning else []
        if (rows := len(self._names) * len(stack.dates) * len(stack.classes)) > MOST_ROWS:
            raise DataError(
                f"the series would have {rows:,} rows, and the limit is {MOST_ROWS:,}. Choose "
                "fewer zones, with --zones and --zone-where"
            )
        self._trusted = np.array([not reason or all(set_aside) for reason in set_aside])
        self._ground = ground
        # Each tile's zones are drawn once, and kept at a bit for each pixel.
        self._masks: dict[Box, list[tuple[int, tuple[slice, slice], np.ndarray, tuple]]] = {}
        self._count(np.zeros((len(self._names) + 1, len(stack.dates)), bool))

    def _count(self, cloudy: np.ndarray) -> None:
        """Zones that are `cloudy` on a date count as hidden."""
        stack, (height, width) = self._stack, self._stack.surface.shape
        self._seen, self._filled = np.zeros((2, *cloudy.shape, len(stack.classes)))
        # `_passing` has another class than both before and after.
        self._hidden, self._passing = np.zeros((2, *cloudy.shape))
        # In pixels: all of the outlines, those seen, and those hidden with no sight on one side.
        self._outlines = np.zeros((3, *cloudy.shape))
        self.ever_seen = self.compared = 0.0
        self.thumbnails = [Thumbnail((height, width), 0, THUMBNAIL_SIDE) for _ in stack.dates]
        side = 2 ** max(int(math.log2(VALUES_AT_ONCE / len(stack.dates)) / 2), 6)
        with progress_bar(f"compare {len(stack.dates)} dates", height * width) as advance:
            for box in abutting(height, width, side):
                # One more pixel down and across, for the outlines that run along a tile's edge.
                wide = box._replace(height=box.height + 1, width=box.width + 1)
                values = np.stack([stack.read(index, wide) for index in range(len(stack.dates))])
                if cloudy.any():
                    _hide_cloud(values, cloudy, self._members(wide))
                self._add(box, values, self._members(wide))
                for thumbnail, classes in zip(self.thumbnails, values, strict=True):
                    thumbnail.add_classes(box, classes[:-1, :-1])
                advance(box.height * box.width)

    def _members(self, box: Box) -> Iterator[Member]:
        if box not in self._masks:
            found = self._zoning.members(box) if self._zoning else ()
            self._masks[box] = [(zone, at, np.packbits(own), own.shape) for zone, at, own in found]
        for zone, slices, bits, shape in self._masks[box]:
            mask = np.unpackbits(bits, count=math.prod(shape)).view(bool).reshape(shape)
            yield Member(zone, slices, mask)

    def screened(self, least_observed: float, screen: Screen) -> dict[str, AreasThroughTime]:
        """The whole and then each zone by its name, less the dates that cloud has spoilt."""
        zones = [self._of_zone(zone, least_observed) for zone in range(len(self._seen))]
        cloudy, doubtful = np.zeros((2, *self._hidden.shape), bool)
        tally = self
        # The zones come first, since their cloud would make the whole's clear dates stand out.
        for part in np.s_[:-1], np.s_[-1:]:
            if not zones[part]:
                continue
            cloudy_now, doubtful[part] = self._odd(zones[part], tally._passing[part], screen)
            cloudy[part] |= cloudy_now
            # A cloud's pixels must fill no other date's gap, nor count in a larger zone.
            if cloudy_now.any() and (part.stop or tally._filled.any()):
                tally = copy(self)
                tally._count(cloudy)
                changed = (tally._hidden != self._hidden) | (tally._filled != self._filled).any(2)
                for zone in np.flatnonzero(changed.any(axis=1)).tolist():
                    own, clear = zones[zone], tally._of_zone(zone, least_observed)
                    cloudy[zone] |= own.used & ~clear.used
                    zones[zone] = _where(own.used & ~cloudy[zone], clear, own)
                    zones[zone] = _without(zones[zone], cloudy[zone])
        *zones, whole = (
            replace(_without(own, out), doubtful=named & ~out) if (out | named).any() else own
            for own, out, named in zip(zones, cloudy, doubtful, strict=True)
        )
        return {WHOLE: whole, **dict(zip(map(zone_name, self._names), zones, strict=True))}

    def _odd(
        self, zones: Sequence[AreasThroughTime], passing: np.ndarray, screen: Screen
    ) -> OddDates:
        names = self._stack.classes
        first = names.index(classes_of_interest(names)[0])
        areas = np.roll([own.areas.T for own in zones], -first, axis=1)
        typical = np.ma.median(np.ma.masked_invalid(areas), axis=2).filled(0)
        pixels = LEAST_CLOUD_PIXELS * self._stack.surface.central_size[2]
        return screen(areas, np.maximum(LEAST_CLOUD_SHARE * typical, pixels), passing)

    def _of_zone(self, zone: int, least_observed: float) -> AreasThroughTime:
        is_zone = zone < len(self._seen) - 1
        beyond = self._zoning.beyond[zone] if self._zoning and is_zone else 0
        seen, filled = self._seen[zone], self._filled[zone]
        total = seen.sum(axis=1)
        ground = max(total[0] + self._hidden[zone, 0] + beyond, 1e-9)
        observed = total / np.where(total > 0, total + self._hidden[zone] + beyond, 1)
        known = np.full(len(seen), (total + filled.sum(axis=1))[self._trusted].max() / ground)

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
        return AreasThroughTime(seen, filled, observed, known, reasons, np.zeros(len(seen), bool))

    def _add(self, box: Box, wide: np.ndarray, zones: Iterator[Member]) -> None:
        # Neighbours mostly have the same classes on every date, so the work is done once for each
        # run of such pixels.
        values, runs, at_edge = _runs(_without_fringe(wide, self._trusted))
        is_seen = values != NOT_PREDICTED
        sights = is_seen & self._trusted[:, None]
        is_known = sights.any(axis=0)
        before, after, weight, is_flanked = self._bridged(values, sights, is_known)
        likelier = np.where(weight > 0.5, after, before)
        edges = _outlines(runs, at_edge, likelier, is_known, is_seen, is_flanked)
        edge_numbers = np.cumsum(at_edge).reshape(at_edge.shape) - 1
        runs, sizes = runs[:-1, :-1], self._stack.surface.pixel_areas(box)
        shared = is_known[runs] & covered(self._ground, box)
        self.ever_seen += sizes[is_known[runs]].sum()
        self.compared += sizes[shared].sum()

        is_passing = (values[1:-1] != values[2:]) & (values[:-2] == values[2:])
        is_passing &= is_seen[1:-1] & is_seen[2:]

        for zone, slices, wide_mask in ((-1, np.s_[:, :], shared), *zones):
            height, width = sizes[slices].shape
            mask = wide_mask[:height, :width]
            by_pixel = runs[slices][mask]
            starts = np.flatnonzero(np.diff(by_pixel, prepend=-1))
            inside, own = by_pixel[starts], np.add.reduceat(sizes[slices][mask], starts)
            classes = values.take(inside, axis=1)
            self._seen[zone] += self._by_class(np.arange(len(values))[:, None], classes, own)
            self._passing[zone, 1:-1] += is_passing[:, inside] @ own
            on_edge = edge_numbers[slices][mask & at_edge[slices]]
            self._outlines[:, zone] += edges.take(on_edge, axis=2).sum(axis=2, dtype=np.int32)
            dates, gaps = np.nonzero(classes == NOT_PREDICTED)
            self._hidden[zone] += np.bincount(dates, own[gaps], len(values))
            earlier, later, share = (a[dates, inside[gaps]] for a in (before, after, weight))
            self._filled[zone] += self._by_class(dates, earlier, own[gaps] * (1 - share))
            self._filled[zone] += self._by_class(dates, later, own[gaps] * share)

    def _bridged(
        self, values: np.ndarray, sights: np.ndarray, is_known: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Each run's class at the sights before and after each date, the later's weight, and
        whether there is a sight on both sides."""
        before, after, weight = values.copy(), values.copy(), np.zeros(values.shape, np.float32)
        has_gap = is_known & (values == NOT_PREDICTED).any(axis=0)
        *nearest, weight[:, has_gap] = bridge(self._stack.days, sights[:, has_gap])
        for classes, dates in zip((before, after), nearest, strict=True):
            classes[:, has_gap] = np.take_along_axis(values[:, has_gap], dates, axis=0)
        first, last = sights.argmax(axis=0), len(sights) - 1 - sights[::-1].argmax(axis=0)
        each = np.arange(len(sights))[:, None]
        return before, after, weight, (first <= each) & (each <= last)

    def _by_class(self, dates: np.ndarray, values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        number, classes = self._seen.shape[1:]
        keys = dates * (classes + 1) + np.minimum(values, classes)
        weights = np.broadcast_to(sizes, keys.shape).ravel()
        totals = np.bincount(keys.ravel(), weights, number * (classes + 1))
        return totals.reshape(number, -1)[:, :-1]


def zone_name(name: str) -> str:
    return f"{name} (zone)" if name == WHOLE else name


def _without_fringe(values: np.ndarray, trusted: np.ndarray) -> np.ndarray:
    """The edge of a radar shadow or of a scene wavers. What few dates saw there counts as never
    seen, or else it would be a gap in the outlines of all the others."""
    sights = (values[trusted] != NOT_PREDICTED).sum(axis=0, dtype=np.int16)
    # The last row and column may lie beyond the maps.
    if not (is_unseen := np.pad(sights[:-1, :-1] == 0, (0, 1))).any():
        return values
    is_fringe = scipy.ndimage.maximum_filter(is_unseen, 2 * FRINGE_PIXELS + 1) & (
        2 * sights < trusted.sum()
    )
    return np.where(is_fringe & (sights > 0), np.uint8(NOT_PREDICTED), values)


def _hide_cloud(values: np.ndarray, cloudy: np.ndarray, zones: Iterator[Member]) -> None:
    """The whole's own cloud is on the ground that is in no zone."""
    rest = np.ones(values.shape[1:], bool)
    for zone, slices, mask in zones:
        rest[slices] &= ~mask
        for date in np.flatnonzero(cloudy[zone]):
            values[date][slices][mask] = NOT_PREDICTED
    values[cloudy[-1, :, None, None] & rest] = NOT_PREDICTED


def _without(own: AreasThroughTime, cloudy: np.ndarray) -> AreasThroughTime:
    reasons = [CLOUDY if is_out else why for is_out, why in zip(cloudy, own.reasons, strict=True)]
    return replace(own, reasons=reasons)


def _where(dates: np.ndarray, own: AreasThroughTime, rest: AreasThroughTime) -> AreasThroughTime:
    """`rest`, with the areas that `own` has on some dates."""
    return replace(
        rest,
        seen=np.where(dates[:, None], own.seen, rest.seen),
        filled=np.where(dates[:, None], own.filled, rest.filled),
        observed=np.where(dates, own.observed, rest.observed),
        known=own.known,
    )


def _common_ground(footprints: Sequence[shapely.Geometry]) -> shapely.Geometry:
    """What the footprints of most dates share. An odd one narrows it only if the date that is
    gained is worth more than the ground that is lost."""
    typical = shapely.box(*np.median(shapely.bounds(footprints), axis=0))
    ordered = sorted(footprints, key=lambda own: -(own & typical).area)
    shared = list(enumerate(accumulate(ordered, shapely.intersection), 1))
    _, ground = max(shared[len(shared) // 2 :], key=lambda pair: pair[0] * pair[1].area)
    polygons, _ = polygons_in(np.array([ground]))
    return shapely.MultiPolygon(list(polygons) if ground.area else [])


def _runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A run is a part of a row whose pixels are alike on every date. These are its classes by date,
    each pixel's run, and the pixels that are unlike the one below or to the right."""
    starts = np.ones(values.shape[1:], bool)
    starts[:, 1:] = (values[..., 1:] != values[..., :-1]).any(axis=0)
    at_edge = starts[:-1, 1:] | (values[:, 1:, :-1] != values[:, :-1, :-1]).any(axis=0)
    firsts = values.reshape(len(values), -1).compress(starts.ravel(), axis=1)
    return firsts, np.cumsum(starts).reshape(starts.shape) - 1, at_edge


def _outlines(
    runs: np.ndarray,
    at_edge: np.ndarray,
    classes: np.ndarray,
    is_known: np.ndarray,
    is_seen: np.ndarray,
    is_flanked: np.ndarray,
) -> np.ndarray:
    """By date, which pixels `at_edge` have another class below or to the right, those of them where
    that was seen, and those where it was not seen both on or before and on or after that date."""
    here, below, right = (own[at_edge] for own in (runs[:-1, :-1], runs[1:, :-1], runs[:-1, 1:]))
    edges = np.zeros((3, len(classes), len(here)), bool)
    for there in below, right:
        differs = classes.take(here, 1) != classes.take(there, 1)
        differs &= is_known[here] & is_known[there]
        edges[0] |= differs
        edges[1] |= differs & is_seen.take(here, 1) & is_seen.take(there, 1)
        edges[2] |= differs & ~(is_flanked.take(here, 1) & is_flanked.take(there, 1))
    return edges
