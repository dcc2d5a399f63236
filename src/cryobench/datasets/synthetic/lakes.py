"""Glacial lakes in six-band reflectance, as GeoTIFFs in UTM.

Terrain shadow is as dark as clear water, turbid water as bright as rock, and snow shares
water's low short-wave infrared, so no threshold on one band finds the lakes.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from rasterio.transform import from_origin
from scipy.ndimage import gaussian_filter

from cryobench.datasets.synthetic.drawing import SCENES, SIDE, smooth_noise, write_raster

BANDS = ("B2", "B3", "B4", "B8", "B11", "B12")
METRES_A_PIXEL = 10

ROCK = np.array([0.13, 0.16, 0.19, 0.24, 0.29, 0.25])[:, None, None]
SNOW = np.array([0.55, 0.56, 0.55, 0.45, 0.08, 0.06])[:, None, None]
CLEAR_WATER = np.array([0.06, 0.08, 0.06, 0.05, 0.05, 0.04])[:, None, None]
TURBID_WATER = np.array([0.15, 0.21, 0.19, 0.13, 0.10, 0.08])[:, None, None]
SKYLIGHT = np.array([0.45, 0.38, 0.30, 0.22, 0.18, 0.16])[:, None, None]


def write_lakes(
    folder: Path, scenes: Mapping[str, int] = SCENES, side: int = SIDE, seed: int = 0
) -> None:
    """Write `<split>/images/*.tif` (reflectance x 10,000) and `<split>/masks/*.tif` (1: lake)."""
    # RandomState, because NumPy promises never to change its stream.
    rng = np.random.RandomState(seed)
    splits = [split for split, number in scenes.items() for _ in range(number)]
    for index, split in enumerate(splits):
        image, lake = _scene(rng, side)
        west = 400_000 + index * 2 * side * METRES_A_PIXEL
        place = {
            "crs": "EPSG:32645",
            "transform": from_origin(west, 3_100_000, METRES_A_PIXEL, METRES_A_PIXEL),
        }
        name = f"basin{index:03d}.tif"
        write_raster(folder / split / "images" / name, image, BANDS, **place)
        write_raster(folder / split / "masks" / name, lake[None].astype(np.uint8), **place)


def _scene(rng: np.random.RandomState, side: int) -> tuple[np.ndarray, np.ndarray]:
    height = smooth_noise(rng, side, 7) + 0.12 * smooth_noise(rng, side, 2)
    lake = height < np.quantile(height, rng.uniform(0.06, 0.28))
    snow = np.clip(2 * (height - rng.uniform(0.7, 2.0)), 0, 1)
    ground = (ROCK + snow * (SNOW - ROCK)) * (1 + 0.18 * smooth_noise(rng, side, 1.2))
    turbidity = np.clip(rng.uniform(0, 1) + 0.3 * smooth_noise(rng, side, 12), 0, 1)
    water = CLEAR_WATER + turbidity * (TURBID_WATER - CLEAR_WATER)
    shadow = np.clip(2.5 * (smooth_noise(rng, side, (4, 9)) - 0.6), 0, 1)
    light = rng.uniform(0.8, 1.2) * (1 + shadow * (SKYLIGHT - 1))
    reflectance = gaussian_filter(np.where(lake, water, ground) * light, (0, 0.8, 0.8))
    reflectance += rng.normal(0, 0.025, reflectance.shape)
    return np.clip(np.rint(reflectance * 10_000), 1, 10_000).astype(np.uint16), lake
