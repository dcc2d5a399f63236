"""Time and peak memory of predict as the scene grows. The scenes are synthetic, and the model is a
narrow U-Net, so that the run takes minutes on a CPU.

python benchmarks/predict.py [scenes | sentinel-2 | zones | polygons]...
"""

import json
import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pyogrio.raw
import rasterio
import shapely
from ingest import BANDS, tiles, write_pair
from measuring import measure

import cryobench

SIDES = (2_000, 6_325, 20_000)
SENTINEL2_SIDE, MOST_MB = 10_980, 2_000
SENTINEL2_BANDS = {"B02": 10, "B03": 10, "B04": 10, "B08": 10, "B11": 20, "B12": 20}


def write_safe(folder: Path, name: str, side: int, seed: int) -> np.ndarray:
    """A zipped Level 2A product of JPEG 2000 files, with lakes and a band of cloud. Returns the
    lakes at 20 m."""
    rng, (rows, cols) = np.random.default_rng(seed), np.ogrid[: side // 2, : side // 2]
    lakes = np.sin(rows / 9 + seed) + np.sin(cols / 13) > 1
    classes = np.where((rows + 0 * cols) % 1000 > 900, np.uint8(9), np.uint8(11))
    safe, listed = folder / f"{name}.SAFE", ""
    for band, metres in (SENTINEL2_BANDS | {"SCL": 20}).items():
        values = np.where(lakes, np.uint16(2000), np.uint16(7000))
        values = values.repeat(20 // metres, 0).repeat(20 // metres, 1)
        values += rng.integers(0, 256, values.shape, np.uint8)
        stem = f"GRANULE/L2A/IMG_DATA/R{metres}m/T_{band}_{metres}m"
        listed += f"<IMAGE_FILE>{stem}</IMAGE_FILE>"
        write_raster(safe / f"{stem}.jp2", classes if band == "SCL" else values, metres)
    offsets = "".join(f'<BOA_ADD_OFFSET band_id="{n}">-1000</BOA_ADD_OFFSET>' for n in range(13))
    (safe / "MTD_MSIL2A.xml").write_text(
        f"<product><PRODUCT_URI>{safe.name}</PRODUCT_URI>{listed}{offsets}"
        "<PRODUCT_START_TIME>2023-07-01</PRODUCT_START_TIME>"
        "<PROCESSING_BASELINE>05.09</PROCESSING_BASELINE>"
        "<BOA_QUANTIFICATION_VALUE>10000</BOA_QUANTIFICATION_VALUE></product>"
    )
    shutil.make_archive(str(folder / name), "zip", folder, safe.name)
    shutil.rmtree(safe)
    return lakes


def write_raster(path: Path, values: np.ndarray, metres: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"reversible": True, "quality": 100} if path.suffix == ".jp2" else {}
    place = {"crs": "EPSG:32622", "transform": rasterio.Affine(metres, 0, 5e5, 0, -metres, 76e5)}
    with rasterio.open(
        path, "w", None, *values.shape, 1, dtype=values.dtype, **place, **options
    ) as file:
        file.write(values, 1)


def trained_model(folder: Path, declaration: dict[str, object]) -> Path:
    labels = {"masks": "masks/*.tif", "classes": {"ice": 0, "lake": 1}}
    settings = {
        "grid": {"datasets": ["synthetic"], "encoders": ["unet"]},
        "train": {"epochs": 40, "batch_size": 4, "lr": 0.03},
        "model": {"unet_width": 4},
        "datasets": {"synthetic": declaration | labels},
    }
    (params := folder / "params.yaml").write_text(json.dumps(settings))
    cryobench.run(params)
    return cryobench.export(params, "synthetic", folder / "model")


@cache
def plain_model(folder: Path) -> Path:
    for part in ("images", "masks"):
        (folder / part).mkdir()
    tiles(10)(folder)
    return trained_model(folder, {"images": "images/*.tif", "bands": BANDS})


def predicted(folder: Path, *options: str) -> dict[str, float]:
    common = "-o", str(folder / "maps"), "--bands", ",".join(BANDS), "--areas", "--quicklook"
    return measure("predict", folder / "model", folder / "images/scene.tif", *common, *options)


def plain_scene(folder: Path, side: int) -> dict[str, float]:
    plain_model(folder)
    write_pair(folder, "scene", side, 0, 0)
    return predicted(folder)


def many_zones(folder: Path) -> dict[str, float]:
    """10,000 zones of 256 corners each, with a buffer and a least area."""
    plain_model(folder)
    write_pair(folder, "scene", SIDES[-1], 0, 0)
    with rasterio.open(folder / "images/scene.tif") as file:
        (west, south, east, north), crs = file.bounds, file.crs.to_wkt()
        buffer = 3 * file.res[0]
    centres = shapely.points(*np.meshgrid(*np.linspace((west, south), (east, north), 100).T))
    zones = shapely.to_wkb(shapely.buffer(centres.ravel(), (east - west) / 220, quad_segs=64))
    names, path = [np.arange(len(zones))], str(folder / "zones.gpkg")
    pyogrio.raw.write(path, zones, names, ["id"], geometry_type="Polygon", crs=crs)
    return predicted(folder, "--zones", path, "--buffer", str(buffer), "--min-area", "9px")


def noisy_polygons(folder: Path) -> dict[str, float]:
    """A scene of 4,000 px, shuffled in blocks of 2 x 2 px."""
    plain_model(folder)
    write_pair(folder, "scene", 4000, 0, 0)
    with rasterio.open(folder / "images/scene.tif", "r+") as file:
        coarse = file.read()[:, ::2, ::2]
        mixed = np.random.default_rng(0).permutation(coarse.reshape(len(coarse), -1), axis=1)
        file.write(mixed.reshape(coarse.shape).repeat(2, 1).repeat(2, 2))
    found = predicted(folder, "--polygons")
    return found | {"polygons": pyogrio.read_info(folder / "maps/scene.gpkg")["features"]}


def sentinel2_tile(folder: Path) -> dict[str, float]:
    for seed in range(6):
        lakes = write_safe(folder / "scenes", f"s{seed}", 256, seed)
        write_raster(folder / f"masks/s{seed}.tif", lakes.astype(np.uint8), 20)
    model = trained_model(folder, {"images": "scenes/*", "bands": list(SENTINEL2_BANDS)})
    write_safe(folder, "tile", SENTINEL2_SIDE, 9)
    options = "-o", str(folder / "maps"), "--areas", "--quicklook"
    return measure("predict", model, folder / "tile.zip", *options)


def main() -> None:
    wanted, found = sys.argv[1:] or ["scenes", "sentinel-2", "zones", "polygons"], {}
    with tempfile.TemporaryDirectory() as plain, tempfile.TemporaryDirectory() as products:
        for side in SIDES if "scenes" in wanted else ():
            found[f"{side:,} px"] = plain_scene(Path(plain), side)
        for name, run in ("zones", many_zones), ("polygons", noisy_polygons):
            if name in wanted:
                found[name] = run(Path(plain))
        if "sentinel-2" in wanted:
            found["Sentinel-2"] = sentinel2_tile(Path(products))
    print(json.dumps(found, indent=2))
    if over := [name for name, figures in found.items() if figures["peak_mb"] >= MOST_MB]:
        sys.exit(f"{', '.join(over)} must map in under {MOST_MB:,} MB")


if __name__ == "__main__":
    main()
