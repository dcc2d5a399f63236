"""What a sensor declares, and the product that is described from its files."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from cryobench.core.bands import FLAGS, common, in_words, renumbered
from cryobench.core.diagnostics import Diagnostic
from cryobench.core.errors import DataError, unknown
from cryobench.geo.assets import Asset, Document, Package
from cryobench.geo.values import Units

# Optical bands are read as reflectance times this.
REFLECTANCE = 10_000

_NUMBERED = re.compile(r"(?:S[RT]_)?B0?(\d\d?)", re.IGNORECASE)
_BAND_FILE = re.compile(r".*[_.](B0?\d\d?)\.\w+", re.IGNORECASE)
_DAY = re.compile(r"(?<!\d)(19[5-9]\d|20\d\d)([-_.]?)(\d\d)\2(\d\d)(?=\D|$|\d{6}(?!\d))")


@dataclass(frozen=True, eq=False)
class Sensor:
    """All that is particular to one instrument. With just a name, it is one that is not known.

    Attributes:
        name: As messages and records give it.
        family: Sensors of one family store their Level 2 values alike.
        in_names: Found in the name of any file that is from it, whose band numbers are then its.
        item_ids: Matches the start of a STAC item's id, where `in_names` does not.
        platforms: Matches the start of a STAC item's platform.
        day_in_names: Finds a date that is written as the year and its day, as in 2015191.
        bands: The common name of each of its own, such as `{"B4": "red"}`. See core/bands.py.
        only_with: Its numbers that are not meant as its own, unless with one of these others.
        stand_ins: The band that serves for one that it lacks, by `common` name.
        layout: How the files of a downloaded product are found and calibrated.
        quality: The bands in which its products flag cloud and fill.
        fills: Stored values that mean no data.
        surface_scaling: The scale and offset to reflectance, if all Level 2 products share them.
        item_scaling: Settles the scale and offset that a STAC item states for an optical band.
        has_sure_offset: No catalogue is known to state an offset that its files include.
        stores_counts: Its optical bands are whole numbers in every catalogue.
    """

    name: str
    family: str = ""
    in_names: str = ""
    item_ids: str = ""
    platforms: str = ""
    day_in_names: str = ""
    bands: Mapping[str, str] = field(default_factory=dict)
    only_with: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    stand_ins: Mapping[str, str] = field(default_factory=dict)
    layout: "NamedFiles | IndexedFolder | None" = None
    quality: tuple["Quality", ...] = ()
    fills: tuple[float, ...] = ()
    surface_scaling: tuple[float, float] | None = None
    item_scaling: Callable[["Product", Mapping[str, Any], "Scaling"], "Scaling"] | None = None
    has_sure_offset: bool = False
    stores_counts: bool = False

    @property
    def has_own_numbers(self) -> bool:
        """The usual numbering would mistake some of its bands."""
        return bool(renumbered(list(self.bands), list(self.bands.values())))

    @property
    def metadata(self) -> str:
        """What its products' file of calibration is called."""
        return self.layout.metadata if isinstance(self.layout, NamedFiles) else "metadata"

    def meaning(self, own: str) -> str | None:
        """The common name of one of its bands, however its number is spelt."""
        return self.bands.get(band_number(own) or own.upper())

    def may_number(self, bands: Sequence[str]) -> bool:
        """Some of these are numbered, and it has every one of those numbers."""
        numbers = set(filter(None, map(band_number, bands)))
        numbers |= {"B8A"} & {band.upper() for band in bands}
        return bool(numbers) and numbers <= self.bands.keys() and self.has_own_numbers

    def meanings(self, bands: Sequence[str], files: Iterable[str] = ()) -> list[str]:
        """The names with each of its numbers replaced by the band's common name.

        They stay as they are if they plainly follow the usual numbering: it lacks one of the
        numbers, they contradict the names of band `files`, or one is without its `only_with`.
        """
        if not self.may_number(bands):
            return list(bands)
        numbers = [band_number(band) for band in bands]
        in_files = [band_number(m[1]) if (m := _BAND_FILE.fullmatch(f)) else None for f in files]
        if len(in_files) == len(bands) and all(in_files):
            is_foreign = any(n not in (None, own) for n, own in zip(numbers, in_files, strict=True))
        else:
            is_foreign = any(
                number in numbers and number not in in_files and set(others).isdisjoint(numbers)
                for number, others in self.only_with.items()
            )
        pairs = zip(numbers, bands, strict=True)
        return [self.bands[number] if number and not is_foreign else band for number, band in pairs]


@dataclass(frozen=True, eq=False)
class NamedFiles:
    """A layout in which every file of a product bears its id, so that the files may lie loose.

    `files` matches their names, with the groups `id`, `part`, `ending` and, if there are levels,
    `level`. A part is a band, a quality band, the `metadata` or anything else. `calibrate` is
    given the product in digital numbers, with that metadata if it is there. It gives it in
    reflectance times `REFLECTANCE` and in kelvin, and sets any level that the names do not hold.
    `folder` matches the name of a download, and `contents` says in words what one holds.
    """

    files: re.Pattern[str]
    calibrate: Callable[["Product", Document | None], "Product"]
    folder: str
    contents: str
    metadata: str = "metadata"


@dataclass(frozen=True, eq=False)
class IndexedFolder:
    """A layout in which a file called one of `indexes` lists the rest. `describe` is given the
    folder or archive, and that file's name in it. The others are as for `NamedFiles`."""

    indexes: tuple[str, ...]
    describe: Callable[[Package, str], "Product"]
    folder: str
    contents: str


@dataclass(frozen=True, eq=False)
class Quality:
    """A kind of quality band. `marks` has the bits, classes or bands that stand for each of the
    flags (cloud, dilated, cirrus, shadow and snow), for `fill`, and for what is `defective` and
    always hidden.

    `is_marked` is `by_bit`, `by_class` or `by_band`. `in_items` is found in the key and file name
    of a STAC asset that is one. With a `level`, only products of that level have it.
    """

    name: str
    is_marked: Callable[[np.ndarray, list[int]], np.ndarray]
    marks: Mapping[str, tuple[int, ...]]
    in_items: str = ""
    level: int | None = None

    def __post_init__(self) -> None:
        # Or it would mask nothing, in silence.
        if strays := self.marks.keys() - (known := (*FLAGS, "fill", "defective")):
            raise ValueError(f"{self.name}: {unknown('flag', min(strays), known)}")

    def marked(self, values: np.ndarray, flags: Sequence[str]) -> np.ndarray:
        """Where its (bands, height, width) have any of these flags."""
        return self.is_marked(values, [n for flag in flags for n in self.marks.get(flag, ())])


def by_bit(values: np.ndarray, bits: list[int]) -> np.ndarray:
    return np.nan_to_num(values[0]).astype(np.uint16) & sum(1 << bit for bit in {*bits}) > 0


def by_class(values: np.ndarray, classes: list[int]) -> np.ndarray:
    return np.isin(np.nan_to_num(values[0]).astype(np.uint16), classes)


def by_band(values: np.ndarray, bands: list[int]) -> np.ndarray:
    return (values[[band for band in bands if band < len(values)]] != 0).any(axis=0)


class Scaling(NamedTuple):
    """From stored values to reflectance, as far as it is known, and what the user should know."""

    scale: float | None
    offset: float | None
    diagnostics: tuple[Diagnostic, ...] = ()


class ProductBand(NamedTuple):
    """Band `position` of a raster. Its values are the stored ones x `scale` + `offset`.

    `fills` are stored values that mean no data. It `is_counts` if the publisher stores whole
    numbers. If many are below `least`, its offset has been applied already.
    """

    name: str
    asset: Asset
    scale: float = 1.0
    offset: float = 0.0
    fills: tuple[float, ...] = ()
    position: int = 0
    is_counts: bool = True
    least: float | None = None


class QualityBand(NamedTuple):
    kind: Quality
    asset: Asset


@dataclass(frozen=True)
class Product:
    """One acquisition. `name` is its id, `address` is where the user has it, and `bands` are by
    `common` name. `metadata` are the files that it was described from. `level` is 1 for the top of
    the atmosphere and 2 for the surface.
    """

    name: str
    address: str
    sensor: Sensor
    level: int | None
    date: date | None
    units: Units | None
    bands: Mapping[str, ProductBand]
    quality: QualityBand | None
    metadata: tuple[Path, ...] = ()
    diagnostics: tuple[Diagnostic, ...] = ()

    def __str__(self) -> str:
        return self.address if self.name in self.address else f"{self.address} ({self.name})"

    def band(self, name: str) -> ProductBand | None:
        return self.bands.get(self.sensor.stand_ins.get(common(name), common(name)))

    def select(self, names: Sequence[str]) -> list[ProductBand]:
        found = [self.band(name) for name in names]
        if lacking := [in_words(n) for n, band in zip(names, found, strict=True) if not band]:
            has = ", ".join(in_words(key, band.name) for key, band in self.bands.items())
            raise DataError(
                f"{self} lacks {', '.join(lacking)}. It has {has or 'no band'}. "
                "Download the bands that are missing"
            )
        return [band for band in found if band]

    def diagnostics_under(self, flags: Sequence[str]) -> list[Diagnostic]:
        """With one more if it lacks the quality band that these flags need."""
        kinds = [kind for kind in self.sensor.quality if kind.level in (None, self.level)]
        if not flags or self.quality or not kinds:
            return list(self.diagnostics)
        lack = f"it has no {kinds[0].name} band, so cloud is not masked"
        advice = "Add that band, or give a cloud mask"
        return [*self.diagnostics, Diagnostic("no quality band", f"{lack}. {advice}")]

    def rescaled(self, scale: float, offset: float) -> Self:
        """With each value x `scale` + `offset`."""
        bands = {
            key: band._replace(scale=band.scale * scale, offset=band.offset * scale + offset)
            for key, band in self.bands.items()
        }
        return replace(self, bands=bands)

    def uncalibrated(self) -> Self:
        """With the values that its files store."""
        bands = {key: band._replace(scale=1.0, offset=0.0) for key, band in self.bands.items()}
        return replace(self, bands=bands, units="digital numbers", diagnostics=())


def band_number(name: str) -> str | None:
    """`B4` for `B4`, `b04` or `SR_B4`."""
    found = _NUMBERED.fullmatch(name.strip())
    return f"B{int(found[1])}" if found and int(found[1]) else None


def calendar_date(text: str) -> date | None:
    """The first that is written as 2015-07-10 or 20150710."""
    for found in _DAY.finditer(text):
        with suppress(ValueError):
            return date(int(found[1]), int(found[3]), int(found[4]))
    return None
