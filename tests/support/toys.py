"""Parts for models whose output can be worked out by hand."""

import torch
from torch import nn

from cryobench.core.bands import match_bands
from cryobench.inference.devices import Arithmetic
from cryobench.inference.records import Normalisation
from cryobench.inference.windows import Inputs, Predictor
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


# A user's own encoder, as a file: a transformer small enough to train in a second.
TRANSFORMER = """
from torch import nn


class Net(nn.Module):
    def __init__(self, bands, width):
        super().__init__()
        self.patches = nn.Conv2d(bands, width, 4, 4)
        self.block = nn.TransformerEncoderLayer(width, 2, 16, dropout=0.5, batch_first=True)

    def forward(self, images):
        patches = self.patches(images)
        return self.block(patches.flatten(2).mT).mT.reshape(patches.shape)


def build(config):
    return Net(len(config.bands), int(config.options.get("width", 8)))
"""
OWN = "python:net.py:build"


def add_transformer(study, **settings):
    """As the encoder `mine`, with weights of its own."""
    (study.folder / "net.py").write_text(TRANSFORMER)
    names = {}
    exec(TRANSFORMER, names)
    torch.manual_seed(0)
    state = names["Net"](6, 8).state_dict()
    torch.save(state, study.folder / "net.pt")
    block = {"base": OWN, "weights": "net.pt", "head": "light"} | settings
    study.change(grid={"encoders": ["mine"]}, encoders={"mine": block})
    return state
