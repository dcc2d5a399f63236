"""What a model is made of and what it costs, found without weights or data."""

from typing import NamedTuple

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from cryobench.models.adapters import attention_weights
from cryobench.models.encoders.declaration import Encoder
from cryobench.models.segmenter import Segmenter, build_encoder, build_head
from cryobench.models.spec import ModelSpec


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


class ModelSize(NamedTuple):
    """FLOP are for one window's forward pass as published, with a multiply-add as two.
    Adapters have `adapter_parameters` for each unit of their rank."""

    encoder_flop: int
    head_flop: int
    encoder_parameters: int
    head_parameters: int
    adapter_parameters: int


def model_size(encoder: Encoder, spec: ModelSpec) -> ModelSize | None:
    try:
        with torch.device("meta"):
            network = build_encoder(encoder, spec, None).eval()
            images = torch.zeros(1, len(spec.encoder.channels), *spec.window)
            with FlopCounterMode(display=False) as encoding:
                maps = [features.detach() for features in network(images)]
            head = build_head(images, maps, spec, as_published=True)
            with FlopCounterMode(display=False) as decoding:
                Segmenter(network, head, "all").eval().decode(maps, images)
    # Some models need real values even to be built.
    except Exception:
        return None
    return ModelSize(
        encoding.get_total_flops(),
        decoding.get_total_flops(),
        sum(parameter.numel() for parameter in network.parameters()),
        sum(parameter.numel() for parameter in head.parameters()),
        sum(sum(getattr(layer, name).shape) for layer, name in attention_weights(network)),
    )
