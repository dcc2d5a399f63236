"""Seconds from `run` to a new map, for a first 80 points and for each round of 10 corrections.

python benchmarks/correction_round.py

The scene is synthetic, of 2,000 px a side. Each command is a process of its own, as a user's is.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyogrio
import shapely
from rasterio.transform import from_origin
from scipy.ndimage import gaussian_filter

from cryobench.datasets.synthetic import write_raster

SIDE, CRS, GRID = 2000, "EPSG:32645", from_origin(5e5, 3e6, 10, 10)
BANDS, CLASSES = ("red", "green", "blue"), np.array(["land", "lake"], object)
COMMANDS = "run", "export --dataset own -o model", "predict model scene.tif --areas -o maps"


def seconds(command: str, folder: Path) -> float:
    started, cache = time.perf_counter(), {"CRYOBENCH_CACHE": str(folder / "cache")}
    words = sys.executable, "-m", "cryobench", *command.split()
    subprocess.run(words, cwd=folder, env=os.environ | cache, check=True, capture_output=True)
    return time.perf_counter() - started


def main(folder: Path) -> None:
    rng, masks = np.random.default_rng(0), []
    truth = (gaussian_filter(rng.normal(size=(SIDE, SIDE)), 20) > 0.01).astype(int)
    image = rng.normal(150 - 40 * truth, 25, (len(BANDS), SIDE, SIDE)).clip(1, 255)
    write_raster(folder / "scene.tif", image.astype(np.uint8), BANDS, crs=CRS, transform=GRID)
    for number, points in enumerate((80, 10, 10, 10)):
        rows, cols = rng.integers(SIDE, size=(2, points))
        shapes = shapely.to_wkb(shapely.points(*GRID @ (cols + 0.5, rows + 0.5)))
        masks.append(str(folder / f"{number}.gpkg"))
        fields = [CLASSES[truth[rows, cols]]], ["class"]
        pyogrio.raw.write(masks[-1], shapes, *fields, geometry_type="Point", crs=CRS)
        own = {"images": "scene.tif", "masks": masks, "bands": BANDS}
        settings = {"recipe": "best", "device": "cpu", "grid": {"datasets": ["own"]}}
        datasets = {"datasets": {"own": own | {"classes": {"land": 0, "lake": 1}}}}
        (folder / "params.yaml").write_text(json.dumps(settings | datasets))
        each = {command.split()[0]: seconds(command, folder) for command in COMMANDS}
        parts = ", ".join(f"{name} {taken:.1f}" for name, taken in each.items())
        print(
            f"{f'round {number}' if number else 'first map'}: {sum(each.values()):.1f} s ({parts})"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
