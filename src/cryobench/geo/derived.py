"""The bands that a scene does not hold itself: further layers, indices, slope and decibels.

Each value follows from the scene's whole grid and never from the window that is read, so that
training and maps agree, with no seams.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from itertools import product
from pathlib import Path

import numpy as np
from affine import Affine
from rasterio.enums import Resampling
from rasterio.vrt import WarpedVRT
from rasterio.windows import Window

from cryobench.core.bands import band_kind, canonical
from cryobench.core.diagnostics import Diagnostic
from cryobench.core.errors import DataError
from cryobench.core.formulas import Formula
from cryobench.core.tiling import Box
from cryobench.geo.ground import ground_steps
from cryobench.geo.images import open_layer
from cryobench.geo.rasters import (
    ANY_CRS,
    ArrayLayer,
    Layer,
    Regridded,
    equals,
    explained,
    on_grid_of,
    refuse_untagged_fill,
)
from cryobench.geo.surface import Surface
from cryobench.geo.values import BACKSCATTER, Derivation, Request

# A layer is warped in blocks of this side, and a pixel's size is worked out this far apart.
BLOCK, LATTICE = 256, 16
BLOCKS_KEPT = 256
# In the layer's pixels. GDAL's usual eighth would show as lines in the slope.
WARP_TOLERANCE = 1e-3
HIGHEST_RATIO = 100
WARN_SHARE_LACKING = 0.01

Read = Callable[[Box], tuple[np.ndarray, np.ndarray]]


class ExtraLayer:
    """One band of a further file, on a scene's grid and one pixel beyond it, with NaN for no data.

    A measurement is interpolated, or averaged if it is finer. Classes and directions, of which a
    mean would be nonsense, take the nearest value.
    """

    def __init__(
        self, name: str, layer: Layer, scene: Layer, request: Request, stack: ExitStack
    ) -> None:
        spelt = [canonical(own or "") for own in layer.names]
        if layer.count > 1 and spelt.count(canonical(name)) != 1:
            raise DataError(
                f"{layer.path} has {layer.count} bands, and none is called {name}. A layer has one "
                "band, or names the one that is meant"
            )
        self._name, self._band = name, spelt.index(canonical(name)) if layer.count > 1 else 0
        self._layer, self._whole = on_grid_of(scene, layer), Box(0, 0, *scene.shape)
        self.files, self._request = layer.files, request
        # A fill of 0 is the images', and sea level to a terrain model.
        self._fills = [number for number in request.values.nodata or () if number]
        self._warped = self._least = None
        self._block = lru_cache(BLOCKS_KEPT)(self._read_block)
        if not isinstance(self._layer, Regridded):
            return
        if not layer.file:
            raise DataError(f"{layer.path} is on another grid than the scene. Save it as a GeoTIFF")
        kind, stored = band_kind(name), np.dtype(layer.file.dtypes[self._band]).kind
        is_smooth = kind != "direction" and (kind != "other" or stored == "f")
        self._warped = stack.enter_context(
            self._warp(layer, Resampling.bilinear if is_smooth else Resampling.nearest)
        )
        if layer.nodata[self._band] is None and not self._fills and stored != "u":
            self._least = stack.enter_context(self._warp(layer, Resampling.min))

    def _warp(self, layer: Layer, resampling: Resampling) -> WarpedVRT:
        assert isinstance(self._layer, Regridded)
        assert self._layer.grid
        (crs, transform), tag = self._layer.grid, layer.nodata[self._band]
        is_float = layer.file.dtypes[self._band].startswith("float")
        # Left to GDAL, how much is averaged would differ from block to block.
        across, down = np.minimum(1 / self._layer.source_steps(), 1)
        return WarpedVRT(
            layer.file,
            src_crs=layer.file.crs or ANY_CRS,
            src_nodata=tag
            if tag is not None
            else next(iter(self._fills), np.nan if is_float else None),
            crs=crs or ANY_CRS,
            transform=transform @ Affine.translation(-1, -1),
            height=self._whole.height + 2,
            width=self._whole.width + 2,
            nodata=np.nan,
            dtype="float64" if layer.file.dtypes[self._band] == "float64" else "float32",
            resampling=resampling,
            tolerance=WARP_TOLERANCE,
            XSCALE=across,
            YSCALE=down,
        )

    def read(self, box: Box) -> np.ndarray:
        found, reach = np.full(box[2:], np.nan, np.float32), self._whole.widened(1)
        rows, cols = (range((s.start + 1) // BLOCK * BLOCK - 1, s.stop, BLOCK) for s in box.slices)
        for row, col in product(rows, cols):
            block = Box(row, col, BLOCK, BLOCK).overlap(reach if self._warped else self._whole)
            if block and (shared := block.overlap(box)):
                found[shared.within(box).slices] = self._block(block)[shared.within(block).slices]
        return found

    def _read_block(self, box: Box) -> np.ndarray:
        layer, band = self._layer, self._band
        if self._warped:
            window = Window(box.col + 1, box.row + 1, box.width, box.height)
            with explained(layer.path):
                values = self._warped.read(band + 1, window=window)
                stored = self._least.read(band + 1, window=window) if self._least else values
            hidden = np.zeros(values.shape, bool)
        else:
            [values], hidden = layer.read([band], box)
            stored, hidden = values, hidden | layer.tagged([band], values[None])[0]
            for number in self._fills:
                hidden |= equals(values, number)
        refuse_untagged_fill(stored[~hidden], f"{layer.path}", self._request.fill_advice)
        scale, offset = (layer.scales[band], layer.offsets[band]) if layer.scales else (1, 0)
        return np.where(hidden, np.nan, values * np.float64(scale) + offset).astype(np.float32)


@contextmanager
def open_layers(
    files: Mapping[str, Path | np.ndarray], scene: Layer, request: Request
) -> Iterator[dict[str, ExtraLayer]]:
    with ExitStack() as stack:
        found = {}
        for name, file in files.items():
            if isinstance(file, np.ndarray):
                layer: Layer = ArrayLayer(Path(name), file, [1])
            else:
                layer = stack.enter_context(open_layer(file, None, [1]))
            found[name] = ExtraLayer(name, layer, scene, request, stack)
        yield found


class Deriver:
    """Makes a dataset's bands from those of a scene, which `read` gives under these `names`."""

    def __init__(
        self,
        derivation: Derivation,
        read: Read,
        names: Sequence[str],
        layers: Mapping[str, ExtraLayer],
        surface: Surface,
        scene: str,
    ) -> None:
        self._derivation, self._read, self._names = derivation, read, names
        self._layers, self._surface, self._scene = layers, surface, scene
        self._slopes = [own for own in derivation.formulas if own.kind == "slope"]
        if self._slopes and not surface.has_size:
            raise DataError(
                f"{scene} is not georeferenced, so its slope is not known. Give its pixel size, "
                "with `pixel_size` or --pixel-size"
            )
        self._observed, self._lacking = 0, dict.fromkeys(layers, 0)

    def values(self, box: Box) -> tuple[np.ndarray, np.ndarray]:
        """The bands, and where one of them has no data."""
        rim = 1 if self._slopes else 0
        wide = box.widened(rim)
        inside = wide.overlap(Box(0, 0, *self._surface.shape)) or box
        image, no_data = self._read(inside)
        planes = {name: layer.read(wide) for name, layer in self._layers.items()}
        for name, values in zip(self._names, image, strict=True):
            planes[name] = np.full(wide[2:], np.nan, np.float32)
            planes[name][inside.within(wide).slices] = np.where(no_data, np.nan, values)
        bands = {name: plane[box.within(wide).slices] for name, plane in planes.items()}
        no_data = no_data[box.within(inside).slices]
        self._observed += int((~no_data).sum())
        for name in self._layers:
            self._lacking[name] += int((np.isnan(bands[name]) & ~no_data).sum())

        derivation, made = self._derivation, []
        own = {n: bands[n] for n in (*self._names, *self._layers) if n not in derivation.omitted}
        with np.errstate(all="ignore"):
            for formula in derivation.formulas:
                if formula.kind == "decibels":
                    radar = (name for name in formula.of if name in own)
                    own |= {n: BACKSCATTER["decibels"][1](self._power(n, bands[n])) for n in radar}
                elif formula.kind == "slope":
                    made.append(slope(planes[formula.of[0]], self._metric(box)))
                else:
                    made.append(self._index(formula, bands))
        image = np.stack([*own.values(), *made], dtype=np.float32)
        return image, no_data | np.isnan(image).any(axis=0)

    @property
    def diagnostics(self) -> Iterator[Diagnostic]:
        """Once the scene has been read."""
        for name, pixels in self._lacking.items():
            if (share := pixels / max(self._observed, 1)) >= WARN_SHARE_LACKING:
                message = f"{name} has no value on {100 * share:.0f} % of it, which is not mapped"
                yield Diagnostic("layer", f"{message}. Give a layer that covers it", self._scene)

    def _index(self, formula: Formula, bands: Mapping[str, np.ndarray]) -> np.ndarray:
        """Noise takes dark water below zero, where either formula would give any number at all."""
        first, second = (
            np.maximum(
                self._power(name, bands[name]) if band_kind(name) == "radar" else bands[name], 0
            )
            for name in formula.of
        )
        if formula.kind == "ratio":
            return np.where(first + second == 0, 1, np.minimum(first / second, HIGHEST_RATIO))
        return np.where(first + second == 0, 0, (first - second) / (first + second))

    def _power(self, name: str, values: np.ndarray) -> np.ndarray:
        units = self._derivation.backscatter
        if units != "decibels" and (values < -1).sum() > np.isfinite(values).sum() / 2:
            raise DataError(
                f"{self._scene}: {name} is mostly negative, so it is in decibels already, and "
                f"`derive` takes it for {units}. Give files of {units}, or train without it"
            )
        return BACKSCATTER[units][0](values)

    def _metric(self, box: Box) -> np.ndarray:
        """Each pixel's height and width in metres, and the cosine of the angle between them."""
        surface = self._surface
        if not surface.is_on_earth:
            return np.array([*surface.central_size[:2], 0]).reshape(3, 1, 1)
        # Between fixed pixels. Near a pole, a degree's width falls in a straight line too.
        rows, cols = (
            np.unique(
                np.arange(s.start // LATTICE * LATTICE, s.stop + LATTICE, LATTICE).clip(0, n - 1)
            )
            for s, n in zip(box.slices, surface.shape, strict=True)
        )
        where = surface.where
        steps = ground_steps(where.map_crs or "", where.to_map, rows[:, None] + 0.5, cols + 0.5)
        if steps is None:
            return np.full((3, 1, 1), np.nan)
        sides = np.linalg.norm(steps, axis=-1)
        nodes = np.stack([*sides, steps.prod(axis=0).sum(axis=-1) / sides.prod(axis=0)])
        for axis, (known, span) in enumerate(zip((rows, cols), box.slices, strict=True), 1):
            place = np.interp(np.arange(span.start, span.stop), known, np.arange(len(known)))
            before, after = (
                nodes.take(own(place).astype(int), axis) for own in (np.floor, np.ceil)
            )
            nodes = before + (after - before) * np.expand_dims(place % 1, 2 - axis)
        return nodes


def slope(elevation: np.ndarray, metric: np.ndarray) -> np.ndarray:
    """In degrees, of all but the outer pixels, by Horn's method as GDAL has it. Beside a gap or an
    edge, the neighbours that there are stand in."""

    def rise(values: np.ndarray) -> np.ndarray:
        """From one column to the next."""
        left, here, right = values[:, :-2], values[:, 1:-1], values[:, 2:]
        steps = (right - left) / 2
        for one_sided in (right - here, here - left):
            steps = np.where(np.isnan(steps), one_sided, steps)
        known, steps = ~np.isnan(steps) * np.float32(1), np.nan_to_num(steps)
        total, weight = (own[:-2] + 2 * own[1:-1] + own[2:] for own in (steps, known))
        return total / np.maximum(weight, 1)

    height, width, cosine = metric
    down, across = rise(elevation.T).T / height, rise(elevation) / width
    steepness = np.sqrt((down**2 + across**2 - 2 * cosine * down * across) / (1 - cosine**2))
    return np.where(np.isnan(elevation[1:-1, 1:-1]), np.nan, np.degrees(np.arctan(steepness)))
