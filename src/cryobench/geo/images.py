"""A scene's declared bands and its raster mask, from one file or several."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rasterio

from cryobench.core.bands import canonical
from cryobench.core.errors import DataError
from cryobench.core.labels import COLOUR, IGNORED, TRANSPARENT, Legend
from cryobench.core.progress import count
from cryobench.core.tiling import Box, tiles
from cryobench.geo.cubes import cubes_in, is_cube
from cryobench.geo.products.names import as_landsats, landsat_of
from cryobench.geo.rasters import (
    ArrayLayer,
    Layer,
    RasterLayer,
    equals,
    explained,
    load_array,
    on_grid_of,
)
from cryobench.geo.values import ValueRules

USUAL_FILL_VALUES = (-9999, -99999, -32767, -32768, -(2**31))
MOST_SATURATED = 0.02

MASK_BAND_COUNTS = (1, 3)
# The name of each class in a map made by `predict`.
CLASS_TAG = "CLASS_{}"


# A file, or for what is more than a file, a function of `open_layer`'s other arguments.
LayerSource = Path | Callable[[int | None, Sequence[int]], AbstractContextManager[Layer]]


class CloudMasked(Layer):
    """A layer that is hidden wherever the user's mask is not 0, or does not reach."""

    def __init__(self, layer: Layer, mask: Layer) -> None:
        if mask.count != 1:
            raise DataError(
                f"{mask.path} has {mask.count} bands. A cloud mask has one, which is 0 if clear"
            )
        vars(self).update(vars(layer))
        self._clear, self._mask = layer, on_grid_of(layer, mask)
        self.files = [*layer.files, *mask.files]

    def read(self, bands: Sequence[int], box: Box) -> tuple[np.ndarray, np.ndarray]:
        values, hidden = self._clear.read(bands, box)
        [cloud], unknown = self._mask.read([0], box)
        return values, hidden | unknown | (cloud != 0)


def landsat_band_names(layer: Layer) -> list[str | None]:
    """Its bands' names, with common names for Landsat's numbers if it is named after a Landsat."""
    sensor = landsat_of(layer.path.name)
    if sensor is None:
        return list(layer.names)
    return [name or None for name in as_landsats(sensor, [name or "" for name in layer.names])]


class UntaggedFillError(DataError):
    def __init__(self, fact: str, value: object) -> None:
        self.fact, self.value = fact, value
        super().__init__(f"{fact}. Set `nodata: {value}`, or `nodata: []` if it is data")

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.fact, self.value)


class _Part(NamedTuple):
    """The bands taken from one file. A `grey` part's three bands are one."""

    layer: Layer
    bands: list[int]
    grey: bool = False


def _sources(parts: Sequence[_Part]) -> list[tuple[Layer, int]]:
    return [(part.layer, band) for part in parts for band in part.bands[: 1 if part.grey else None]]


class _Colours(Layer):
    """A palette image as the RGBA picture that it shows."""

    def __init__(self, layer: Layer, palette: np.ndarray) -> None:
        self._layer, self._palette = layer, palette
        self.path, self.shape, self.count, self.alpha = layer.path, layer.shape, 4, 3

    def read(self, bands: Sequence[int], box: Box) -> tuple[np.ndarray, np.ndarray]:
        indices, hidden = self._layer.read([0], box)
        colours = self._palette.T[list(bands)].take(indices[0], axis=1, mode="clip")
        return colours, hidden | self._layer.tagged([0], indices)[0]


class Image:
    """On the grid of the first file."""

    def __init__(self, layers: Sequence[Layer], bands: Sequence[str], rules: ValueRules) -> None:
        aligned = [layers[0], *(on_grid_of(layers[0], layer) for layer in layers[1:])]
        shown = [x if x.palette is None else _Colours(x, x.palette) for x in aligned]
        self._bands, self._rules = bands, rules
        self._parts, self._order = _by_name(shown, bands) or _by_position(shown, bands)
        sources = [_sources(self._parts)[index] for index in self._order]
        self._scale = rules.scale or [x.scales[b] if x.scales else 1.0 for x, b in sources]
        self._offset = rules.offset or [x.offsets[b] if x.offsets else 0.0 for x, b in sources]

    def read(self, box: Box) -> tuple[np.ndarray, np.ndarray]:
        """The bands, and where the image has no data."""
        values, fills, hidden = zip(*(self._read(part, box) for part in self._parts), strict=True)
        image, fill = np.concatenate(values)[self._order], np.concatenate(fills)[self._order]
        # One band may well be black or saturated, so such a fill counts only in all of a file's.
        natural = (image == 0) | (image == 255) if image.dtype == np.uint8 else image == 0
        no_data = np.any(hidden, axis=0) | (fill & ~natural).any(axis=0)
        no_data |= np.any([part.all(axis=0) for part in fills], axis=0)
        if self._rules.nodata is None or self._rules.nodata:
            self._refuse_untagged_fill(image, no_data)
        if set(self._scale) != {1} or set(self._offset) != {0}:
            scaled = np.empty(image.shape, np.float32)
            with np.errstate(over="ignore", invalid="ignore"):
                for out, band, scale, offset in zip(
                    scaled, image, cycle(self._scale), cycle(self._offset)
                ):
                    out[:] = band.astype(np.float64) * scale + offset
            image = scaled
        return image, no_data

    def _read(self, part: _Part, box: Box) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        layer, bands = part.layer, part.bands
        alpha = [] if layer.alpha is None or layer.alpha in bands else [layer.alpha]
        values, hidden = layer.read(bands + alpha, box)
        if alpha:
            values, hidden = values[:-1], hidden | (values[-1] == 0)
        fill = layer.tagged(bands, values)
        for number in self._rules.nodata or ():
            fill |= equals(values, number)
        if part.grey:
            if not all(
                np.array_equal(values[0][~hidden], b[~hidden], equal_nan=True) for b in values[1:]
            ):
                raise DataError(
                    f"{layer.path} has 3 bands that differ, but `bands` gives it one. "
                    "List every band of the file, in its order"
                )
            values, fill = values[:1], fill[:1]
        return values, fill, hidden

    def _refuse_untagged_fill(self, image: np.ndarray, no_data: np.ndarray) -> None:
        if image.dtype == np.uint8:
            return
        for name, band in zip(self._bands, image, strict=True):
            values = band[~no_data & np.isfinite(band)]
            for extreme in (values.min(), values.max()) if values.size else ():
                # A few pixels at the top of 16 bits are saturation.
                is_wide = (
                    extreme.item() == 2**16 - 1 and np.mean(values == extreme) > MOST_SATURATED
                )
                if extreme.item() in USUAL_FILL_VALUES or abs(extreme.item()) > 1e30 or is_wide:
                    raise UntaggedFillError(
                        f"{self._parts[0].layer.path}: band {name} holds {extreme}, which looks "
                        "like a fill value but is not tagged as one",
                        extreme,
                    )


def _by_name(layers: Sequence[Layer], bands: Sequence[str]) -> tuple[list[_Part], list[int]] | None:
    """The parts, and the place in them of each declared band. None unless all are named once."""
    wanted = [canonical(band) for band in bands]
    parts: list[_Part] = []
    names: list[str] = []
    for layer in layers:
        named = {i: canonical(n) for i, n in enumerate(layer.names) if n and canonical(n) in wanted}
        if named:
            parts.append(_Part(layer, list(named)))
            names += named.values()
    return (parts, [names.index(n) for n in wanted]) if sorted(names) == sorted(wanted) else None


def _by_position(layers: Sequence[Layer], bands: Sequence[str]) -> tuple[list[_Part], list[int]]:
    # GDAL calls the fourth of four 8-bit bands alpha, even when it is near infrared.
    whole = [_Part(layer, list(range(layer.count))) for layer in layers]
    opaque = [
        _Part(x, [band for band in all_bands if band != x.alpha]) for x, all_bands, _ in whole
    ]
    greys = [part._replace(grey=len(part.bands) == 3) for part in opaque]
    for parts in (opaque, whole, greys):
        sources = _sources(parts)
        if len(sources) == len(bands):
            if parts is not greys:
                _refuse_contradiction(sources, bands)
            return parts, list(range(len(bands)))
    files = " with ".join(str(layer.path) for layer in layers)
    raise DataError(
        f"{files} has {count(sum(layer.count for layer in layers), 'band')}, but `bands` lists "
        f"{len(bands)} ({', '.join(bands)}). List every band of the file, in its order"
    )


def _refuse_contradiction(sources: Sequence[tuple[Layer, int]], bands: Sequence[str]) -> None:
    declared = [canonical(band) for band in bands]
    for (layer, band), expected, spelt in zip(sources, declared, bands, strict=True):
        name = (layer.names[band] if layer.names else None) or ""
        if canonical(name) != expected and canonical(name) in declared:
            raise DataError(
                f"{layer.path} calls its band {band + 1} '{name}', where `bands` has {spelt}. "
                "Use the file's own names in `bands`, or correct the file"
            )


@dataclass(frozen=True)
class LabelRules:
    """All but the legend concern polygons."""

    legend: Legend
    layer: str | None = None
    field: str | None = None
    outside: str | None = None
    where: str | None = None


def colour_codes(rgb: np.ndarray) -> np.ndarray:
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


@contextmanager
def open_layer(path: LayerSource, frame: int | None, counts: Sequence[int]) -> Iterator[Layer]:
    if not isinstance(path, Path):
        with path(frame, counts) as layer:
            yield layer
        return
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
    with rasterio.Env(
        GDAL_PNG_WHOLE_IMAGE_OPTIM="NO",
        GDAL_ERROR_ON_LIBJPEG_WARNING="YES",
        GDAL_DISABLE_READDIR_ON_OPEN="TRUE",
    ):
        with explained(path):
            file = rasterio.open(path)
        with file:
            yield RasterLayer(path, file)
