"""Where a labelled array lies, from its coordinates and its CF grid mapping."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import rasterio
import rioxarray  # noqa: F401  It gives xarray's objects their `rio`.
import xarray as xr
from affine import Affine
from pyproj.exceptions import CRSError
from rasterio.crs import CRS
from rioxarray.exceptions import RioXarrayError

from cryobench.core.errors import DataError
from cryobench.geo.reading.layers import Grid

# A dimension's name, or its `axis` or `standard_name`.
X = {"x", "lon", "longitude", "easting", "projection_x_coordinate"}
Y = {"y", "lat", "latitude", "northing", "projection_y_coordinate"}
BANDS = {"band", "bands", "channel", "channels", "variable", "wavelength"}
KILOMETRES = {"km", "kilometer", "kilometers", "kilometre", "kilometres"}
# In pixels. Coordinates in float32 are this rough.
TOLERANCE = 0.1
BACKWARDS = slice(None, None, -1)


class Plane(NamedTuple):
    """An array's two spatial dimensions. `upright` are the slices that put north at the top and
    west on the left, as a model expects, and that undo it again. `grid` is of the upright array."""

    y: str
    x: str
    upright: dict[str, slice]
    grid: Grid | None


def plane_of(data: xr.Dataset, path: Path) -> Plane:
    y, x = _dimensions(data, path)
    placed = [found for found in data.data_vars.values() if {y, x} <= set(found.dims)]
    if not placed:
        raise DataError(f"{path} has no variable along both {y} and {x}. Put it on a grid")
    crs, stored = _grid_mapping(data, placed, path)
    if not (x in data.coords and y in data.coords):
        # GDAL writes the bottom row first, even of a picture that has no coordinates.
        upright = {y: BACKWARDS} if "GDAL" in data.attrs else {}
        return Plane(y, x, upright, Grid(crs, stored) if stored else None)
    if crs is None and _in_degrees(data[x]):
        crs = CRS.from_epsg(4326)
    is_index = all(np.array_equal(data[d], np.arange(data.sizes[d])) for d in (x, y))
    if crs is None and is_index:
        return Plane(y, x, {}, None)
    if stored and (stored.b or stored.d):
        raise DataError(f"{path} is on a rotated grid. Export it as a GeoTIFF")

    known = stored or Affine.scale(0)
    left, width = _spacing(data[x], crs, known.c, known.a, path)
    top, height = _spacing(data[y], crs, known.f, known.e, path)
    # With no coordinate system, pixel centres that count up from the corner are a picture's rows.
    if crs is None and (left, width, top, height) == (0, 1, 0, 1):
        return Plane(y, x, {}, None)
    upright = {}
    if width < 0:
        upright[x], left, width = BACKWARDS, left + width * data.sizes[x], -width
    if height > 0:
        upright[y], top, height = BACKWARDS, top + height * data.sizes[y], -height
    return Plane(y, x, upright, Grid(crs, Affine(width, 0, left, 0, height, top)))


def _dimensions(data: xr.Dataset, path: Path) -> tuple[str, str]:
    def called(names: set[str]) -> list[str]:
        return [
            str(d)
            for d in data.dims
            if names
            & {str(n).lower() for n in (d, *map(data[d].attrs.get, ("axis", "standard_name")))}
        ]

    ys, xs = called(Y), called(X)
    if len(ys) == len(xs) == 1:
        return ys[0], xs[0]
    shapes = {
        tuple(str(d) for d in found.dims if str(d).lower() not in BANDS)
        for found in data.data_vars.values()
        if found.ndim >= 2
    }
    if len(shapes) == 1 and len(dimensions := shapes.pop()) == 2:
        return dimensions[0], dimensions[1]
    raise DataError(
        f"{path} has the dimensions {', '.join(map(str, data.dims)) or 'of no image'}, and it is "
        "not clear which two are the rows and columns. Name those y and x"
    )


def _grid_mapping(
    data: xr.Dataset, placed: list[xr.DataArray], path: Path
) -> tuple[CRS | None, Affine | None]:
    names = {v.encoding.get("grid_mapping") or v.attrs.get("grid_mapping") for v in placed} - {None}
    # Arithmetic on an array drops the attribute, and leaves the coordinate that it named.
    names = names & set(data.variables) or {
        name
        for name, found in data.variables.items()
        if {"crs_wkt", "spatial_ref", "grid_mapping_name"} & found.attrs.keys()
    }
    if len(names) > 1:
        raise DataError(f"{path} has several grid mappings. Keep the variables of one")
    try:
        with rasterio.Env():
            # GDAL's Zarr has an attribute of its own.
            if not names and (wkt := placed[0].attrs.get("_CRS", {}).get("wkt")):
                return CRS.from_wkt(wkt), None
            if not names:
                return placed[0].rio.crs or data.rio.crs, None
            mapping = data[names.pop()]
            crs = xr.Dataset(coords={"spatial_ref": ((), 0, mapping.attrs)}).rio.crs
    except (RioXarrayError, CRSError, ValueError) as error:
        raise DataError(f"{path} has no usable grid mapping ({error}). Correct it") from error
    numbers = str(mapping.attrs.get("GeoTransform", "")).split()
    return crs, Affine.from_gdal(*map(float, numbers)) if len(numbers) == 6 else None


def _in_degrees(coordinate: xr.DataArray) -> bool:
    units = str(coordinate.attrs.get("units", ""))
    return str(coordinate.name).lower() in ("lon", "longitude") or units.startswith("degrees_e")


def _spacing(
    coordinate: xr.DataArray, crs: CRS | None, edge: float, step: float, path: Path
) -> tuple[float, float]:
    """The first pixel's outer edge, and the step. The stored pair is exact, but goes stale when
    an array is sliced, so it counts only if the coordinates agree."""
    centres = coordinate.values.astype(np.float64)
    if crs and crs.is_projected and str(coordinate.attrs.get("units")).lower() in KILOMETRES:
        centres = centres * 1000 / crs.linear_units_factor[1]
    places = np.arange(len(centres)) + 0.5
    measured = (centres[-1] - centres[0]) / (len(centres) - 1) if len(centres) > 1 else step
    flipped = edge + step * len(centres), -step
    for start, size in ((edge, step), flipped, (centres[0] - measured / 2, measured)):
        if size and np.abs(start + places * size - centres).max() <= TOLERANCE * abs(size):
            return float(start), float(size)
    raise DataError(
        f"{path}: its {coordinate.name} coordinates are not evenly spaced. Put it on a regular grid"
    )
