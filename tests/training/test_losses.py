from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from cryobench.core.labels import IGNORED
from cryobench.experiment.jobs import class_weights
from cryobench.inference.devices import Arithmetic
from cryobench.training.losses import Loss, dice_loss

CPU = Arithmetic(torch.device("cpu"), "fp32")


@pytest.fixture
def batch():
    rng = np.random.default_rng(0)
    labels = rng.choice([0, 1, 2, IGNORED], (2, 9, 9)).astype(np.uint8)
    return torch.tensor(rng.normal(size=(2, 3, 9, 9)), requires_grad=True), labels


def test_dice_by_hand():
    lake = torch.tensor([0.8, 0.4, 0.1, 0.99])
    logits = torch.stack([1 - lake, lake]).log().view(1, 2, 1, 4)
    truth = torch.tensor([[[1, 0, 0, IGNORED]]])
    expected = 1 - (2 * 0.8 / (1.3 + 1) + 2 * 1.5 / (1.7 + 2)) / 2
    assert dice_loss(logits, truth).item() == pytest.approx(expected)


def test_weighted_cross_entropy_is_torchs(batch):
    logits, labels = batch
    weights = torch.tensor([1, 5, 0.5], dtype=torch.float64)
    expected = F.cross_entropy(logits, torch.tensor(labels).long(), weights, ignore_index=IGNORED)
    assert Loss(CPU, 0, (1, 5, 0.5))(logits, labels).item() == pytest.approx(expected.item())


def test_ignored_pixels_get_no_gradient(batch):
    logits, labels = batch
    Loss(CPU, 1, (1, 5, 2))(logits, labels).backward()
    np.testing.assert_array_equal(logits.grad.abs().sum(dim=1) == 0, labels == IGNORED)


def test_a_batch_without_a_label_has_no_loss(batch):
    logits, labels = batch
    assert Loss(CPU, 1, (1, 5, 2))(logits, np.full_like(labels, IGNORED)).item() == 0


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ("none", ()),
        ("balanced", (1, 16, 1)),
        ("sqrt", (1, 4, 1)),
        ({"lake": 3}, (1, 3, 1)),
        ({"of another dataset": 3}, ()),
    ],
)
def test_class_weights(wanted, expected):
    tiles = [SimpleNamespace(class_pixels=pixels) for pixels in [(100, 0, 0), (60, 10, 0)]]
    assert class_weights(wanted, ["land", "lake", "absent"], tiles) == expected
