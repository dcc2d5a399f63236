"""Make the fixture in 905d037-defaults/. It needs that commit's code, as make_905d037.py does."""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import inputs

import cryobench
from cryobench.cli import main

FIXTURE = Path(__file__).parent.resolve() / "905d037-defaults"
assert cryobench.__version__ == "0.1.0"

with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    shutil.copy(FIXTURE / "params.yaml", ".")
    inputs.write_scenes(Path())
    with suppress(SystemExit):
        main(
            ["weights", "fetch", "patches", "--from", str(inputs.write_weights("patches", Path()))]
        )
    for steps in (20, 500):
        cryobench.run("params.yaml", overrides=["grid.encoders=patches", f"train.steps={steps}"])
    cells = cryobench.run("params.yaml").cells
    (FIXTURE / "recorded.json").write_text(json.dumps(cells, indent=0) + "\n")

    left_out = shutil.ignore_patterns("patches", "cache", "report", "*.lock")
    shutil.copytree("store", FIXTURE / "store", ignore=left_out)
    shutil.copytree("store/weights/patches", FIXTURE / "store/weights/patches")
    (FIXTURE / "store/report").mkdir()
    shutil.copy("store/report/results.csv", FIXTURE / "store/report")
