import pytest
import torch
from torch import nn

from cryobench.inference.profile import peak_bytes
from cryobench.models.operations import model_size
from tests.support.folders import jobs_of


def test_peak_memory_by_hand():
    layers = nn.Sequential(*(nn.Conv2d(a, b, 1, bias=False) for a, b in [(1, 8), (8, 4), (4, 2)]))
    # The weights, the input, and the first two outputs, which are alive together.
    assert peak_bytes(layers, torch.zeros(1, 1, 10, 10)) == 4 * (48 + 100 + 800 + 400)


def test_dofas_multiply_adds_are_the_papers(study):
    study.change(grid={"encoders": ["dofa"]}, model={"decoder_channels": 512})
    job = jobs_of(study)[1]["dofa"]
    size = model_size(job.encoder, job.spec)
    assert (size.encoder_flop + size.decoder_flop) / 2e9 == pytest.approx(61.42, rel=0.02)
