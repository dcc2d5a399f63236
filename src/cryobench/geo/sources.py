"""From the paths and URLs that a user gives, to the scenes that they hold. None is opened yet."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cache, cached_property, lru_cache, partial
from itertools import product
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

import numpy as np

from cryobench.core.bands import band_kind, common, covers, renumbered
from cryobench.core.errors import DataError
from cryobench.geo import sensors
from cryobench.geo.assets import (
    ARCHIVES,
    BUCKET,
    RASTERS,
    Asset,
    Package,
    asset_at,
    is_archive,
    is_url,
    shown,
)
from cryobench.geo.cubes import NETCDF, Cube, cubes_in, is_cube
from cryobench.geo.dates import Acquisition
from cryobench.geo.sensors import (
    ProductPart,
    acquisition_in,
    layouts,
    product_part,
    refusal,
    refuse_twins,
    sensor_of,
    stored_product,
)
from cryobench.geo.sensors.declaration import (
    IndexedFolder,
    Product,
    QualityBand,
    Sensor,
    band_number,
)
from cryobench.storage.guard import KEPT

# Of a product's named files.
BAND_ENDINGS, METADATA_ENDINGS = (".tif", ".tiff"), (".txt", ".xml", ".json")
# The rasters that can name their bands.
DESCRIBED = (*RASTERS, ".img")
# In the name of a band file of no known product: what comes before and after the band.
_BAND_FILE = re.compile(
    r"(?i)(.*?)(?<![a-z0-9])(?:(?:S[RT]_)?B(?:\d\d?|8A)(?:_\d\dm)?|[HV]{2})((?![a-z0-9]).*)"
)
PICTURES = (*RASTERS, ".png", ".jpg", ".jpeg")


def flag_folders(folder: Path) -> list[Path]:
    """Where its band files may have their flags. A SAFE has its classes with the bands of 20 m."""
    here = folder.absolute()
    return [folder, here.with_name("R20m")] if here.name == "R10m" else [folder]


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

    @cached_property
    def taken(self) -> Acquisition:
        return acquisition_in(self.path.name)

    @cached_property
    def quality(self) -> QualityBand | None:
        """The band of flags that its publisher put beside it, if it is there."""
        part, folders = product_part(self.path.name), flag_folders(self.path.parent)
        if part:
            files = _names_in(folders[0])[1].get(part.product, {}) if part.bands else {}
            found = (
                QualityBand(kind, asset_at(str(folders[0] / name)))
                for name, own in files.items()
                for kind in sensor_of(part.product).quality
                if own.part == kind.name.upper() and own.ending in BAND_ENDINGS
            )
            return next(found, None)
        if not (band := _BAND_FILE.fullmatch(self.path.stem)):
            return None
        sensor = sensor_of(self.path.name)
        telling = (q for known in sensors.SENSORS for q in known.quality if q.in_items)
        kinds = sensor.quality if sensor.name else tuple(dict.fromkeys(telling))
        for folder, kind, size, ending in product(folders, kinds, ("", "_20m", "_60m"), RASTERS):
            wanted = f"{band[1]}{kind.name}{size}{band[2]}{ending}".lower()
            if name := _names_in(folder)[0].get(wanted):
                return QualityBand(kind, asset_at(str(folder / name)))
        return None


@dataclass(frozen=True)
class Unreadable:
    """What should have been a scene, and the message that says why it is not. A folder that has
    nothing to do with imagery `is_bystander`."""

    name: str
    problem: str
    is_bystander: bool = False
    taken: Acquisition = field(default_factory=Acquisition)

    def __str__(self) -> str:
        return self.name


SceneSource = PlainFile | Product | Cube | Unreadable


@dataclass(frozen=True, eq=False)
class UnopenedScene:
    """A scene for `open_scene`. Its `parts` are stacked on the first one's grid, and it has an
    `array` in their place if it is a bare one. `stem` names its outputs. `layers` are by name.
    `dated` replaces what its first part says of itself, and only its `area` is read, if it has one.
    """

    stem: str
    parts: tuple[SceneSource, ...] = ()
    array: np.ndarray | None = None
    cloud_mask: PlainFile | None = None
    layers: Mapping[str, Path | np.ndarray] = field(default_factory=dict)
    dated: Acquisition | None = None
    area: Sequence[tuple[float, float]] | None = None

    def __str__(self) -> str:
        return str(self.parts[0]) if self.parts else self.stem

    @property
    def taken(self) -> Acquisition:
        return self.dated or (self.parts[0].taken if self.parts else Acquisition())

    @property
    def date(self) -> date | None:
        return self.taken.date

    @property
    def flags_beside(self) -> QualityBand | None:
        """Those of its band files, if it is no product."""
        found = (part.quality for part in self.parts if isinstance(part, PlainFile))
        return None if self.products else next(filter(None, found), None)

    @property
    def products(self) -> list[Product]:
        return [part for part in self.parts if isinstance(part, Product)]

    @property
    def problem(self) -> str | None:
        """Why it cannot be read, as far as can be told without opening it."""
        for part in self.parts:
            if isinstance(part, Unreadable):
                return part.problem
            if isinstance(part, PlainFile) and not part.path.exists():
                return f"{part.path} is absent"
        return None

    @property
    def identity(self) -> str | None:
        """What tells it from another scene of the same stem. None for an array in memory."""
        match self.parts[:1]:
            case [PlainFile(path=path) | Cube(path=path, data=None)]:
                return str(path.resolve())
            case [Product() as product]:
                return f"{product.name} {product.sensor.name} {product.date}"
        return None


def find_sources(
    addresses: Iterable[str | Path], may_join_product: Callable[[Path], bool] = lambda _: True
) -> Iterator[tuple[str | Path, SceneSource]]:
    """Each scene, after the address that led to it.

    Of a product's loose band files, the first stands for the product and the rest give nothing.
    Those for which `may_join_product` is false are taken as plain files. A product that an item
    and its own files both lead to is given once.
    """
    addresses = list(addresses)
    folder_of = cache(Package)
    products_in = cache(lambda folder: _named_files(folder_of(folder)))
    named = ((Path(x), product_part(Path(x).name)) for x in addresses if not is_url(x))
    joined = {path: part for path, part in named if part and may_join_product(path)}
    with_bands = {(path.parent, part.product) for path, part in joined.items() if _is_band(part)}
    seen: set[object] = set()

    def is_new(*key: object) -> bool:
        before = len(seen)
        seen.add(key)
        return len(seen) > before

    def loose_files(path: Path) -> dict[str, ProductPart] | None:
        """None if it stands alone. Empty if another file stands for its product."""
        if not (part := joined.get(path)):
            return None
        files = products_in(path.parent)[part.product]
        if len(part.bands) > 1 and _is_band(part):
            return {n: p for n, p in files.items() if n == path.name or not _is_band(p)}
        if not _is_band(part) and (path.parent, part.product) in with_bands:
            return {}
        # A browse image may be what she maps, and a STAC file may lead to bands elsewhere.
        is_picture = part.ending in PICTURES and not part.bands
        if is_picture or (part.part.endswith("STAC") and not any(map(_is_band, files.values()))):
            return None
        return files if is_new(path.parent.resolve(), part.product) else {}

    def sources(address: str | Path) -> Iterator[SceneSource]:
        path = Path(address)
        if is_url(address) or str(address).startswith(BUCKET):
            yield from _stac(str(address))
        elif not path.exists():
            yield PlainFile(path)
        elif reason := refusal(path.parent.name if path.suffix == ".safe" else path.name):
            raise DataError(f"{path} {reason}")
        elif is_cube(path):
            yield from cubes_in(path)
        elif path.is_dir() or is_archive(path):
            yield from _packaged(path)
        elif _indexed_by(path.name):
            yield from _packaged(path.parent)
        elif (files := loose_files(path)) is not None:
            if files:
                describe = partial(_named_product, folder_of(path.parent), files)
                yield _attempt(joined[path].product, describe)
        elif path.suffix.lower() in (".json", ".geojson"):
            yield from _stac(str(path))
        else:
            yield PlainFile(path)

    for address in addresses:
        try:
            for source in sources(address):
                if not isinstance(source, Product) or is_new(*_pixels_of(source)):
                    yield address, source
        except DataError as error:
            yield address, Unreadable(Path(address).stem, str(error))


def _is_band(part: ProductPart) -> bool:
    return bool(part.bands) and part.ending in BAND_ENDINGS


def _pixels_of(found: Product) -> tuple[object, ...]:
    """The same for two descriptions of one product."""
    part = product_part(found.name + ".tif")
    files = frozenset(band.asset.address for band in found.bands.values())
    return part.product if part else found.name, files or found.address, found.area


def _attempt(name: str, describe: Callable[[], Product]) -> Product | Unreadable:
    try:
        return describe()
    except DataError as error:
        return Unreadable(name, str(error))


def _named_files(package: Package) -> dict[str, dict[str, ProductPart]]:
    """By each product's id, its files by their names in the folder or archive."""
    found: dict[str, dict[str, ProductPart]] = defaultdict(dict)
    for name in package.names:
        if part := product_part(PurePosixPath(name).name):
            found[part.product][name] = part
    return found


def _names_in(folder: Path) -> tuple[dict[str, str], dict[str, dict[str, ProductPart]]]:
    """A folder's files by their names in lower case, and by product."""
    return _listed(folder, folder.stat().st_mtime_ns) if folder.is_dir() else ({}, {})


@lru_cache(16)
def _listed(folder: Path, _: int) -> tuple[dict[str, str], dict[str, dict[str, ProductPart]]]:
    """Once while it stays as it is, since each of its thousands of files may ask."""
    package = Package(folder)
    return {name.lower(): name for name in package.names}, dict(_named_files(package))


def _named_product(package: Package, files: dict[str, ProductPart]) -> Product:
    rasters: dict[str, Asset] = {}
    for name, own in files.items():
        if own.ending in BAND_ENDINGS:
            refuse_twins(rasters.setdefault(own.part, package.asset(name)), package.asset(name))
    metadata = [name for name, p in files.items() if p.is_metadata and p.ending in METADATA_ENDINGS]
    part = next(iter(files.values()))
    address = package.path if part.product in package.path.name else package.path / part.product
    stored = stored_product(part, str(address), rasters, tuple(map(package.file, metadata[-1:])))
    return part.layout.calibrate(stored, package.document(metadata[-1]) if metadata else None)


def _indexed_by(name: str) -> IndexedFolder | None:
    return next((x for x in layouts() if isinstance(x, IndexedFolder) and name in x.indexes), None)


def _packaged(path: Path) -> Iterator[SceneSource]:
    # Unpacking often leaves a product in a folder of its own name, one level down.
    for depth in (1, 2) if path.is_dir() else (1,):
        package = Package(path, depth)
        named = _named_files(package)
        indexed = {n: x for n in package.names if (x := _indexed_by(PurePosixPath(n).name))}
        for identity, files in named.items():
            yield _attempt(identity, partial(_named_product, package, files))
        for name, layout in indexed.items():
            yield _attempt(path.name, partial(layout.describe, package, name))
        if named or indexed:
            return
    if path.is_dir() and (items := _items_in(path)):
        yield from (source for item in items for source in _stac(str(item)))
    elif path.is_dir() and not any(re.fullmatch(x.folder, path.name, re.I) for x in layouts()):
        problem = f"{path} is a folder with no product. Name its files, as in scenes/*.tif"
        yield Unreadable(path.name, problem, is_bystander=True)
    else:
        meant = [x.contents for x in layouts() if re.match(x.folder, path.name, re.I)]
        known = meant[0] if meant else "a product that cryobench knows"
        problem = f"{path} does not hold {known}. Download it again, or unpack its rasters"
        yield Unreadable(path.name, problem)


def _items_in(folder: Path) -> list[Path]:
    """Those that `search` saved, but not those that a later search put aside."""
    if folder.name == KEPT:
        return []
    files = (path for path in sorted(folder.glob("*.json")) if path.is_file())
    return [path for path in files if b'"cryobench:area"' in path.read_bytes()]


def _stac(address: str) -> Iterator[SceneSource]:
    from cryobench.geo.stac import stac_items, stac_product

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


def band_meanings(sensor: Sensor, bands: Sequence[str], parts: Sequence[SceneSource]) -> list[str]:
    """What the user's names for the bands of a scene from `sensor` mean."""
    files = [part for part in parts if isinstance(part, PlainFile | Cube)]
    meanings = sensor.meanings(bands, [file.path.name for file in files])
    if not renumbered(bands, meanings):
        return meanings
    unchanged = [own for file in files for own, meant in named_bands(file) if own == meant]
    # An array's variables are picked by meaning, if it has a word for each.
    words = {common(name) for name in unchanged if not band_number(name)}
    has_array = any(isinstance(file, Cube) for file in files)
    if has_array and len(words.intersection(map(common, meanings))) == len(bands):
        return meanings
    # Numbers that pick among bands called red, green and so on can only be the usual ones.
    return list(bands) if covers(unchanged, bands) else meanings


def named_bands(part: SceneSource) -> list[tuple[str, str]]:
    """Each band that a plain raster or an array names, with what that name means in this file."""
    if isinstance(part, Cube):
        from cryobench.geo.arrays import open_cube

        with open_cube(part, (), ()) as cube:
            names = cube.names
    elif isinstance(part, PlainFile) and part.path.suffix.lower() in DESCRIBED:
        from cryobench.geo.images import open_layer

        with open_layer(part.path, None, ()) as layer:
            names = layer.names
    else:
        return []
    own = [name for name in names if name]
    return list(zip(own, sensor_of(part.path.name).meanings(own), strict=True))


def takes_by_name(part: ProductPart, bands: Sequence[str]) -> bool:
    """A file of several bands is read as its product, unless they are only counted or lettered."""
    words = {common(band) for band in bands if not band_number(band)}
    sensed = [band for band in bands if band_kind(band) != "terrain"]
    return all(common(band) in words & {*map(common, part.bands)} for band in sensed)
