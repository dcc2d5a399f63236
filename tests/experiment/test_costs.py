import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from cryobench.models.segmenter import model_size
from cryobench.training import trainer
from tests.support.folders import jobs_of
from tests.support.trainings import train


def test_the_plan_foretells_operations_and_storage(study, monkeypatch):
    study.command("ingest")
    plan, counted, fit = study.plan(), FlopCounterMode(display=False), trainer.Trainer.fit
    assert plan["hours_left"] is None

    def counting(self, *arguments):
        with counted, torch.enable_grad():
            fit(self, *arguments)

    monkeypatch.setattr(trainer.Trainer, "fit", counting)
    train(study)
    assert plan["flop_left"] == pytest.approx(counted.get_total_flops(), rel=0.05)
    for key, pattern in [
        ("model_bytes_left", "trainings/*/*.safetensors"),
        ("patch_bytes", "patches/*/*.npy"),
    ]:
        assert plan[key] == pytest.approx(
            sum(p.stat().st_size for p in study.store.glob(pattern)), rel=0.03
        )


def test_hours_follow_from_a_measured_training(study):
    train(study)
    seconds = study.results()[0].chosen.record.history.seconds
    plan = study.plan("--set", "grid.seeds=[0, 1, 2]")
    assert (plan["timed_on"], plan["hours_left"]) == ("cpu", pytest.approx(2 * seconds / 3600))


def test_dofas_count_is_the_published_one(study):
    study.change(grid={"encoders": ["dofa"]}, model={"decoder_channels": 512})
    job = jobs_of(study)[1]["dofa"]
    size = model_size(job.encoder, job.spec.model)
    # The paper's 61.42 "GFLOPs" are multiply-adds.
    assert (size.encoder_flop + size.head_flop) / 2e9 == pytest.approx(61.42, rel=0.02)
    assert (size.encoder_parameters, size.head_parameters) == (111_312_128, 39_344_898)
