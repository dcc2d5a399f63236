"""A study small enough to run in a second, driven through the command line."""

import csv
import hashlib
import io
import json
import shutil
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rasterio

from cryobench.cli import main
from cryobench.datasets.synthetic import write_lakes
from cryobench.evaluation.results import result_of
from cryobench.experiment.grid import cells
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study
from tests.support.kfp_executor import read_pipeline

REPOSITORY = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "cryobench"]
BACKBONE = "timm:test_resnet.r160_in1k"
LAKES = {
    "images": "data/lakes/{split}/images/*.tif",
    "masks": "data/lakes/{split}/masks/{stem}.tif",
    "bands": ["B2", "B3", "B4", "B8", "B11", "B12"],
    "classes": {"land": 0, "lake": 1},
}


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def run_cli(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            return Outcome(stop.code, out.getvalue(), err.getvalue())
    raise AssertionError("main() returned without an exit status")


def write_timm_checkpoint(path, name=BACKBONE, seed=0):
    """Random weights in the layout of timm's published files."""
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(seed)
    state = timm.create_model(name.removeprefix("timm:")).state_dict()
    save_file({key: tensor.contiguous() for key, tensor in state.items()}, path)
    return path


def edit_raster(path, change):
    with rasterio.open(path) as file:
        values, profile, names = file.read(), file.profile, file.descriptions
    change(values)
    with rasterio.open(path, "w", **profile) as file:
        file.write(values)
        file.descriptions = names


def rewrite_record(path, fields):
    """As if cryobench had written these values, and so with their checksum."""
    fields = {key: value for key, value in fields.items() if key != "checksum"}
    digest = hashlib.sha256(json.dumps(fields, separators=(",", ":")).encode()).hexdigest()
    path.write_text(json.dumps(fields | {"checksum": digest[:16]}))


def flip_one_label(path):
    edit_raster(path, lambda mask: np.put(mask, 0, 1 - mask.flat[0]))


def without_timing(rows):
    """The one column that two runs of a study do not share."""
    return [{key: value for key, value in row.items() if key != "train_seconds"} for row in rows]


@cache
def _lakes():
    """The files of a tiny study's data, by name."""
    with tempfile.TemporaryDirectory() as scratch:
        write_lakes(Path(scratch), {"train": 8, "val": 2, "test": 3}, side=48)
        files = (path for path in Path(scratch).rglob("*") if path.is_file())
        return {path.relative_to(scratch): path.read_bytes() for path in files}


class TinyStudy:
    def __init__(self, folder):
        self.folder = folder
        self.params = folder / "params.yaml"
        self.store = folder / "runs"
        self.data = folder / "data" / "lakes"

    @classmethod
    def create(cls, folder):
        study = cls(folder)
        for name, content in _lakes().items():
            (study.data / name).parent.mkdir(parents=True, exist_ok=True)
            (study.data / name).write_bytes(content)
        settings = {
            "device": "cpu",
            "grid": {"datasets": ["lakes"], "encoders": ["unet"], "seeds": [0]},
            "train": {"epochs": 6, "batch_size": 4, "lr": 0.01, "eval_interval": 3, "crop": 32},
            "lr_search": {"rates": [0.01, 0.001]},
            "model": {"decoder_channels": 24, "unet_width": 8},
            "datasets": {"lakes": LAKES},
        }
        study.params.write_text(json.dumps(settings))
        return study

    def copied_to(self, folder):
        """With its store, and ingested again from the copies of its files."""
        study = TinyStudy(shutil.copytree(self.folder, folder))
        study.command("ingest")
        return study

    def change(self, **blocks):
        settings = json.loads(self.params.read_text())
        for name, value in blocks.items():
            settings[name] = settings.get(name, {}) | value if isinstance(value, dict) else value
        self.params.write_text(json.dumps(settings))

    def add_backbone(self, seed=0):
        checkpoint = write_timm_checkpoint(self.folder / "backbone.safetensors", seed=seed)
        fetched = run_cli(
            "weights", "fetch", BACKBONE, "--from", checkpoint, "--params", self.params
        )
        assert fetched.status == 0, fetched.err
        self.change(grid={"encoders": ["unet", BACKBONE]})

    def use_every_protocol(self):
        self.add_backbone()
        self.change(grid={"protocols": ["frozen", "few_shot", "finetune", "lr_search"]})

    def command(self, name, *arguments, status=0):
        outcome = run_cli(name, self.params, *arguments)
        assert outcome.status == status, outcome.err + outcome.out
        return outcome

    def run(self, *arguments, status=0):
        return self.command("run", *arguments, status=status)

    def compiled(self, *arguments):
        self.command("compile", "-o", self.folder / "pipeline.yaml", *arguments)
        return read_pipeline(self.folder / "pipeline.yaml")

    def plan(self, *arguments):
        return json.loads(self.command("plan", "--json", *arguments).out)

    def table(self, name="results.csv"):
        with (self.store / "report" / name).open(newline="", encoding="utf-8") as file:
            return without_timing(csv.DictReader(file))

    def results(self, *arguments):
        study = Study.from_file(self.params, arguments[1::2])
        ledger = Ledger(study)
        return [result_of(ledger, cell) for cell in cells(study)]

    def stored(self, kind):
        """Each finished training or evaluation, with the time at which it was written."""
        records = self.store.glob(f"{kind}s/*/{kind}.json")
        return {(path.parent.name, path.stat().st_mtime_ns) for path in records}

    def work_done_by(self, *arguments):
        """How many trainings and evaluations a run carries out."""
        before = self.stored("training"), self.stored("evaluation")
        self.run(*arguments)
        return len(self.stored("training") - before[0]), len(self.stored("evaluation") - before[1])
