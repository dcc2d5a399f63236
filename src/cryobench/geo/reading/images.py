"""The declared bands of a scene, from one file or several."""

from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np

from cryobench.core.bands import canonical
from cryobench.core.boxes import Box
from cryobench.core.errors import DataError
from cryobench.core.progress import count
from cryobench.geo.reading.layers import Layer, equals
from cryobench.geo.reading.regrid import on_grid_of
from cryobench.geo.values import ValueRules

USUAL_FILL_VALUES = (-9999, -99999, -32767, -32768, -(2**31))
MOST_SATURATED = 0.02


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
