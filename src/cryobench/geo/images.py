"""One file of pixels in any format: open it as a layer, and read it as a mask of classes."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import rasterio

from cryobench.core.errors import DataError
from cryobench.core.labels import COLOUR, IGNORED, TRANSPARENT, Legend
from cryobench.core.tiling import Box, tiles
from cryobench.geo.cubes import cubes_in, is_cube
from cryobench.geo.rasters import (
    ArrayLayer,
    Layer,
    RasterLayer,
    explained,
    gdal_settings,
    load_array,
    on_grid_of,
)

MASK_BAND_COUNTS = (1, 3)
# The name of each class in a map made by `predict`.
CLASS_TAG = "CLASS_{}"


@contextmanager
def open_layer(path: Path, frame: int | None, counts: Sequence[int]) -> Iterator[Layer]:
    """`frame` picks one of a stack of arrays, and `counts` are the numbers of bands that an array
    may have."""
    if path.suffix.lower() == ".npy":
        yield ArrayLayer(path, load_array(path)[... if frame is None else frame], counts)
        return
    if is_cube(path) and path.exists():
        from cryobench.geo.arrays import open_cube

        cube, *others = cubes_in(path)
        if others:
            raise DataError(f"{path} has {len(others) + 1} time steps. Save one in each file")
        with open_cube(cube, (), ()) as layer:
            yield layer
        return
    # By default GDAL makes up the missing pixels of a truncated PNG or JPEG, and listing a
    # folder at each open would make ingest quadratic.
    with gdal_settings(
        GDAL_PNG_WHOLE_IMAGE_OPTIM="NO",
        GDAL_ERROR_ON_LIBJPEG_WARNING="YES",
        GDAL_DISABLE_READDIR_ON_OPEN="TRUE",
    ):
        with explained(path):
            file = rasterio.open(path)
        with file:
            yield RasterLayer(path, file)


def tagged_classes(layer: Layer) -> tuple[str, ...]:
    """Those of a map by `predict`, by their value."""
    tags = layer.file.tags() if layer.file else {}
    return tuple(
        itertools.takewhile(bool, (tags.get(CLASS_TAG.format(n), "") for n in itertools.count()))
    )


@dataclass(frozen=True)
class LabelRules:
    """All but the legend concern shapes. `role` is the file's place in `masks`. With none, it is
    a reference for areas, and must have only polygons. With `is_complete`, `labelled` was given."""

    legend: Legend
    layer: str | None = None
    field: str | None = None
    outside: str | None = None
    where: str | None = None
    role: Literal["only", "first", "later"] | None = None
    is_complete: bool = False


def _colour_codes(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = rgb.astype(np.int64)
    is_grey = (red == green) & (green == blue)
    return np.where(is_grey, red, COLOUR + (red << 16 | green << 8 | blue))


class RasterMask:
    def __init__(self, mask: Layer, image: Layer, rules: LabelRules) -> None:
        if rules.where is not None:
            raise DataError(
                f"{mask.path} is a raster mask, which has no attributes for `where` to choose by. "
                "Remove `where`, or list the values to leave out under `ignore`"
            )
        self._layer, self._legend = on_grid_of(image, mask), rules.legend
        self._bands = mask.count - (mask.alpha is not None)
        if self._bands not in MASK_BAND_COUNTS:
            raise DataError(
                f"{mask.path} has {mask.count} bands. A mask has one of class values, or is RGB"
            )
        self._shades = None
        if mask.palette is not None:
            shades = _colour_codes(mask.palette.T[:3])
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
            codes = _colour_codes(values[:3])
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
