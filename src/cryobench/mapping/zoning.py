"""Which pixels of a map lie in which zone, and how much of each zone lies beyond the map."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import shapely
from affine import Affine
from rasterio.features import rasterize
from scipy import ndimage

from cryobench.core.boxes import Box
from cryobench.core.errors import DataError
from cryobench.geo.surface import Surface
from cryobench.geo.vectors.globe import polygons_in
from cryobench.geo.vectors.overlay import polygons_in_pixels, true_area
from cryobench.mapping.zones import Zones

NO_ZONE = -1
WIDEST_BUFFER_PIXELS = 500
# So that a pixel's centre is never on the border of two zones, and in both.
NUDGE = 1e-6


class Member(NamedTuple):
    """A zone's pixels in a box: those of `slices` where `mask` is true."""

    zone: int
    slices: tuple[slice, slice]
    mask: np.ndarray


class Zoning:
    """Zones on a map's grid. A pixel is in every zone that covers its centre. One that is in none
    goes to the nearest, if that one's buffer reaches it.

    `outlines` are those near the map, in columns and rows, with the largest first.
    """

    def __init__(self, zones: Zones, surface: Surface) -> None:
        self.zones, self._surface = zones, surface
        self._halo = _buffer_pixels(zones, surface)
        parts, owners = polygons_in_pixels(zones.polygons, surface, self._halo)
        self._kept = np.isin(np.arange(len(zones.numbers)), owners)
        by_zone = defaultdict(list)
        for part, zone in zip(parts, zones.numbers[owners].tolist(), strict=True):
            by_zone[zone].append(part)
        whole = [own[0] if len(own) == 1 else shapely.union_all(own) for own in by_zone.values()]
        order = np.argsort(-shapely.area(whole), kind="stable")
        self._numbers = np.array(list(by_zone), int)[order]
        self._shapes = np.array(whole, object)[order]
        self._is_zone = self._numbers >= 0
        self.outlines, self._reaches = self._shapes[self._is_zone], self._shapes.copy()
        self._reaches[self._is_zone] = _buffered(self.outlines, zones.buffer, surface)
        self._tree = shapely.STRtree(self._reaches)

    def members(self, box: Box) -> Iterator[Member]:
        """With the largest zones first."""
        near = np.sort(self._tree.query(_frame(box)))
        near = near[self._is_zone[near]]
        nearest = self._nearest(box) if self._halo and len(near) else None
        for index in near.tolist():
            if not (own := box.overlap(_box_of(self._reaches[index]))):
                continue
            slices, mask = own.within(box).slices, covered(self._shapes[index], own)
            if nearest is not None:
                mask |= covered(self._reaches[index], own) & (nearest[slices] == index)
            yield Member(int(self._numbers[index]), slices, mask)

    def numbered(self, box: Box) -> np.ndarray:
        """One zone for each pixel: the smallest that has it, or NO_ZONE."""
        numbers = np.full((box.height, box.width), NO_ZONE, np.int32)
        for zone, slices, mask in self.members(box):
            numbers[slices][mask] = zone
        return numbers

    def label_points(self, most: int) -> dict[str, np.ndarray]:
        """Where to write each zone's name. None is named if the map has more than `most`."""
        shown = shapely.clip_by_rect(self.outlines, *_frame(Box(0, 0, *self._surface.shape)).bounds)
        numbers = self._numbers[self._is_zone][~shapely.is_empty(shown)]
        if len(numbers) > most:
            return {}
        points = shapely.get_coordinates(shapely.point_on_surface(shown))
        return {self.zones.names[n]: point for n, point in zip(numbers, points, strict=True)}

    @cached_property
    def beyond(self) -> np.ndarray:
        """Each zone's area outside the map, in the unit of `pixel_areas`. Infinite for one that is
        nowhere near."""
        zones, surface = self.zones, self._surface
        frame, found = _frame(Box(0, 0, *surface.shape)), np.full(len(zones.names), np.inf)
        found[self._numbers[self._is_zone]] = 0
        has_far_parts = np.isin(self._numbers, zones.numbers[~self._kept])
        strays = has_far_parts | ~shapely.covers(frame, self._reaches)
        for index in np.flatnonzero(strays & self._is_zone):
            zone, outline, reach = self._numbers[index], self._shapes[index], self._reaches[index]
            source = zones.polygons.shapes[zones.numbers == zone]
            if surface.is_on_earth:
                inside = surface.areas(polygons_in(np.array([outline & frame]))[0]).sum()
                found[zone] = max(true_area(source, zones.polygons.features.crs) - inside, 0)
            else:
                scale = abs(surface.where.transform.determinant) if surface.where.transform else 1
                whole = shapely.union_all(shapely.make_valid(source)).area / scale
                found[zone] = max(whole - (outline & frame).area, 0) * surface.central_size[2]
            if self._halo:
                fringe = reach - shapely.union_all([frame, *self._shapes[self._tree.query(reach)]])
                found[zone] += fringe.area * surface.central_size[2]
        # An edge that runs along the map's own may stray over it by rounding.
        found[found < surface.central_size[2] / 2] = 0
        return found

    def _nearest(self, box: Box) -> np.ndarray:
        """For the pixels in no zone, the index of the nearest outline."""
        wide = box.widened(self._halo)
        inside, seeds = (np.full((wide.height, wide.width), NO_ZONE, np.int32) for _ in range(2))
        for index in np.sort(self._tree.query(_frame(wide))).tolist():
            if own := wide.overlap(_box_of(outline := self._shapes[index])):
                slices, mask = own.within(wide).slices, covered(outline, own)
                inside[slices][mask] = index
                # A zone may be too small to cover the centre of any pixel.
                seeds[slices][mask if mask.any() else covered(outline, own, True)] = index
        sides = self._surface.central_size[:2]
        rows, cols = ndimage.distance_transform_edt(seeds == NO_ZONE, sides, False, True)
        return np.where(inside == NO_ZONE, seeds[rows, cols], NO_ZONE)[box.within(wide).slices]


def _buffer_pixels(zones: Zones, surface: Surface) -> int:
    if not zones.buffer:
        return 0
    if not surface.has_size:
        raise DataError("--buffer is in metres, and this map has no pixel size. Give --pixel-size")
    height, width = surface.shape
    sides = surface.sizes([0, 0, height, height, height / 2], [0, width, 0, width, width / 2])[:2]
    pixels = zones.buffer / np.nanmin([*sides.ravel(), *surface.central_size[:2]])
    if pixels > WIDEST_BUFFER_PIXELS:
        raise DataError(
            f"--buffer {zones.buffer:g} m is {pixels:,.0f} px of this map, and the limit is "
            f"{WIDEST_BUFFER_PIXELS}. Lower it, or widen the zones in a GIS"
        )
    return math.ceil(pixels) + 2


def _buffered(outlines: np.ndarray, metres: float, surface: Surface) -> np.ndarray:
    if not (metres and len(outlines)):
        return outlines
    centres = shapely.get_coordinates(shapely.centroid(outlines))
    cols, rows = np.clip(centres, 0, surface.shape[::-1]).T
    sides = surface.sizes(rows, cols)[1::-1].T

    def scaled(shapes: np.ndarray, by: np.ndarray) -> np.ndarray:
        each = by.repeat(shapely.get_num_coordinates(shapes), axis=0)
        return shapely.transform(shapes, lambda points: points * each)

    return scaled(shapely.buffer(scaled(outlines, sides), metres, quad_segs=16), 1 / sides)


def _frame(box: Box) -> shapely.Polygon:
    return shapely.box(box.col, box.row, box.col + box.width, box.row + box.height)


def _box_of(shape: shapely.Geometry) -> Box:
    left, top, right, bottom = map(math.floor, shape.bounds)
    return Box(top, left, bottom + 1 - top, right + 1 - left)


def covered(shape: shapely.Geometry, box: Box, all_touched: bool = False) -> np.ndarray:
    """The pixels of the box whose centres lie in a shape of columns and rows."""
    # A large zone is in many boxes, and each needs few of its corners.
    near = shapely.clip_by_rect(shape, *_frame(box.widened(2)).bounds)
    if near.is_empty:
        return np.zeros((box.height, box.width), bool)
    corner, size = Affine.translation(box.col + NUDGE, box.row + NUDGE), (box.height, box.width)
    return rasterize([near], size, transform=corner, all_touched=all_touched, dtype="uint8") > 0
