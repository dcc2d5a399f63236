import torch
from torch import nn

from cryobench.inference.profile import peak_bytes


def test_peak_memory_by_hand():
    layers = nn.Sequential(*(nn.Conv2d(a, b, 1, bias=False) for a, b in [(1, 8), (8, 4), (4, 2)]))
    # The weights, the input, and the first two outputs, which are alive together.
    assert peak_bytes(layers, torch.zeros(1, 1, 10, 10)) == 4 * (48 + 100 + 800 + 400)
