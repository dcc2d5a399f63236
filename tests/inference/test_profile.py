import torch
from torch import nn

from cryobench.inference.profile import peak_bytes


def test_peak_memory_by_hand():
    layers = nn.Sequential(*(nn.Conv2d(a, b, 1, bias=False) for a, b in [(1, 8), (8, 4), (4, 2)]))
    # The weights, the input, and the first two outputs, which are alive together.
    assert peak_bytes(layers, torch.zeros(1, 1, 10, 10)) == 4 * (48 + 100 + 800 + 400)


def test_torchs_own_transformer_layer_is_measured_in_bf16():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.autocast("cpu", torch.bfloat16):
        peak = peak_bytes(layer, torch.zeros(1, 4, 8))
    assert peak > sum(parameter.nbytes for parameter in layer.parameters())
    assert torch.backends.mha.get_fastpath_enabled()
