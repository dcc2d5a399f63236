import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from cryobench.evaluation import running
from cryobench.inference.records import Profile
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
    testing = study.plan()["flop_left"]
    assert plan["flop_left"] - testing == pytest.approx(counted.get_total_flops(), rel=0.05)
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
    test = study.plan()["flop_left"]
    training = (plan["flop_left"] - 3 * test) / 2
    hours = pytest.approx((2 + 3 * test / training) * seconds / 3600)
    assert (plan["timed_on"], plan["hours_left"]) == ("cpu", hours)


@pytest.mark.parametrize("inference", [{}, {"flips": True, "overlap": 0.5}])
def test_the_plan_counts_the_test_until_it_is_done(study, monkeypatch, inference):
    study.change(inference=inference, grid={"protocols": ["lr_search"]}, train={"epochs": 1})
    train(study)
    left, counted = study.plan()["flop_left"], FlopCounterMode(display=False)
    monkeypatch.setattr(
        running, "profile_model", lambda *_: Profile(multiply_adds=1, seconds=1, peak_bytes=1)
    )
    with counted:
        study.command("evaluate")
    assert left == pytest.approx(counted.get_total_flops(), rel=0.05)
    assert study.plan()["flop_left"] == 0


def test_dofas_count_is_the_published_one(study):
    study.change(grid={"encoders": ["dofa"]}, model={"decoder_channels": 512})
    job = jobs_of(study)[1]["dofa"]
    size = model_size(job.encoder, job.spec.model)
    # The paper's 61.42 "GFLOPs" are multiply-adds.
    assert (size.encoder_flop + size.head_flop) / 2e9 == pytest.approx(61.42, rel=0.02)
    assert (size.encoder_parameters, size.head_parameters) == (111_312_128, 39_344_898)
