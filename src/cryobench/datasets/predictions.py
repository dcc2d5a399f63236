"""Open a mask that another tool made, on the grid of the test image that it is for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from affine import Affine
from rasterio.crs import CRS

from cryobench.core.boxes import Box
from cryobench.core.labels import Legend
from cryobench.datasets.manifest import Source
from cryobench.geo.reading.layers import Grid, Layer, RasterLayer, open_layer
from cryobench.geo.reading.masks import CLASS_TAG, MASK_BAND_COUNTS, LabelRules, RasterMask


class _Footprint(Layer):
    """An image's size and place, for reading a mask on its grid when the image is not at hand."""

    def __init__(self, source: Source) -> None:
        self.path, self.shape = Path(source.file), source.shape
        if place := source.place:
            self.grid = Grid(CRS.from_user_input(place.crs), Affine(*place.transform))

    def read(self, bands: Sequence[int], box: Box) -> tuple[np.ndarray, np.ndarray]:
        return np.empty((0, box.height, box.width)), np.ones((box.height, box.width), bool)


@contextmanager
def open_prediction(path: Path, source: Source, legend: Legend) -> Iterator[RasterMask]:
    with open_layer(path, None, MASK_BAND_COUNTS) as layer:
        tags = layer.file.tags() if isinstance(layer, RasterLayer) else {}
        named = {tags.get(CLASS_TAG.format(value)): [value] for value in range(len(legend.classes))}
        if named.keys() == legend.classes.keys():
            legend = Legend({name: named[name] for name in legend.classes}, palette="index")
        yield RasterMask(layer, _Footprint(source), LabelRules(legend))
