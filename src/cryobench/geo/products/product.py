"""A product as its metadata describes it, whoever published it: its files, bands and flags."""

import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple, Self

import numpy as np

from cryobench.core.bands import common, in_words
from cryobench.core.errors import DataError
from cryobench.geo.values import Units

# Optical bands are read as reflectance times this.
REFLECTANCE = 10_000

QA_PIXEL_FILL = 1
QA_PIXEL_BITS = {"dilated": 1, "cirrus": 2, "cloud": 3, "shadow": 4, "snow": 5}
SCL_FILL, SCL_DEFECTIVE = 0, 1
SCL_CLASSES = {"shadow": (3,), "cloud": (8, 9), "cirrus": (10,), "snow": (11,)}
MSK_CLASSI_BANDS = ("cloud", "cirrus", "snow")

ARCHIVES = (".tar", ".tar.gz", ".tgz", ".zip")
MOST_METADATA_BYTES = 2**25


class Asset(NamedTuple):
    """A raster of a product. GDAL opens `address`, messages say `shown`, and `file` is what holds
    it on this machine, if anything does."""

    address: str
    shown: str
    file: Path | None


class ProductBand(NamedTuple):
    """Band `position` of a raster. Its values are the stored ones x `scale` + `offset`.

    `fills` are stored values that mean no data. It `is_counts` if the publisher stores whole
    numbers. If many are below `least`, its offset has been applied already.
    """

    name: str
    asset: Asset
    scale: float = 1.0
    offset: float = 0.0
    fills: tuple[float, ...] = (0,)
    position: int = 0
    is_counts: bool = True
    least: float | None = None


class QualityBand(NamedTuple):
    kind: Literal["QA_PIXEL", "SCL", "MSK_CLASSI"]
    asset: Asset


@dataclass(frozen=True)
class Product:
    """One acquisition. `name` is its id, `address` is where the user has it, and `bands` are by
    `common` name. `metadata` are the files that it was described from, and `notes` are what its
    user should be told. `level` is 1 for the top of the atmosphere and 2 for the surface.
    """

    name: str
    address: str
    sensor: str
    level: int | None
    date: date | None
    units: Units | None
    bands: Mapping[str, ProductBand]
    quality: QualityBand | None
    metadata: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.address if self.name in self.address else f"{self.address} ({self.name})"

    def band(self, name: str) -> ProductBand | None:
        # Landsat's one near infrared band stands for both of Sentinel-2's.
        is_narrow_nir = common(name) == "B8A" and self.sensor.startswith("Landsat")
        return self.bands.get("B8" if is_narrow_nir else common(name))

    def select(self, names: Sequence[str]) -> list[ProductBand]:
        found = [self.band(name) for name in names]
        if lacking := [in_words(n) for n, band in zip(names, found, strict=True) if not band]:
            has = ", ".join(in_words(key, band.name) for key, band in self.bands.items())
            raise DataError(
                f"{self} lacks {', '.join(lacking)}. It has {has or 'no band'}. "
                "Download the bands that are missing"
            )
        return [band for band in found if band]

    def share_of(self, names: Sequence[str], is_alone: bool) -> list[str]:
        """Those that it must supply. Beside other files, such as terrain, that is not all."""
        return [name for name in names if is_alone or self.band(name)] or list(names)

    def notes_under(self, flags: Sequence[str]) -> list[str]:
        """Its notes, and one more if it lacks the quality band that these flags need."""
        if not flags or self.quality or not self.sensor.startswith(("Landsat", "Sentinel-2")):
            return list(self.notes)
        kind = (
            "QA_PIXEL" if "Landsat" in self.sensor else "MSK_CLASSI" if self.level == 1 else "SCL"
        )
        lack = f"it has no {kind} band, so cloud is not masked. Add that band, or give a cloud mask"
        return [*self.notes, lack]

    def rescaled(self, scale: float, offset: float) -> Self:
        """With each value x `scale` + `offset`."""
        bands = {
            key: band._replace(scale=band.scale * scale, offset=band.offset * scale + offset)
            for key, band in self.bands.items()
        }
        return replace(self, bands=bands)

    def uncalibrated(self) -> Self:
        """With the values that its files store."""
        bands = {key: band._replace(scale=1.0, offset=0.0) for key, band in self.bands.items()}
        return replace(self, bands=bands, units="digital numbers", notes=())


def flagged(kind: str, values: np.ndarray, flags: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """From the band's (bands, height, width): where it marks fill, and where one of `flags`."""
    first = np.nan_to_num(values[0]).astype(np.uint16)
    if kind == "QA_PIXEL":
        bits = sum(1 << QA_PIXEL_BITS[flag] for flag in flags)
        return first & QA_PIXEL_FILL > 0, first & bits > 0
    if kind == "SCL":
        classes = [SCL_DEFECTIVE, *(n for flag in flags for n in SCL_CLASSES.get(flag, ()))]
        return first == SCL_FILL, np.isin(first, classes)
    chosen = [n for n, name in enumerate(MSK_CLASSI_BANDS[: len(values)]) if name in flags]
    return np.zeros(first.shape, bool), (values[chosen] != 0).any(axis=0)


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVES)


class Package:
    """`names` are relative, with forward slashes. A folder's are those `depth` levels down."""

    def __init__(self, path: Path, depth: int = 1) -> None:
        self.path = path
        self._system = "" if path.is_dir() else "zip" if path.suffix.lower() == ".zip" else "tar"
        with self._explained():
            stored = {PurePosixPath(name).as_posix(): name for name in self._list(depth)}
        self._stored = {n: s for n, s in stored.items() if not n.rpartition("/")[2].startswith(".")}
        self.names = sorted(self._stored)

    def _list(self, depth: int) -> list[str]:
        if self._system == "zip":
            with zipfile.ZipFile(self.path) as zipped:
                return [entry.filename for entry in zipped.infolist() if not entry.is_dir()]
        if self._system == "tar":
            with tarfile.open(self.path) as tar:
                return [entry.name for entry in tar if entry.isfile()]
        found = (path for n in range(1, depth + 1) for path in self.path.glob("/".join("*" * n)))
        return [path.relative_to(self.path).as_posix() for path in found if path.is_file()]

    def asset(self, name: str) -> Asset:
        shown = self.path / name
        if not self._system:
            return Asset(str(shown.absolute()), str(shown), shown)
        return Asset(f"/vsi{self._system}/{self.path.absolute()}/{name}", str(shown), self.path)

    def file(self, name: str) -> Path:
        """What holds it on disk."""
        return self.path if self._system else self.path / name

    def read(self, name: str) -> bytes:
        """A file of metadata."""
        with self._explained():
            if self._system == "zip":
                with zipfile.ZipFile(self.path) as zipped, zipped.open(self._stored[name]) as file:
                    return file.read(MOST_METADATA_BYTES)
            if self._system == "tar":
                with tarfile.open(self.path) as tar:
                    member = tar.extractfile(self._stored[name])
                    return member.read(MOST_METADATA_BYTES) if member else b""
            return (self.path / name).read_bytes()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
            cause = str(error).splitlines()[0].rstrip(":")
            raise DataError(
                f"{self.path} cannot be read ({cause}). If it was cut short, download it again"
            ) from error
