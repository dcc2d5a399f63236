"""What a sensor declares, and the product that is described from its files."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from cryobench.core.bands import FLAGS, band_kind, common, in_words, renumbered
from cryobench.core.diagnostics import Diagnostic
from cryobench.core.errors import DataError, unknown
from cryobench.geo.assets import Asset, Document, Package
from cryobench.geo.dates import Acquisition
from cryobench.geo.values import BACKSCATTER, Units

# Optical bands are read as reflectance times this.
REFLECTANCE = 10_000

_NUMBERED = re.compile(
    r"(?:(?:S[RT]_)?B|(?:SRF_)?(?:VNIR|SWIR|TIR)_B(?:and)?)0?(\d\d?)(?:(?<=3)N)?", re.IGNORECASE
)
# Any other word, such as dB, may say that the values were converted.
_CLIPPED = re.compile(r"_[HV]{2}(?:\.tif)?(?:[_.](?:clip|crop|subset)(?:p?ed)?(?:_to_.+)?)?\.tif$")
_BAND_FILE = re.compile(r".*[_.](B0?\d\d?)\.\w+", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Sensor:
    """All that is particular to one instrument. With just a name, it is one that is not known.

    Attributes:
        name: As messages and records give it.
        family: Sensors of one family see the ground alike, and store their Level 2 values alike.
        in_names: Found in the name of any file that is from it, whose band numbers are then its.
        platforms: Matches the start of a STAC item's platform.
        nickname: Found in a name that a person gave. It tells a series' passes apart, and no more.
        dates_in_names: Patterns whose group is the time of acquisition, each with its format.
        orbit_in_names: Its group is the number of the track.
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
        saturation: The part that has bit n - 1 set where band n is saturated.
        refusals: Patterns for the names of products that cannot be used, each with what to do.
    """

    name: str
    family: str = ""
    in_names: str = ""
    platforms: str = ""
    nickname: str = ""
    dates_in_names: Mapping[str, str] = field(default_factory=dict)
    orbit_in_names: str = ""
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
    saturation: str = ""
    refusals: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_radar(self) -> bool:
        return "radar" in map(band_kind, self.bands.values())

    @property
    def unmasked(self) -> str:
        """What to say of a scene of its that comes with no quality band."""
        if self.is_radar:
            return "the imagery has no mask of layover and shadow, so shadow may pass for water"
        return "the imagery has no flags, so cloud is not masked. If it has cloud, give a mask"

    @property
    def has_own_numbers(self) -> bool:
        """The usual numbering would mistake some of its bands."""
        return bool(renumbered(list(self.bands), list(self.bands.values())))

    @property
    def metadata(self) -> str:
        """What its products' file of calibration is called."""
        return self.layout.metadata if isinstance(self.layout, NamedFiles) else "metadata"

    def backscatter_in(self, name: str) -> Units | None:
        """The units of a radar band's file, even a clipped one, if its name gives them."""
        if self.is_radar and isinstance(self.layout, NamedFiles) and _CLIPPED.search(name):
            return self.layout.stored_as(name)
        return None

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
    `bands_in` gives the sensor's own names of a part's bands, and `stored_as` the units of a band
    file with this name. `level` is that of the files whose names hold none.
    """

    files: re.Pattern[str]
    calibrate: Callable[["Product", Document | None], "Product"]
    folder: str
    contents: str
    metadata: str = "metadata"
    bands_in: Callable[[str], Sequence[str]] = lambda part: [part]
    stored_as: Callable[[str], Units] = lambda name: "digital numbers"
    level: int | None = None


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
    of a STAC asset that is one. With a `level`, only products of that level have it. Its `fills`
    are values that mean fill whatever their bits.
    """

    name: str
    is_marked: Callable[[np.ndarray, list[int]], np.ndarray]
    marks: Mapping[str, tuple[int, ...]]
    in_items: str = ""
    level: int | None = None
    fills: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        # Or it would mask nothing, in silence.
        if strays := self.marks.keys() - (known := (*FLAGS, "fill", "defective")):
            raise ValueError(f"{self.name}: {unknown('flag', min(strays), known)}")

    def marked(self, values: np.ndarray, flags: Sequence[str]) -> np.ndarray:
        """Where its (bands, height, width) have any of these flags."""
        found = self.is_marked(values, [n for flag in flags for n in self.marks.get(flag, ())])
        is_fill = np.isin(values[0], self.fills)
        return found | is_fill if "fill" in flags else found & ~is_fill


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
    numbers. If many are below `least`, its offset has been applied already. With no `scale`, the
    raster's own tags give it. `convert` is applied last.
    """

    name: str
    asset: Asset
    scale: float | None = 1.0
    offset: float = 0.0
    fills: tuple[float, ...] = ()
    position: int = 0
    is_counts: bool = True
    least: float | None = None
    convert: Callable[[np.ndarray], np.ndarray] | None = None


class QualityBand(NamedTuple):
    kind: Quality
    asset: Asset


@dataclass(frozen=True)
class Product:
    """One acquisition. `name` is its id, `address` is where the user has it, and `bands` are by
    `common` name. `metadata` are the files that it was described from. `level` is 1 for the top of
    the atmosphere and 2 for the surface. `saturation` has a bit for each numbered band, and `area`
    is the outline, in degrees, of the only ground that is wanted of it.
    """

    name: str
    address: str
    sensor: Sensor
    level: int | None
    taken: Acquisition
    units: Units | None
    bands: Mapping[str, ProductBand]
    quality: QualityBand | None
    metadata: tuple[Path, ...] = ()
    diagnostics: tuple[Diagnostic, ...] = ()
    saturation: Asset | None = None
    area: tuple[tuple[float, float], ...] = ()

    @property
    def date(self) -> date | None:
        return self.taken.date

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
        if not flags or self.quality:
            return list(self.diagnostics)
        kinds = [kind for kind in self.sensor.quality if kind.level in (None, self.level)]
        lack = self.sensor.unmasked
        if kinds and not self.sensor.is_radar:
            advice = "Add that band, or give a cloud mask"
            lack = f"it has no {kinds[0].name} band, so cloud is not masked. {advice}"
        elif not (self.sensor.is_radar or "optical" in map(band_kind, self.bands)):
            return list(self.diagnostics)
        return [*self.diagnostics, Diagnostic("no quality band", lack)]

    def rescaled(self, scale: float, offset: float) -> Self:
        """With each value x `scale` + `offset`."""
        bands = {
            key: band._replace(scale=(band.scale or 1) * scale, offset=band.offset * scale + offset)
            for key, band in self.bands.items()
        }
        return replace(self, bands=bands)

    def uncalibrated(self) -> Self:
        """With the values that its files give as plain rasters."""
        bands = {key: band._replace(scale=None, offset=0.0) for key, band in self.bands.items()}
        return replace(self, bands=bands, units="digital numbers", diagnostics=())

    def as_backscatter(self, units: Units) -> Self:
        """In power, amplitude or decibels, from whichever of them its files hold."""
        if self.units not in BACKSCATTER or self.units == units:
            return self
        to_power, from_power = BACKSCATTER[self.units][0], BACKSCATTER[units][1]
        bands = {
            key: band._replace(convert=lambda values: from_power(to_power(values)))
            for key, band in self.bands.items()
        }
        return replace(self, bands=bands, units=units)


def band_number(name: str) -> str | None:
    """`B4` for `B4`, `b04` or `SR_B4`."""
    found = _NUMBERED.fullmatch(name.strip())
    return f"B{int(found[1])}" if found and int(found[1]) else None


def is_guessed_numbering(bands: Sequence[str]) -> bool:
    """Some are numbered, and none shows whose numbers they are: no other sensor has these."""
    numbers = {band_number(band) or band.upper() for band in bands}
    return any(map(band_number, bands)) and not ("B8A" in numbers or {"B8", "B12"} <= numbers)
