"""The ground whose labels a model learnt from or was chosen on. A map is flattered there."""

import base64
import zlib
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS

from cryobench.core.tiling import Box
from cryobench.geo.surface import Surface
from cryobench.geo.vectors.features import Features, Polygons
from cryobench.geo.vectors.globe import polygons_in
from cryobench.geo.vectors.placing import polygons_in_pixels
from cryobench.inference.exports import Ground, ModelRecord

LONGEST_TAG = 200_000
# Decimal places that come to about a decimetre.
PLACES_OF_DEGREES, PLACES_OF_METRES = 6, 1


def trained_on_tag(model: ModelRecord, surface: Surface) -> str | None:
    """That ground on a map, in its pixels. None if either's place is not known."""
    if model.trained_on is None or not surface.is_on_earth:
        return None
    near = [polygons_in_pixels(own, surface)[0] for own in _polygons(model.trained_on)]
    shapes = shapely.intersection(np.concatenate(near), rectangle(Box(0, 0, *surface.shape)))
    step = 1
    while len(text := packed(polygons_in(shapes)[0], step)) > LONGEST_TAG:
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


def rectangle(box: Box, within: Box | None = None) -> shapely.Polygon:
    top, left = box.row + (within.row if within else 0), box.col + (within.col if within else 0)
    return shapely.box(left, top, left + box.width, top + box.height)


def _size(surface: Surface) -> str:
    return "{}x{}".format(*surface.shape)


def packed(shapes: Iterable[shapely.Geometry], step: float) -> str:
    """Their union, with its corners rounded to a multiple of `step`."""
    rounded = shapely.set_precision(np.array(list(shapes), object), step)
    parts, _ = polygons_in(np.array([shapely.union_all(rounded, grid_size=step)]))
    # In order, since neighbours have most of their digits in common.
    union = shapely.MultiPolygon(list(shapely.simplify(parts, 0))).normalize()
    text = shapely.to_wkt(union, PLACES_OF_DEGREES)
    return base64.b64encode(zlib.compress(text.encode(), 9)).decode()


def _unpacked(text: str) -> shapely.Geometry:
    return shapely.from_wkt(zlib.decompress(base64.b64decode(text)).decode())
