"""Sentinel-1, terrain-corrected: by ASF's HyP3, by OPERA, or in a STAC catalogue."""

import re
from dataclasses import replace

from cryobench.geo.assets import Document
from cryobench.geo.sensors.declaration import (
    NamedFiles,
    Product,
    Quality,
    Sensor,
    by_bit,
    by_class,
)
from cryobench.geo.values import Units

POLARISATIONS = {name: name for name in ("VV", "VH", "HH", "HV")}
# By the second letter of `gpuned` in a HyP3 product's name.
SCALES: dict[str, Units] = {"p": "power", "a": "amplitude", "d": "decibels"}

# Layover hides the ground as shadow does, so one flag stands for both.
LS_MAP = Quality("ls_map", by_bit, {"shadow": (1, 2, 3, 4)})
MASK = Quality("mask", by_class, {"shadow": (1, 2, 3), "fill": (255,)})

HYP3_START = r"S1[A-D]_\w\w_\d{8}T\d{6}_\w{3}_RTC\d\d_[GS]_[gs]([pad])"
HYP3_ID = rf"{HYP3_START}\w{{4}}_[0-9A-F]{{4}}"
OPERA_ID = r"OPERA_L2_RTC-S1_T\d{3}-\d{6}-\w{3}_\d{8}T\d{6}Z_\d{8}T\d{6}Z_S1[A-D]_\d\d_v\d+\.\d+"
RAW = (
    "is a raw Sentinel-1 product, neither calibrated nor corrected for terrain, so its lakes would "
    "be misplaced and misshapen. Use a terrain-corrected (RTC) one: order it from ASF's HyP3, "
    "download OPERA's, or search a collection such as sentinel-1-rtc"
)


def _hyp3_units(name: str) -> Units:
    return SCALES[re.findall(HYP3_START, name)[0]]


def _as_stored(product: Product, metadata: Document | None) -> Product:
    assert isinstance(product.sensor.layout, NamedFiles)
    bands = {key: band._replace(is_counts=False) for key, band in product.bands.items()}
    return replace(product, bands=bands, units=product.sensor.layout.stored_as(product.name))


def _files(identity: str, parts: str) -> re.Pattern[str]:
    """A GeoTIFF with no part is none of the product's own."""
    return re.compile(
        rf"(?P<id>{identity})(?:_(?P<part>[HV]{{2}}|{parts}))?"
        r"(?P<ending>(?:(?<=[HV]{2})|(?<=[a-z]{3}))\.tif(?:\.\w+)*|\.(?!tif|zip|json)[\w.]+)"
    )


_SENSOR = Sensor(name="Sentinel-1", family="Sentinel-1", bands=POLARISATIONS, fills=(0,))
SENSORS = [
    replace(
        _SENSOR,
        in_names=rf"(?<![A-Za-z0-9])(?!{HYP3_START})S1[A-D]_(?!\d\d_v)",
        platforms=r"(?i)sentinel.?1",
        nickname=r"S1[A-D]?|(?i:sentinel.?1)",
        dates_in_names={r"S1[A-D]_\w*?_(\d{8}T\d{6})": "%Y%m%dT%H%M%S"},
        refusals={
            r"S1[A-D]_\w\w_(GRD\w|SLC_|RAW_)_\w{4}(_\d{8}T\d{6}){2}_\w{6}_\w{6}(_\w{4})?(_COG)?"
            r"(\.SAFE)?(\.zip)?": RAW,
            r"s1[a-d]-\w{2,3}-(grd|slc)-[hv]{2}-[-\w]+\.tiff": RAW,
        },
    ),
    replace(
        _SENSOR,
        in_names=HYP3_START,
        layout=NamedFiles(
            _files(HYP3_ID, "ls_map|dem|inc_map|area|rgb|shape"),
            _as_stored,
            HYP3_ID,
            "the files of a HyP3 RTC product",
            stored_as=_hyp3_units,
        ),
        quality=(LS_MAP,),
    ),
    replace(
        _SENSOR,
        in_names="OPERA_L2_RTC-S1_",
        dates_in_names={r"OPERA_L2_RTC-S1_[^_]+_(\d{8}T\d{6})Z": "%Y%m%dT%H%M%S"},
        orbit_in_names=r"OPERA_L2_RTC-S1_T(\d{3})",
        layout=NamedFiles(
            _files(OPERA_ID, r"mask|BROWSE[-\w]*"),
            _as_stored,
            OPERA_ID,
            "the files of an OPERA RTC product",
            stored_as=lambda name: "power",
        ),
        quality=(MASK,),
    ),
]
