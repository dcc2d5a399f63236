"""Tell which of a scene's bands are the requested ones.

Files that name every band are read by name. Otherwise the user says their order, in a dataset's
`bands` or with --bands, and a file whose own names contradict that is refused.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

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
from cryobench.core.text import count
from cryobench.geo.products import ProductLayer
from cryobench.geo.rasters import (
    Layer,
)
from cryobench.geo.sensors import sensor_of
from cryobench.geo.sensors.declaration import Sensor, band_number
from cryobench.geo.sources import UnopenedScene, band_meanings
from cryobench.geo.values import Request


class LayerBands(NamedTuple):
    """The bands taken from one file. A `grey` part's three bands are one."""

    layer: Layer
    bands: list[int]
    grey: bool = False


def sources_of(parts: Sequence[LayerBands]) -> list[tuple[Layer, int]]:
    return [(part.layer, band) for part in parts for band in part.bands[: 1 if part.grey else None]]


def option_of(request: Request) -> str:
    """Where the user said the order of the bands."""
    return "--bands" if request.given else "`bands`"


class _Selection(NamedTuple):
    """What to read, the name of each band that gives, and the place among those of each wanted."""

    parts: list[LayerBands]
    names: Sequence[str]
    order: list[int]


class BandMatch:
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

    def _in_order(self, parts: list[LayerBands], stated: Sequence[str]) -> _Selection:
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
                parts.append(LayerBands(layer, bands))
        own = [layer.names[band] or "" for layer, band in sources_of(parts)]
        order = [_spelt(own).index(name) for name in wanted]
        pairs = zip(self._wanted, (own[index] for index in order), strict=True)
        if taken := [f"{b} from {n}" for b, n in pairs if n[1:].isdigit() and not b[1:].isdigit()]:
            self._warn(
                "band numbers",
                f"numbered bands are read as {USUAL_NUMBERING}'s: {', '.join(taken)}. If they are "
                "another sensor's, name them with --bands",
            )
        return _Selection(parts, [self._request.bands[wanted.index(n)] for n in _spelt(own)], order)

    def _refuse_contradiction(self, parts: Sequence[LayerBands], stated: Sequence[str]) -> None:
        """A bare number or letter may stand for anything, so --bands may say what it is."""
        option, typed = option_of(self._request), self._request.given or self._request.bands
        in_files = [
            names[band] if part.layer.names else None
            for part, names in zip(parts, self._names_in_files, strict=True)
            for band in part.bands
        ]
        each = zip(sources_of(parts), in_files, stated, typed, strict=True)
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


def _by_position(layers: Sequence[Layer], number: int) -> list[LayerBands] | None:
    """All of their bands, if there is a way of counting them that gives this number."""
    # GDAL calls the fourth of four 8-bit bands alpha, even when it is near infrared.
    whole = [LayerBands(layer, list(range(layer.count))) for layer in layers]
    opaque = [LayerBands(x, [band for band in bands if band != x.alpha]) for x, bands, _ in whole]
    greys = [part._replace(grey=len(part.bands) == 3) for part in opaque]
    return next(
        (parts for parts in (opaque, whole, greys) if len(sources_of(parts)) == number), None
    )
