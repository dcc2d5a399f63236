"""A product's bands as one raster: calibrated, on the finest grid, and with its clouds masked."""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rasterio
from rasterio.errors import RasterioError

from cryobench.core.errors import DataError
from cryobench.core.parallel import map_on_cores
from cryobench.core.tiling import Box
from cryobench.geo.assets import BUCKET, Asset, access_advice, gdal_address, gdal_options, is_url
from cryobench.geo.ground import Footprint
from cryobench.geo.rasters import Layer, RasterLayer, equals, for_any_thread, gdal_settings
from cryobench.geo.sensors.declaration import Product, ProductBand, QualityBand, band_number
from cryobench.geo.surface import Georeference, Surface

# In pixels: below this, two positions differ only by rounding.
TOLERANCE = 1e-3

SAMPLE_SIDE = 256
MOST_SHARE_BELOW_LEAST = 0.01
# Snow and ice are dark only in these, so only they can show an offset that was applied already.
DARK_ON_ICE = ("swir2", "swir1")
LEAST_SATURATED = 0.01


class _Axis(NamedTuple):
    """For each target pixel, source pixels counted from `start`: the one that holds its centre,
    the two whose centres enclose it, and the weight of the second."""

    start: int
    length: int
    inside: np.ndarray
    nearest: np.ndarray
    before: np.ndarray
    after: np.ndarray
    weight: np.ndarray


def _axis(first: int, count: int, step: float, shift: float, size: int) -> _Axis:
    # From positions in the whole grid, so that no value depends on the window.
    centres = (np.arange(first, first + count) + 0.5) * step + shift
    whole = np.round(centres - 0.5)
    between = np.where(np.abs(centres - 0.5 - whole) < TOLERANCE, whole, centres - 0.5)
    low = np.floor(between)
    nearest, before, after = (
        np.clip(index, 0, size - 1).astype(np.intp)
        for index in (np.floor(centres), low, np.ceil(between))
    )
    start = int(before.min())
    return _Axis(
        *(start, int(after.max()) + 1 - start, (centres >= 0) & (centres < size)),
        *(nearest - start, before - start, after - start, (between - low).astype(np.float32)),
    )


class _Resampling:
    """How to get `box` of the `target` grid from a raster: read `source`, and pass it here."""

    def __init__(self, raster: Layer, target: Layer, box: Box) -> None:
        step = _steps(raster, target)
        self._rows = rows = _axis(box.row, box.height, step[1], step[3], raster.shape[0])
        self._cols = cols = _axis(box.col, box.width, step[0], step[2], raster.shape[1])
        self.source = Box(rows.start, cols.start, rows.length, cols.length)
        self.outside = ~(rows.inside[:, None] & cols.inside)

    def nearest(self, values: np.ndarray) -> np.ndarray:
        return values.take(self._rows.nearest, -2).take(self._cols.nearest, -1)

    def bilinear(self, values: np.ndarray, is_fill: np.ndarray) -> np.ndarray:
        """Fill has no weight, so it never darkens its neighbours."""
        if not (self._rows.weight.any() or self._cols.weight.any()):
            return self.nearest(values)
        total = self._blend(np.where(is_fill, 0, values).astype(np.float32))
        weights = self._blend((~is_fill).astype(np.float32))
        return np.divide(total, weights, out=np.zeros_like(total), where=weights > 0)

    def _blend(self, values: np.ndarray) -> np.ndarray:
        for axis, dimension in ((self._cols, 1), (self._rows, 0)):
            before, after = values.take(axis.before, dimension), values.take(axis.after, dimension)
            values = before + (after - before) * np.expand_dims(axis.weight, 1 - dimension)
        return values


def _steps(raster: Layer, target: Layer) -> tuple[float, float, float, float]:
    """A target pixel's width and height in the raster's pixels, and the target's corner."""
    here, there = target.grid, raster.grid
    if here is None and there is None and raster.shape == target.shape:
        return 1, 1, 0, 0
    if here and there and here.crs == there.crs:
        a, b, c, d, e, f = (~there.transform @ here.transform)[:6]
        (left, right), (top, bottom) = (
            sorted((corner, corner + step * length))
            for corner, step, length in ((c, a, target.shape[1]), (f, e, target.shape[0]))
        )
        overlaps = left < raster.shape[1] and right > 0 and top < raster.shape[0] and bottom > 0
        if overlaps and max(abs(b), abs(d)) * max(target.shape) < TOLERANCE:
            return a, e, c, f
    raise DataError(
        f"{raster.path} lies elsewhere than {target.path}, or in another coordinate system. "
        "Clip and reproject all of a product's files alike"
    )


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
        self._saturation = product.saturation
        self._locks = {asset: threading.Lock() for asset in rasters}
        for band in (*self._bands, *_witnesses(product, self._bands)):
            if band.asset in rasters:
                _check(product, band, rasters[band.asset])

    def saturated(self) -> dict[str, float]:
        """By band, the share of a sample of its pixels that is too bright to measure, if any is."""
        if self._saturation not in self._rasters:
            return {}
        first = self._bands[0]
        with _explained(self._saturation):
            bits = _sample(self._rasters[self._saturation], 0).astype(np.uint16)
            values = _sample(self._rasters[first.asset], first.position)
        imaged = np.mean(~_is_fill(first, self._rasters[first.asset], values))
        shares = {
            name: float(np.mean(bits >> int(number[1:]) - 1 & 1) / max(imaged, 1e-9))
            for name, band in zip(self.names, self._bands, strict=True)
            if (number := band_number(band.name)) and name
        }
        return {name: min(share, 1) for name, share in shares.items() if share >= LEAST_SATURATED}

    def read(self, bands: Sequence[int], box: Box) -> tuple[np.ndarray, np.ndarray]:
        image = np.empty((len(bands), box.height, box.width), np.float32)
        hidden, fill = np.zeros(image.shape[1:], bool), np.ones(image.shape[1:], bool)
        chosen = [self._bands[index] for index in bands]

        def read_band(at: int) -> np.ndarray:
            """Returns where it has no value."""
            band = chosen[at]
            raster = self._rasters[band.asset]
            onto = _Resampling(raster, self._finest, box)
            with self._locks[band.asset], _explained(band.asset):
                [values], lacking = raster.read([band.position], onto.source)
            lacking |= _is_fill(band, raster, values)
            scale, offset = band.scale, band.offset
            if scale is None:
                scale, offset = raster.scales[band.position], raster.offsets[band.position]
            found = onto.bilinear(values, lacking) * np.float64(scale) + offset
            with np.errstate(all="ignore"):
                image[at] = band.convert(found) if band.convert else found
            return onto.nearest(lacking) | onto.outside

        # Most products have a file for each band, and JPEG 2000 is slow to decode.
        for lacking in map_on_cores(for_any_thread(read_band), range(len(chosen))):
            hidden |= lacking
            fill &= lacking
        if self._quality:
            raster = self._rasters[self._quality.asset]
            onto = _Resampling(raster, self._finest, box)
            with _explained(self._quality.asset):
                values, _ = raster.read(range(raster.count), onto.source)
            unimaged = onto.nearest(self._quality.kind.marked(values, ["fill"]))
            cloudy = onto.nearest(self._quality.kind.marked(values, ["defective", *self._flags]))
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


def _sample(raster: RasterLayer, position: int) -> np.ndarray:
    shape = tuple(min(side, SAMPLE_SIDE) for side in raster.shape)
    return raster.file.read(position + 1, out_shape=shape)


def _witnesses(product: Product, bands: Sequence[ProductBand]) -> list[ProductBand]:
    """A further band to look at, if an offset of these may have been applied already."""
    dark = [band for name in DARK_ON_ICE if (band := product.band(name))]
    return dark[:1] if any(band.least for band in bands) else []


def _check(product: Product, band: ProductBand, raster: RasterLayer) -> None:
    """Refuses a file whose values were converted since its metadata was written."""
    if band.position >= raster.count:
        raise DataError(f"{band.asset.shown} has fewer bands than {product} lists. Correct that")
    may_be_converted = band.is_counts and raster.file.dtypes[band.position].startswith("float")
    if not (may_be_converted or band.least):
        return
    with _explained(band.asset):
        values = _sample(raster, band.position)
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
    # These only inform, and the user may not have downloaded them.
    extras = [band.asset for band in _witnesses(product, product.select(names))]
    extras += filter(None, [product.saturation])
    with _reading(assets), ExitStack() as stack:
        rasters = {}
        for asset in dict.fromkeys([*assets, *extras]):
            with nullcontext() if asset in assets else suppress(DataError):
                rasters[asset] = stack.enter_context(_open_asset(asset))
        yield ProductLayer(product, names, flags, rasters)


@contextmanager
def _open_asset(asset: Asset) -> Iterator[RasterLayer]:
    """Within `_reading`."""
    if asset.file is None and not (is_url(asset.shown) or asset.shown.startswith(BUCKET)):
        raise DataError(
            f"{asset.shown} cannot be read: only files, HTTP and s3:// are. Use a catalogue that "
            "gives such addresses"
        )
    with _explained(asset):
        file = rasterio.open(gdal_address(asset))
    with file:
        yield RasterLayer(Path(asset.shown), file)


def flags_at(
    quality: QualityBand, flags: Sequence[str], points: Callable[[Surface], np.ndarray]
) -> np.ndarray:
    """Whether each point is hidden. `points` gives their columns and rows on the band's grid."""
    with _reading([quality.asset]), _open_asset(quality.asset) as raster:
        cols, rows = np.floor(points(Surface(Georeference.of(raster.file), raster.shape)))
        inside = (rows >= 0) & (rows < raster.shape[0]) & (cols >= 0) & (cols < raster.shape[1])
        hidden, rows, cols = ~inside, rows[inside].astype(int), cols[inside].astype(int)
        if inside.any():
            box = Box(rows.min(), cols.min(), np.ptp(rows) + 1, np.ptp(cols) + 1)
            with _explained(quality.asset):
                values, _ = raster.read(range(raster.count), box)
            own = values[:, rows - box.row, cols - box.col]
            hidden[inside] = quality.kind.marked(own, ["fill", "defective", *flags])
    return hidden


@contextmanager
def _reading(assets: Sequence[Asset]) -> Iterator[None]:
    # GDAL's own threads would print their errors, and it would look for sidecars on a server.
    options = {"GDAL_NUM_THREADS": "1", "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR"}
    with gdal_settings(CPL_VSIL_GZIP_WRITE_PROPERTIES="NO", **options):
        # An environment is not made with keys, but takes them once it stands.
        rasterio.env.setenv(**gdal_options(assets))
        yield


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
        advice = "Download it again" if asset.file else access_advice(asset.shown)
        raise DataError(f"{asset.shown} cannot be read ({told}). {advice}") from error
