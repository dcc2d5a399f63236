"""Let an encoder that was made for red, green and blue take any bands."""

from collections.abc import Sequence

import torch
from torch import nn

from cryobench.core.bands import RGB, canonical
from cryobench.core.errors import CryobenchError


@torch.no_grad()
def widen(encoder: nn.Module, bands: Sequence[str]) -> None:
    """Give the first layer an input for each band.

    Red, green and blue keep their own kernels, and any other band gets the mean of the three.
    Zeros would hide it from a frozen encoder. All are scaled by 3 / bands, so that the layer's
    output stays as large as it was in pre-training.
    """
    found = [m for m in encoder.modules() if isinstance(m, nn.Conv2d) and m.in_channels == len(RGB)]
    if len(found) != 1 or found[0].groups != 1:
        raise CryobenchError(
            f"`bands: all` widens the one convolution that takes 3 channels, and this encoder has "
            f"{len(found)}. Set `bands: own` in its block under `encoders`"
        )
    [layer] = found
    colours = dict(zip(RGB, layer.weight.unbind(1), strict=True))
    kernels = [colours.get(canonical(band), layer.weight.mean(dim=1)) for band in bands]
    layer.weight = nn.Parameter(torch.stack(kernels, dim=1) * (len(RGB) / len(bands)))
    layer.in_channels = len(bands)
    # transformers' embeddings check their input against this.
    for module in encoder.modules():
        if layer in module.modules() and hasattr(module, "num_channels"):
            vars(module)["num_channels"] = len(bands)
