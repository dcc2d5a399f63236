"""Zonal statistics: each class's area in a map, as a whole and in named polygons."""

import hashlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy
import shapely
from affine import Affine
from rasterio.features import rasterize

from cryobench.core.diagnostics import Diagnostic
from cryobench.core.errors import DataError, SettingsError
from cryobench.core.hashing import content_key
from cryobench.core.progress import log
from cryobench.core.text import few
from cryobench.core.tiling import Box
from cryobench.geo.labels import outlines
from cryobench.geo.labels.classes import STRAY
from cryobench.geo.objects import Shapes, as_file, naming_objects
from cryobench.geo.surface import Surface
from cryobench.geo.vectors.features import (
    Features,
    Polygons,
    as_text,
    matching,
    nothing_matches,
    polygons_of,
)
from cryobench.geo.vectors.globe import polygons_in
from cryobench.geo.vectors.placing import polygons_in_pixels, read_overlay, true_area
from cryobench.geo.vectors.writing import writing_geopackage

# The zones of a folder's latest maps, which `series` takes by default.
ZONES_USED = "zones.used.gpkg"

NO_ZONE = -1
# The rows of a tally that follow those of its zones.
PART, WHOLE = -2, -1
FEW_BINS = 16
WIDEST_BUFFER_PIXELS = 500
# So that a pixel's centre is never on the border of two zones, and in both.
NUDGE = 1e-6

# Of an area. Unseen ground that is smaller does not keep it from counting as whole.
NEGLIGIBLE = 0.01


@dataclass(frozen=True)
class Zones:
    """Made by `read_zones`. `numbers` has each polygon's index in `names`. It is negative for
    a neighbour, which was not chosen but keeps a buffer off its ground."""

    names: list[str]
    polygons: Polygons
    numbers: np.ndarray
    buffer: float

    def __repr__(self) -> str:
        return f"<Zones of {self.path.name}: {few(self.names)}>"

    @property
    def path(self) -> Path:
        return self.polygons.features.path

    @cached_property
    def key(self) -> str:
        """Tells these zones from others."""
        shapes = hashlib.sha256(b"".join(shapely.to_wkb(self.polygons.shapes))).hexdigest()
        crs = str(self.polygons.features.crs)
        return content_key(shapes, self.names, self.numbers.tolist(), crs, float(self.buffer))

    def keep(self, target: Path) -> None:
        crs = self.polygons.features.crs
        names = np.array([*self.names, None], object)[self.numbers.clip(-1)]
        buffers = np.full(len(names), float(self.buffer))
        fields: dict[str, np.ndarray] = {"zone": names, "buffer_m": buffers}
        with writing_geopackage(target, crs.to_wkt() if crs else None) as package:
            package.add("zones", "Polygon", self.polygons.shapes, fields)


@naming_objects()
def read_zones(
    file: Shapes,
    field: str | None = None,
    *,
    layer: str | None = None,
    where: str | None = None,
    buffer: float = 0,
) -> Zones:
    """Read the polygons by which areas are split, such as the glaciers of an inventory.

    Pass the result as the `zones` of `Model.write_map`, `series` or `assess`. Those also take the
    file itself, so this is needed only for `layer`, `where` or `buffer`.

    Args:
        file: Polygons in any GIS format that labels may have, or a GeoDataFrame.
        field: The field that names the zones. By default, the first id or name that tells them
            all apart. Features of one name are one zone, and those with none go by number.
        layer: The layer to read, if the file has several.
        where: A filter in OGR SQL that chooses among the features.
        buffer: Widens each zone by this many metres, onto ground that is in no other zone.

    Returns:
        The zones. Their `names` lists what they are called in the tables.

    Raises:
        CryobenchError: If the file cannot be read or holds no polygon, if the field or layer is
            unknown, if `where` is invalid or matches nothing, or if `buffer` is negative.

    Example:
        glaciers = cryobench.read_zones("rgi.gpkg", "RGIId", where="Area > 1", buffer=100)
        made = model.write_map("scene.tif", "maps", zones=glaciers)
    """
    if not 0 <= buffer < math.inf:
        raise SettingsError(f"--buffer is a distance in metres, from 0 up, and not {buffer:g}")
    features = read_overlay(file := as_file(file, "zones"), layer)
    chosen = matching(features, where)
    if where is not None and not chosen.any():
        raise DataError(nothing_matches(features, where))
    if (types := outlines.line_types(features)) is not None:
        labels = np.where(types == outlines.GLACIER, 0, STRAY)
        polygons, *_ = outlines.glims_polygons(features, types, chosen, labels, where)
    else:
        polygons = polygons_of(features, np.flatnonzero(chosen))
    log_faults(polygons.diagnostics)
    if not len(polygons.shapes):
        raise DataError(f"{file} holds no polygon, so there are no zones")
    rows, index = np.unique(polygons.rows, return_inverse=True)
    by_row = feature_names(features, rows, field)
    if shared := [name for name, n in Counter(by_row).items() if n > 1 and types is None]:
        log.warning("%s: features of one name are one zone: %s", file, few(shared))
    names = [by_row[row] for row in index]
    if buffer and not chosen.all():
        is_ground = shapely.get_dimensions(features.shapes) == 2
        is_ground &= True if types is None else types == outlines.GLACIER
        others = polygons_of(features, np.flatnonzero(is_ground & ~chosen))
        polygons = _with_neighbours(polygons, others)
    return _numbered(polygons, names + [""] * (len(polygons.shapes) - len(names)), buffer)


def log_faults(diagnostics: Iterable[Diagnostic]) -> None:
    """Those of a file of polygons. One with no cases names the file itself."""
    for one in diagnostics:
        in_full = f"{one.subject}: {one.message}: {few(one.cases)}"
        log.warning("%s", in_full if one.cases else one.message)


def _with_neighbours(chosen: Polygons, others: Polygons) -> Polygons:
    """One that lies over a chosen polygon is its outline of another date, and no neighbour."""
    is_apart = np.ones(len(others.shapes), bool)
    is_apart[chosen.tree.query(shapely.point_on_surface(others.shapes), "within")[0]] = False
    is_apart[others.tree.query(shapely.point_on_surface(chosen.shapes), "within")[1]] = False
    shapes = np.concatenate([chosen.shapes, others.shapes[is_apart]])
    return replace(chosen, shapes=shapes, rows=np.concatenate([chosen.rows, others.rows[is_apart]]))


def _numbered(polygons: Polygons, names: list[str], buffer: float) -> Zones:
    """`names` has that of each polygon, and is empty for a neighbour."""
    numbers = {name: number for number, name in enumerate(filter(None, dict.fromkeys(names)))}
    each = [numbers.get(name, -1 - index) for index, name in enumerate(names)]
    return Zones(list(numbers), polygons, np.array(each), buffer)


def as_zones(zones: "Zones | Shapes | None", field: str | None) -> Zones | None:
    """From the arguments of a public function."""
    if field is not None and (zones is None or isinstance(zones, Zones)):
        raise SettingsError("--zone-field names a field of the file in --zones. Give that too")
    return zones if zones is None or isinstance(zones, Zones) else read_zones(zones, field)


def kept_zones(folder: Path) -> Zones | None:
    if not (folder / ZONES_USED).exists():
        return None
    features = read_overlay(folder / ZONES_USED, None)
    polygons = polygons_of(features, np.arange(len(features.ids)))
    names = list(map(as_text, features.values("zone")[polygons.rows]))
    return _numbered(polygons, names, float(features.values("buffer_m").max(initial=0)))


def feature_names(features: Features, rows: np.ndarray, field: str | None) -> list[str]:
    """With no `field`, the first id or name that tells them all apart, and else their numbers."""
    if field is None:
        keys = (key for key in features.columns if re.search("(?i)(id|name|zone)$", key))
        spelt = ([as_text(value) for value in features.columns[key][rows]] for key in keys)
        names = next((own for own in spelt if len({*own} - {""}) == len(rows)), [""] * len(rows))
        if len(rows) == 1:
            return [names[0] or features.path.stem]
    else:
        names = [as_text(value) for value in features.values(field)[rows]]
    numbered = [f"feature {number}" for number in features.ids[rows]]
    if blank := [number for number, name in zip(numbered, names, strict=True) if not name]:
        has = f"no {field}" if field else "no field that names each"
        log.warning("%s has %s, so some go by number: %s", features.path, has, few(blank))
    return [name or number for number, name in zip(numbered, names, strict=True)]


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
        rows, cols = scipy.ndimage.distance_transform_edt(seeds == NO_ZONE, sides, False, True)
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


@dataclass(frozen=True)
class ZoneArea:
    """`pixels` and `area_km2` are by class, and count only the share of the zone that was
    `observed`. `area_km2` is None if none was, or if the pixel size is not known."""

    pixels: dict[str, int]
    area_km2: dict[str, float] | None
    observed: float

    def whole_km2(self, name: str) -> float | None:
        """A class's area in all of the zone. None if the unseen ground could change it."""
        if not self.area_km2:
            return None
        unseen = sum(self.area_km2.values()) * (1 / self.observed - 1)
        return self.area_km2[name] if unseen <= NEGLIGIBLE * self.area_km2[name] else None


def _histogram(values: np.ndarray, bins: int) -> np.ndarray:
    """For a few bins, a pass for each is quicker than `bincount`."""
    if bins > FEW_BINS:
        return np.bincount(values.ravel(), minlength=bins)
    return np.array([np.count_nonzero(values == own) for own in range(bins)])


class Areas:
    """The tally of a raster's classes, which are added a box at a time.

    `pixels` and `sizes` have a column for each class, and a last one for any higher value, which is
    no data. They have a row for each zone, then one for the `part` if that gives the mask of a box,
    and a last one for the whole.
    """

    def __init__(
        self,
        surface: Surface,
        classes: Sequence[str],
        zoning: Zoning | None = None,
        part: Callable[[Box], np.ndarray] | None = None,
    ) -> None:
        self._surface, self._classes, self.zoning, self._part = surface, classes, zoning, part
        shape = (len(zoning.zones.names) if zoning else 0) + bool(part) + 1, len(classes) + 1
        self.pixels, self.sizes = np.zeros(shape, np.int64), np.zeros(shape)

    def members(self, box: Box) -> Iterator[Member]:
        """The pixels of each row but the whole's."""
        if self._part:
            yield Member(PART, np.s_[:, :], self._part(box))
        if self.zoning:
            yield from self.zoning.members(box)

    def add(self, box: Box, classes: np.ndarray) -> None:
        columns = len(self._classes) + 1
        values, sizes = np.minimum(classes, columns - 1), self._surface.pixel_areas(box)

        def tally(values: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return _histogram(values, columns), np.bincount(values.ravel(), sizes.ravel(), columns)

        tallies = [(WHOLE, whole := tally(values, sizes))]
        for row, slices, mask in self.members(box):
            is_whole = mask.shape == values.shape and mask.all()
            own = whole if is_whole else tally(values[slices][mask], sizes[slices][mask])
            tallies.append((row, own))
        for row, (pixels, areas) in tallies:
            self.pixels[row] += pixels
            self.sizes[row] += areas

    @property
    def whole(self) -> ZoneArea:
        """Its `observed` is a share of the whole grid."""
        return self._area(WHOLE, 0)

    @property
    def by_zone(self) -> dict[str, ZoneArea]:
        if not (zoning := self.zoning):
            return {}
        return {name: self._area(n, zoning.beyond[n]) for n, name in enumerate(zoning.zones.names)}

    def _area(self, row: int, beyond: float) -> ZoneArea:
        *sizes, hidden = self.sizes[row].tolist()
        seen = sum(sizes)
        is_known = bool(self._surface.km2(seen))
        return ZoneArea(
            dict(zip(self._classes, self.pixels[row, :-1].tolist(), strict=True)),
            {n: s / 1e6 for n, s in zip(self._classes, sizes, strict=True)} if is_known else None,
            float(seen / (seen + hidden + beyond)) if seen else 0.0,
        )
