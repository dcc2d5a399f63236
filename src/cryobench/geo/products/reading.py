"""A product's bands as one layer: calibrated, on the finest grid, and hidden under cloud."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import rasterio
from rasterio.errors import RasterioError

from cryobench.core.boxes import Box
from cryobench.core.errors import DataError
from cryobench.geo.footprint import Footprint
from cryobench.geo.products.product import Asset, Product, ProductBand
from cryobench.geo.products.quality import flagged
from cryobench.geo.products.remote import gdal_options, is_url
from cryobench.geo.products.resampling import Resampling
from cryobench.geo.reading.layers import Layer, RasterLayer, equals

SAMPLE_SIDE = 256
MOST_SHARE_BELOW_LEAST = 0.01


class ProductLayer(Layer):
    """Its `footprint` is of the windows that have been read."""

    def __init__(
        self,
        product: Product,
        names: Sequence[str],
        flags: Sequence[str],
        rasters: dict[Asset, RasterLayer],
    ) -> None:
        self._bands, self._rasters, self._flags = product.select(names), rasters, flags
        quality = product.quality
        self._quality = quality if quality and quality.asset in rasters else None
        self._finest = finest = min((rasters[b.asset] for b in self._bands), key=_pixel_area)
        self.path, self.names, self.count = Path(str(product)), list(names), len(names)
        self.shape, self.grid, self.file = finest.shape, finest.grid, finest.file
        self.files = [*product.metadata, *(asset.file for asset in rasters if asset.file)]
        self.footprint: Footprint = Footprint(self.shape)
        for band in self._bands:
            _check(product, band, rasters[band.asset])

    def read(self, bands: Sequence[int], box: Box) -> tuple[np.ndarray, np.ndarray]:
        image = np.empty((len(bands), box.height, box.width), np.float32)
        hidden, fill = np.zeros(image.shape[1:], bool), np.ones(image.shape[1:], bool)
        for out, band in zip(image, (self._bands[index] for index in bands), strict=True):
            raster = self._rasters[band.asset]
            onto = Resampling(raster, self._finest, box)
            with _explained(band.asset):
                [values], lacking = raster.read([band.position], onto.source)
            lacking |= _is_fill(band, raster, values)
            out[:] = onto.bilinear(values, lacking) * np.float64(band.scale) + band.offset
            lacking = onto.nearest(lacking) | onto.outside
            hidden |= lacking
            fill &= lacking
        if self._quality:
            raster = self._rasters[self._quality.asset]
            onto = Resampling(raster, self._finest, box)
            with _explained(self._quality.asset):
                values, _ = raster.read(range(raster.count), onto.source)
            unimaged, cloudy = map(onto.nearest, flagged(self._quality.kind, values, self._flags))
            fill |= unimaged & ~onto.outside
            # Beyond a clipped quality band, nothing says that the sky was clear.
            hidden |= np.where(onto.outside, bool(self._flags), unimaged | cloudy)
        self.footprint.add(box, ~fill)
        return image, hidden


def _pixel_area(raster: Layer) -> float:
    return abs(raster.grid.transform.determinant) if raster.grid else 0.0


def _is_fill(band: ProductBand, raster: Layer, values: np.ndarray) -> np.ndarray:
    found = ~np.isfinite(values)
    for number in (*band.fills, raster.nodata[band.position]):
        found |= equals(values, number)
    return found


def _check(product: Product, band: ProductBand, raster: RasterLayer) -> None:
    """Refuses a file whose values were converted since its metadata was written."""
    if band.position >= raster.count:
        raise DataError(f"{band.asset.shown} has fewer bands than {product} lists. Correct that")
    may_be_converted = band.is_counts and raster.file.dtypes[band.position].startswith("float")
    if not (may_be_converted or band.least):
        return
    shape = tuple(min(side, SAMPLE_SIDE) for side in raster.shape)
    with _explained(band.asset):
        values = raster.file.read(band.position + 1, out_shape=shape)
    values = values[~_is_fill(band, raster, values)]
    if may_be_converted and (values != np.round(values)).any():
        raise DataError(
            f"{band.asset.shown} holds fractions, where the product has whole numbers, so it may "
            "have been scaled already. Use the publisher's file, or read it as a plain raster"
        )
    share = np.mean(values < band.least) if band.least and values.size else 0.0
    if share > MOST_SHARE_BELOW_LEAST:
        raise DataError(
            f"{product}: with the item's offset, {100 * share:.0f} % of {band.name} has a negative "
            "reflectance, so the offset was probably applied to the files already. If so, set "
            "each band's `offset` to 0 under `raster:bands` in a copy of the item"
        )


@contextmanager
def open_product(
    product: Product, names: Sequence[str], flags: Sequence[str]
) -> Iterator[ProductLayer]:
    """The bands of these common names, hidden wherever one of the quality `flags` is set."""
    assets = [band.asset for band in product.select(names)]
    # A quality band also marks fill, but that alone is not worth a download or a refusal.
    if (quality := product.quality) and (flags or (quality.asset.file or Path()).is_file()):
        assets.append(quality.asset)
    # GDAL's own threads would print their errors, and it would look for sidecars on a server.
    options = {"GDAL_NUM_THREADS": "1", "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR"}
    with (
        rasterio.Env(CPL_VSIL_GZIP_WRITE_PROPERTIES="NO", **options, **gdal_options()),
        ExitStack() as stack,
    ):
        rasters = {}
        for asset in dict.fromkeys(assets):
            if asset.file is None and not is_url(asset.shown):
                raise DataError(
                    f"{product} has an asset at {asset.shown}, and only files and HTTP are read. "
                    "Use a catalogue that gives https addresses"
                )
            with _explained(asset):
                file = stack.enter_context(rasterio.open(asset.address))
                rasters[asset] = RasterLayer(Path(asset.shown), file)
        yield ProductLayer(product, names, flags, rasters)


@contextmanager
def _explained(asset: Asset) -> Iterator[None]:
    try:
        yield
    except (RasterioError, DataError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, DataError):
            raise
        told = re.sub(r"\?\S+", "", str(cause).strip().replace(asset.address, "it"))
        advice = "Download it again" if asset.file else "Check the address, or try later"
        raise DataError(f"{asset.shown} cannot be read ({told}). {advice}") from error
