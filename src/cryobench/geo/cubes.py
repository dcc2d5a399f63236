"""The scenes of a NetCDF file, a Zarr store or an xarray object: one for each time step."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cryobench.core.errors import DataError
from cryobench.geo.dates import Acquisition, Moment, moments_in
from cryobench.geo.sensors import acquisition_in

if TYPE_CHECKING:
    import xarray as xr

NETCDF, ZARR = (".nc", ".nc4", ".netcdf", ".cdf"), ".zarr"
ZARR_MARKS = ("zarr.json", ".zgroup")
TIME_NAMES = ("time", "t", "date")
# The variable that a DataArray with no name becomes.
UNNAMED = "the array"


@dataclass(frozen=True, eq=False)
class Cube:
    """One scene of an array. `step` is its place along the time dimension, if there is one, and
    `data` is the array if it is not to be read from `path`."""

    name: str
    path: Path
    taken: Acquisition
    step: tuple[str, int] | None = None
    data: "xr.Dataset | None" = None

    def __str__(self) -> str:
        return str(self.path) if self.name in self.path.name else f"{self.path} ({self.name})"

    @contextmanager
    def open(self) -> Iterator["xr.Dataset"]:
        with _opened(self.path, self.data) as whole:
            yield whole.isel(dict([self.step])) if self.step else whole


def is_cube(path: Path) -> bool:
    if path.is_dir():
        return path.suffix.lower() == ZARR or any((path / n).is_file() for n in ZARR_MARKS)
    return path.suffix.lower() in NETCDF


def is_xarray(thing: object) -> bool:
    """Without loading xarray for those who do not use it."""
    module = sys.modules.get("xarray")
    return bool(module) and isinstance(thing, module.DataArray | module.Dataset)  # type: ignore[union-attr]


def cubes_in(path: Path) -> list[Cube]:
    with _opened(path, None) as whole:
        return _steps(whole, path.stem, path, None)


def cubes_of(array: "xr.DataArray | xr.Dataset", name: str | None) -> list[Cube]:
    """Without a `name`, they are called after the array's file, or else the array."""
    import xarray as xr

    source, own = array.encoding.get("source"), None
    if isinstance(array, xr.DataArray):
        own, array = array.name, array.to_dataset(name=array.name or UNNAMED)
    stem = name or (Path(source).stem if source else str(own or "array"))
    return _steps(array, stem, Path(stem), array)


def time_dimension(data: "xr.Dataset | xr.DataArray") -> str | None:
    for name in map(str, data.dims):
        if name.lower() in TIME_NAMES or data[name].dtype.kind == "M":
            return name
    return None


def _steps(whole: "xr.Dataset", stem: str, path: Path, data: "xr.Dataset | None") -> list[Cube]:
    dimension, named = time_dimension(whole), acquisition_in(stem)
    if dimension is None:
        moments = [
            found.values
            for name, found in whole.variables.items()
            if not found.ndim and found.dtype.kind == "M" and str(name).lower() in TIME_NAMES
        ]
        return [Cube(stem, path, named.at(*_moments(moments[0])) if moments else named, None, data)]
    times = whole[dimension].values
    if len(times) == 1:
        return [
            Cube(stem, path, named.at(*_moments(times[0]) or named.moments), (dimension, 0), data)
        ]
    if not len(times):
        raise DataError(f"{path} has no step along {dimension}. Select at least one")
    steps = [named.at(*_moments(time)) for time in times]
    days = [step.date for step in steps]
    choices = [[f"{n:04d}" for n in range(len(times))]]
    if None not in days:
        seconds = [str(time)[:19].replace(":", "") for time in times]
        numbered = [f"{day}_{n:04d}" for n, day in enumerate(days)]
        choices = [[str(day) for day in days], seconds, numbered]
    labels = next(labels for labels in choices if len(set(labels)) == len(times))
    return [
        Cube(f"{stem}_{label}", path, step, (dimension, index), data)
        for index, (label, step) in enumerate(zip(labels, steps, strict=True))
    ]


def _moments(time: Any) -> tuple[Moment, ...]:
    # A bare number, such as a step's index, is no date.
    return () if np.asarray(time).dtype.kind in "iuf" else moments_in(str(time))


@contextmanager
def _opened(path: Path, data: "xr.Dataset | None") -> Iterator["xr.Dataset"]:
    import xarray as xr

    if data is not None:
        yield data
        return
    options: dict[str, Any] = {"engine": "zarr", "consolidated": False} if path.is_dir() else {}
    # GDAL and file managers leave files of their own in a store.
    warnings.filterwarnings("ignore", "Object at .* is not recognized as .* a Zarr", append=True)
    with explained(path):
        # Undecoded, so that scale and fill follow the same rules as in any other raster.
        whole = xr.open_dataset(
            path, mask_and_scale=False, decode_timedelta=False, cache=False, **options
        )
    with whole:
        yield whole


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, IndexError, RuntimeError) as error:
        cause = str(error).split(". ")[0].splitlines()[0]
        cause = "it is neither" if "IO backends" in cause else cause
        raise DataError(
            f"{path} cannot be read as NetCDF or Zarr ({cause}). Replace or remove it"
        ) from error
