"""What the generators share: smooth noise, and writing a raster."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio.errors import NotGeoreferencedWarning
from scipy.ndimage import gaussian_filter

SCENES = {"train": 24, "val": 6, "test": 12}
SIDE = 96


def smooth_noise(rng: np.random.RandomState, side: int, scale: float | tuple[float, float]) -> Any:
    """Zero mean, unit spread, and features about `scale` pixels across."""
    field = gaussian_filter(rng.standard_normal((side, side)), scale, mode="wrap")
    return (field - field.mean()) / field.std()


def write_raster(
    path: Path, values: np.ndarray, names: tuple[str, ...] = (), **georeferencing: Any
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    bands, height, width = values.shape
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NotGeoreferencedWarning)
        with rasterio.open(
            path, "w", count=bands, height=height, width=width, dtype=values.dtype, **georeferencing
        ) as file:
            file.write(values)
            if names:
                file.descriptions = names
