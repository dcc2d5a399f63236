"""Each way of breaking the contract must be caught, and by the check that is meant for it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from cryobench import Encoder
from cryobench.models.encoders.catalogue import BUILT_IN
from cryobench.models.encoders.contract import check_contract
from tests.support.stand_ins import write_stand_in


class Toy(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.patches, self.last, self.fault = nn.Conv2d(3, 24, 8, 8), nn.Conv2d(24, 24, 1), fault

    def forward(self, images):
        return self.fault(self.patches(images), self.last)


def toy(fault):
    return Encoder("toy", lambda config: Toy(fault), bands=("B4", "B3", "B2"), input_size=64)


@pytest.mark.parametrize(
    ("fault", "failing"),
    [
        (lambda m, last: [m, last(m)], []),
        (lambda m, last: m, ["shapes and strides"]),
        (lambda m, last: [m.flatten(2)], ["shapes and strides"]),
        (lambda m, last: [m.movedim(1, -1)], ["shapes and strides"]),
        (lambda m, last: [F.avg_pool2d(m, 2), m], ["shapes and strides"]),
        (lambda m, last: [m, m.transpose(2, 3)], ["spatial layout"]),
        (lambda m, last: [m.flip(2)], ["spatial layout"]),
        (lambda m, last: [m.flip(2, 3).transpose(2, 3)], ["spatial layout"]),
        (lambda m, last: [m.movedim(1, -1).reshape(m.shape)], ["spatial layout"]),
        (lambda m, last: [F.dropout(m, 0.1)], ["determinism when frozen"]),
        (lambda m, last: [m - m.mean()], ["determinism when frozen"]),
        (lambda m, last: [m.detach()], ["gradients when fine-tuned"]),
        (lambda m, last: [last(m.detach())], ["gradients when fine-tuned"]),
    ],
)
def test_faults(fault, failing):
    torch.manual_seed(0)
    assert [c.name for c in check_contract(toy(fault), Toy(fault)) if not c.passed] == failing


def test_the_command_fails_for_a_transposing_encoder(cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(BUILT_IN, "toy", toy(lambda m, last: [m.transpose(2, 3)]))
    outcome = cli("check-encoder", "toy")
    assert outcome.status == 1
    assert "FAIL  spatial layout: changing the top right" in outcome.out
    assert "skip  complete loading" in outcome.out


def test_the_command_checks_the_variants_that_the_file_holds(cli, tmp_path, undrawn):
    file = write_stand_in("ssl4eo_mae_sar", tmp_path)
    outcome = cli("check-encoder", "s12_mae", "--weights", file)
    assert outcome.status == 0
    assert outcome.out.splitlines()[0] == "s12_mae (sar)"
    assert outcome.out.count("  ok  ") == 5
    assert "384x14x14 (stride 16)" in outcome.out
    assert cli("check-encoder", "s12_mae", "--weights", file, "--variant", "optical").status == 2
