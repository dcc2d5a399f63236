"""Sentinel-2 Level 1C and 2A: what a SAFE's metadata lists, and its offset in a STAC item."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any
from xml.etree import ElementTree

from cryobench.core.bands import canonical
from cryobench.core.diagnostics import Diagnostic
from cryobench.core.documents import parse_xml
from cryobench.core.errors import DataError
from cryobench.geo.assets import Package
from cryobench.geo.dates import Acquisition, moments_in
from cryobench.geo.sensors.declaration import (
    REFLECTANCE,
    IndexedFolder,
    Product,
    ProductBand,
    Quality,
    QualityBand,
    Scaling,
    Sensor,
    by_band,
    by_class,
)

LEVELS = {"MTD_MSIL1C.xml": 1, "MTD_MSIL2A.xml": 2}
# In the order that `band_id` counts them.
BANDS = ("B1", "B2", "B3", "B4", "B5", "B6", "B7", "B8", "B8A", "B9", "B10", "B11", "B12")
FIRST_BASELINE_WITH_OFFSET, USUAL_OFFSET = 4.0, -1000
# No data, and saturation.
FILLS = (0, 65535)
# From a SAFE folder down to its deepest band.
DEPTH = 5

SCL = Quality(
    "SCL",
    by_class,
    {"fill": (0,), "defective": (1,), "shadow": (3,), "cloud": (8, 9), "cirrus": (10,)}
    | {"snow": (11,)},
    in_items=r"^SCL(\b|_)",
)
MSK_CLASSI = Quality("MSK_CLASSI", by_band, {"cloud": (0,), "cirrus": (1,), "snow": (2,)}, level=1)

# The properties of a STAC item that say so.
OFFSET_APPLIED = ("earthsearch:boa_offset_applied", "sentinel:boa_offset_applied")
BASELINE = ("s2:processing_baseline", "sentinel:processing_baseline", "processing:version")

_IMAGE = re.compile(r".*_(B\d\d|B8A|SCL)(?:_(\d\d)m)?")

Elements = dict[str, list[ElementTree.Element]]


def _describe(package: Package, metadata: str) -> Product:
    if package.path.is_dir():
        file = package.path / metadata
        package, metadata = Package(file.parent, DEPTH), file.name
    shown, content = package.document(metadata)
    elements: Elements = defaultdict(list)
    for element in parse_xml(content, shown).iter():
        elements[element.tag].append(element)
    try:
        return _product(package, metadata, elements)
    except (ValueError, IndexError) as error:
        raise DataError(
            f"{shown} is not a Sentinel-2 product's metadata ({error}). Download it again"
        ) from error


def _product(package: Package, metadata: str, elements: Elements) -> Product:
    folder = PurePosixPath(metadata).parent

    def text(*tags: str) -> str:
        found = [e.text.strip() for tag in tags for e in elements[tag] if e.text]
        if not found:
            raise ValueError(f"it has no {tags[0]}")
        return found[0]

    offsets = {
        BANDS[int(element.get("band_id", ""))]: float(element.text or "")
        for element in elements["BOA_ADD_OFFSET"] + elements["RADIO_ADD_OFFSET"]
    }
    baseline = text("PROCESSING_BASELINE")
    scale = REFLECTANCE / float(
        text("QUANTIFICATION_VALUE", "BOA_QUANTIFICATION_VALUE", "L2A_BOA_QUANTIFICATION_VALUE")
    )
    rasters = _finest(package, folder, elements["IMAGE_FILE"] + elements["IMAGE_FILE_2A"])
    bands = {}
    for name, path in sorted(rasters.items()):
        if (key := canonical(name)) not in BANDS:
            continue
        if float(baseline) >= FIRST_BASELINE_WITH_OFFSET and key not in offsets:
            raise ValueError(f"baseline {baseline} has an offset, and it gives none for {name}")
        bands[key] = ProductBand(
            name, package.asset(path), scale, offsets.get(key, 0) * scale, FILLS
        )

    classified = [
        name
        for name in package.names
        if name.endswith("/MSK_CLASSI_B00.jp2") and PurePosixPath(name).is_relative_to(folder)
    ]
    level, quality = LEVELS[PurePosixPath(metadata).name], None
    if "SCL" in rasters:
        quality = QualityBand(SCL, package.asset(rasters["SCL"]))
    elif classified and level == 1:
        quality = QualityBand(MSK_CLASSI, package.asset(classified[0]))
    # An id becomes a file's name.
    identity = PurePosixPath(text("PRODUCT_URI", "PRODUCT_URI_2A")).name.removesuffix(".SAFE")
    return Product(
        name=identity,
        address=str(package.path),
        sensor=SENSOR,
        level=level,
        taken=Acquisition(moments_in(text("PRODUCT_START_TIME")), SENSOR.name, is_radar=False),
        units="reflectance",
        bands=bands,
        quality=quality,
        metadata=(package.file(metadata),),
    )


def _finest(
    package: Package, folder: PurePosixPath, listed: list[ElementTree.Element]
) -> dict[str, str]:
    """Of the listed files that are there, each band's at the least pixel size."""
    present, found = set(package.names), []
    for element in listed:
        stem = (folder / (element.text or "").strip()).as_posix()
        if image := _IMAGE.fullmatch(stem):
            names = [stem + ending for ending in (".jp2", ".tif", ".tiff")]
            found += [(int(image[2] or 0), image[1], name) for name in names if name in present]
    if len({name.partition("/IMG_DATA/")[0] for _, _, name in found}) > 1:
        raise DataError(f"{package.path} holds several tiles. Download the product of one tile")
    return {band: name for _, band, name in sorted(found, reverse=True)}


def _item_scaling(product: Product, properties: Mapping[str, Any], stated: Scaling) -> Scaling:
    """An item that describes no scaling is taken to hold ESA's own values."""
    scale = stated.scale or 1 / REFLECTANCE
    if any(properties.get(name) for name in OFFSET_APPLIED):
        said = "the item says that its offset was applied, so it is not added again"
        return Scaling(scale, 0.0, (Diagnostic("offset applied", said),) if stated.offset else ())
    if stated.offset is not None:
        return Scaling(scale, stated.offset)
    baselines = [float(properties[name]) for name in BASELINE if name in properties]
    baselines += [int(found) / 100 for found in re.findall(r"_N(\d{4})_", product.name)]
    has_offset = bool(baselines) and baselines[0] >= FIRST_BASELINE_WITH_OFFSET
    if has_offset if stated.scale else not baselines:
        found = (
            f"a scale and no offset for baseline {baselines[0]:05.2f}" if baselines else "no offset"
        )
        raise DataError(
            f"{product} gives {found}, so it is not clear whether its values are 1,000 too high. "
            "In a copy of the item, set each band's `offset` under `raster:bands` to -0.1 or to 0"
        )
    return Scaling(scale, USUAL_OFFSET / REFLECTANCE if has_offset else 0.0)


SENSOR = Sensor(
    name="Sentinel-2",
    family="Sentinel-2",
    in_names=r"(?<![A-Za-z0-9])(S2[A-D]_|T\d\d[A-Z]{3}_\d{8}T\d{6})",
    nickname=r"S2[A-D]?|(?i:sentinel.?2)",
    # As ESA and Earth Engine name them. A later date is that of processing.
    dates_in_names=dict.fromkeys(
        (r"S[23][A-D]_\w*?_(\d{8}T\d{6})", r"(\d{8}T\d{6})_\d{8}T\d{6}_T\d\d[A-Z]{3}"),
        "%Y%m%dT%H%M%S",
    ),
    platforms=r"(?i)sentinel.?2",
    bands={band: band for band in BANDS},
    layout=IndexedFolder(
        tuple(LEVELS), _describe, r".*\.SAFE", f"a Sentinel-2 {' or '.join(LEVELS)}"
    ),
    quality=(MSK_CLASSI, SCL),
    fills=FILLS,
    item_scaling=_item_scaling,
    stores_counts=True,
)
