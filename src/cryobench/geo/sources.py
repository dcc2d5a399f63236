"""From the paths and URLs that a user gives, to the scenes that they hold. None is opened yet."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import date
from functools import cache, partial
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from cryobench.core.errors import DataError
from cryobench.geo.cubes import NETCDF, Cube, cubes_in, is_cube
from cryobench.geo.products import landsat, sentinel2
from cryobench.geo.products.names import PRODUCT_ID, date_in, product_part
from cryobench.geo.products.product import ARCHIVES, Package, Product, is_archive
from cryobench.geo.products.remote import is_url, shown, stac_items

_NAMED_AS_PRODUCT = re.compile(rf"{PRODUCT_ID}|.*\.SAFE", re.IGNORECASE)


@dataclass(frozen=True)
class PlainFile:
    """A raster that is read as it is, or one `frame` of a stack of scenes."""

    path: Path
    frame: int | None = None

    def __str__(self) -> str:
        return str(self.path) if self.frame is None else f"{self.path}, frame {self.frame}"

    @property
    def name(self) -> str:
        return self.path.stem if self.frame is None else f"{self.path.stem}_{self.frame:04d}"

    @property
    def date(self) -> date | None:
        return date_in(self.path.name)


@dataclass(frozen=True)
class Unreadable:
    """What should have been a scene, and the message that says why it is not. A folder that has
    nothing to do with imagery `is_bystander`."""

    name: str
    problem: str
    is_bystander: bool = False
    date: None = None

    def __str__(self) -> str:
        return self.name


SceneSource = PlainFile | Product | Cube | Unreadable


def find_sources(
    addresses: Iterable[str | Path], is_loose: Callable[[Path], bool] = lambda _: True
) -> Iterator[tuple[str | Path, SceneSource]]:
    """Each scene, after the address that led to it.

    Of a Landsat product's loose files, the first stands for the product and the rest give nothing.
    Those for which `is_loose` is false are taken as plain files.
    """
    folder_of = cache(Package)
    products_in = cache(lambda folder: landsat.landsat_files(folder_of(folder)))
    seen: set[tuple[Path, str]] = set()

    def loose(path: Path, identity: str) -> Iterator[SceneSource]:
        if (key := (path.parent.resolve(), identity)) not in seen:
            seen.add(key)
            package, names = folder_of(path.parent), products_in(path.parent)[identity]
            yield _attempt(identity, partial(landsat.packaged_landsat, package, identity, names))

    def sources(address: str | Path) -> Iterator[SceneSource]:
        path = Path(address)
        part = product_part(path.name)
        if is_url(address):
            yield from _stac(str(address))
        elif not path.exists():
            yield PlainFile(path)
        elif is_cube(path):
            yield from cubes_in(path)
        elif path.is_dir() or is_archive(path):
            yield from _packaged(path)
        elif path.name in sentinel2.LEVELS:
            yield from _packaged(path.parent)
        elif part and is_loose(path) and _has_rasters(part.part, products_in(path.parent)[part[0]]):
            yield from loose(path, part.product)
        elif path.suffix.lower() in (".json", ".geojson"):
            yield from _stac(str(path))
        else:
            yield PlainFile(path)

    for address in addresses:
        try:
            yield from ((address, source) for source in sources(address))
        except DataError as error:
            yield address, Unreadable(Path(address).stem, str(error))


def _has_rasters(part: str, siblings: list[str]) -> bool:
    """A product's STAC file belongs to the bands beside it, and stands alone if there are none."""
    return not part.endswith("STAC") or any(n.lower().endswith(landsat.RASTERS) for n in siblings)


def _attempt(name: str, describe: Callable[[], Product]) -> Product | Unreadable:
    try:
        return describe()
    except DataError as error:
        return Unreadable(name, str(error))


def _packaged(path: Path) -> Iterator[SceneSource]:
    # Unpacking often leaves a product in a folder of its own name, one level down.
    for depth in (1, 2) if path.is_dir() else (1,):
        package = Package(path, depth)
        products, safes = landsat.landsat_files(package), sentinel2.safe_metadata(package)
        if products or safes:
            break
    else:
        has = "is a folder with no product. Name its files, as in scenes/*.tif"
        if not path.is_dir() or _NAMED_AS_PRODUCT.fullmatch(path.name):
            has = (
                "holds neither the files of a Landsat Collection 2 product nor a Sentinel-2 "
                "MTD_MSIL1C.xml or MTD_MSIL2A.xml. Download it again, or unpack its rasters"
            )
        yield Unreadable(path.name, f"{path} {has}", is_bystander=has.startswith("is a folder"))
        return
    for identity, names in products.items():
        yield _attempt(identity, partial(landsat.packaged_landsat, package, identity, names))
    for name in safes:
        if path.is_dir():
            package, name = Package((path / name).parent, sentinel2.DEPTH), PurePosixPath(name).name
        yield _attempt(path.name, partial(sentinel2.sentinel2_product, package, name))


def _stac(address: str) -> Iterator[SceneSource]:
    from cryobench.geo.products.stac import RASTERS, stac_product

    if is_url(address) and urlsplit(address).path.lower().endswith((*RASTERS, *ARCHIVES, *NETCDF)):
        raise DataError(f"{shown(address)} is not a STAC item or collection. Download it first")
    is_empty = True
    for found_at, item in stac_items(address):
        is_empty, name = False, PurePosixPath(shown(found_at)).stem
        if isinstance(item, DataError):
            yield Unreadable(name, str(item))
        else:
            yield _attempt(str(item.get("id", name)), partial(stac_product, found_at, item))
    if is_empty:
        raise DataError(f"{shown(address)} lists no item. Widen the search that gave it")
