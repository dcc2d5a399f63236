"""Labelled arrays (NetCDF, Zarr and xarray's own) as rasters, and results on their coordinates."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rasterio
import xarray as xr
from affine import Affine
from pyproj.exceptions import CRSError
from rasterio.crs import CRS
from rasterio.windows import Window
from rioxarray.exceptions import RioXarrayError

from cryobench.core.bands import canonical, common
from cryobench.core.errors import DataError
from cryobench.core.labels import NOT_PREDICTED
from cryobench.core.tiling import Box, abutting
from cryobench.geo.cubes import UNNAMED, Cube, explained, time_dimension
from cryobench.geo.ground import to_degrees
from cryobench.geo.rasters import Grid, Layer, equals, gdal_settings
from cryobench.geo.sensors import sensor_of
from cryobench.geo.sensors.declaration import Sensor, band_number
from cryobench.geo.surface import ELLIPSOID

# A dimension's name, or its `axis` or `standard_name`.
X = {"x", "lon", "longitude", "easting", "projection_x_coordinate"}
Y = {"y", "lat", "latitude", "northing", "projection_y_coordinate"}
BANDS = {"band", "bands", "channel", "channels", "variable", "wavelength"}
KILOMETRES = {"km", "kilometer", "kilometers", "kilometre", "kilometres"}
# In pixels. Coordinates in float32 are this rough.
TOLERANCE = 0.1
CRS_ATTRIBUTES = ("crs", "crs_wkt", "spatial_ref", "epsg", "proj:epsg", "proj:code")
# Two spellings of one system agree to the first. Longitudes may be of another datum, or rough.
SAME_METRES, NEAR_METRES = 5, 50_000
BACKWARDS = slice(None, None, -1)
SIDE_SAVED = 2048
_MAP_TAGS = re.compile(r"CLASS_\d+|WARNINGS|TRAINED_ON|MODEL_NAME")

# What GDAL and rioxarray call bands that have no name.
_ANONYMOUS = re.compile(r"(?:band[_ ]?)?(\d+)", re.IGNORECASE)


class _Plane(NamedTuple):
    """An array's two spatial dimensions. `upright` are the slices that put north at the top and
    west on the left, as a model expects, and that undo it again. `grid` is of the upright array."""

    y: str
    x: str
    upright: dict[str, slice]
    grid: Grid | None


def _plane_of(data: xr.Dataset, path: Path) -> _Plane:
    y, x = _dimensions(data, path)
    placed = [found for found in data.data_vars.values() if {y, x} <= set(found.dims)]
    if not placed:
        raise DataError(f"{path} has no variable along both {y} and {x}. Put it on a grid")
    systems, stored = _grid_mapping(data, placed, path)
    crs = _settled(systems, data, (y, x), path)
    if not (x in data.coords and y in data.coords):
        # GDAL writes the bottom row first, even of a picture that has no coordinates.
        upright = {y: BACKWARDS} if "GDAL" in data.attrs else {}
        return _Plane(y, x, upright, Grid(crs, stored) if stored else None)
    if crs is None and _in_degrees(data[x]):
        crs = CRS.from_epsg(4326)
    is_index = all(np.array_equal(data[d], np.arange(data.sizes[d])) for d in (x, y))
    if crs is None and is_index:
        return _Plane(y, x, {}, None)
    if stored and (stored.b or stored.d):
        raise DataError(f"{path} is on a rotated grid. Export it as a GeoTIFF")

    known = stored or Affine.scale(0)
    left, width = _spacing(data[x], crs, known.c, known.a, path)
    top, height = _spacing(data[y], crs, known.f, known.e, path)
    # With no coordinate system, pixel centres that count up from the corner are a picture's rows.
    if crs is None and (left, width, top, height) == (0, 1, 0, 1):
        return _Plane(y, x, {}, None)
    upright = {}
    if width < 0:
        upright[x], left, width = BACKWARDS, left + width * data.sizes[x], -width
    if height > 0:
        upright[y], top, height = BACKWARDS, top + height * data.sizes[y], -height
    return _Plane(y, x, upright, Grid(crs, Affine(width, 0, left, 0, height, top)))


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
) -> tuple[list[CRS], Affine | None]:
    """Every coordinate system that it states for its bands, the surest first."""
    names = {v.encoding.get("grid_mapping") or v.attrs.get("grid_mapping") for v in placed} - {None}
    # Arithmetic on an array drops the attribute, and leaves the coordinate that it named.
    names = names & set(data.variables) or {
        name
        for name, found in data.variables.items()
        if {"crs_wkt", "spatial_ref", "grid_mapping_name"} & found.attrs.keys()
    }
    if len(names) > 1:
        raise DataError(f"{path} has several grid mappings. Keep the variables of one")
    mapping = data[names.pop()].attrs if names else {}
    systems = []
    with gdal_settings():
        try:
            if mapping:
                systems += [xr.Dataset(coords={"spatial_ref": ((), 0, mapping)}).rio.crs]
        except (RioXarrayError, CRSError, ValueError) as error:
            raise DataError(f"{path} has no usable grid mapping ({error}). Correct it") from error
        for attributes in (mapping, *(found.attrs for found in placed), data.attrs):
            # GDAL's Zarr has an attribute of its own.
            stated = attributes.get("_CRS", {}).get("wkt"), *map(attributes.get, CRS_ATTRIBUTES)
            for text in (text for text in stated if text is not None):
                with suppress(CRSError, ValueError):
                    systems += [CRS.from_user_input(int(text) if str(text).isdigit() else text)]
    numbers = str(mapping.get("GeoTransform", "")).split()
    stored = Affine.from_gdal(*map(float, numbers)) if len(numbers) == 6 else None
    return list(filter(None, systems)), stored


def _settled(
    systems: list[CRS], data: xr.Dataset, plane: tuple[str, str], path: Path
) -> CRS | None:
    """The one that its coordinates bear out, where those that it states put it in other places."""
    if not systems or not {*plane} <= {*data.coords}:
        return next(iter(systems), None)
    middle = {name: data.sizes[name] // 2 for name in plane}
    y, x = (float(data[name][index]) for name, index in middle.items())
    in_km = str(data[plane[1]].attrs.get("units")).lower() in KILOMETRES
    places = {
        crs: np.array(to.transform(*np.multiply((x, y), 1000 if in_km and crs.is_projected else 1)))
        for crs in systems
        if (to := to_degrees(crs.to_wkt()))
        and (crs.is_geographic or not _in_degrees(data[plane[1]]))
    }
    places = {crs: own for crs, own in places.items() if abs(own[1]) <= 90}
    beside = [
        float(found.isel(middle))
        for names in (("lon", "longitude"), ("lat", "latitude"))
        for name, found in data.variables.items()
        if str(name).lower() in names and {*found.dims} == {*plane}
    ]

    def is_near(one: np.ndarray, other: Sequence[float] | np.ndarray, metres: float) -> bool:
        return ELLIPSOID.inv(*one, *other)[2] < metres

    if has_degrees := len(beside) == 2 and np.isfinite(beside).all():
        places = {crs: own for crs, own in places.items() if is_near(own, beside, NEAR_METRES)}
    if not places and len({*systems}) == 1 and not (has_degrees or _in_degrees(data[plane[1]])):
        return systems[0]
    first = next(iter(places.values()), None)
    if first is None or not all(is_near(first, own, SAME_METRES) for own in places.values()):
        stated = " and ".join(dict.fromkeys(crs.to_string()[:40] for crs in systems))
        fact = "do not fit" if first is None else "cannot tell which is right of"
        raise DataError(
            f"{path}: its coordinates {fact} {stated}, which it states. Correct its `crs` "
            "attributes and its grid mapping, so that all give the true system"
        )
    return next(iter(places))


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


class _Sheet(NamedTuple):
    """One band. It `is_alone` if its variable has no other."""

    name: str | None
    values: xr.DataArray
    is_alone: bool


class CubeLayer(Layer):
    """If it names all the bands of one of the lists in `wanted`, it has only such bands, unless
    the user has `given` a name for each.

    It `is_ordered` unless its bands are separate variables with names of their own, whose order
    means nothing. It `is_decoded` if xarray has applied a scale already.
    """

    def __init__(
        self, cube: Cube, data: xr.Dataset, wanted: Sequence[Sequence[str]], given: int
    ) -> None:
        self.path = Path(str(cube))
        self._plane = plane = _plane_of(data, self.path)
        sheets = _sheets(data, plane, self.path)
        sheets, self.is_ordered = _chosen(sheets, wanted, given, sensor_of(cube.path.name))
        self._sheets, self.is_turned = sheets, bool(plane.upright)
        self.shape, self.count = (data.sizes[plane.y], data.sizes[plane.x]), len(sheets)
        self._check_limits([sheet.values.dtype.name for sheet in sheets])
        self.grid, self.names = plane.grid, [sheet.name for sheet in sheets]
        self.files = [] if cube.data is not None else _files_of(cube.path)
        attributes = [sheet.values.attrs for sheet in sheets]
        self.scales = [_number(found.get("scale_factor", 1)) for found in attributes]
        self.offsets = [_number(found.get("add_offset", 0)) for found in attributes]
        self.nodata = [next(iter(_fills(sheet.values)), None) for sheet in sheets]
        self.is_decoded = any(s.values.encoding.get("scale_factor", 1) != 1 for s in sheets)

    def refuse_misreading(self, bands: Sequence[str], needs_order: bool, is_scaled: bool) -> None:
        """For a dataset of these `bands`, which `is_scaled` if it has a scale of its own."""
        if needs_order and not self.is_ordered:
            raise DataError(
                f"{self.path} has the variables {', '.join(map(str, self.names))}, but `bands` "
                f"lists {', '.join(bands)}. Use the variables' names, since they have no order"
            )
        if is_scaled and self.is_decoded:
            raise DataError(
                f"{self.path} has been scaled by xarray, and the model applies the dataset's own "
                "`scale` to stored values. Open it with mask_and_scale=False"
            )

    def save(self, target: Path) -> None:
        """As a GeoTIFF that reads as this does. A map keeps the tags that outlast a cut."""
        bands, (crs, transform) = range(self.count), self.grid or (None, None)
        dtype = self.read(bands, Box(0, 0, 1, 1))[0].dtype
        dtype = np.promote_types(dtype, "float32") if dtype.kind == "f" else dtype
        # A file has one tag for all its bands. Where they differ, `read` hides the pixels.
        fill, is_shared = self.nodata[0], len(set(map(str, self.nodata))) == 1
        fits = fill is not None and (
            dtype.kind == "f" or np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max
        )
        profile = {
            "crs": crs,
            "transform": transform,
            "nodata": fill if is_shared and fits else None,
        }
        profile |= {"dtype": dtype, "photometric": "minisblack", "bigtiff": "if_safer"}
        profile |= {"tiled": True, "compress": "deflate", "zlevel": 1}
        with (
            gdal_settings(GDAL_TIFF_INTERNAL_MASK=True),
            rasterio.open(target, "w", "GTiff", *self.shape[::-1], self.count, **profile) as file,
        ):
            file.descriptions, file.scales, file.offsets = self.names, self.scales, self.offsets
            attributes = self._sheets[0].values.attrs.items()
            file.update_tags(**{k: str(v) for k, v in attributes if _MAP_TAGS.fullmatch(str(k))})
            for box in abutting(*self.shape, SIDE_SAVED):
                (values, hidden), window = self.read(bands, box), Window.from_slices(*box.slices)
                file.write(values.astype(dtype, copy=False), window=window)
                file.write_mask(~hidden, window=window)

    def read(self, bands: Sequence[int], box: Box) -> tuple[np.ndarray, np.ndarray]:
        window = dict(zip(self._plane[:2], box.slices, strict=True))
        planes, hidden = [], np.zeros((box.height, box.width), bool)
        for sheet in (self._sheets[band] for band in bands):
            with explained(self.path):
                values = _as_stored(sheet.values.isel(window).values, sheet.values)
            # `nodata` would let a 0 pass as data unless every variable held it.
            is_one_of_several = sheet.is_alone and self.count > 1
            for number in _fills(sheet.values)[0 if is_one_of_several else 1 :]:
                hidden |= equals(values, number)
            low, high = _valid_range(sheet.values)
            hidden |= (values < low) | (values > high)
            planes.append(values)
        image = np.stack(planes)
        native = np.uint8 if image.dtype == bool else image.dtype.newbyteorder("=")
        return image.astype(native, copy=False), hidden


def _files_of(path: Path) -> list[Path]:
    return sorted(p for p in path.rglob("*") if p.is_file()) if path.is_dir() else [path]


def _number(value: object) -> float:
    return float(np.ravel(np.asarray(value))[0])


def _as_stored(values: object, variable: xr.DataArray) -> np.ndarray:
    """Classic NetCDF has no unsigned integers, and marks those that stand for them."""
    found = np.asarray(values)
    if str(variable.attrs.get("_Unsigned")).lower() == "true" and variable.dtype.kind == "i":
        return found.astype(f"u{variable.dtype.itemsize}")
    return found


def _fills(variable: xr.DataArray) -> list[float]:
    given = (variable.attrs.get(name) for name in ("_FillValue", "missing_value", "nodata"))
    listed = (np.ravel(_as_stored(value, variable)) for value in given if value is not None)
    return [float(number) for numbers in listed for number in numbers]


def _valid_range(variable: xr.DataArray) -> tuple[float, float]:
    # It is in the stored units, so it says nothing of values that xarray has decoded.
    if {"scale_factor", "add_offset"} & variable.encoding.keys():
        return -np.inf, np.inf
    found = {
        k: _as_stored(v, variable) for k, v in variable.attrs.items() if k.startswith("valid_")
    }
    low, high = found.get("valid_range", (-np.inf, np.inf))
    return _number(found.get("valid_min", low)), _number(found.get("valid_max", high))


def _sheets(data: xr.Dataset, plane: _Plane, path: Path) -> list[_Sheet]:
    sheets, spatial = [], (plane.y, plane.x)
    auxiliary = {n for v in data.data_vars.values() for n in v.attrs.get("coordinates", "").split()}
    for key, variable in data.isel(plane.upright).data_vars.items():
        if not set(spatial) <= set(variable.dims) or key in auxiliary:
            continue
        others = [str(d) for d in variable.dims if d not in spatial]
        several = [d for d in others if variable.sizes[d] > 1]
        if len(several) > 1:
            raise DataError(
                f"{path}: {key} varies along {' and '.join(several)}, and only one of them can be "
                "the bands. Select one value of the other, or call it time"
            )
        along = (several or others or [""])[0]
        variable = variable.squeeze([d for d in others if d != along]).transpose(..., *spatial)
        names = _labels(variable, along) if along else [None]
        if several:
            sheets += [_Sheet(n, variable.isel({along: i}), False) for i, n in enumerate(names)]
        else:
            name = names[0] or (None if key in (UNNAMED, "band_data") else str(key))
            sheets.append(_Sheet(name, variable.squeeze(along) if along else variable, True))
    return sheets


def _labels(variable: xr.DataArray, along: str) -> list[str | None]:
    """From the band dimension's coordinates, or from where rioxarray keeps descriptions."""
    beside = [found for found in variable.coords.values() if found.dims == (along,)]
    for found in sorted(beside, key=lambda found: found.name != along):
        if found.dtype.kind in "OSUT":
            names = [n.decode() if isinstance(n, bytes) else str(n) for n in found.values.tolist()]
            return [None if _ANONYMOUS.fullmatch(name) else name for name in names]
    described = variable.attrs.get("long_name")
    if not isinstance(described, tuple | list):
        return [None] * variable.sizes[along]
    # Selecting or reordering bands leaves the descriptions as they were, so go by their numbers.
    numbers = variable[along].values.tolist() if along in variable.coords else []
    if not numbers or not set(numbers) <= set(range(1, len(described) + 1)):
        return [None] * variable.sizes[along]
    return [described[int(number) - 1] or None for number in numbers]


def _chosen(
    sheets: list[_Sheet], wanted: Sequence[Sequence[str]], given: int, sensor: Sensor
) -> tuple[list[_Sheet], bool]:
    """The sheets that are the image, and whether their order can be trusted."""
    own = [sheet.name or "" for sheet in sheets]
    for names, bands in product([sensor.meanings(own), own], wanted):
        keys, spelt = {common(band): band for band in bands}, list(map(common, names))
        if keys and given != len(sheets) and all(spelt.count(key) == 1 for key in keys):
            # Names such as `swir16` take the wanted spelling. Numbers stay, to show whose they are.
            return [
                sheet._replace(name=keys[key]) if key in keys and canonical(name) != key else sheet
                for sheet, name, key in zip(sheets, names, spelt, strict=True)
                if key in keys or band_number(sheet.name or "")
            ], True
    planes = [sheet for sheet in sheets if not sheet.is_alone]
    if len({sheet.values.name for sheet in planes}) == 1 and len(planes) >= len(wanted[0]):
        return planes, True
    numbers = [_ANONYMOUS.fullmatch(sheet.name or "") for sheet in sheets]
    if all(numbers):
        order = np.argsort([int(found[1]) for found in numbers if found])
        return [sheets[index]._replace(name=None) for index in order], True
    return sheets, len(sheets) == 1


@contextmanager
def open_cube(
    cube: Cube, bands: Sequence[str], meanings: Sequence[str], given: int = 0
) -> Iterator[CubeLayer]:
    with cube.open() as data:
        yield CubeLayer(cube, data, (meanings, bands), given)


def on_coordinates_of(
    given: xr.DataArray | xr.Dataset, steps: Sequence[np.ndarray], classes: Sequence[str]
) -> xr.DataArray:
    """`steps` are upright maps, one for each time: of class indices, or of each class's chance."""
    data = given.to_dataset(name=UNNAMED) if isinstance(given, xr.DataArray) else given
    time, are_chances = time_dimension(data), steps[0].ndim == 3
    plane = _plane_of(data.isel({time: 0}) if time else data, Path(UNNAMED))
    dimensions = [*filter(None, [time]), *["class"] * are_chances, plane.y, plane.x]
    result = xr.DataArray(
        np.stack(steps) if time else steps[0],
        dims=dimensions,
        name="probability" if are_chances else "class",
    ).isel(plane.upright)
    kept = {name: found for name, found in data.coords.items() if {*found.dims} <= {*dimensions}}
    result = result.assign_coords({name: found.variable for name, found in kept.items()})
    if plane.grid and plane.grid.crs:
        mappings = [name for name in kept if {"crs_wkt", "spatial_ref"} & kept[name].attrs.keys()]
        result = result.rio.write_crs(plane.grid.crs, str(mappings[0]) if mappings else None)
    if are_chances:
        return result.assign_coords({"class": list(classes)})
    return result.assign_attrs(
        _FillValue=NOT_PREDICTED,
        flag_values=list(range(len(classes))),
        flag_meanings=" ".join(name.replace(" ", "_") for name in classes),
    )
