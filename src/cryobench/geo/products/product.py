"""A product as its metadata describes it, whichever publisher made it. No raster is open yet."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Literal, NamedTuple, Self

from cryobench.core.bands import common, in_words
from cryobench.core.errors import DataError
from cryobench.geo.values import Units

# Optical bands are read as reflectance times this.
REFLECTANCE = 10_000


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
