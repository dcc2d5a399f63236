"""One scene of a labelled array as a layer: a band for each variable, or for each of its planes."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xarray as xr

from cryobench.core.bands import canonical, common
from cryobench.core.boxes import Box
from cryobench.core.errors import DataError
from cryobench.geo.arrays.cubes import UNNAMED, Cube, explained
from cryobench.geo.arrays.grids import Plane, plane_of
from cryobench.geo.products.names import Landsat, as_landsats, band_number, landsat_of
from cryobench.geo.reading.layers import Layer, equals

# What GDAL and rioxarray call bands that have no name.
_ANONYMOUS = re.compile(r"(?:band[_ ]?)?(\d+)", re.IGNORECASE)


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
        self._plane = plane = plane_of(data, self.path)
        sheets = _sheets(data, plane, self.path)
        sheets, self.is_ordered = _chosen(sheets, wanted, given, landsat_of(cube.path.name))
        self._sheets = sheets
        self.shape, self.count = (data.sizes[plane.y], data.sizes[plane.x]), len(sheets)
        self._check_limits([sheet.values.dtype.name for sheet in sheets])
        self.grid, self.names = plane.grid, [sheet.name for sheet in sheets]
        self.files = [] if cube.data is not None else files_of(cube.path)
        attributes = [sheet.values.attrs for sheet in sheets]
        self.scales = [_number(found.get("scale_factor", 1)) for found in attributes]
        self.offsets = [_number(found.get("add_offset", 0)) for found in attributes]
        self.nodata = [next(iter(_fills(sheet.values)), None) for sheet in sheets]
        self.is_decoded = any(s.values.encoding.get("scale_factor", 1) != 1 for s in sheets)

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


def files_of(path: Path) -> list[Path]:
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


def _sheets(data: xr.Dataset, plane: Plane, path: Path) -> list[_Sheet]:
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
    sheets: list[_Sheet], wanted: Sequence[Sequence[str]], given: int, sensor: Landsat | None
) -> tuple[list[_Sheet], bool]:
    """The sheets that are the image, and whether their order can be trusted."""
    own = [sheet.name or "" for sheet in sheets]
    for names, bands in product([as_landsats(sensor, own) if sensor else own, own], wanted):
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
