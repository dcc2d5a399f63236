"""ASTER, as a GeoTIFF for each band: surface reflectance (AST_07 and 07XT), and Level 1T."""

import re
from dataclasses import replace

from cryobench.core.diagnostics import Diagnostic
from cryobench.geo.assets import Document
from cryobench.geo.sensors.declaration import REFLECTANCE, NamedFiles, Product, Sensor

BANDS = {"B1": "green", "B2": "red", "B3": "nir", "B4": "swir1", "B6": "swir2"}
BANDS |= {"B13": "tir", "B14": "tir2"}
# No other sensor has these, so they have no common name.
BANDS |= {f"B{number}": f"aster{number}" for number in (5, 7, 8, 9, 10, 11, 12)}
SURFACE_REFLECTANCE = 0.001
# Without the time of processing, which may differ between its bands.
PRODUCT_ID = r"AST_(?:L(?P<level>1)T|07|07XT)_00\d{15}"
# As versions 4 and 3 name them, and then the files that come with them.
FILES = re.compile(
    rf"(?P<id>{PRODUCT_ID})_\d{{14}}(?:_\d+)?"
    r"(?:[_.](?:(?:SRF_)?(?:VNIR|SWIR|TIR)_|SurfaceReflectance(?:VNIR|SWIR)\.)?"
    r"(?P<part>B(?:and)?\d\d?[NB]?|QA\w*|BR\w*))?"
    r"(?P<ending>(?(part)(?:\.\w+)+|(?:\.\w+)*\.(?:xml|met|txt)))"
)
BY_GAIN = Diagnostic(
    "no metadata",
    "its values are digital numbers, whose scale depends on the scene's gain and sun. For "
    "reflectance, use ASTER's product AST_07 or AST_07XT",
)


def _calibrated(product: Product, metadata: Document | None) -> Product:
    if product.level == 1:
        return replace(product, diagnostics=(BY_GAIN,))
    return replace(product.rescaled(SURFACE_REFLECTANCE * REFLECTANCE, 0), units="reflectance")


SENSOR = Sensor(
    name="ASTER",
    family="ASTER",
    in_names=r"(?<![A-Za-z0-9])AST_?(L1[ABT]|\d\d\w{0,4})_00",
    nickname="(?i:aster)",
    # The month comes first, and the second date is that of processing.
    dates_in_names={r"AST_?\w{2,6}?_00\d(\d{14})": "%m%d%Y%H%M%S"},
    bands=BANDS,
    stand_ins={"B8A": "B8"},
    layout=NamedFiles(
        FILES,
        _calibrated,
        rf"{PRODUCT_ID}_[\d_]+",
        "the bands of an ASTER product",
        bands_in=lambda part: [part.replace("BAND", "B")],
        level=2,
    ),
    fills=(0,),
)
