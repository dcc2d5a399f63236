"""Labels from a raster mask: values, palette indices or colours."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from affine import Affine
from rasterio.crs import CRS

from cryobench.config.datasets import COLOUR, TRANSPARENT
from cryobench.datasets.declaration import Box
from cryobench.datasets.labels import IGNORED, Legend
from cryobench.datasets.manifest import Source
from cryobench.datasets.reading.layers import Grid, Layer, RasterLayer, open_layer
from cryobench.datasets.reading.regrid import on_grid_of
from cryobench.datasets.tiling import tiles
from cryobench.errors import DataError

MASK_BAND_COUNTS = (1, 3)
# The name of each class in a map made by `predict`.
CLASS_TAG = "CLASS_{}"


@dataclass(frozen=True)
class LabelRules:
    """All but the legend concern polygons."""

    legend: Legend
    layer: str | None = None
    field: str | None = None
    outside: str | None = None


def colour_codes(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = rgb.astype(np.int64)
    is_grey = (red == green) & (green == blue)
    return np.where(is_grey, red, COLOUR + (red << 16 | green << 8 | blue))


class RasterMask:
    def __init__(self, mask: Layer, image: Layer, rules: LabelRules) -> None:
        self._layer, self._legend = on_grid_of(image, mask), rules.legend
        self._bands = mask.count - (mask.alpha is not None)
        if self._bands not in MASK_BAND_COUNTS:
            raise DataError(
                f"{mask.path} has {mask.count} bands. A mask has one of class values, or is RGB"
            )
        self._shades = None
        if mask.palette is not None:
            shades = colour_codes(mask.palette.T[:3])
            if self._legend.meaning(TRANSPARENT) is not None:
                shades[mask.palette[:, 3] == 0] = TRANSPARENT
            if (rules.legend.palette or self._palette_meaning(shades)) == "colour":
                self._shades = shades

    def read(self, box: Box) -> np.ndarray:
        layer = self._layer
        values, hidden = layer.read(range(layer.count), box)
        absent = hidden | layer.tagged(range(self._bands), values[: self._bands]).all(axis=0)
        if self._shades is not None:
            codes = self._shades.take(values[0], mode="clip")
        elif self._bands == 1:
            codes = values[0]
            absent |= np.isnan(codes)
        elif values.dtype == np.uint8:
            codes = colour_codes(values[:3])
        elif (values[0] == values[1]).all() and (values[0] == values[2]).all():
            codes = values[0]
        else:
            raise DataError(f"{layer.path} is RGB but not 8-bit. Save it as one band of classes")
        if layer.alpha is not None:
            transparent = values[layer.alpha] == 0
            codes, absent = (
                np.where(transparent, np.int64(TRANSPARENT), codes),
                absent | transparent,
            )
        labels = self._legend.decode(codes, layer.path, absent)
        labels[hidden] = IGNORED
        return labels

    def _palette_meaning(self, shades: np.ndarray) -> str:
        """Whether the declared values are this file's indices or the shades that they show."""
        layer, used = self._layer, set()
        for box in tiles(*layer.shape):
            values, hidden = layer.read([0], box)
            used.update(np.unique(values[0][~hidden & ~layer.tagged([0], values)[0]]).tolist())
        by_index = [self._legend.meaning(index) for index in used]
        by_shade = [self._legend.meaning(int(shades.take(index, mode="clip"))) for index in used]
        if None not in by_index + by_shade and by_index != by_shade:
            raise DataError(
                f"{layer.path} has an inverted or reordered palette: its indices and the shades "
                "that they show give different classes. Set `palette: index` or `palette: colour`"
            )
        return "colour" if by_shade.count(None) < by_index.count(None) else "index"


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
