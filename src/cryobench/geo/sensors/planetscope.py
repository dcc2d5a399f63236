"""PlanetScope's ortho scenes of four or eight bands, with their usable-data mask."""

import re
from dataclasses import replace
from pathlib import PurePath

import numpy as np

from cryobench.core.diagnostics import Diagnostic
from cryobench.core.documents import parse_xml
from cryobench.core.errors import DataError
from cryobench.geo.assets import Document
from cryobench.geo.sensors.declaration import (
    REFLECTANCE,
    NamedFiles,
    Product,
    Quality,
    Sensor,
    by_band,
)

FOUR_BANDS = ("blue", "green", "red", "nir")
EIGHT_BANDS = ("coastal", "blue", "green_i", "green", "yellow", "red", "rededge1", "nir")
SCENE_ID = r"\d{8}_\d{6}_(?:\d\d?_)?[0-9a-f]{4}"
# The last band of the mask has a bit for each fault, and the lowest is fill.
FAULTS = 7
IN_RADIANCE = Diagnostic(
    "no metadata",
    "it has no metadata XML, so its values are radiance, not reflectance. Put that file beside it",
)


def _by_layer(values: np.ndarray, layers: list[int]) -> np.ndarray:
    return by_band(np.concatenate([values[:FAULTS], values[FAULTS:].astype(int) & 1]), layers)


# Light haze is taken as cirrus is, and heavy haze as cloud.
UDM2 = Quality(
    "udm2",
    _by_layer,
    {"snow": (1,), "shadow": (2,), "cirrus": (3,), "cloud": (4, 5), "fill": (FAULTS,)},
    in_items="UDM2",
)


def _bands_in(part: str) -> tuple[str, ...]:
    return () if not part.startswith("ANALYTIC") else EIGHT_BANDS if "8B" in part else FOUR_BANDS


def _calibrated(product: Product, metadata: Document | None) -> Product:
    """Its one image may come in several kinds, and so gives it its name."""
    names = [PurePath(band.asset.shown).stem for band in product.bands.values()]
    product = replace(product, name=max(names, default=product.name))
    if "_SR" in product.name or not names:
        return replace(product, level=2, units="reflectance")
    if metadata is None:
        return replace(product, level=1, diagnostics=(IN_RADIANCE,))
    found = parse_xml(metadata.content, metadata.shown).iterfind(".//{*}reflectanceCoefficient")
    scales = [float(element.text or 0) * REFLECTANCE for element in found]
    if len(scales) != len(product.bands) or not all(scales):
        raise DataError(
            f"{metadata.shown} lacks a reflectanceCoefficient for each of {len(product.bands)} "
            "bands. Download it again"
        )
    bands = {key: band._replace(scale=scales[band.position]) for key, band in product.bands.items()}
    return replace(product, bands=bands, level=1, units="reflectance")


SENSOR = Sensor(
    name="PlanetScope",
    family="PlanetScope",
    in_names=rf"{SCENE_ID}_(?:3B_|metadata)|^{SCENE_ID}(?:\.json)?$",
    nickname="(?i:planet(?:scope)?)",
    bands={name.upper(): name for name in EIGHT_BANDS},
    stand_ins={"B8A": "B8"},
    layout=NamedFiles(
        re.compile(
            rf"(?P<id>{SCENE_ID})(?:_3B)?_(?:AnalyticMS_(?:8b_|DN_)?(?=metadata\w*\.xml|udm))?"
            r"(?P<part>AnalyticMS(?:_SR)?(?:_8b)?|udm2?|metadata(?=\w*\.xml)|metadata\.json)"
            r"(?:_harmonized|_clip|_file_format|_reproject)*(?P<ending>(?:\.\w+)*)"
        ),
        _calibrated,
        SCENE_ID,
        "the files of a PlanetScope scene",
        bands_in=_bands_in,
    ),
    quality=(UDM2,),
    fills=(0,),
)
