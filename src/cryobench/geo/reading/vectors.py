"""Labels from polygons in a GeoPackage, Shapefile or GeoJSON, in any coordinate system."""

import threading
from collections import Counter
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyogrio
import shapely
from affine import Affine
from pyogrio.errors import DataLayerError, DataSourceError
from rasterio.crs import CRS
from rasterio.features import rasterize
from rasterio.warp import transform, transform_bounds

from cryobench.core.boxes import Box
from cryobench.core.errors import DataError, unknown
from cryobench.core.labels import IGNORED, NO_DATA
from cryobench.geo.reading.layers import Layer
from cryobench.geo.reading.masks import LabelRules

SHAPEFILE_PARTS = (".dbf", ".prj", ".shx", ".cpg")
# Borrowed while rasterising: no polygon is ever given this label.
UNCOVERED = NO_DATA
LONGEST_EDGE_DEGREES, LONGEST_EDGE_METRES = 0.02, 2000

_loading = threading.Lock()


class _Features(NamedTuple):
    crs: CRS
    tree: shapely.STRtree
    values: list[object]


class PolygonMask:
    """A pixel takes the class of the polygon over its centre; a later class wins an overlap."""

    def __init__(self, path: Path, image: Layer, rules: LabelRules) -> None:
        if image.grid is None or image.grid.crs is None:
            raise DataError(
                f"{image.path} is not georeferenced, so the polygons of {path} cannot be placed "
                "on it. Georeference it, or use raster masks"
            )
        self._path, self._rules, self._transform = path, rules, image.grid.transform
        companions = [path.with_suffix(s) for x in SHAPEFILE_PARTS for s in (x, x.upper())]
        self.files = [path, *companions, path.with_name(f"{path.name}-wal")]
        stamp = tuple(file.stat().st_ctime_ns for file in self.files if file.exists())
        with _loading:
            features = _load(path, rules.layer, rules.field, stamp)
        self._labels_of_file = self._labels(features.values)

        # Only nearby polygons are projected: far ones can turn inside out and cover the scene.
        extent = _extent(self._transform, Box(0, 0, *image.shape))
        crs = image.grid.crs
        near = _near(features, crs, extent)
        near = near[np.argsort(self._labels_of_file[near], kind="stable")]

        def project(points: np.ndarray) -> np.ndarray:
            return np.column_stack(transform(features.crs, crs, *points.T))

        shapes = features.tree.geometries[near]
        if features.crs != crs:
            # An edge that is straight in its own system is a curve in another.
            shapes = shapely.segmentize(
                shapes, LONGEST_EDGE_DEGREES if features.crs.is_geographic else LONGEST_EDGE_METRES
            )
        self._tree = shapely.STRtree(shapely.transform(shapes, project))
        self._near_labels = self._labels_of_file[near]

    def read(self, box: Box) -> np.ndarray:
        labels = np.full((box.height, box.width), UNCOVERED, np.uint8)
        found = np.sort(self._tree.query(shapely.box(*_extent(self._transform, box))))
        if len(found):
            shapes = zip(self._tree.geometries[found], self._near_labels[found], strict=True)
            corner = self._transform @ Affine.translation(box.col, box.row)
            rasterize(shapes, out=labels, transform=corner)
        if (uncovered := labels == UNCOVERED).any():
            labels[uncovered] = self._outside()
        return labels

    def _labels(self, values: list[object]) -> np.ndarray:
        legend = self._rules.legend
        if self._rules.field is None:
            last, codes = list(legend.classes.items())[-1]
            if 0 in codes:
                raise DataError(
                    f"the polygons of {self._path} would be the last class, '{last}', whose value "
                    "0 suggests the background. List the polygons' class last"
                )
            return np.full(len(values), len(legend.classes) - 1, np.uint8)
        names = {name.casefold(): index for index, name in enumerate(legend.classes)}

        def label(value: object) -> int | None:
            text = str(value).strip().casefold().removesuffix(".0")
            is_code = text.removeprefix("-").isdecimal()
            return legend.meaning(int(text)) if is_code else names.get(text)

        labels = [label(value) for value in values]
        if stray := Counter(
            str(v) for v, found in zip(values, labels, strict=True) if found is None
        ):
            listed = ", ".join(f"'{value}' ({n:,})" for value, n in stray.most_common(8))
            raise DataError(
                f"{self._path}: polygons have {self._rules.field} values that are neither a "
                f"class's name nor its value: {listed}. Add them under `classes`"
            )
        return np.array(labels, np.uint8)

    def _outside(self) -> int:
        outside, classes = self._rules.outside, list(self._rules.legend.classes)
        if outside is not None:
            return classes.index(outside) if outside in classes else IGNORED
        if 0 in self._labels_of_file:
            raise DataError(
                f"{self._path} has polygons of '{classes[0]}' too, so it is not clear what lies "
                "outside all polygons. Set `outside: ignore`, or `outside:` to a class"
            )
        return 0


def _extent(to_world: Affine, box: Box) -> tuple[float, float, float, float]:
    cols, rows = (box.col, box.col + box.width), (box.row, box.row + box.height)
    xs, ys = zip(*(to_world @ (col, row) for col in cols for row in rows), strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def _near(features: _Features, crs: CRS, extent: tuple[float, float, float, float]) -> np.ndarray:
    west, south, east, north = transform_bounds(crs, features.crs, *extent, densify_pts=51)
    spans = [(west, east)] if west <= east else [(west, 180), (-180, east)]
    if features.crs.is_geographic:
        # Longitudes may also run from 0 to 360.
        spans += [(left + 360, right + 360) for left, right in spans]
    boxes = [shapely.box(left, south, right, north) for left, right in spans]
    return np.unique(features.tree.query(boxes)[1])


@lru_cache(maxsize=4)
def _load(path: Path, layer: str | None, field: str | None, _stamp: tuple[int, ...]) -> _Features:
    """Cached, because one file often labels thousands of images."""
    try:
        layers = [name for name, geometry in pyogrio.list_layers(path) if geometry]
        if layer is None and len(layers) != 1:
            raise DataError(f"{path} has the layers {', '.join(layers)}. Name one with `layer`")
        if layer not in (None, *layers):
            raise DataError(f"{path}: {unknown('layer', layer, layers)}")
        meta, _, wkb, columns = pyogrio.raw.read(path, layer=layer or layers[0], force_2d=True)
    except (DataSourceError, DataLayerError) as error:
        raise DataError(f"{path} cannot be read as polygons ({error}). Replace it") from error
    fields = list(meta["fields"])
    if field not in (None, *fields) and len(wkb):
        raise DataError(f"{path}: {unknown('field', field, fields)}")
    if not meta["crs"]:
        raise DataError(f"{path} has no coordinate system. Add its .prj, or export it with one")

    shapes = shapely.from_wkb(wkb, on_invalid="fix")
    present = ~(shapely.is_missing(shapes) | shapely.is_empty(shapes))
    if (shapely.get_dimensions(shapes[present]) < 2).any():
        raise DataError(f"{path} holds lines or points, which cover no area. Keep only polygons")
    crs = CRS.from_user_input(meta["crs"])
    if crs.is_geographic and present.any() and np.abs(shapely.total_bounds(shapes)).max() > 360:
        raise DataError(
            f"{path} says that it is in degrees, but its coordinates are not. Export it again "
            "with its true coordinate system"
        )
    values = columns[fields.index(field)] if field in fields else np.zeros(len(shapes))
    return _Features(crs, shapely.STRtree(shapes[present]), values[present].tolist())
