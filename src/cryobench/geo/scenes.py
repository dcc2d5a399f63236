"""Open a scene, for training and for mapping alike: find its bands, and read their values.

Files that name every band are read by name. Otherwise the user says their order, in a dataset's
`bands` or with --bands, and a file whose own names contradict that is refused.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cryobench.core.bands import (
    USUAL_NUMBERING,
    WAVELENGTHS,
    canonical,
    common,
    covers,
    in_words,
    renumbered,
)
from cryobench.core.diagnostics import Diagnostic
from cryobench.core.errors import DataError
from cryobench.core.labels import Decoded, Pixels, combine
from cryobench.core.text import count
from cryobench.core.tiling import Box
from cryobench.geo.cubes import Cube
from cryobench.geo.images import open_layer
from cryobench.geo.products import ProductLayer, open_product
from cryobench.geo.rasters import ArrayLayer, Layer, corners, equals, on_grid_of
from cryobench.geo.sensors import sensor_of
from cryobench.geo.sensors.declaration import Product, Sensor, band_number
from cryobench.geo.sources import SceneSource, UnopenedScene, Unreadable, band_meanings
from cryobench.geo.surface import Georeference
from cryobench.geo.values import Request

USUAL_FILL_VALUES = (-9999, -99999, -32767, -32768, -(2**31))
MOST_SATURATED = 0.02


@contextmanager
def open_scene(listed: UnopenedScene, request: Request) -> Iterator["Scene"]:
    """Raises DataError for a scene that cannot be read, or whose bands cannot be told."""
    number = len(request.given or request.bands)
    is_alone = len(listed.parts) == 1
    with ExitStack() as stack:
        layers = [stack.enter_context(_open(p, request, number, is_alone)) for p in listed.parts]
        if listed.array is not None:
            layers = [ArrayLayer(Path(listed.stem), listed.array, [number], first_wins=True)]
        match = _BandMatch(listed, layers, request)
        if mask := listed.cloud_mask:
            cloud = stack.enter_context(open_layer(mask.path, mask.frame, [1]))
            layers[0] = _CloudMasked(layers[0], cloud)
        yield Scene(listed, layers, request, match)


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
        if request.in_order and not (layer.is_ordered or is_share):
            raise DataError(
                f"{has}, but `bands` lists {', '.join(request.bands)}. Use the variables' names, "
                "since they have no order"
            )
        is_renamed = given and sorted(map(canonical, given)) != sorted(map(canonical, own))
        if is_renamed and cube.path.is_dir() and cube.data is None and not layer.is_ordered:
            raise DataError(
                f"{has}, which have no order in Zarr, so --bands cannot name them. Rename them to "
                "the model's bands"
            )
        if layer.is_decoded and (request.values.scale or request.values.offset):
            raise DataError(
                f"{cube} has been scaled by xarray, and the model applies the dataset's own "
                "`scale` to stored values. Open it with mask_and_scale=False"
            )
        yield layer


class _LayerBands(NamedTuple):
    """The bands taken from one file. A `grey` part's three bands are one."""

    layer: Layer
    bands: list[int]
    grey: bool = False


def _sources(parts: Sequence[_LayerBands]) -> list[tuple[Layer, int]]:
    return [(part.layer, band) for part in parts for band in part.bands[: 1 if part.grey else None]]


class Scene:
    """An open scene, on the grid of its `first` file.

    Messages call it `name`, and its outputs are called `stem`. It depends on its `files`, and
    `hides_cloud` if flags or a mask are in force.
    """

    def __init__(
        self, listed: UnopenedScene, layers: Sequence[Layer], request: Request, match: "_BandMatch"
    ) -> None:
        self._listed, self._request, self.first = listed, request, layers[0]
        self.name, self.stem, self.date = str(listed), listed.stem, listed.date
        self.shape, self.files = self.first.shape, [f for layer in layers for f in layer.files]
        has_flags = request.flags and any(product.quality for product in listed.products)
        self.hides_cloud = bool(has_flags or listed.cloud_mask)

        aligned = [self.first, *(on_grid_of(self.first, layer) for layer in layers[1:])]
        shown = [x if x.palette is None else _Colours(x, x.palette) for x in aligned]
        self._parts, self._names, self._order = match.select(shown)
        self.diagnostics = match.diagnostics
        for product in listed.products:
            for found in product.diagnostics_under(request.flags):
                self.warn(found.code, found.message)
        sources, rules = [_sources(self._parts)[index] for index in self._order], request.values
        self._scale = rules.scale or [x.scales[b] if x.scales else 1.0 for x, b in sources]
        self._offset = rules.offset or [x.offsets[b] if x.offsets else 0.0 for x, b in sources]

    def warn(self, code: str, message: str) -> None:
        self.diagnostics.append(Diagnostic(code, message, self.name))

    @cached_property
    def georeference(self) -> Georeference:
        first = self.first
        return Georeference.of(first.file) if first.file else Georeference(*first.grid or ())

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
        """The requested bands, and where the scene has no data."""
        values, fills, hidden = zip(*(self._read(part, box) for part in self._parts), strict=True)
        image, fill = np.concatenate(values), np.concatenate(fills)
        # One band may well be black or saturated, so such a fill counts only in all of a file's.
        natural = (image == 0) | (image == 255) if image.dtype == np.uint8 else image == 0
        no_data = np.any(hidden, axis=0) | (fill & ~natural).any(axis=0)
        no_data |= np.any([part.all(axis=0) for part in fills], axis=0)
        if self._request.values.nodata != ():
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

    def _read(self, part: _LayerBands, box: Box) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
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
                f"{layer.path} has 3 bands that differ, but {_option(self._request)} gives it one. "
                "List every band of the file, in its order"
            )
        return values[:1], fill[:1], hidden

    def _refuse_untagged_fill(self, image: np.ndarray, no_data: np.ndarray) -> None:
        if image.dtype == np.uint8:
            return
        for name, band in zip(self._names, image, strict=True):
            values = band[~no_data & np.isfinite(band)]
            for extreme in (values.min(), values.max()) if values.size else ():
                # A few pixels at the top of 16 bits are saturation.
                is_wide = (
                    extreme.item() == 2**16 - 1 and np.mean(values == extreme) > MOST_SATURATED
                )
                if extreme.item() in USUAL_FILL_VALUES or abs(extreme.item()) > 1e30 or is_wide:
                    raise DataError(
                        f"{self._parts[0].layer.path}: band {name} holds {extreme}, which looks "
                        "like a fill value but is not tagged as one. "
                        + self._request.fill_advice.format(extreme)
                    )


def _option(request: Request) -> str:
    """Where the user said the order of the bands."""
    return "--bands" if request.given else "`bands`"


class _Selection(NamedTuple):
    """What to read, the name of each band that gives, and the place among those of each wanted."""

    parts: list[_LayerBands]
    names: Sequence[str]
    order: list[int]


class _BandMatch:
    """Which of the layers' bands are the requested ones.

    Making one puts three lists of names in the same terms: the bands that are wanted, their order
    in the files if the user said it, and the layers' own, which it changes to that end. A
    number becomes its common name on the file's sensor, unless it is matched as written.
    """

    def __init__(self, listed: UnopenedScene, layers: Sequence[Layer], request: Request) -> None:
        self._request, self._name = request, str(listed)
        self.diagnostics: list[Diagnostic] = []
        self._wanted, self._given = request.meanings, request.given
        self._names_in_files = [list(layer.names) for layer in layers]
        sensor, as_written = sensor_of(layers[0].path.name), request.as_written
        if listed.products:
            self._given = None
            if request.given:
                self._warn("bands unused", "a product names its bands, so --bands is not used")
        elif not sensor.has_own_numbers:
            as_written = self._takes_the_models_numbers(layers)
        elif request.given and not as_written:
            meant = band_meanings(sensor, request.given, listed.parts)
            as_written = self._keeps_given_numbers(sensor, meant)
            self._given = request.given if as_written else meant
        if as_written:
            self._wanted = request.bands
            return
        for layer in layers:
            if not isinstance(layer, ProductLayer):
                self._rename(layer, is_piece=len(layers) > 1 or layer.count == 1)
        if listed.products and not request.in_order:
            self._name_the_one_left(layers)

    def _warn(self, code: str, message: str) -> None:
        self.diagnostics.append(Diagnostic(code, message, self._name))

    def _rename(self, layer: Layer, is_piece: bool) -> None:
        """A piece of a scene may not explain its numbers, as with a lone B8. A dataset does."""
        request, own = self._request, [name or "" for name in layer.names]
        pairs = renumbered(request.bands, request.meanings) if is_piece and request.in_order else []
        declared = {band_number(band): meaning for band, meaning in pairs}
        layer.names = [
            declared.get(band_number(name), name) if name == meant else self._as_wanted(meant)
            for name, meant in zip(own, sensor_of(layer.path.name).meanings(own), strict=True)
        ]

    def _as_wanted(self, meaning: str) -> str:
        """Such as `swir16` for `swir1`, which `canonical` would not take for one band."""
        same = (band for band in self._wanted if common(band) == common(meaning))
        return meaning if covers(self._wanted, [meaning]) else next(same, meaning)

    def _takes_the_models_numbers(self, layers: Sequence[Layer]) -> bool:
        """In a file of no known sensor, numbers like the model's own mean what those do."""
        bands, meanings = self._request.bands, self._request.meanings
        names, changed = self._given or _own_names(layers), renumbered(bands, meanings)
        # `red` is the usual B4, which is another band to this model.
        words = [name for name in names if not band_number(name)]
        if not changed or covers(names, meanings) or any(covers(words, [b]) for b, _ in changed):
            return False
        if covers(names, bands):
            self._warn("band numbers", f"its band numbers are read as {self._request.trained_on}'s")
        return True

    def _keeps_given_numbers(self, sensor: Sensor, meant: Sequence[str]) -> bool:
        """A model of numbers from no known sensor may be given just those, whatever they mean."""
        bands, meanings, given = self._request.bands, self._request.meanings, self._given or ()
        is_unclear = any(map(band_number, bands)) and not renumbered(bands, meanings)
        if not (is_unclear and covers(given, bands)) or covers(meant, meanings):
            return False
        if changed := ", ".join(f"{b} is {m}" for b, m in renumbered(given, meant)):
            self._warn(
                "band numbers",
                f"in {sensor.name}, {changed}. They are matched to the model's bands by number, "
                "which is right only if it was trained on that sensor. Check that",
            )
        return True

    def _name_the_one_left(self, layers: Sequence[Layer]) -> None:
        """A product names its bands, so a lone band beside it can only be the one that is left."""
        lacking = [band for band in self._wanted if not covers(_own_names(layers), [band])]
        unnamed = [layer for layer in layers if not any(layer.names)]
        if len(lacking) == sum(layer.count for layer in unnamed) == 1:
            unnamed[0].names = lacking
        elif lacking:
            raise DataError(f"{self._name} and its other files do not name {', '.join(lacking)}")

    def select(self, layers: Sequence[Layer]) -> _Selection:
        """By the stated order, unless the files name all of those bands themselves."""
        wanted, own = self._wanted, _own_names(layers)
        stated = wanted if self._request.in_order else self._given
        parts = _by_position(layers, len(stated)) if stated else None
        if stated and parts and _lacking(own, stated):
            if not any(part.grey for part in parts):
                self._refuse_contradiction(parts, stated)
            if own and self._given:
                self._warn("bands replaced", f"--bands replaces its own names, {', '.join(own)}")
            return self._in_order(parts, stated)
        if not _lacking(own, wanted):
            if parts and self._given and _spelt(own)[: len(self._given)] != _spelt(self._given):
                self._warn(
                    "bands unused", f"it names its bands {', '.join(own)}, so --bands is not used"
                )
            return self._by_name(layers)
        is_lone = not stated and len(wanted) == 1 and WAVELENGTHS.keys().isdisjoint(_spelt(own))
        if is_lone and (parts := _by_position(layers, 1)):
            return _Selection(parts, wanted, [0])
        raise self._misfit(layers, parts is not None)

    def _in_order(self, parts: list[_LayerBands], stated: Sequence[str]) -> _Selection:
        if self._request.in_order:
            return _Selection(parts, self._request.bands, list(range(len(stated))))
        if _lacking(stated, self._wanted):
            raise self._misfit([part.layer for part in parts], True)
        return _Selection(parts, stated, [_spelt(stated).index(n) for n in _spelt(self._wanted)])

    def _by_name(self, layers: Sequence[Layer]) -> _Selection:
        wanted, parts = _spelt(self._wanted), []
        for layer in layers:
            spelt = [canonical(name or "") for name in layer.names]
            if bands := [band for band, name in enumerate(spelt) if name in wanted]:
                parts.append(_LayerBands(layer, bands))
        own = [layer.names[band] or "" for layer, band in _sources(parts)]
        order = [_spelt(own).index(name) for name in wanted]
        pairs = zip(self._wanted, (own[index] for index in order), strict=True)
        if taken := [f"{b} from {n}" for b, n in pairs if n[1:].isdigit() and not b[1:].isdigit()]:
            self._warn(
                "band numbers",
                f"numbered bands are read as {USUAL_NUMBERING}'s: {', '.join(taken)}. If they are "
                "another sensor's, name them with --bands",
            )
        return _Selection(parts, [self._request.bands[wanted.index(n)] for n in _spelt(own)], order)

    def _refuse_contradiction(self, parts: Sequence[_LayerBands], stated: Sequence[str]) -> None:
        """A bare number or letter may stand for anything, so --bands may say what it is."""
        option, typed = _option(self._request), self._request.given or self._request.bands
        in_files = [
            names[band] if part.layer.names else None
            for part, names in zip(parts, self._names_in_files, strict=True)
            for band in part.bands
        ]
        each = zip(_sources(parts), in_files, stated, typed, strict=True)
        for (layer, band), in_file, meant, spelt in each:
            if not in_file:
                continue
            if (name := layer.names[band] or in_file) == in_file:
                is_bare, others = bool(band_number(name)) or len(name) == 1, [*stated, *typed]
                is_same = canonical(name) == canonical(meant) or name == spelt
            else:
                # Its sensor has given the number a meaning, but b1, b2... may only be counting.
                is_bare, others = band_number(in_file) == f"B{band + 1}", list(stated)
                is_same = canonical(name) == canonical(meant)
            if not is_same and covers(others, [name]) and not (self._given and is_bare):
                called = f"'{in_file}'" + f", which is {in_words(name)}" * (name != in_file)
                raise DataError(
                    f"{layer.path} calls its band {band + 1} {called}, where {option} has "
                    f"{spelt if spelt == meant else in_words(meant, spelt)}. Use the file's own "
                    f"names in {option}, or correct the file"
                )

    def _misfit(self, layers: Sequence[Layer], is_right_length: bool) -> DataError:
        wanted, given, bands = self._wanted, self._given, self._request.bands
        files, total = " with ".join(str(x.path) for x in layers), sum(x.count for x in layers)
        has = f"{files} has {count(total, 'band')}"
        takes = f"the model takes {count(len(wanted), 'band')}: {', '.join(wanted)}"
        if self._request.in_order:
            lists = f"`bands` lists {len(bands)} ({', '.join(bands)})"
            return DataError(f"{has}, but {lists}. List every band of the file, in its order")
        if given and is_right_length:
            lacking = ", ".join(_lacking(given, wanted))
            meant = renumbered(self._request.given or given, given)
            why = "".join(f". In this file, {number} is {band}" for number, band in meant[:1])
            return DataError(f"{files}: --bands must name {lacking} once, as {takes}{why}")
        if given:
            return DataError(f"{has}, but --bands names {len(given)}")
        has += f" ({', '.join(_own_names(layers)) or 'with no name'}), and {takes}"
        if total < len(wanted):
            return DataError(f"{has}. If they are in several files, give those with --stack")
        example = ",".join([*wanted, *(f"other{n}" for n in range(1, total - len(wanted) + 1))])
        return DataError(f"{has}. Name the file's bands in its order, as in --bands {example}")


def _own_names(layers: Sequence[Layer]) -> list[str]:
    return [name for layer in layers for name in layer.names if name]


def _spelt(names: Sequence[str]) -> list[str]:
    return list(map(canonical, names))


def _lacking(names: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """Those that do not have one of the names to themselves."""
    has, needs = Counter(_spelt(names)), Counter(_spelt(wanted))
    return [band for band in wanted if not has[canonical(band)] == needs[canonical(band)] == 1]


def _by_position(layers: Sequence[Layer], number: int) -> list[_LayerBands] | None:
    """All of their bands, if there is a way of counting them that gives this number."""
    # GDAL calls the fourth of four 8-bit bands alpha, even when it is near infrared.
    whole = [_LayerBands(layer, list(range(layer.count))) for layer in layers]
    opaque = [_LayerBands(x, [band for band in bands if band != x.alpha]) for x, bands, _ in whole]
    greys = [part._replace(grey=len(part.bands) == 3) for part in opaque]
    return next((parts for parts in (opaque, whole, greys) if len(_sources(parts)) == number), None)


class _CloudMasked(Layer):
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


class _Colours(Layer):
    """A palette image as the RGBA picture that it shows."""

    def __init__(self, layer: Layer, palette: np.ndarray) -> None:
        self._layer, self._palette = layer, palette
        self.path, self.shape, self.count, self.alpha = layer.path, layer.shape, 4, 3

    def read(self, bands: Sequence[int], box: Box) -> tuple[np.ndarray, np.ndarray]:
        indices, hidden = self._layer.read([0], box)
        colours = self._palette.T[list(bands)].take(indices[0], axis=1, mode="clip")
        return colours, hidden | self._layer.tagged([0], indices)[0]
