"""Sentinel-2 Level 1C and 2A: the files and calibration that a SAFE's metadata lists."""

import re
from collections import defaultdict
from pathlib import PurePosixPath
from xml.etree import ElementTree

from cryobench.core.bands import canonical
from cryobench.core.documents import parse_xml
from cryobench.core.errors import DataError
from cryobench.geo.products.names import date_in
from cryobench.geo.products.product import REFLECTANCE, Package, Product, ProductBand, QualityBand

SENSOR = "Sentinel-2"
LEVELS = {"MTD_MSIL1C.xml": 1, "MTD_MSIL2A.xml": 2}
# In the order that `band_id` counts them.
BANDS = ("B1", "B2", "B3", "B4", "B5", "B6", "B7", "B8", "B8A", "B9", "B10", "B11", "B12")
FIRST_BASELINE_WITH_OFFSET, USUAL_OFFSET = 4.0, -1000
# No data, and saturation.
FILLS = (0, 65535)
# From a SAFE folder down to its deepest band.
DEPTH = 5

_IMAGE = re.compile(r".*_(B\d\d|B8A|SCL)(?:_(\d\d)m)?")

Elements = dict[str, list[ElementTree.Element]]


def safe_metadata(package: Package) -> list[str]:
    return [name for name in package.names if PurePosixPath(name).name in LEVELS]


def sentinel2_product(package: Package, metadata: str) -> Product:
    shown, folder = package.path / metadata, PurePosixPath(metadata).parent
    elements: Elements = defaultdict(list)
    for element in parse_xml(package.read(metadata), shown).iter():
        elements[element.tag].append(element)
    try:
        return _product(package, metadata, folder, elements)
    except (ValueError, IndexError) as error:
        raise DataError(
            f"{shown} is not a Sentinel-2 product's metadata ({error}). Download it again"
        ) from error


def _product(package: Package, metadata: str, folder: PurePosixPath, elements: Elements) -> Product:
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
        quality = QualityBand("SCL", package.asset(rasters["SCL"]))
    elif classified and level == 1:
        quality = QualityBand("MSK_CLASSI", package.asset(classified[0]))
    # An id becomes a file's name.
    identity = PurePosixPath(text("PRODUCT_URI", "PRODUCT_URI_2A")).name.removesuffix(".SAFE")
    return Product(
        name=identity,
        address=str(package.path),
        sensor=SENSOR,
        level=level,
        date=date_in(text("PRODUCT_START_TIME")),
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
