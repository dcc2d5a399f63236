"""Parts for models whose output can be worked out by hand."""

import torch
from torch import nn

from cryobench.core.bands import match_bands
from cryobench.datasets.statistics import Normalisation
from cryobench.inference.devices import Arithmetic
from cryobench.inference.inputs import Inputs
from cryobench.inference.windows import Predictor
from cryobench.models.segmenter import Segmenter

CPU = Arithmetic(torch.device("cpu"))


class OneMap(nn.Module):
    def forward(self, images):
        return [images]


class FirstMap(nn.Module):
    def forward(self, maps):
        return maps[0]


def unchanged(bands, window):
    identity = Normalisation(mean=[0] * bands, std=[1] * bands)
    return Inputs(match_bands(None, [f"x{i}" for i in range(bands)]), identity, window)


def predictor_of(head, inputs, batch_size):
    """`head` turns a batch of windows into their logits."""
    model = Segmenter(OneMap(), nn.Sequential(FirstMap(), head), trained="head")
    return Predictor(model, inputs, batch_size, CPU)
