import pytest
import torch
from torch.nn import functional as F

from cryobench.models import winograd
from cryobench.models.heads.reordered import ReorderedUPerNet
from cryobench.models.heads.upernet import UPerNet
from cryobench.models.layers import folded

EXACT = {"atol": 1e-9, "rtol": 1e-9}
MAPS = {
    "plain": [(6, 4, 4)] * 4,
    "plain, odd": [(6, 7, 5)] * 4,
    "plain, one tap": [(6, 3, 5)],
    "plain, two taps": [(6, 3, 3)] * 2,
    "plain, three taps": [(6, 5, 3)] * 3,
    "pyramid": [(3, 16, 16), (4, 8, 8), (6, 4, 4), (9, 2, 2)],
    "pyramid, odd": [(3, 19, 13), (4, 10, 7), (6, 5, 4), (9, 3, 1)],
}


@pytest.fixture(params=["direct", "winograd"])
def pair(request, monkeypatch):
    if request.param == "winograd":
        monkeypatch.setattr(winograd, "pays", lambda *_: True)

    def make(name):
        torch.manual_seed(0)
        arguments = [width for width, *_ in MAPS[name]], 3, 5, name.startswith("plain")
        plain, fast = (kind(*arguments).double() for kind in (UPerNet, ReorderedUPerNet))
        for value in plain.state_dict().values():
            if value.ndim == 1:
                value.uniform_(0.3, 1)
        fast.load_state_dict(plain.state_dict())
        return plain, fast, [torch.randn(3, *shape, dtype=torch.float64) for shape in MAPS[name]]

    return make


@pytest.mark.parametrize("name", MAPS)
def test_outputs_gradients_and_running_statistics_are_the_plain_ones(pair, name):
    *decoders, maps = pair(name)
    found = []
    for decoder in decoders:
        torch.manual_seed(1)
        inputs = [features.clone().requires_grad_() for features in maps]
        logits = decoder(inputs)
        (logits * torch.arange(logits.numel()).view(logits.shape).sin()).sum().backward()
        gradients = {key: parameter.grad for key, parameter in decoder.named_parameters()}
        found.append((logits, [x.grad for x in inputs], gradients, decoder.state_dict()))
    torch.testing.assert_close(found[1], found[0], **EXACT)


@pytest.mark.parametrize("name", MAPS)
@torch.no_grad()
def test_folding_changes_nothing_and_ends_with_its_block(pair, name):
    plain, fast, maps = pair(name)
    for _ in range(2):
        with folded(fast.eval()):
            fast([features + 1 for features in maps])
            torch.testing.assert_close(fast(maps), plain.eval()(maps), **EXACT)
        for decoder in (plain, fast):
            decoder.fusion[0].weight.mul_(2)


def test_winograd_rounds_little_in_fp32_at_the_real_width(monkeypatch):
    monkeypatch.setattr(winograd, "PIXELS_AT_ONCE", 480)
    torch.manual_seed(0)
    images, weight, bias = torch.randn(3, 512, 14, 15), torch.randn(64, 512, 3, 3), torch.randn(64)
    found = winograd.convolve(images, weight, bias, winograd.spread_kernel(weight))
    exact = F.conv2d(images.double(), weight.double(), bias.double(), padding=1)
    assert (found - exact).abs().max() < 1e-5 * exact.abs().max()
