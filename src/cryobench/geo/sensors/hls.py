"""Harmonized Landsat and Sentinel-2, version 2: the products L30 and S30."""

import re
from dataclasses import replace

from cryobench.core.bands import band_kind
from cryobench.geo.assets import Document
from cryobench.geo.sensors import landsat, sentinel2
from cryobench.geo.sensors.declaration import NamedFiles, Product, Quality, Sensor, by_bit

# In kelvin. Its thermal bands are stored in hundredths of a degree Celsius.
FREEZING = 273.15
FMASK = Quality(
    "Fmask",
    by_bit,
    {"cirrus": (0,), "cloud": (1,), "dilated": (2,), "shadow": (3,), "snow": (4,)},
    in_items="FMASK",
    fills=(255,),
)
PRODUCT_ID = r"HLS\.[LS]30\.T\w{5}\.\d{7}T\d{6}\.v2\.\d"


def _calibrated(product: Product, metadata: Document | None) -> Product:
    """Its optical bands are stored as reflectance x 10,000 already."""
    bands = {
        key: band._replace(scale=0.01, offset=FREEZING) if band_kind(key) == "thermal" else band
        for key, band in product.bands.items()
    }
    return replace(product, bands=bands, units="reflectance")


GRANULE = NamedFiles(
    re.compile(
        rf"(?P<id>{PRODUCT_ID})(?:[._](?P<part>B\d\d|B8A|Fmask|[SV][AZ]A|stac|cmr))?"
        r"(?P<ending>(?<=\w{3})\.tif[.\w]*|\.jpg|(?<=stac)\.json|\.xml)"
    ),
    _calibrated,
    PRODUCT_ID,
    "the files of an HLS granule",
    level=2,
)

SENSORS = [
    Sensor(
        name=f"HLS {kind}",
        family="HLS",
        in_names=rf"HLS\.?{kind}[._]",
        dates_in_names={
            rf"HLS\.{kind}\.\w+\.(\d{{7}}T\d{{6}})": "%Y%jT%H%M%S",
            rf"HLS\.{kind}\.\w+\.(\d{{7}})(?!\d)": "%Y%j",
        },
        bands=bands,
        only_with=only_with,
        stand_ins=stand_ins,
        layout=GRANULE,
        quality=(FMASK,),
        fills=(-9999,),
    )
    for kind, bands, only_with, stand_ins in (
        ("L30", landsat.OLI, {"B8": ("B1", "B5")}, {"B8A": "B8"}),
        ("S30", sentinel2.SENSOR.bands, {}, {}),
    )
]
