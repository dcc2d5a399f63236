"""What an encoder is made of. It is built to find out, if possible without any values."""

from typing import NamedTuple

import torch
from torch import nn

from cryobench.models.adapters import attention_weights
from cryobench.models.encoders.declaration import Encoder


class Anatomy(NamedTuple):
    has_attention: bool
    has_batch_norm: bool


def anatomy(encoder: Encoder) -> Anatomy:
    config = encoder.trial_config()
    try:
        with torch.device("meta"):
            network = encoder.build(config)
    # Some models need real values even to be built.
    except Exception:
        with torch.random.fork_rng(devices=[]):
            network = encoder.build(config)
    return Anatomy(
        has_attention=any(attention_weights(network)),
        has_batch_norm=any(isinstance(layer, nn.BatchNorm2d) for layer in network.modules()),
    )
