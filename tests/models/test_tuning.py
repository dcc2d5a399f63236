import pytest
import torch
from torch import nn

from cryobench.models import winograd
from cryobench.models.winograd import WinogradConvolutions
from tests.support.trainings import train


@pytest.fixture
def calls(monkeypatch):
    made, convolve = [], winograd.convolve
    monkeypatch.setattr(winograd, "convolve", lambda *a, **k: made.append(1) or convolve(*a, **k))
    for name in ("FEWEST_CHANNELS", "FEWEST_WITH_SLOW_BLAS", "FEWEST_PIXELS"):
        monkeypatch.setattr(winograd, name, 32)
    monkeypatch.setattr(winograd, "PIXELS_AT_ONCE", 500)
    return made


def results(layer, images):
    output = layer(images).relu_()
    weights = torch.linspace(-1, 1, output.numel(), dtype=output.dtype).view(output.shape)
    return output, *torch.autograd.grad((output * weights).sum(), [images, *layer.parameters()])


@pytest.mark.parametrize("shape", [(2, 53, 70), (1, 3, 600), (20, 7, 9)])
@pytest.mark.parametrize("bias", [True, False])
def test_outputs_and_gradients_are_torchs_own(calls, shape, bias):
    layer = nn.Conv2d(64, 72, 3, padding=1, bias=bias).double()
    images = torch.randn(shape[0], 64, *shape[1:], dtype=torch.float64, requires_grad=True)
    expected = results(layer, images)
    with WinogradConvolutions():
        found = results(layer, images)
    assert calls
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize(
    "other",
    [{"padding": 0}, {"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding_mode": "reflect"}],
)
def test_other_convolutions_are_left_alone(calls, other):
    layer, images = nn.Conv2d(128, 128, 3, **{"padding": 1} | other), torch.randn(1, 128, 32, 32)
    with WinogradConvolutions():
        found = layer(images)
    assert not calls
    assert torch.equal(found, layer(images))


def test_it_is_used_only_when_asked_for_and_is_in_no_key(study, calls):
    study.change(model={"unet_width": 32}, train={"epochs": 1})
    train(study)
    plain = study.results()[0].chosen
    assert not calls
    asked = "--set", "speed.winograd=true", "--set", "store=other"
    train(study, *asked)
    tuned = study.results(*asked)[0].chosen
    assert calls
    assert (tuned.key, tuned.record.winograd) == (plain.key, True)
    assert tuned.record.history.losses == pytest.approx(plain.record.history.losses, rel=0.01)
