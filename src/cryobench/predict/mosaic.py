"""Several rasters as one, in which each pixel comes from the first that observed it.

Scenes are joined so, in order that windows cross their seams and ground is counted once. So are
the maps of one date in a series.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from datetime import date
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import shapely
from affine import Affine
from pyproj import Transformer
from rasterio.features import rasterize

from cryobench.core.diagnostics import Diagnostic
from cryobench.core.errors import DataError, bullets
from cryobench.core.labels import NO_DATA, NOT_PREDICTED, Pixels
from cryobench.core.parallel import allow_open_files
from cryobench.core.text import count
from cryobench.core.tiling import Box
from cryobench.geo.dates import overpass_dates
from cryobench.geo.rasters import (
    GRID_TOLERANCE,
    LONGEST_SIDE,
    MOST_PIXELS,
    Grid,
    Layer,
    Regridded,
    corners,
)
from cryobench.geo.surface import Georeference
from cryobench.predict.map_files import Thumbnail

if TYPE_CHECKING:
    from cryobench.geo.scenes import Scene

# The stem of its files.
MOSAIC = "mosaic"
# Beyond both of these, the rasters are not of one place.
MOST_TIMES_LARGER, ALWAYS_ALLOWED_PIXELS = 20, 10**8
# An edge that is straight on one grid is a curve on another.
LONGEST_EDGE_PIXELS = 64
PIXELS_AT_ONCE = 2**24
WARN_PIXEL_SIZE_RATIO = 1.5
SAMPLE_SIDE = 100


@contextmanager
def open_mosaic(
    unopened: Iterable[AbstractContextManager["Scene"]], stem: str, bands: int
) -> Iterator["Mosaic"]:
    """One scene that cannot be read refuses them all, since the areas would be too small."""
    allow_open_files()
    with ExitStack() as stack:
        scenes, problems = [], []
        for scene in unopened:
            try:
                scenes.append(stack.enter_context(scene))
            except DataError as error:
                problems.append(str(error))
        if problems:
            raise DataError(bullets("no mosaic was made", problems))
        yield Mosaic(scenes, stem, bands)


class Mosaic:
    """Stands in for a `Scene`. It lies on the first scene's grid, extended to hold them all."""

    def __init__(self, scenes: Sequence["Scene"], stem: str, bands: int) -> None:
        self._layers, self._bands = [_SceneLayer(scene, bands) for scene in scenes], bands
        names, base = [scene.name for scene in scenes], self._layers[0].grid
        grid, self.shape, self._pieces = on_one_grid(self._layers, names, base, "mosaic")
        self.georeference = Georeference(*grid)
        self.name, self.stem = f"the mosaic of {count(len(scenes), 'scene')}", stem
        self.identity = "\n".join(sorted(scene.identity for scene in scenes))
        days = overpass_dates([scene.taken for scene in scenes])
        first = min(scenes, key=lambda scene: scene.date or date.max).taken
        self.taken = first if len({*days}) == 1 else first.at()
        self.date, self.hides_cloud = self.taken.date, any(scene.hides_cloud for scene in scenes)

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """Once all of it has been read."""
        return list(_diagnostics([layer.scene for layer in self._layers]))

    def read(self, box: Box) -> Pixels:
        image, bands = np.zeros((self._bands, *box[2:]), np.float32), range(self._bands)
        is_empty = first_wins(self._pieces, box, image, lambda layer, own: layer.read(bands, own))
        return Pixels(image, is_empty * np.uint8(NO_DATA))

    @property
    def samples(self) -> dict[str, np.ndarray]:
        """Once all of it has been read: some (bands, pixels) of each scene, by its name."""
        return {layer.scene.name: layer.sample.values for layer in self._layers}

    @cached_property
    def footprint_pixels(self) -> int:
        """Once all of it has been read: the ground that lies in any scene's footprint."""
        outlines = zip(self._pieces, (layer.scene.outline for layer in self._layers), strict=True)
        shapes = [piece.outline(own) for piece, own in outlines if len(own)]
        (height, width), total = self.shape, 0
        rows = max(PIXELS_AT_ONCE // width, 1)
        for top in range(0, height, rows) if shapes else ():
            strip, corner = (min(rows, height - top), width), Affine.translation(0, top)
            total += int(rasterize(shapes, strip, transform=corner, dtype="uint8").sum())
        return total


class _SceneLayer(Layer):
    """A scene as a layer that can be put on another grid. It keeps a sample of what is read."""

    grid: Grid

    def __init__(self, scene: "Scene", bands: int) -> None:
        where = scene.georeference
        if not (where.crs and where.transform):
            raise DataError(
                f"{scene.name} has no coordinate system and transform, so it has no place in a "
                "mosaic. Georeference it, or map it on its own"
            )
        self.scene, self.path, self.shape = scene, Path(scene.stem), scene.shape
        self.grid = Grid(where.crs, where.transform)
        self.sample = Thumbnail(scene.shape, bands, SAMPLE_SIDE)

    def read(self, bands: Sequence[int], box: Box) -> tuple[np.ndarray, np.ndarray]:
        image, labels = self.scene.read(box)
        self.sample.add(box, image, np.where(labels == NO_DATA, NOT_PREDICTED, 0))
        return image, labels == NO_DATA


def _diagnostics(scenes: Sequence["Scene"]) -> Iterator[Diagnostic]:
    concerned = defaultdict(list)
    for scene in scenes:
        for found in scene.diagnostics:
            concerned[found.message].append((scene.stem, found))
    for (first, found), *others in concerned.values():
        more = f" and {len(others)} more" if others else ""
        yield replace(found, message=f"{first}{more}: {found.message}")
    if len(dates := sorted(filter(None, {*overpass_dates([s.taken for s in scenes])}))) > 1:
        message = f"it joins scenes from {dates[0]} to {dates[-1]}, so its areas are of no one date"
        yield Diagnostic("several dates", message)
    sizes = (scene.georeference.sizes(*np.divide(scene.shape, 2)) for scene in scenes)
    sides = [math.sqrt(size[2]) for size in sizes if size is not None]
    if sides and max(sides) > WARN_PIXEL_SIZE_RATIO * min(sides):
        yield Diagnostic(
            "resampled",
            f"its scenes have pixels of {min(sides):.3g} to {max(sides):.3g} m, and all are put on "
            f"the first one's {sides[0]:.3g} m by nearest neighbour",
        )


class Piece(NamedTuple):
    """A raster on the common grid, where `layer` fills `box`. `outline` takes corners in the
    raster's own columns and rows to a polygon in those of the common grid."""

    layer: Layer
    box: Box
    outline: Callable[[np.ndarray], shapely.Polygon]


def first_wins(
    pieces: Iterable[Piece],
    box: Box,
    out: np.ndarray,
    read: Callable[[Layer, Box], tuple[np.ndarray, np.ndarray]],
) -> np.ndarray:
    """Fills `out` with the values of a box, and returns the pixels that no piece observed. `read`
    gives a layer's values, and where they are hidden."""
    is_empty = np.ones((box.height, box.width), bool)
    for piece in pieces:
        if shared := box.overlap(piece.box):
            values, hidden = read(piece.layer, shared.within(piece.box))
            place = shared.within(box).slices
            np.copyto(out[..., *place], values, where=is_empty[place] & ~hidden)
            is_empty[place] &= hidden
    return is_empty


def on_one_grid(
    layers: Sequence[Layer], names: Sequence[str], base: Grid, kind: str
) -> tuple[Grid, tuple[int, int], list[Piece]]:
    """The grid `base`, extended to hold some georeferenced layers, with its shape and each layer's
    piece of it. Errors call the layers by their `names`, and the whole a `kind`."""
    grids = [_beside(layer.grid, base) for layer in layers if layer.grid]
    boxes = [
        _box_of(_outline_on(corners(layer.shape), own, base, name))
        for layer, own, name in zip(layers, grids, names, strict=True)
    ]
    whole = _around(boxes, kind)
    common, pieces = Grid(base.crs, base.transform @ Affine.translation(whole.col, whole.row)), []
    for layer, own, name, box in zip(layers, grids, names, boxes, strict=True):
        box, shape = box.within(whole), (box.height, box.width)
        there = Grid(common.crs, common.transform @ Affine.translation(box.col, box.row))
        moved = [~there.transform @ own.transform @ tuple(xy) for xy in corners(layer.shape)]
        is_aligned = own.crs == there.crs and np.allclose(moved, corners(shape), 0, GRID_TOLERANCE)
        placed = (
            layer if is_aligned and layer.shape == shape else Regridded(layer, own, there, shape)
        )
        pieces.append(Piece(placed, box, partial(_outline_on, own=own, grid=common, name=name)))
    return common, (whole.height, whole.width), pieces


def _beside(grid: Grid, near: Grid) -> Grid:
    """A neighbour across 180 degrees is beside it, and not round the globe."""
    if not (grid.crs and grid.crs.is_geographic and near.crs and near.crs.is_geographic):
        return grid
    turns = round((near.transform.c - grid.transform.c) / 360)
    return Grid(grid.crs, Affine.translation(360 * turns, 0) @ grid.transform)


def _outline_on(outline: np.ndarray, own: Grid, grid: Grid, name: str) -> shapely.Polygon:
    """An outline in the pixels of its `own` grid, in those of `grid`."""
    ring = shapely.get_coordinates(shapely.LinearRing(outline).segmentize(LONGEST_EDGE_PIXELS))
    xs, ys = own.transform @ tuple(ring.T)
    if own.crs != grid.crs:
        xs, ys = Transformer.from_crs(own.crs, grid.crs, always_xy=True).transform(xs, ys)
        if not np.isfinite([xs, ys]).all():
            raise DataError(f"{name} is too far from the first scene for one map")
        if grid.crs and grid.crs.is_geographic:
            xs = (xs - grid.transform.c + 180) % 360 + grid.transform.c - 180
    return shapely.Polygon(np.column_stack(~grid.transform @ (xs, ys)))


def _box_of(outline: shapely.Polygon) -> Box:
    left, top, right, bottom = outline.bounds
    top, left = (math.floor(edge + GRID_TOLERANCE) for edge in (top, left))
    bottom, right = (math.ceil(edge - GRID_TOLERANCE) for edge in (bottom, right))
    return Box(top, left, bottom - top, right - left)


def _around(boxes: Sequence[Box], kind: str) -> Box:
    top, left = min(box.row for box in boxes), min(box.col for box in boxes)
    height = max(box.row + box.height for box in boxes) - top
    width = max(box.col + box.width for box in boxes) - left
    covered = sum(box.height * box.width for box in boxes)
    most = min(max(MOST_TIMES_LARGER * covered, ALWAYS_ALLOWED_PIXELS), MOST_PIXELS)
    if height * width > most or max(height, width) > LONGEST_SIDE:
        raise DataError(
            f"the {kind} would be {width:,} x {height:,} px, of which the scenes cover "
            f"{covered:,}. They are too far apart or too large. Make a {kind} for each area"
        )
    return Box(top, left, height, width)
