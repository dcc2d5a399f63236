"""Several scenes as one, so that windows cross their seams and ground is counted once."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
from affine import Affine
from rasterio.features import rasterize

from cryobench.core.errors import DataError, bullets
from cryobench.core.labels import NO_DATA, NOT_PREDICTED, Pixels
from cryobench.core.parallel import allow_open_files
from cryobench.core.progress import count
from cryobench.core.tiling import Box
from cryobench.geo.rasters import Grid, Layer, Regridded, around, box_on, near_grid, outline_on
from cryobench.geo.surface import Georeference
from cryobench.inference.exports import ModelRecord
from cryobench.predict.checks import Thumbnail
from cryobench.predict.scenes import ReadOptions, Scene, UnopenedScene, open_scene

PIXELS_AT_ONCE = 2**24
WARN_PIXEL_SIZE_RATIO = 1.5
SAMPLE_SIDE = 100


class _Piece(Layer):
    """A scene as a layer that can be put on another grid."""

    grid: Grid

    def __init__(self, scene: Scene, bands: int, near: Georeference) -> None:
        where = scene.georeference
        if not (where.crs and where.transform):
            raise DataError(
                f"{scene.name} has no coordinate system and transform, so it has no place in a "
                "mosaic. Georeference it, or map it on its own"
            )
        self.scene, self.path, self.shape = scene, Path(scene.stem), scene.shape
        self.sample = Thumbnail(scene.shape, bands, SAMPLE_SIDE)
        self.grid = Grid(where.crs, where.transform)
        if near.transform:
            self.grid = near_grid(self.grid, Grid(near.crs, near.transform))

    def read(self, bands: Sequence[int], box: Box) -> tuple[np.ndarray, np.ndarray]:
        image, labels = self.scene.read(box)
        self.sample.add(box, image, np.where(labels == NO_DATA, NOT_PREDICTED, 0))
        return image, labels == NO_DATA


class Mosaic:
    """Stands in for a `Scene`. It lies on the first scene's grid, extended to hold them all.

    Each pixel comes from the first scene that observed it, so later ones fill its cloud and gaps.
    """

    def __init__(self, scenes: Sequence[Scene], stem: str, bands: int) -> None:
        first = scenes[0].georeference
        self._pieces, self._bands = [_Piece(scene, bands, first) for scene in scenes], bands
        crs, transform = first_grid = self._pieces[0].grid
        boxes = [box_on(p.grid, p.shape, first_grid, p.scene.name) for p in self._pieces]
        whole = around(boxes, "mosaic")
        self._grid = Grid(crs, transform @ Affine.translation(whole.col, whole.row))
        self._boxes = [box.within(whole) for box in boxes]
        self.shape, self.georeference = (whole.height, whole.width), Georeference(*self._grid)
        self._layers = [Regridded(p, p.grid, self._grid, self.shape) for p in self._pieces]

        self.name, self.stem = f"the mosaic of {count(len(scenes), 'scene')}", stem
        self.identity = "\n".join(sorted(scene.identity for scene in scenes))
        dates = {scene.date for scene in scenes}
        self.date = scenes[0].date if len(dates) == 1 else None
        self.hides_cloud = any(scene.hides_cloud for scene in scenes)
        self.warnings = list(_remarks(scenes))

    def read(self, box: Box) -> Pixels:
        image = np.zeros((self._bands, box.height, box.width), np.float32)
        labels = np.full((box.height, box.width), NO_DATA, np.uint8)
        for layer, own in zip(self._layers, self._boxes, strict=True):
            if shared := box.overlap(own):
                values, hidden = layer.read(range(self._bands), shared)
                place = shared.within(box).slices
                is_new = ~hidden & (labels[place] == NO_DATA)
                np.copyto(image[:, *place], values, where=is_new)
                labels[place][is_new] = 0
        return Pixels(image, labels)

    @property
    def samples(self) -> dict[str, np.ndarray]:
        """Once all of it has been read: some (bands, pixels) of each scene, by its name."""
        return {piece.scene.name: piece.sample.values for piece in self._pieces}

    @cached_property
    def footprint_pixels(self) -> int:
        """Once all of it has been read: the ground that lies in any scene's footprint."""
        outlines = ((piece, piece.scene.outline) for piece in self._pieces)
        shapes = [
            outline_on(own, p.grid, self._grid, p.scene.name) for p, own in outlines if len(own)
        ]
        (height, width), total = self.shape, 0
        rows = max(PIXELS_AT_ONCE // width, 1)
        for top in range(0, height, rows) if shapes else ():
            strip, corner = (min(rows, height - top), width), Affine.translation(0, top)
            total += int(rasterize(shapes, strip, transform=corner, dtype="uint8").sum())
        return total


def _remarks(scenes: Sequence[Scene]) -> Iterator[str]:
    concerned: dict[str, list[str]] = {}
    for scene in scenes:
        for warning in scene.warnings:
            concerned.setdefault(warning, []).append(scene.stem)
    for warning, (first, *others) in concerned.items():
        yield f"{first}{f' and {len(others)} more' if others else ''}: {warning}"
    if len(dates := sorted({scene.date for scene in scenes if scene.date})) > 1:
        yield f"it joins scenes from {dates[0]} to {dates[-1]}, so its areas are of no one date"
    sizes = (scene.georeference.sizes(*np.divide(scene.shape, 2)) for scene in scenes)
    sides = [math.sqrt(size[2]) for size in sizes if size is not None]
    if sides and max(sides) > WARN_PIXEL_SIZE_RATIO * min(sides):
        yield (
            f"its scenes have pixels of {min(sides):.3g} to {max(sides):.3g} m, and all are put on "
            f"the first one's {sides[0]:.3g} m by nearest neighbour"
        )


@contextmanager
def open_mosaic(
    listed: Sequence[UnopenedScene], stem: str, model: ModelRecord, reading: ReadOptions
) -> Iterator[Mosaic]:
    """One scene that cannot be read refuses them all, since the areas would be too small."""
    allow_open_files()
    with ExitStack() as stack:
        scenes, problems = [], []
        for each in listed:
            try:
                scenes.append(stack.enter_context(open_scene(each, model, reading)))
            except DataError as error:
                problems.append(str(error))
        if problems:
            raise DataError(bullets("no mosaic was made", problems))
        yield Mosaic(scenes, stem, len(model.bands))
