"""Open a scene, for training and for mapping alike: read its values, and tell where it has none."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property, lru_cache, partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
from affine import Affine

from cryobench.core.bands import (
    band_kind,
    canonical,
    common,
    in_words,
)
from cryobench.core.diagnostics import Diagnostic
from cryobench.core.errors import DataError
from cryobench.core.labels import Decoded, Pixels, combine
from cryobench.core.tiling import Box
from cryobench.geo.band_matching import BandMatch, LayerBands, option_of, sources_of
from cryobench.geo.cubes import Cube
from cryobench.geo.derived import Deriver
from cryobench.geo.extents import window_round
from cryobench.geo.images import open_layer
from cryobench.geo.layers import ExtraLayer, open_layers
from cryobench.geo.margins import Margins
from cryobench.geo.products import ProductLayer, open_product
from cryobench.geo.rasters import (
    ArrayLayer,
    Extent,
    Grid,
    Layer,
    corners,
    equals,
    on_grid_of,
    refuse_untagged_fill,
    refuse_wrong_system,
)
from cryobench.geo.sensors.declaration import Product
from cryobench.geo.sources import SceneSource, UnopenedScene, Unreadable
from cryobench.geo.surface import Georeference, Surface
from cryobench.geo.values import Request

MOST_SATURATED, HIGHEST_COUNT = 0.02, 2**16 - 1
SATURATED = "saturated, so that the brightest ground all has one value"
UNCOVERED = "only partly covered by a layer, so that the rest has no data"
MARGINS_KEPT = 8


@contextmanager
def open_scene(listed: UnopenedScene, request: Request) -> Iterator["Scene"]:
    """Raises DataError for a scene that cannot be read, or whose bands cannot be told."""
    number = len(request.given or request.bands)
    is_alone = len(listed.parts) == 1
    with ExitStack() as stack:
        layers = [stack.enter_context(_open(p, request, number, is_alone)) for p in listed.parts]
        if listed.array is not None:
            layers = [ArrayLayer(Path(listed.stem), listed.array, [number], first_wins=True)]
        for layer in layers:
            refuse_wrong_system(layer)
        match, masks = BandMatch(listed, layers, request), []
        if mask := listed.cloud_mask:
            cloud = stack.enter_context(open_layer(mask.path, mask.frame, [1]))
            if cloud.count != 1:
                raise DataError(
                    f"{cloud.path} has {cloud.count} bands. "
                    "A cloud mask has one, which is 0 if clear"
                )
            masks.append(_Mask(on_grid_of(layers[0], cloud), lambda values: values[0] != 0))
        if request.flags and (beside := listed.flags_beside):
            flags = stack.enter_context(open_layer(Path(beside.asset.shown), None, [1]))
            is_hidden = partial(beside.kind.marked, flags=["fill", "defective", *request.flags])
            masks.append(_Mask(on_grid_of(layers[0], flags), is_hidden))
        extras = stack.enter_context(open_layers(listed.layers, layers[0], request))
        yield Scene(listed, layers, request, match, masks, extras)


class _Mask(NamedTuple):
    """It hides the pixels that it marks, and those that it does not reach."""

    layer: Layer
    marks: Callable[[np.ndarray], np.ndarray]

    def hidden(self, box: Box) -> np.ndarray:
        values, unknown = self.layer.read(range(self.layer.count), box)
        return unknown | self.marks(values)


def _open(
    part: SceneSource, request: Request, number: int, is_alone: bool
) -> AbstractContextManager[Layer]:
    """The scene has `number` bands. Beside other files, such as terrain, a part has only some."""
    if isinstance(part, Unreadable):
        raise DataError(part.problem)
    if isinstance(part, Product):
        share = [name for name in request.meanings if is_alone or part.band(name)]
        return open_product(part, share or request.meanings, request.flags)
    if isinstance(part, Cube):
        return _open_cube(part, request, is_alone)
    # One band may have been saved as grey RGB.
    counts = range(1, number + 1) if not is_alone else [1, 3] if number == 1 else [number]
    return open_layer(part.path, part.frame, counts)


@contextmanager
def _open_cube(cube: Cube, request: Request, is_alone: bool) -> Iterator[Layer]:
    from cryobench.geo.arrays import open_cube

    given = request.given or ()
    with open_cube(cube, request.bands, request.meanings, len(given)) as layer:
        own = [name or "" for name in layer.names]
        has = f"{cube} has the variables {', '.join(map(str, layer.names))}"
        is_share = not is_alone and {*map(common, own)} <= {*map(common, request.bands)}
        is_scaled = bool(request.values.scale or request.values.offset)
        layer.refuse_misreading(request.bands, request.in_order and not is_share, is_scaled)
        is_renamed = given and sorted(map(canonical, given)) != sorted(map(canonical, own))
        if is_renamed and cube.path.is_dir() and cube.data is None and not layer.is_ordered:
            raise DataError(
                f"{has}, which have no order in Zarr, so --bands cannot name them. Rename them to "
                "the model's bands"
            )
        yield layer


class Scene:
    """An open scene, on the grid of its `first` file, or on the part of that which has its area.

    Messages call it `name`, and its outputs are called `stem`. It depends on its `files`, and
    `hides_cloud` if flags or a mask are in force.
    """

    def __init__(
        self,
        listed: UnopenedScene,
        layers: Sequence[Layer],
        request: Request,
        match: BandMatch,
        masks: Sequence[_Mask],
        extras: Mapping[str, ExtraLayer],
    ) -> None:
        self._listed, self._request, self._layers, self._masks = listed, request, layers, masks
        self.name, self.stem, self.first = str(listed), listed.stem, layers[0]
        self.taken, self.date = listed.taken, listed.date
        opened: list[Layer | ExtraLayer] = [*layers, *(m.layer for m in masks), *extras.values()]
        self.files = [file for layer in opened for file in layer.files]
        has_flags = request.flags and any(product.quality for product in listed.products)
        self.hides_cloud = bool(has_flags or masks)

        aligned = [self.first, *(on_grid_of(self.first, layer) for layer in layers[1:])]
        shown = [x if x.palette is None else _Colours(x, x.palette) for x in aligned]
        self._parts, self._names, self._order = match.select(shown)
        self._diagnostics = match.diagnostics
        for product in listed.products:
            for found in product.diagnostics_under(request.flags):
                self.warn(found.code, found.message)
        sources, rules = [sources_of(self._parts)[index] for index in self._order], request.values
        self._scale = rules.scale or [x.scales[b] if x.scales else 1.0 for x, b in sources]
        self._offset = rules.offset or [x.offsets[b] if x.offsets else 0.0 for x, b in sources]
        # A product marks its own fill, and terrain may well be 0 at the sea.
        self._sensed = [
            index
            for index, name in enumerate(self._names)
            if band_kind(name) not in ("terrain", "direction")
            if rules.nodata != () and not listed.products
        ]

        self._deriver, self._window = None, Box(0, 0, *self.first.shape)
        area = (
            next((own.area for own in listed.products), ()) if listed.area is None else listed.area
        )
        if request.derivation or len(area):
            whole = Surface(_georeference(self.first), self.first.shape, request.pixel_size)
        if derivation := request.derivation:
            parts = self._observed, request.bands, extras, whole, self.name
            self._deriver = Deriver(derivation, *parts)
        if len(area):
            self._window = window = window_round(area, whole, self.name)
            assert self.first.grid
            corner = self.first.grid.transform @ Affine.translation(window.col, window.row)
            self.first = Extent(self.first.path, window[2:], Grid(self.first.grid.crs, corner))
        self.shape = self.first.shape

    def warn(self, code: str, message: str) -> None:
        self._diagnostics.append(Diagnostic(code, message, self.name))

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """Once all of it has been read."""
        found = list(self._diagnostics)
        for code, (fact, how) in self.flaws.items():
            found.append(Diagnostic(code, f"it is {fact}: {how}", self.name))
        return found

    @property
    def flaws(self) -> dict[str, tuple[str, str]]:
        """Once all of it has been read: by its code, each fact and how far it holds here."""
        gaps = self._deriver.gaps if self._deriver else ""
        found = {"layer": (UNCOVERED, gaps), "saturated": (SATURATED, self.saturation)}
        return {code: own for code, own in found.items() if own[1]}

    @cached_property
    def saturation(self) -> str:
        """How much of each band is, by a product's own flags. Empty if next to none is."""
        shares = (x.saturated() for x in self._layers if isinstance(x, ProductLayer))
        found = (f"{100 * own:.0f} % of {in_words(n)}" for x in shares for n, own in x.items())
        return ", ".join(found)

    @cached_property
    def georeference(self) -> Georeference:
        return _georeference(self.first)

    @property
    def identity(self) -> str:
        """What tells it from another scene of the same stem."""
        transform = self.first.grid and self.first.grid.transform
        return self._listed.identity or f"{self.stem} {self.shape} {transform} {self.date}"

    @property
    def outline(self) -> np.ndarray:
        """The corners of its footprint as (column, row), once all of it has been read."""
        footprint = self.first.footprint
        return footprint.outline if footprint else corners(self.shape)

    @property
    def footprint_pixels(self) -> int:
        """Once all of it has been read: a product's without its collar, or else the whole grid."""
        footprint = self.first.footprint
        return footprint.pixels if footprint else self.shape[0] * self.shape[1]

    def read(self, box: Box) -> Pixels:
        """Its labels are 0, or NO_DATA."""
        image, no_data = self.values(box)
        return combine(Decoded(image, np.zeros(no_data.shape, np.uint8), no_data))

    def values(self, box: Box) -> tuple[np.ndarray, np.ndarray]:
        """The dataset's bands, and where the scene has no data."""
        box = box._replace(row=box.row + self._window.row, col=box.col + self._window.col)
        return self._deriver.values(box) if self._deriver else self._observed(box)

    def _observed(self, box: Box) -> tuple[np.ndarray, np.ndarray]:
        """Of the requested bands, in a box of the whole grid."""
        image, no_data = self._stored(box)
        if (is_black := self._is_black(image) & ~no_data).any():
            no_data |= is_black & self._margins.within(box)
        for mask in self._masks:
            no_data |= mask.hidden(box)
        if self._request.values.nodata != () and image.dtype != np.uint8:
            self._refuse_untagged_fill(image, no_data)
        if set(self._scale) == {1} and set(self._offset) == {0}:
            return image[self._order], no_data
        scaled = np.empty((len(self._order), *no_data.shape), np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            for out, band, scale, offset in zip(
                scaled, self._order, cycle(self._scale), cycle(self._offset)
            ):
                out[:] = image[band].astype(np.float64) * scale + offset
        return scaled, no_data

    def _stored(self, box: Box) -> tuple[np.ndarray, np.ndarray]:
        values, fills, hidden = zip(*(self._read(part, box) for part in self._parts), strict=True)
        image, fill = np.concatenate(values), np.concatenate(fills)
        # One band may well be black or saturated, so such a fill counts only in all of a file's.
        natural = (image == 0) | (image == 255) if image.dtype == np.uint8 else image == 0
        no_data = np.any(hidden, axis=0) | (fill & ~natural).any(axis=0)
        return image, no_data | np.any([part.all(axis=0) for part in fills], axis=0)

    def _is_black(self, image: np.ndarray) -> np.ndarray:
        found = np.full(image.shape[1:], bool(self._sensed))
        for band in self._sensed:
            if found.any():
                found &= image[band] == 0
        return found

    @cached_property
    def _margins(self) -> Margins:
        def is_blank(box: Box) -> np.ndarray:
            image, no_data = self._stored(box)
            return no_data | self._is_black(image) | ~np.isfinite(image).all(axis=0)

        # A large scene is opened again for each pack of its patches.
        stamps = [(str(file), file.stat().st_ctime_ns) for file in self.files if file.is_file()]
        key = repr((stamps, self._listed.parts, self._request))
        found = _margins_of(key) if stamps and self._listed.identity else []
        if not found:
            found.append(Margins(is_blank, self._layers[0].shape))
        return found[0]

    def _read(self, part: LayerBands, box: Box) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Its values, where each band holds fill, and where all of it is hidden."""
        layer, bands = part.layer, part.bands
        alpha = [] if layer.alpha is None or layer.alpha in bands else [layer.alpha]
        values, hidden = layer.read(bands + alpha, box)
        if alpha:
            values, hidden = values[:-1], hidden | (values[-1] == 0)
        fill = layer.tagged(bands, values)
        for number in self._request.values.nodata or ():
            fill |= equals(values, number)
        if not part.grey:
            return values, fill, hidden
        first, *others = values[:, ~hidden]
        if not all(np.array_equal(first, other, equal_nan=True) for other in others):
            raise DataError(
                f"{layer.path} has 3 bands that differ, but {option_of(self._request)} gives it "
                "one. List every band of the file, in its order"
            )
        return values[:1], fill[:1], hidden

    def _refuse_untagged_fill(self, image: np.ndarray, no_data: np.ndarray) -> None:
        tags = (tag for part in self._parts for tag in part.layer.nodata)
        has_other_fill = bool(self._request.values.nodata) or any(tag is not None for tag in tags)
        for name, band in zip(self._names, image, strict=True):
            values = band[~no_data]
            # A few pixels at the top of 16 bits are saturation. So are many, if fill is otherwise.
            is_wide = (values == HIGHEST_COUNT).sum() > MOST_SATURATED * values.size
            also = HIGHEST_COUNT if is_wide and not has_other_fill else np.nan
            whose = f"{self._parts[0].layer.path}: band {name}"
            refuse_untagged_fill(values, whose, self._request.fill_advice, also)


@lru_cache(MARGINS_KEPT)
def _margins_of(key: str) -> list[Margins]:
    """A place to keep them."""
    return []


def _georeference(layer: Layer) -> Georeference:
    return Georeference.of(layer.file) if layer.file else Georeference(*layer.grid or ())


class _Colours(Layer):
    """A palette image as the RGBA picture that it shows."""

    def __init__(self, layer: Layer, palette: np.ndarray) -> None:
        self._layer, self._palette = layer, palette
        self.path, self.shape, self.count, self.alpha = layer.path, layer.shape, 4, 3

    def read(self, bands: Sequence[int], box: Box) -> tuple[np.ndarray, np.ndarray]:
        indices, hidden = self._layer.read([0], box)
        colours = self._palette.T[list(bands)].take(indices[0], axis=1, mode="clip")
        return colours, hidden | self._layer.tagged([0], indices)[0]
