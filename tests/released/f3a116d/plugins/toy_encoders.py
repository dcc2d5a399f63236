"""Plug-ins small enough to keep trained. Their source is in their keys: never edit this file."""

from torch import nn

from cryobench import Encoder, Weights


class Stack(nn.Module):
    def __init__(self, bands, width, strides):
        super().__init__()
        inputs = [bands, *[width] * len(strides)]
        self.layers = nn.ModuleList(
            nn.Conv2d(n, width, stride, stride) for n, stride in zip(inputs, strides, strict=False)
        )

    def forward(self, images):
        maps = [images]
        for layer in self.layers:
            maps.append(layer(maps[-1]).tanh())
        return maps[1:]


PATCHES = Encoder(
    name="patches",
    build=lambda config: Stack(3, int(config.options["width"]), (4, 1, 1, 1)),
    bands=("B4", "B3", "B2"),
    input_size=32,
    options={"width": 4},
    weights=Weights("patches.safetensors", page="nowhere"),
)
HALVES = Encoder(
    name="halves",
    build=lambda config: Stack(len(config.bands), config.width, (2, 2, 2)),
    fixed_size=False,
    decoder="unet",
)
