"""The ViT-B/16 baseline: random weights, a learned position table, all the dataset's bands."""

from torch import nn

from cryobench.models.encoders.declaration import EncoderConfig
from cryobench.models.encoders.families._transformer import TappedViT, plain_vit


def build(config: EncoderConfig) -> nn.Module:
    return TappedViT(plain_vit(len(config.bands), 768, 12, 12), config.taps, norm_last=True)
