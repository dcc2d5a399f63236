"""What a file's name says: its sensor, its date, and so what its band numbers mean."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from typing import NamedTuple

from cryobench.core.bands import common

_TM = {1: "blue", 2: "green", 3: "red", 4: "nir", 5: "swir1", 6: "tir", 7: "swir2"}
_OLI = {1: "coastal", 2: "blue", 3: "green", 4: "red", 5: "nir", 6: "swir1", 7: "swir2"} | {
    8: "pan",
    9: "cirrus",
    10: "tir",
    11: "tir2",
}
_MSS = {1: "green", 2: "red", 3: "rededge2", 4: "nir"}


class Landsat(NamedTuple):
    """One of the instruments, with the common name of each of its band numbers."""

    name: str
    bands: Mapping[int, str]


_LANDSATS = {
    **{f"M{n}": Landsat(f"Landsat {n} MSS", _MSS) for n in (4, 5)},
    **{f"T{n}": Landsat(f"Landsat {n}", _TM) for n in (4, 5)},
    "E7": Landsat("Landsat 7", _TM | {8: "pan"}),
    **{f"{kind}{n}": Landsat(f"Landsat {n}", _OLI) for kind in "CO" for n in (8, 9)},
}
_HLS = Landsat("HLS L30", _OLI)
# LC08_..., or the older LC80050092015191LGN00.
_SENSOR = re.compile(r"(?<![A-Z0-9])L([MTECO])0?([4-9])(?=[_.-]|\d{13})", re.IGNORECASE)
_NUMBERED = re.compile(r"(?:S[RT]_)?B0?(\d\d?)", re.IGNORECASE)
_BAND_FILE = re.compile(r".*[_.]B0?(\d\d?)\.\w+", re.IGNORECASE)

PRODUCT_ID = r"L[MTECO]0[4-9]_L(?:1TP|1GT|1GS|2SP|2SR)_\d{6}_\d{8}_\d{8}_02_(?:T1|T2|RT)"
_PART = re.compile(
    rf"(?P<id>{PRODUCT_ID})_(?P<part>(?:S[RT]_|GM_)?B\d\d?(?:_VCID_\d)?|QA_(?:PIXEL|RADSAT)|MTL|ANG"
    r"|[SV][AZ]A|SR_(?:QA_AEROSOL|CLOUD_QA|ATMOS_OPACITY)|ST_(?:[TUD]RAD|ATRAN|EMIS|EMSD|CDIST|QA)"
    r"|thumb_(?:small|large)|(?:S[RT]_)?stac)(?P<ending>(?:\.\w+)+)",
    re.IGNORECASE,
)
_YEAR = r"(?:19[5-9]\d|20\d\d)"
_DAY_OF_YEAR = re.compile(rf"(?:L[MTECO]\d{{7}}|HLS\.[LS]30\.\w+\.)({_YEAR}\d{{3}})(?!\d)")
_DAY = re.compile(rf"(?<!\d)({_YEAR})([-_.]?)(\d\d)\2(\d\d)(?=\D|$|\d{{6}}(?!\d))")


class ProductPart(NamedTuple):
    """One file of a Landsat Collection 2 product, such as `SR_B4` with `.tif`."""

    product: str
    part: str
    ending: str


def product_part(name: str) -> ProductPart | None:
    found = _PART.fullmatch(name)
    if found is None:
        return None
    return ProductPart(found["id"].upper(), found["part"].upper(), found["ending"].lower())


def landsat_of(name: str) -> Landsat | None:
    """The instrument that a file or product is named after."""
    if "HLS.L30." in name:
        return _HLS
    found = _SENSOR.search(name)
    return _LANDSATS.get("".join(found.groups()).upper()) if found else None


def landsat_called(sensor: str) -> Landsat | None:
    return next((found for found in _LANDSATS.values() if found.name == sensor), None)


def band_number(name: str) -> int | None:
    """4 for `B4`, `b04` or `SR_B4`."""
    found = _NUMBERED.fullmatch(name.strip())
    return int(found[1]) if found else None


def could_be_landsats(bands: Sequence[str]) -> bool:
    """Some are numbered, and none has a number that only Sentinel-2 has."""
    return any(map(band_number, bands)) and not {"B8A", "B12"} & {b.upper() for b in bands}


def as_landsats(sensor: Landsat, bands: Sequence[str], files: Iterable[str] = ()) -> list[str]:
    """The names with each of the sensor's numbers replaced by its common name.

    They stay as they are if they plainly follow Sentinel-2: the sensor lacks one of the numbers,
    they contradict the names of band `files`, or B8 is in a set where it can only be infrared.
    """
    numbers = [band_number(band) for band in bands]
    in_files = [int(m[1]) if (m := _BAND_FILE.fullmatch(name)) else None for name in files]
    if len(in_files) == len(bands) and all(in_files):
        is_foreign = any(n not in (None, own) for n, own in zip(numbers, in_files, strict=True))
    else:
        is_foreign = 8 in numbers and 5 not in numbers and 1 not in numbers and 8 not in in_files
    if is_foreign or not could_be_landsats(bands) or {*numbers} - {None, *sensor.bands}:
        return list(bands)
    return [sensor.bands[n] if n else band for n, band in zip(numbers, bands, strict=True)]


def renumbered(bands: Sequence[str], meanings: Sequence[str]) -> list[tuple[str, str]]:
    """The bands that Sentinel-2's numbering would take for others, each with its meaning."""
    return [(b, m) for b, m in zip(bands, meanings, strict=True) if common(b) != common(m)]


def date_in(name: str) -> date | None:
    """The first date in a name: 2015-07-10, 20150710, or Landsat's older year and day."""
    if found := _DAY_OF_YEAR.search(name):
        with suppress(ValueError):
            return datetime.strptime(found[1], "%Y%j").date()
    for found in _DAY.finditer(name):
        with suppress(ValueError):
            return date(int(found[1]), int(found[3]), int(found[4]))
    return None
