"""A map's polygons, and the lines along which its ice meets its water, as a GeoPackage."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import scipy
import shapely

from cryobench.core.labels import FrontClasses
from cryobench.core.tiling import Box
from cryobench.geo.surface import Surface
from cryobench.geo.vectors.writing import traced, writing_geopackage
from cryobench.metrics.shapes import SHORTEST_FRONT_METRES
from cryobench.predict.zonal import NO_ZONE, Zoning

ROWS_AT_ONCE = 512
# Lines this close are one front, broken by a stray pixel or a stripe with no data.
WIDEST_GAP_PIXELS = 4
# With no pixel size. It is 750 m at 30 m.
SHORTEST_FRONT_PIXELS = 25


def write_vectors(
    target: Path,
    read: Callable[[Box], np.ndarray],
    surface: Surface,
    classes: Sequence[str],
    front: FrontClasses | None,
    zoning: Zoning | None = None,
    caption: str = "",
) -> None:
    """Polygons end where their zone does, and a size that is not known is null. `caption` is what
    a reader of the areas must know."""
    names = np.array(classes, object)
    zones = np.array([None, *(zoning.zones.names if zoning else ())], object)

    def codes(box: Box) -> np.ndarray:
        values = read(box).astype(np.int32)
        places = zoning.numbered(box) - NO_ZONE if zoning else 0
        return np.where(values < len(names), places * len(names) + values, -1)

    with writing_geopackage(target, surface.where.map_crs) as package:
        for polygons, found in traced(codes, surface.shape):
            places, values = np.divmod(found, len(names))
            km2 = surface.areas(polygons) / (1e6 if surface.has_size else np.nan)
            fields = {"class": names[values], "value": values, "area_km2": km2}
            fields |= {"zone": zones[places]} if zoning else {}
            package.add("polygons", "Polygon", surface.on_map(polygons), fields, caption)
        if front:
            lines, km = front_lines(read, surface, *map(classes.index, (front.ice, front.water)))
            package.add("fronts", "LineString", surface.on_map(lines), {"length_km": km})


def front_lines(
    read: Callable[[Box], np.ndarray], surface: Surface, ice: int, water: int
) -> tuple[np.ndarray, np.ndarray]:
    """The long ones in columns and rows, and their lengths in km, which may be NaN."""
    lines = _shared_edges(read, surface.shape, ice, water)
    if not len(lines):
        return lines, np.zeros(0)
    lengths = surface.lengths(lines)
    near = shapely.STRtree(lines).query(lines, "dwithin", WIDEST_GAP_PIXELS)
    _, fronts = scipy.sparse.csgraph.connected_components(
        scipy.sparse.coo_array((np.ones(near.shape[1]), tuple(near)))
    )
    shortest = SHORTEST_FRONT_METRES if surface.has_size else SHORTEST_FRONT_PIXELS
    kept = np.bincount(fronts, lengths)[fronts] > shortest
    return lines[kept], lengths[kept] / (1e3 if surface.has_size else np.nan)


def _shared_edges(
    read: Callable[[Box], np.ndarray], shape: tuple[int, int], ice: int, water: int
) -> np.ndarray:
    """Lines with ice on one side and water on the other. A closed one is an iceberg or a pond."""
    (height, width), edges = shape, []
    for top in range(0, height, ROWS_AT_ONCE):
        values = read(Box(top, 0, min(ROWS_AT_ONCE + 1, height - top), width))
        side = (values == ice).astype(np.int8) - (values == water)
        beside, below = side[:ROWS_AT_ONCE, :-1] * side[:ROWS_AT_ONCE, 1:], side[:-1] * side[1:]
        for product, start in ((beside, (1, 0)), (below, (0, 1))):
            corners = np.argwhere(product < 0)[:, ::-1] + (0, top)
            edges.append(np.stack([corners + start, corners + 1], axis=1))
    merged = shapely.line_merge(
        shapely.multilinestrings(shapely.linestrings(np.concatenate(edges)))
    )
    lines = shapely.get_parts(merged)
    # The steps of the pixels would make a slanting front up to 41 % too long.
    return shapely.simplify(lines[~shapely.is_closed(lines)], 1.0)
