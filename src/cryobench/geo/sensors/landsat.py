"""Landsat 1 to 9: their bands, and the files and calibration of Collection 2, Levels 1 and 2."""

import math
import re
from dataclasses import replace

from cryobench.core.bands import band_kind
from cryobench.core.diagnostics import Diagnostic
from cryobench.core.documents import parse_json, parse_xml
from cryobench.core.errors import DataError
from cryobench.geo.assets import Document
from cryobench.geo.dates import Acquisition, moments_in
from cryobench.geo.sensors.declaration import (
    REFLECTANCE,
    NamedFiles,
    Product,
    Quality,
    Sensor,
    by_bit,
)

MSS = {"B1": "green", "B2": "red", "B3": "rededge2", "B4": "nir"}
# On Landsat 1 to 3, the first numbers were another instrument's.
FIRST_MSS = {f"B{number}": band for number, band in enumerate(MSS.values(), 4)}
TM = {"B1": "blue", "B2": "green", "B3": "red", "B4": "nir", "B5": "swir1", "B6": "tir"}
TM |= {"B7": "swir2"}
OLI = {"B1": "coastal", "B2": "blue", "B3": "green", "B4": "red", "B5": "nir", "B6": "swir1"}
OLI |= {"B7": "swir2", "B8": "pan", "B9": "cirrus", "B10": "tir", "B11": "tir2"}

# The same for every Level 2 product of Collection 2.
SURFACE_REFLECTANCE = 2.75e-5, -0.2
SURFACE_TEMPERATURE = 0.00341802, 149.0
QA_PIXEL = Quality(
    "QA_PIXEL",
    by_bit,
    {"fill": (0,), "dilated": (1,), "cirrus": (2,), "cloud": (3,), "shadow": (4,), "snow": (5,)},
    in_items="QA_PIXEL",
)

PRODUCT_ID = r"L[MTECO]0[1-9]_L(?P<level>[12])(?:TP|G[TS]|S[PR])_\d{6}_\d{8}_\d{8}_02_(?:T[12]|RT)"
FILES = re.compile(
    rf"(?P<id>{PRODUCT_ID})_(?P<part>(?:S[RT]_|GM_)?B\d\d?(?:_VCID_\d)?|QA_(?:PIXEL|RADSAT)|MTL|ANG"
    r"|[SV][AZ]A|SR_(?:QA_AEROSOL|CLOUD_QA|ATMOS_OPACITY)|ST_(?:[TUD]RAD|ATRAN|EMIS|EMSD|CDIST|QA)"
    r"|thumb_(?:small|large)|(?:S[RT]_)?stac)(?P<ending>(?:\.\w+)+)",
    re.IGNORECASE,
)
# Of Collections 1 and 2, of analysis-ready tiles, and from before them.
DATES = {
    r"L[MTECO]0\d_(?:L\w{3}|[A-Z]{2})_\d{6}_(\d{8})": "%Y%m%d",
    r"L[MTECO]\d{7}((?:19|20)\d{5})(?!\d)": "%Y%j",
}


class Mtl:
    """A product's metadata. A key is looked up in its group, because a Level 2 file also holds
    Level 1's values under the same keys."""

    def __init__(self, shown: str, content: bytes) -> None:
        self._shown = shown
        try:
            self._groups = _groups(content.decode("utf-8-sig").strip(), shown)
        except (ValueError, KeyError) as error:
            raise DataError(f"{shown} is not an MTL file ({error}). Download it again") from error

    def number(self, group: str, key: str) -> float:
        try:
            return float(self._groups[group][key])
        except (KeyError, ValueError):
            raise DataError(
                f"{self._shown} has no {key} in {group}, as an MTL of Collection 2 should. "
                "Download it again"
            ) from None

    def rescaling(self, group: str, quantity: str, band: object) -> tuple[float, float]:
        scale, offset = (self.number(group, f"{quantity}_{p}_BAND_{band}") for p in ("MULT", "ADD"))
        return scale, offset

    def timed(self, taken: Acquisition) -> Acquisition:
        clock = self._groups.get("IMAGE_ATTRIBUTES", {}).get("SCENE_CENTER_TIME")
        return taken.at(*moments_in(f"{taken.date}T{clock}") or taken.moments)

    def sun(self) -> float:
        """The sine of the sun's elevation."""
        if (degrees := self.number("IMAGE_ATTRIBUTES", "SUN_ELEVATION")) <= 0:
            raise DataError(
                f"{self._shown} has the sun at {degrees:g} degrees, so the scene has no "
                "reflectance. Use a scene taken by day"
            )
        return math.sin(math.radians(degrees))


def _groups(text: str, shown: str) -> dict[str, dict[str, str]]:
    if text.startswith("{"):
        return parse_json(text.encode(), shown)["LANDSAT_METADATA_FILE"]
    if text.startswith("<"):
        return {g.tag: {e.tag: e.text or "" for e in g} for g in parse_xml(text.encode(), shown)}
    groups: dict[str, dict[str, str]] = {}
    group: dict[str, str] = {}
    for key, value in re.findall(r'(\w+) *= *"?([^"\r\n]*)', text):
        if key == "GROUP":
            group = groups.setdefault(value.strip(), {})
        else:
            group[key] = value
    return groups


def _calibrated(product: Product, metadata: Document | None) -> Product:
    """In reflectance, and Level 2's thermal band in kelvin. Level 1 needs its MTL for that."""
    mtl, bands = Mtl(*metadata) if metadata else None, {}
    for key, band in product.bands.items():
        if band_kind(key) != "thermal":
            scale, offset = _reflectance(mtl, product.level, int(band.name.rpartition("B")[2]))
        elif product.level == 2:
            group = "LEVEL2_SURFACE_TEMPERATURE_PARAMETERS"
            rule = mtl.rescaling(group, "TEMPERATURE", band.name) if mtl else SURFACE_TEMPERATURE
            scale, offset = rule
        else:
            continue
        bands[key] = band._replace(scale=scale, offset=offset)
    if mtl:
        return replace(product, bands=bands, units="reflectance", taken=mtl.timed(product.taken))
    if product.level == 1:
        result = "its values are digital numbers, not reflectance. Put the MTL beside its bands"
    else:
        result = "Collection 2's usual scale and offset are used"
        product = replace(product, units="reflectance")
    lack = Diagnostic("no metadata", f"it has no MTL file, so {result}")
    return replace(product, bands=bands, diagnostics=(lack,))


def _reflectance(mtl: Mtl | None, level: int | None, number: int) -> tuple[float, float]:
    if level == 2:
        group = "LEVEL2_SURFACE_REFLECTANCE_PARAMETERS"
        scale, offset = mtl.rescaling(group, "REFLECTANCE", number) if mtl else SURFACE_REFLECTANCE
        return scale * REFLECTANCE, offset * REFLECTANCE
    if mtl is None:
        return 1.0, 0.0
    scale, offset = mtl.rescaling("LEVEL1_RADIOMETRIC_RESCALING", "REFLECTANCE", number)
    return scale * REFLECTANCE / mtl.sun(), offset * REFLECTANCE / mtl.sun()


COLLECTION_2 = NamedFiles(
    FILES, _calibrated, PRODUCT_ID, "the files of a Landsat Collection 2 product", metadata="MTL"
)


def _landsat(number: int, letters: str, bands: dict[str, str]) -> Sensor:
    """`letters` are the instrument's in a name: LC08_..., or the older LC80050092015191LGN00."""
    is_mss = letters == "M"
    return Sensor(
        name=f"Landsat {number} MSS" if is_mss else f"Landsat {number}",
        family="Landsat MSS" if is_mss else "Landsat",
        in_names=rf"(?i)(?<![A-Z0-9])L[{letters}]0?{number}(?=[_.-]|\d{{13}})",
        # The platform alone means its main instrument.
        platforms="" if bands is MSS else rf"(?i)landsat.?{number}$",
        nickname=""
        if bands is MSS
        else rf"(?i:landsat.?0?{number})" + f"|L{number}" * (number > 3),
        dates_in_names=DATES,
        orbit_in_names=r"L[MTECO](?:0\d_L\w{3}_|\d(?=\d{13}))(\d{3})",
        bands=bands,
        # In [B2, B3, B4, B8], the last can only be near infrared.
        only_with={"B8": ("B1", "B5")},
        stand_ins={"B8A": "B8"},
        layout=COLLECTION_2,
        quality=(QA_PIXEL,),
        fills=(0,),
        surface_scaling=None if is_mss else SURFACE_REFLECTANCE,
        has_sure_offset=True,
        saturation="QA_RADSAT",
    )


SENSORS = [
    *(_landsat(number, "M", FIRST_MSS) for number in (1, 2, 3)),
    *(_landsat(number, "M", MSS) for number in (4, 5)),
    *(_landsat(number, "T", TM) for number in (4, 5)),
    _landsat(7, "E", TM | {"B8": "pan"}),
    *(_landsat(number, "CO", OLI) for number in (8, 9)),
]
