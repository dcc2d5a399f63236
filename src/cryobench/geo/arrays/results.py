"""A model's output on the coordinates of the xarray object that it was given."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xarray as xr

from cryobench.core.labels import NOT_PREDICTED
from cryobench.geo.arrays.cubes import UNNAMED, time_dimension
from cryobench.geo.arrays.grids import plane_of


def on_coordinates_of(
    given: xr.DataArray | xr.Dataset, steps: Sequence[np.ndarray], classes: Sequence[str]
) -> xr.DataArray:
    """`steps` are upright maps, one for each time: of class indices, or of each class's chance."""
    data = given.to_dataset(name=UNNAMED) if isinstance(given, xr.DataArray) else given
    time, are_chances = time_dimension(data), steps[0].ndim == 3
    plane = plane_of(data.isel({time: 0}) if time else data, Path(UNNAMED))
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
