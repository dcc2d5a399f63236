"""Open a scene's image files with its labels, or with a mask that another tool made."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
from affine import Affine
from rasterio.crs import CRS

from cryobench.core.diagnostics import Diagnostic, counted
from cryobench.core.errors import DataError
from cryobench.core.labels import Decoded, Legend
from cryobench.core.tiling import Box
from cryobench.datasets.manifest import SampleRecord
from cryobench.geo.ground import Place
from cryobench.geo.images import (
    CLASS_TAG,
    MASK_BAND_COUNTS,
    LabelRules,
    RasterMask,
    open_layer,
)
from cryobench.geo.rasters import Extent, Grid, Layer, RasterLayer
from cryobench.geo.scenes import Scene, open_scene
from cryobench.geo.sources import PlainFile, UnopenedScene
from cryobench.geo.values import Request
from cryobench.geo.vectors.sources import VECTOR_SUFFIXES


@cache
def _crs_name(wkt: str) -> str:
    return CRS.from_wkt(wkt).to_string()


def _place_of(layer: Layer) -> Place | None:
    if layer.grid is None or layer.grid.crs is None:
        return None
    return Place(crs=_crs_name(layer.grid.crs.to_wkt()), transform=layer.grid.transform[:6])


class _UsersPair:
    """Only labels that are shapes give it a `label_entry`."""

    def __init__(self, scene: Scene, labels: Layer | Path, rules: LabelRules) -> None:
        self._scene, self.shape, self.place = scene, scene.shape, _place_of(scene.first)
        self._of_labels: Sequence[Diagnostic] = ()
        if isinstance(labels, Path):
            from cryobench.geo.labels.opening import shape_mask

            shapes = shape_mask(labels, scene.first, rules)
            self._labels, self.files = shapes.read, [*scene.files, *shapes.files]
            self._of_labels, self.label_entry = shapes.diagnostics, shapes.entry
        else:
            self._labels = RasterMask(labels, scene.first, rules).read
            self.files = [*scene.files, *labels.files]

    @property
    def diagnostics(self) -> list[Diagnostic]:
        found = list(self._of_labels)
        for code, (fact, how) in self._scene.flaws.items():
            found += counted("images", code, "scene", fact, [f"{self._scene.stem} ({how})"])
        return found

    def read(self, box: Box) -> Decoded:
        image, no_data = self._scene.values(box)
        return Decoded(image, self._labels(box), no_data)


@contextmanager
def open_pair(
    listed: UnopenedScene, request: Request, labels: PlainFile, rules: LabelRules
) -> Iterator[_UsersPair]:
    """A user's files, with all that their metadata says."""
    with open_scene(listed, request) as scene:
        if labels.path.suffix.lower() in VECTOR_SUFFIXES:
            yield _UsersPair(scene, labels.path, rules)
        else:
            with open_layer(labels.path, labels.frame, MASK_BAND_COUNTS) as mask:
                yield _UsersPair(scene, mask, rules)


class _PublishedPair:
    def __init__(self, image: Layer, mask: Layer, bands: int, legend: Legend) -> None:
        if image.count < bands or mask.shape != image.shape:
            raise DataError(
                f"{image.path} has {image.count} bands of {image.shape} px and its mask is "
                f"{mask.shape}; the dataset has {bands} bands, and masks of the image's size. "
                "Get the dataset again"
            )
        self._image, self._mask, self._bands, self._legend = image, mask, bands, legend
        self.shape, self.place = image.shape, _place_of(image)
        self.files = [image.path, mask.path]

    def read(self, box: Box) -> Decoded:
        image, _ = self._image.read(range(self._bands), box)
        mask, _ = self._mask.read([0], box)
        return as_published(image, self._legend.decode(mask[0], self._mask.path))


def as_published(image: np.ndarray, labels: np.ndarray) -> Decoded:
    """The benchmark scores every labelled pixel, and reads what is not finite as 0."""
    return Decoded(np.nan_to_num(image, posinf=0, neginf=0), labels, np.zeros(labels.shape, bool))


@contextmanager
def open_published(
    image: Path, mask: Path, bands: int, legend: Legend, frame: int | None = None
) -> Iterator[_PublishedPair]:
    """A benchmark's files: the first bands by position, whatever their metadata says."""
    with open_layer(image, frame, [bands]) as pixels, open_layer(mask, frame, [1]) as labels:
        yield _PublishedPair(pixels, labels, bands, legend)


@contextmanager
def open_prediction(path: Path, source: SampleRecord, legend: Legend) -> Iterator[RasterMask]:
    with open_layer(path, None, MASK_BAND_COUNTS) as layer:
        tags = layer.file.tags() if isinstance(layer, RasterLayer) else {}
        named = {tags.get(CLASS_TAG.format(value)): [value] for value in range(len(legend.classes))}
        if named.keys() == legend.classes.keys():
            legend = Legend({name: named[name] for name in legend.classes}, palette="index")
        place = source.place
        grid = Grid(CRS.from_user_input(place.crs), Affine(*place.transform)) if place else None
        yield RasterMask(layer, Extent(Path(source.file), source.shape, grid), LabelRules(legend))
