"""Calving fronts in speckled radar amplitude, as PNGs with grey-level zones like CaFFe's.

Melange before the front is nearly as bright as the glacier, and rock differs from ice mostly
in texture, so a model needs context and not just brightness.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from cryobench.datasets.synthetic.drawing import SCENES, SIDE, smooth_noise, write_raster

ROCK, GLACIER, OCEAN = 64, 127, 254
SCENES_A_GLACIER = 2
LOOKS = 4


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
            amplitude, zones = _scene(rng, along, walls)
            name = f"glacier{glacier:02d}_{2020 + year}"
            write_raster(folder / split / "images" / f"{name}.png", amplitude[None])
            write_raster(folder / split / "zones" / f"{name}_zones.png", zones[None])


def _fjord(rng: np.random.RandomState, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's distance down the fjord, and where its rock walls are."""
    y, x = np.mgrid[:side, :side] / side - 0.5
    angle = rng.uniform(0, 2 * np.pi)
    along = x * np.cos(angle) + y * np.sin(angle)
    across = y * np.cos(angle) - x * np.sin(angle) + 0.05 * smooth_noise(rng, side, 8)
    return along, np.abs(across) > rng.uniform(0.24, 0.38)


def _scene(
    rng: np.random.RandomState, along: np.ndarray, walls: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    side = len(along)
    past_front = along - rng.uniform(-0.2, 0.2) + 0.03 * smooth_noise(rng, side, 4)
    zones = np.where(walls, ROCK, np.where(past_front > 0, OCEAN, GLACIER)).astype(np.uint8)
    floes = smooth_noise(rng, side, 1.5) > 12 * past_front - rng.uniform(-0.5, 1.0)
    backscatter = np.select(
        [zones == ROCK, zones == GLACIER],
        [
            0.30 * np.exp(0.9 * smooth_noise(rng, side, 1.8)),
            0.55 * np.exp(0.15 * smooth_noise(rng, side, (0.8, 3))),
        ],
        np.where(floes, 0.40, rng.uniform(0.05, 0.14)),
    )
    intensity = backscatter * rng.uniform(0.85, 1.15) * rng.gamma(LOOKS, 1 / LOOKS, zones.shape)
    return np.clip(np.rint(160 * np.sqrt(intensity)), 1, 255).astype(np.uint8), zones
