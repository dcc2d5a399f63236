"""Make the fixture in f3a116d/. It needs that commit's code, and so its internal names:

mkdir release && git archive f3a116d | tar -x -C release
PYTHONPATH=release/src:tests/released/f3a116d/plugins python tests/released/make_f3a116d.py
"""

import json
import os
import shutil
import signal
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import inputs
import numpy as np

import cryobench
from cryobench.cli import main
from cryobench.grid import cells, trainings
from cryobench.jobs import make_job
from cryobench.ledger import Ledger
from cryobench.study import Study
from cryobench.training.loop import Trainer

FIXTURE = Path(__file__).parent.resolve() / "f3a116d"


def command(*words):
    with suppress(SystemExit):
        main(list(map(str, words)))


def stop_halfway():
    step = Trainer.step

    def stepping(self, batch):
        step(self, batch)
        if self.state.history.steps == 150:
            signal.raise_signal(signal.SIGINT)

    with patch.object(Trainer, "step", stepping), suppress(KeyboardInterrupt):
        cryobench.run("params.yaml", inputs.UNFINISHED)


def keys(overrides):
    study = Study.from_file(Path("params.yaml"), overrides)
    data, weights = Ledger(study).data("lakes"), SimpleNamespace(source_sha256="a", file="b")
    for training in trainings(study, cells(study)):
        pretrained = study.setups["lakes", training.encoder].encoder.weights
        job = make_job(study, training, data, pretrained and weights)
        yield f"{training}: {job.folder} {job.profile_name('cpu')}"


with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    shutil.copy(FIXTURE / "params.yaml", ".")
    inputs.write_scenes(Path())
    for encoder in ("patches", "false_colour"):
        command("weights", "fetch", encoder, "--from", inputs.write_weights(encoder, Path()))

    recorded = {}
    for name, overrides in (("example", inputs.EXAMPLE), ("study", [])):
        recorded[name] = cryobench.run("params.yaml", overrides).cells
    scene = min(Path("data/test/images").iterdir())
    for encoder, overrides in (("false_colour", inputs.EXAMPLE), ("halves", []), ("patches", [])):
        shutil.rmtree("model", ignore_errors=True)
        cryobench.export("params.yaml", "lakes", "model", encoder=encoder, overrides=overrides)
        chances = cryobench.load_model("model").predict(scene, probabilities=True)
        recorded[f"{encoder} chances"] = np.round(chances[1, ::4, ::4].astype(float), 5).tolist()
    command("predict", "model", *sorted(scene.parent.iterdir()), "-o", "maps", "--areas")
    recorded["keys"] = [list(keys(overrides)) for overrides in inputs.KEYED]

    stop_halfway()
    left_out = shutil.ignore_patterns("patches", "report", "cache", ".*")
    for kept in ("store", "model", "maps"):
        shutil.copytree(kept, FIXTURE / kept, ignore=left_out)
    shutil.copytree("store/weights/patches", FIXTURE / "store/weights/patches")
    next((FIXTURE / "store/weights/false_colour").glob("*.safetensors")).unlink()
    recorded["unfinished"] = cryobench.run("params.yaml", inputs.UNFINISHED).cells
    (FIXTURE / "recorded.json").write_text(json.dumps(recorded, indent=0) + "\n")
