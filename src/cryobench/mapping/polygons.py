"""A map's polygons and front lines, as a GeoPackage."""

import shutil
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyogrio.raw
import rasterio
import rasterio.features
import shapely
from pyogrio.errors import DataLayerError, DataSourceError
from pyproj import Geod, Transformer
from rasterio.windows import Window
from scipy.sparse import coo_array, csgraph

from cryobench.datasets.declaration import FrontClasses
from cryobench.geo.georeference import Georeference
from cryobench.geo.ground import to_degrees
from cryobench.metrics.fronts import SHORTEST_FRONT_METRES

POLYGONS_AT_ONCE = 20_000
ROWS_AT_ONCE = 512
# An edge that is straight in pixels is a curve on the ground.
LONGEST_EDGE_PIXELS = 16
# Lines this close are one front, broken by a stray pixel or a stripe with no data.
WIDEST_GAP_PIXELS = 4
# With no pixel size. It is 750 m at 30 m.
SHORTEST_FRONT_PIXELS = 25


class _Ground:
    """Turns shapes in pixel coordinates into shapes on the map, and measures them."""

    def __init__(self, where: Georeference, shape: tuple[int, int], metres: float | None) -> None:
        self.where, self._metres = where, metres
        centre = np.array([shape[1] / 2]), np.array([shape[0] / 2])
        crs = where.map_crs
        self._degrees = to_degrees(crs) if crs and where.sizes(*centre[::-1]) is not None else None
        if self._degrees:
            [lon], [lat] = self._degrees.transform(*where.to_map(*centre))
            equal_area = f"+proj=laea +lon_0={lon} +lat_0={lat} +ellps=WGS84"
            self._flat = Transformer.from_crs("EPSG:4326", equal_area, always_xy=True)

    def on_map(self, shapes: np.ndarray) -> np.ndarray:
        fine = shapes if self.where.transform else shapely.segmentize(shapes, LONGEST_EDGE_PIXELS)
        return shapely.transform(fine, self.where.to_map, interleaved=False)

    def _in_degrees(self, shapes: np.ndarray, degrees: Transformer) -> np.ndarray:
        fine = shapely.segmentize(shapes, LONGEST_EDGE_PIXELS)
        on_map = shapely.transform(fine, self.where.to_map, interleaved=False)
        return shapely.transform(on_map, degrees.transform, interleaved=False)

    def km2(self, polygons: np.ndarray) -> np.ndarray:
        if self._metres or not self._degrees:
            return shapely.area(polygons) * (self._metres or np.nan) ** 2 / 1e6
        in_degrees = self._in_degrees(polygons, self._degrees)
        return (
            shapely.area(shapely.transform(in_degrees, self._flat.transform, interleaved=False))
            / 1e6
        )

    def km(self, lines: np.ndarray) -> np.ndarray:
        if self._metres or not self._degrees:
            return shapely.length(lines) * (self._metres or np.nan) / 1e3
        length = Geod(ellps="WGS84").geometry_length
        return np.array([length(line) / 1e3 for line in self._in_degrees(lines, self._degrees)])


def write_vectors(
    draft: Path,
    target: Path,
    classes: Sequence[str],
    front: FrontClasses | None,
    where: Georeference,
    shape: tuple[int, int],
    metres: float | None,
) -> None:
    """`draft` is the map in pixel coordinates. A size that is not known is null."""
    ground, names = _Ground(where, shape, metres), np.array(classes, object)

    def write(
        layer: str, kind: str, shapes: np.ndarray, fields: dict[str, Any], append: bool
    ) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "'crs' was not provided")
            try:
                pyogrio.raw.write(
                    str(plain),
                    shapely.to_wkb(ground.on_map(shapes)),
                    list(fields.values()),
                    list(fields),
                    layer=layer,
                    driver="GPKG",
                    geometry_type=kind,
                    crs=where.map_crs,
                    append=append,
                    # QGIS's long-term releases warn of anything newer.
                    dataset_options={"VERSION": "1.3"},
                )
            except (DataLayerError, DataSourceError) as error:
                raise OSError(str(error)) from error

    with rasterio.open(draft) as file, tempfile.TemporaryDirectory() as scratch:
        # pyogrio would take a ! in the user's path for the end of an archive's name.
        plain = Path(scratch) / "map.gpkg"
        for number, (polygons, values) in enumerate(_polygons(file, len(classes))):
            fields = {"class": names[values], "value": values, "area_km2": ground.km2(polygons)}
            write("polygons", "Polygon", polygons, fields, append=number > 0)
        if front:
            lines = _shared_edges(file, classes.index(front.ice), classes.index(front.water))
            lengths = ground.km(lines)
            kept = _long_enough(lines, lengths)
            write("fronts", "LineString", lines[kept], {"length_km": lengths[kept]}, append=False)
        shutil.move(plain, target)


def _polygons(
    file: rasterio.DatasetReader, classes: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """In batches, and at least one, so that an empty map still has its layer."""
    found = (pair for pair in rasterio.features.shapes(rasterio.band(file, 1)) if pair[1] < classes)
    while True:
        batch = list(islice(found, POLYGONS_AT_ONCE))
        polygons = np.array([shapely.geometry.shape(outline) for outline, _ in batch], object)
        yield polygons, np.array([value for _, value in batch], np.int32)
        if len(batch) < POLYGONS_AT_ONCE:
            return


def _shared_edges(file: rasterio.DatasetReader, ice: int, water: int) -> np.ndarray:
    """Lines with ice on one side and water on the other. A closed one is an iceberg or a pond."""
    edges = []
    for top in range(0, file.height, ROWS_AT_ONCE):
        values = file.read(
            1, window=Window(0, top, file.width, min(ROWS_AT_ONCE + 1, file.height - top))
        )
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


def _long_enough(lines: np.ndarray, km: np.ndarray) -> np.ndarray:
    if not len(lines):
        return np.zeros(0, bool)
    near = shapely.STRtree(lines).query(lines, "dwithin", WIDEST_GAP_PIXELS)
    _, fronts = csgraph.connected_components(coo_array((np.ones(near.shape[1]), tuple(near))))
    if np.isnan(km).any():
        return np.bincount(fronts, shapely.length(lines))[fronts] > SHORTEST_FRONT_PIXELS
    return np.bincount(fronts, km)[fronts] > SHORTEST_FRONT_METRES / 1e3
