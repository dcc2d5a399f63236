"""Seeded synthetic scenes for the demo and the tests. They are no evidence about real imagery.

Lakes: terrain shadow is as dark as clear water, turbid water as bright as rock, and snow shares
water's low short-wave infrared, so no threshold on one band finds them.

Fronts: melange is nearly as bright as the glacier, and rock differs from ice mostly
in texture, so a model needs context and not just brightness.
"""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio.errors import NotGeoreferencedWarning
from rasterio.transform import from_origin
from scipy.ndimage import gaussian_filter

SCENES = {"train": 24, "val": 6, "test": 12}
SIDE = 96

# The lakes.
BANDS = ("B2", "B3", "B4", "B8", "B11", "B12")
METRES_A_PIXEL = 10
ROCK_REFLECTANCE = np.array([0.13, 0.16, 0.19, 0.24, 0.29, 0.25])[:, None, None]
SNOW = np.array([0.55, 0.56, 0.55, 0.45, 0.08, 0.06])[:, None, None]
CLEAR_WATER = np.array([0.06, 0.08, 0.06, 0.05, 0.05, 0.04])[:, None, None]
TURBID_WATER = np.array([0.15, 0.21, 0.19, 0.13, 0.10, 0.08])[:, None, None]
SKYLIGHT = np.array([0.45, 0.38, 0.30, 0.22, 0.18, 0.16])[:, None, None]

# The fronts.
ROCK, GLACIER, OCEAN = 64, 127, 254
SCENES_A_GLACIER = 2
LOOKS = 4


def write_demo_data(folder: Path) -> None:
    """The repository's data.dvc pins exactly these bytes."""
    write_lakes(folder / "synthetic_lakes")
    write_fronts(folder / "synthetic_fronts")


def write_lakes(
    folder: Path, scenes: Mapping[str, int] = SCENES, side: int = SIDE, seed: int = 0
) -> None:
    """Write `<split>/images/*.tif` (reflectance x 10,000) and `<split>/masks/*.tif` (1: lake)."""
    # RandomState, because NumPy promises never to change its stream.
    rng = np.random.RandomState(seed)
    splits = [split for split, number in scenes.items() for _ in range(number)]
    for index, split in enumerate(splits):
        image, lake = _lake_scene(rng, side)
        west = 400_000 + index * 2 * side * METRES_A_PIXEL
        corner = from_origin(west, 3_100_000, METRES_A_PIXEL, METRES_A_PIXEL)
        place: dict[str, Any] = {"crs": "EPSG:32645", "transform": corner}
        name = f"basin{index:03d}.tif"
        write_raster(folder / split / "images" / name, image, BANDS, **place)
        write_raster(folder / split / "masks" / name, lake[None].astype(np.uint8), **place)


def _lake_scene(rng: np.random.RandomState, side: int) -> tuple[np.ndarray, np.ndarray]:
    height = _noise(rng, side, 7) + 0.12 * _noise(rng, side, 2)
    lake = height < np.quantile(height, rng.uniform(0.06, 0.28))
    snow = np.clip(2 * (height - rng.uniform(0.7, 2.0)), 0, 1)
    texture = 1 + 0.18 * _noise(rng, side, 1.2)
    ground = (ROCK_REFLECTANCE + snow * (SNOW - ROCK_REFLECTANCE)) * texture
    turbidity = np.clip(rng.uniform(0, 1) + 0.3 * _noise(rng, side, 12), 0, 1)
    water = CLEAR_WATER + turbidity * (TURBID_WATER - CLEAR_WATER)
    shadow = np.clip(2.5 * (_noise(rng, side, (4, 9)) - 0.6), 0, 1)
    light = rng.uniform(0.8, 1.2) * (1 + shadow * (SKYLIGHT - 1))
    reflectance = gaussian_filter(np.where(lake, water, ground) * light, (0, 0.8, 0.8))
    reflectance += rng.normal(0, 0.025, reflectance.shape)
    return np.clip(np.rint(reflectance * 10_000), 1, 10_000).astype(np.uint16), lake


def write_fronts(
    folder: Path, scenes: Mapping[str, int] = SCENES, side: int = SIDE, seed: int = 0
) -> None:
    """Write `<split>/images/<glacier>_<year>.png` and `<split>/zones/<same>_zones.png`."""
    rng = np.random.RandomState(seed)
    glacier = 0
    for split, number in scenes.items():
        for index in range(number):
            year = index % SCENES_A_GLACIER
            if year == 0:
                glacier += 1
                along, walls = _fjord(rng, side)
            amplitude, zones = _front_scene(rng, along, walls)
            name = f"glacier{glacier:02d}_{2020 + year}"
            write_raster(folder / split / "images" / f"{name}.png", amplitude[None])
            write_raster(folder / split / "zones" / f"{name}_zones.png", zones[None])


def _fjord(rng: np.random.RandomState, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's distance down the fjord, and where its rock walls are."""
    y, x = np.mgrid[:side, :side] / side - 0.5
    angle = rng.uniform(0, 2 * np.pi)
    along = x * np.cos(angle) + y * np.sin(angle)
    across = y * np.cos(angle) - x * np.sin(angle) + 0.05 * _noise(rng, side, 8)
    return along, np.abs(across) > rng.uniform(0.24, 0.38)


def _front_scene(
    rng: np.random.RandomState, along: np.ndarray, walls: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    side = len(along)
    past_front = along - rng.uniform(-0.2, 0.2) + 0.03 * _noise(rng, side, 4)
    zones = np.where(walls, ROCK, np.where(past_front > 0, OCEAN, GLACIER)).astype(np.uint8)
    floes = _noise(rng, side, 1.5) > 12 * past_front - rng.uniform(-0.5, 1.0)
    rock = 0.30 * np.exp(0.9 * _noise(rng, side, 1.8))
    ice = 0.55 * np.exp(0.15 * _noise(rng, side, (0.8, 3)))
    sea = np.where(floes, 0.40, rng.uniform(0.05, 0.14))
    backscatter = np.select([zones == ROCK, zones == GLACIER], [rock, ice], sea)
    intensity = backscatter * rng.uniform(0.85, 1.15) * rng.gamma(LOOKS, 1 / LOOKS, zones.shape)
    return np.clip(np.rint(160 * np.sqrt(intensity)), 1, 255).astype(np.uint8), zones


def _noise(rng: np.random.RandomState, side: int, scale: float | tuple[float, float]) -> Any:
    """Zero mean, unit spread, and features about `scale` pixels across."""
    field = gaussian_filter(rng.standard_normal((side, side)), scale, mode="wrap")
    return (field - field.mean()) / field.std()


def write_raster(
    path: Path, values: np.ndarray, names: tuple[str, ...] = (), **georeferencing: Any
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    bands, height, width = values.shape
    profile = {"count": bands, "height": height, "width": width, "dtype": values.dtype}
    quiet = warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning)
    with quiet, rasterio.open(path, "w", **profile, **georeferencing) as file:
        file.write(values)
        if names:
            file.descriptions = names
