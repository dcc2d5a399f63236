"""For tests that look only at trainings, and so need neither a test score nor a report."""

import shutil
import signal

import torch

from cryobench.config.schema import SpeedSettings
from cryobench.experiment.fitting import make_trainer
from cryobench.experiment.grid import cells, trainings
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study
from cryobench.training.trainer import Trainer
from tests.support.studies import BACKBONE, TinyStudy


def train(study, *arguments):
    """Run the first three stages. Returns how many trainings that took."""
    before = study.stored("training")
    for stage in ("ingest", "patch", "train"):
        study.command(stage, *arguments)
    return len(study.stored("training") - before)


def trainer_of(study):
    """For the study's first training, before any step."""
    for stage in ("ingest", "patch"):
        study.command(stage)
    ledger = Ledger(Study.from_file(study.params))
    job = ledger.job(trainings(ledger.study, cells(ledger.study))[0])
    return make_trainer(ledger.store, job, torch.device("cpu"), SpeedSettings())


def copy_of(study, folder):
    return TinyStudy(shutil.copytree(study.folder, folder / "copy"))


def before_and_after(folder, **train):
    """A study that fine-tunes with UPerNet, whose dropout needs the random state: as it is before
    its training, and after an unbroken run."""
    study = TinyStudy.create(folder / "study")
    study.add_backbone()
    study.change(grid={"encoders": [BACKBONE], "protocols": ["finetune"]}, train=train)
    study.command("ingest")
    study.command("patch")
    unbroken = copy_of(study, folder)
    unbroken.run()
    return study, unbroken


def interrupt(study, monkeypatch, step):
    """Run it, and press Ctrl-C after this step."""
    real = Trainer.step

    def stepping(self, batch):
        real(self, batch)
        if self.history.steps == step:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patched:
        patched.setattr(Trainer, "step", stepping)
        study.run(status=130)


def outcome(study):
    [result] = study.results()
    record = result.chosen.record
    return record.model_file, record.history.losses, record.history.validations, study.table()
