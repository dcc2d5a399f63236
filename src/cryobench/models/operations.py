"""Count a model's operations and parameters, without weights or arithmetic."""

from typing import NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from cryobench.models.encoders.declaration import Encoder
from cryobench.models.heads.upernet import UPerNet
from cryobench.models.segmenter import build_decoder
from cryobench.training.records import TrainingSpec


class ModelSize(NamedTuple):
    """FLOP are for one window's forward pass as published, with a multiply-add as two."""

    encoder_flop: int
    decoder_flop: int
    encoder_parameters: int
    decoder_parameters: int


def model_size(encoder: Encoder, spec: TrainingSpec) -> ModelSize | None:
    try:
        return _count(encoder, spec)
    # Some models need real values even to be built.
    except Exception:
        return None


def _count(encoder: Encoder, spec: TrainingSpec) -> ModelSize:
    with torch.device("meta"):
        backbone = encoder.build(spec.encoder_config).eval()
        with FlopCounterMode(display=False) as encoding:
            maps = backbone(torch.zeros(1, len(spec.channels), *spec.window))
        decoder = build_decoder(maps, spec, UPerNet).eval()
        with FlopCounterMode(display=False) as decoding:
            decoder([features.detach() for features in maps])
    parameters = (sum(p.numel() for p in part.parameters()) for part in (backbone, decoder))
    return ModelSize(encoding.get_total_flops(), decoding.get_total_flops(), *parameters)
