"""Labelled arrays on the grid of the fake products."""

import numpy as np
import xarray as xr
from pyproj import CRS

from tests.fakes import products


def dataset(values, names=products.COMMON):
    """A variable for each band, with a CF grid mapping and nothing of rioxarray's."""
    height, width = values.shape[-2:]
    x, y = products.CORNER
    variables = {
        name: (("y", "x"), plane, {"grid_mapping": "crs"})
        for name, plane in zip(names, values, strict=False)
    }
    return xr.Dataset(
        variables | {"crs": ((), 0, CRS(products.CRS).to_cf())},
        {"y": y - 15 - 30.0 * np.arange(height), "x": x + 15 + 30.0 * np.arange(width)},
    )


def with_band_dimension(data):
    stacked = data.drop_vars("crs").to_dataarray("band").assign_attrs(grid_mapping="crs")
    return stacked.assign_coords(crs=data.crs).rename("reflectance")


def through_time(steps, times):
    found = xr.concat([step.set_coords("crs") for step in steps], "time")
    return found.assign_coords(time=np.array(times, "datetime64[ns]"))


def save(data, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zarr":
        data.to_zarr(path, consolidated=False, **options)
    else:
        data.to_netcdf(path, **options)
    return path
