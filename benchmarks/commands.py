"""Each command, and its twin in Python, beside a plain script from plain.py. Every figure is of a
whole process, from its start to its exit. The data is synthetic.

python benchmarks/commands.py [--size small] [--only predict] [--rounds 3] [--keep DIR]

It needs the extra `peer`, and downloads the weights of ResNet-18 and ConvNeXt.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import geopandas as gpd
import numpy as np
import shapely
from rasterio.transform import from_origin
from scipy.ndimage import gaussian_filter, zoom

from cryobench.datasets.synthetic import write_raster

BANDS, CRS, TILE, DATES = ("red", "green", "blue"), "EPSG:32645", 256, 8
RESNET, CONVNEXT = "timm:resnet18.a1_in1k", "convnext_lite"
PLAIN = Path(__file__).with_name("plain.py").resolve()


class Size(NamedTuple):
    tiles: int
    steps: int
    side: int
    zones: int


SIZES = {"small": Size(100, 20, 1300, 9), "large": Size(1000, 200, 4096, 100)}


class Case(NamedTuple):
    """`script` is its function in plain.py. `outputs` are removed before each try."""

    command: str
    script: str = ""
    python: str = ""
    outputs: str = ""


def _predict(model: str, precision: str) -> Case:
    return Case(
        f"predict {model} scene.tif -o maps --precision {precision}",
        "predict",
        f"load_model('{model}', precision='{precision}').write_map('scene.tif', 'maps')",
        "maps",
    )


# Each builds on those before it.
CASES = {
    "run": Case("run", "run", "run()", "runs/store/[!w]*"),
    "ingest": Case("ingest", "ingest", outputs="runs/store/[!w]*"),
    "ingest, beside an audit": Case("ingest", "audit", outputs="runs/store/[!w]*"),
    "patch": Case("patch", "patch", outputs="runs/store/patches"),
    "plan": Case("plan"),
    "train": Case("train", "train", outputs="runs/store/trainings"),
    "evaluate": Case("evaluate", "evaluate", outputs="runs/store/evaluations runs/store/profiles"),
    "aggregate": Case("aggregate", "aggregate"),
    "status": Case("status", python="read_results()"),
    "export": Case(
        "export --dataset lakes -o resnet",
        "export",
        "export('params.yaml', 'lakes', 'resnet')",
        "resnet",
    ),
    "score": Case("score --dataset lakes --predictions theirs --name theirs", "score"),
    "predict, default model": _predict("default", "auto"),
    "predict, ResNet-18 in fp32": _predict("resnet", "fp32"),
    "predict, ResNet-18": _predict("resnet", "auto"),
    "suggest": Case(
        "suggest resnet scene.tif -n 50 -o next.gpkg",
        "suggest",
        "suggest('resnet', 'scene.tif', 50, 'next.gpkg')",
        "next.*",
    ),
    "sample": Case(
        "sample maps/scene.tif -n 300 -o points.gpkg",
        "sample",
        "sample('maps/scene.tif', 300, 'points.gpkg')",
        "points.gpkg",
    ),
    "assess": Case(
        "assess maps/scene.tif points.gpkg --reference truth.tif -o assessed",
        "assess",
        "assess('maps/scene.tif', 'points.gpkg', 'assessed', reference='truth.tif')",
        "assessed",
    ),
    "series": Case(
        "series dated --zones zones.gpkg", "series", "series('dated', zones='zones.gpkg')"
    ),
    "clean": Case("clean"),
    "init": Case("init new", outputs="new"),
    "doctor": Case("doctor"),
    "list": Case("list encoders"),
    "--help": Case("--help"),
}


def write_scene(path: Path, mask: Path | None, side: int, seed: int, shift: int = 0) -> None:
    rng = np.random.default_rng(seed)
    coarse = gaussian_filter(rng.normal(size=(side // 4, side // 4)), 4)
    truth = (zoom(coarse, 4, order=1) > 0.03 - shift / 1000).astype(np.uint8)
    noise = np.random.default_rng([seed, shift]).integers(0, 60, (len(BANDS), side, side), np.uint8)
    place = {
        "crs": CRS,
        "transform": from_origin(3e5 + 5e3 * (seed % 50), 3e6 + 5e3 * (seed // 50), 10, 10),
    }
    write_raster(path, 150 - 70 * truth + noise, BANDS, compress="deflate", tiled=True, **place)
    if mask:
        write_raster(mask, truth[None], compress="deflate", tiled=True, **place)


def prepare(folder: Path, size: Size) -> None:
    """The data, the default model, and the maps of a series."""
    for number in range(size.tiles):
        split = folder / {0: "val", 1: "test", 2: "test"}.get(number % 10, "train")
        write_scene(split / f"images/{number}.tif", split / f"masks/{number}.tif", TILE, number + 1)
    shutil.copytree(folder / "test/masks", folder / "theirs")
    write_scene(folder / "scene.tif", folder / "truth.tif", size.side, 0)
    for year in range(DATES):
        write_scene(folder / f"scenes/lakes_{2015 + year}0825.tif", None, size.side, 0, year)
    edges = np.linspace(0, 10 * size.side, round(size.zones**0.5) + 1)
    centres = np.meshgrid(*[(edges[1:] + edges[:-1]) / 2] * 2)
    discs = shapely.buffer(
        shapely.points(3e5 + centres[0], 3e6 - centres[1]), edges[1] / 2.2
    ).ravel()
    names = {"name": [f"zone {number}" for number in range(size.zones)]}
    gpd.GeoDataFrame(names, geometry=discs, crs=CRS).to_file(folder / "zones.gpkg")
    files = {"images": "{split}/images/*.tif", "masks": "{split}/masks/*.tif", "bands": BANDS}
    settings = {
        "recipe": "best",
        "device": "cpu",
        "store": "runs/store",
        "grid": {"datasets": ["lakes"], "encoders": [RESNET]},
        "train": {"steps": size.steps},
        "datasets": {"lakes": files | {"classes": {"land": 0, "lake": 1}}},
    }
    (folder / "params.yaml").write_text(json.dumps(settings))
    scenes = " ".join(f"scenes/{path.name}" for path in folder.glob("scenes/*"))
    other = f"--set store=runs/default --set train.steps=20 --set grid.encoders={CONVNEXT}"
    for command in (
        *(f"weights fetch {RESNET}", f"run {other}", f"export --dataset lakes -o default {other}"),
        f"predict default {scenes} -o dated",
    ):
        seconds(folder, "-m", "cryobench", *command.split())


def seconds(folder: Path, *arguments: str, outputs: str = "") -> float:
    for path in (path for pattern in outputs.split() for path in folder.glob(pattern)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    started, cache = time.perf_counter(), {"CRYOBENCH_CACHE": str(folder / "cache")}
    words = sys.executable, *arguments
    ran = subprocess.run(words, cwd=folder, env=os.environ | cache, capture_output=True, text=True)
    if ran.returncode:
        sys.exit(f"{shlex.join(words)} failed:\n{ran.stdout}{ran.stderr}")
    return time.perf_counter() - started


def timed(folder: Path, case: Case, rounds: int) -> str:
    """The least seconds of each way, and the script's over ours."""
    ways = {
        "script": case.script and (str(PLAIN), case.script),
        "Python": case.python and ("-c", f"import cryobench; cryobench.{case.python}"),
        "command": ("-m", "cryobench", *case.command.split()),
    }
    found: dict[str, float] = {}
    for name, words in [(name, words) for name, words in ways.items() if words] * rounds:
        taken = seconds(folder, *words, outputs=case.outputs * (name != "script"))
        found[name] = min(taken, found.get(name, taken))
    ratios = {n: f" ({found['script'] / t:.2f})" for n, t in found.items() if case.script}
    return ", ".join(
        f"{n} {t:.2f} s{ratios.get(n, '') * (n != 'script')}" for n, t in found.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", action="append", choices=SIZES)
    parser.add_argument("--only", nargs="+", help="commands, for a folder that was kept")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work here, and leave it")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for size in options.size or SIZES:
            if not (folder := (options.keep or Path(scratch)).resolve() / size).exists():
                prepare(folder, SIZES[size])
            for name, case in CASES.items():
                if not options.only or name.partition(",")[0] in options.only:
                    print(f"{size:<6}{name:<28}{timed(folder, case, options.rounds)}", flush=True)


if __name__ == "__main__":
    main()
