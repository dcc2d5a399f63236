"""Time and peak memory of ingest and patch as the data grows. All of it is synthetic.

python benchmarks/ingest.py [--json]
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import rasterio
from measuring import measure
from rasterio.transform import from_origin
from rasterio.windows import Window

BANDS = ["B4", "B3", "B2"]
TILE_SIDE = 256
STRIP = 512


def write_pair(folder: Path, name: str, side: int, west: float, seed: int) -> None:
    rng = np.random.default_rng(seed)
    profile = {
        "width": side,
        "height": side,
        "dtype": "uint8",
        "crs": "EPSG:3031",
        "transform": from_origin(west % 2e6, 1e6 - 1e4 * (west // 2e6), 10, 10),
        "tiled": True,
    }
    with (
        rasterio.open(folder / "images" / f"{name}.tif", "w", count=len(BANDS), **profile) as image,
        rasterio.open(folder / "masks" / f"{name}.tif", "w", count=1, **profile) as mask,
    ):
        for top in range(0, side, STRIP):
            window = Window(0, top, side, min(STRIP, side - top))
            values = rng.integers(0, 256, (len(BANDS), window.height, side), np.uint8)
            image.write(values, window=window)
            mask.write(values[:1] // 200, window=window)


def tiles(number: int) -> Callable[[Path], None]:
    def write(folder: Path) -> None:
        for index in range(number):
            write_pair(folder, f"{index:05d}", TILE_SIDE, 4000.0 * index, index)

    return write


def scene(side: int) -> Callable[[Path], None]:
    return lambda folder: write_pair(folder, "scene", side, 0, 0)


CASES = {
    "2,000 tiles": tiles(2_000),
    "20,000 tiles": tiles(20_000),
    "6,325 px scene": scene(6_325),
    "20,000 px scene": scene(20_000),
}


def run(write: Callable[[Path], None]) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for part in ("images", "masks"):
            (folder / part).mkdir()
        write(folder)
        declaration = {"images": "images/*.tif", "masks": "masks/*.tif", "bands": BANDS}
        settings = {
            "grid": {"datasets": ["synthetic"], "encoders": ["unet"]},
            "datasets": {"synthetic": declaration | {"classes": {"ice": 0, "lake": 1}}},
        }
        (folder / "params.yaml").write_text(json.dumps(settings))
        return {stage: measure(stage, folder / "params.yaml") for stage in ("ingest", "patch")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    as_json = parser.parse_args().json
    results = {name: run(write) for name, write in CASES.items()}
    if as_json:
        print(json.dumps(results, indent=2))
        return
    for name, stages in results.items():
        for stage, found in stages.items():
            print(f"{name:<16} {stage:<7}", *(f"{key} {value:<7}" for key, value in found.items()))


if __name__ == "__main__":
    main()
