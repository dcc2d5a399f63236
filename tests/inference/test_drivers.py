"""A GPU that torch cannot use, as the driver's own program would report it."""

import os
from functools import cache

import pytest
import torch

from cryobench.config.cluster import NEEDS_GPU
from cryobench.core.errors import SettingsError
from cryobench.inference import devices
from cryobench.inference.devices import choose_device
from tests.support.studies import run_cli


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(listing, cuda="13.0"):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setattr(torch.version, "cuda", cuda)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    # torch's own is cached, and its compiler looks inside that when it is first imported.
    monkeypatch.setattr(torch.backends.mps, "is_available", cache(lambda: False))
    monkeypatch.chdir(tmp_path)
    devices._warn_once.cache_clear()
    return install


@pytest.mark.parametrize(
    ("listing", "cuda", "cause"),
    [
        ("Tesla T4, 535.104.05", "13.0", "driver 535.104.05, and this torch is built for CUDA 13"),
        ("Tesla T4, 535.104.05", "12.6", "LD_LIBRARY_PATH"),
        ("Tesla T4, 580.65.06", None, "built without CUDA"),
    ],
)
def test_auto_warns_and_doctor_fails_with_the_cause(install, caplog, listing, cuda, cause):
    install(listing, cuda)
    assert choose_device("auto").type == "cpu"
    assert cause in caplog.text
    with pytest.raises(SettingsError, match=cause):
        choose_device("cuda")
    outcome = run_cli("doctor")
    assert outcome.status == 1
    assert cause in outcome.out.partition("failed   GPU")[2]


def test_a_gpu_that_is_too_old_for_this_torch(install, monkeypatch):
    facts = {
        "is_available": True,
        "device_count": 1,
        "get_arch_list": ["sm_75", "sm_80", "sm_120", "compute_120"],
        "get_device_capability": (7, 0),
        "get_device_name": "Tesla V100",
    }
    for name, value in facts.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setenv(NEEDS_GPU, "1")
    with pytest.raises(SettingsError, match=r"V100 has compute capability 7\.0.*needs 7\.5"):
        choose_device("auto")


def test_a_gpu_that_is_hidden_on_purpose_draws_no_warning(install, caplog, monkeypatch):
    install("Tesla T4, 535.104.05")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    outcome = run_cli("doctor")
    assert (outcome.status, outcome.err) == (0, "")
    assert "ok       training step" in outcome.out
