"""Make the fixture in 905d037/. It needs that commit's code:

mkdir release && git archive 905d037 | tar -x -C release
PYTHONPATH=release/src:tests/released/f3a116d/plugins python tests/released/make_905d037.py
"""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import inputs
import numpy as np

import cryobench
from cryobench.cli import main

FIXTURE = Path(__file__).parent.resolve() / "905d037"
assert cryobench.__version__ == "0.1.0"

with tempfile.TemporaryDirectory() as scratch, inputs.scenes_by_name("mapping.finding"):
    os.chdir(scratch)
    shutil.copy(FIXTURE / "params.yaml", ".")
    inputs.write_scenes(Path())
    with suppress(SystemExit):
        main(
            ["weights", "fetch", "patches", "--from", str(inputs.write_weights("patches", Path()))]
        )
    recorded = {"study": cryobench.run("params.yaml").cells}

    folder = cryobench.export("params.yaml", "lakes", "model", encoder="unet", ensemble=True)
    model, scenes = cryobench.load_model(folder), inputs.write_dated_scenes(Path())
    chances = model.predict(scenes[0], probabilities=True)
    recorded["chances"] = np.round(chances[1, ::4, ::4].astype(float), 5).tolist()
    for scene in scenes:
        extras = {"polygons": scene == scenes[0], "doubt": scene == scenes[0]}
        model.write_map(scene, "maps", areas=True, zones="zones.geojson", **extras)
    cryobench.series("maps")

    sampled = Path("maps") / scenes[0].name
    inputs.label_points(
        cryobench.sample(sampled, 80, "points.gpkg"), "data/train/masks/basin000.tif"
    )
    cryobench.assess(sampled, "points.gpkg", "assessment")

    left_out = shutil.ignore_patterns(
        "patches", "cache", "index.html", "figures", "*.tex", "*.lock"
    )
    for kept in ("store", "model", "maps", "assessment"):
        shutil.copytree(kept, FIXTURE / kept, ignore=left_out)
    shutil.copy("points.gpkg", FIXTURE)
    shutil.copytree("store/weights/patches", FIXTURE / "store/weights/patches")
    (FIXTURE / "recorded.json").write_text(json.dumps(recorded, indent=0) + "\n")
