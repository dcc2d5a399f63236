"""The ground whose labels a model learnt from or was chosen on. A map is flattered there."""

import base64
import zlib
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS

from cryobench.core.boxes import Box
from cryobench.datasets.manifest import Manifest, Tile
from cryobench.experiment.exports import Ground, ModelRecord
from cryobench.geo.ground import Place, affine_map, to_degrees
from cryobench.geo.surface import Surface
from cryobench.geo.vectors.features import Features
from cryobench.geo.vectors.globe import polygons_in
from cryobench.geo.vectors.overlay import polygons_in_pixels
from cryobench.geo.vectors.polygons import Polygons

LONGEST_TAG = 200_000
# Decimal places that come to about a decimetre.
PLACES_OF_DEGREES, PLACES_OF_METRES = 6, 1


def outlines_of(used: Iterable[tuple[Manifest, Iterable[Tile]]]) -> tuple[Ground, ...] | None:
    """Of some tiles, each set with the fold that used it. None if one has no place on Earth."""
    by_place: dict[Place, list[shapely.Geometry]] = defaultdict(list)
    seen = set()
    for manifest, tiles in used:
        places = {(source.found_in, source.name): source.place for source in manifest.sources}
        for tile in tiles:
            if not (place := places[tile.found_in, tile.sample]) or not to_degrees(place.crs):
                return None
            gaps = tuple(_rectangle(gap, tile.box) for gap in manifest.withheld(tile))
            if (place, tile.box, gaps) not in seen:
                seen.add((place, tile.box, gaps))
                whole = _rectangle(tile.box)
                by_place[place].append(whole - shapely.union_all(gaps) if gaps else whole)
    by_crs = defaultdict(list)
    for place, shapes in by_place.items():
        to_map = partial(affine_map, place.transform)
        by_crs[place.crs].extend(shapely.transform(shapes, to_map, interleaved=False))
    return tuple(
        Ground(crs=crs, shapes=_packed(shapes, 10.0**-places))
        for crs, shapes in by_crs.items()
        for is_degrees in [CRS.from_user_input(crs).is_geographic]
        for places in [PLACES_OF_DEGREES if is_degrees else PLACES_OF_METRES]
    )


def trained_on_tag(model: ModelRecord, surface: Surface) -> str | None:
    """That ground on a map, in its pixels. None if either's place is not known."""
    if model.trained_on is None or not surface.is_on_earth:
        return None
    near = [polygons_in_pixels(own, surface)[0] for own in _polygons(model.trained_on)]
    shapes = shapely.intersection(np.concatenate(near), _rectangle(Box(0, 0, *surface.shape)))
    step = 1
    while len(text := _packed(polygons_in(shapes)[0], step)) > LONGEST_TAG:
        step *= 4
    return f"{_size(surface)} {text}"


def trained_ground(tag: str | None, surface: Surface) -> shapely.Geometry | None:
    """In columns and rows. None with no tag, or on a map that a GIS has since cut or warped."""
    size, _, text = (tag or "").partition(" ")
    try:
        return _unpacked(text) if size == _size(surface) else None
    except (ValueError, zlib.error, shapely.errors.ShapelyError):
        return None


@lru_cache(maxsize=1)
def _polygons(trained_on: tuple[Ground, ...]) -> list[Polygons]:
    """Unpacked once for all of a model's maps."""
    found = []
    for outlines in trained_on:
        shapes, _ = polygons_in(np.array([_unpacked(outlines.shapes)]))
        crs, rows = CRS.from_user_input(outlines.crs), np.arange(len(shapes))
        found.append(Polygons(Features(Path(), crs, shapes, rows, {}, False), shapes, rows, []))
    return found


def _rectangle(box: Box, within: Box | None = None) -> shapely.Polygon:
    top, left = box.row + (within.row if within else 0), box.col + (within.col if within else 0)
    return shapely.box(left, top, left + box.width, top + box.height)


def _size(surface: Surface) -> str:
    return "{}x{}".format(*surface.shape)


def _packed(shapes: Iterable[shapely.Geometry], step: float) -> str:
    """Their union, with its corners rounded to a multiple of `step`."""
    rounded = shapely.set_precision(np.array(list(shapes), object), step)
    parts, _ = polygons_in(np.array([shapely.union_all(rounded, grid_size=step)]))
    # In order, since neighbours have most of their digits in common.
    union = shapely.MultiPolygon(list(shapely.simplify(parts, 0))).normalize()
    text = shapely.to_wkt(union, PLACES_OF_DEGREES)
    return base64.b64encode(zlib.compress(text.encode(), 9)).decode()


def _unpacked(text: str) -> shapely.Geometry:
    return shapely.from_wkt(zlib.decompress(base64.b64decode(text)).decode())
