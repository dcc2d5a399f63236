"""An encoder and its decoder as one model."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Self

import torch
from torch import Tensor, nn

from cryobench.core.errors import CryobenchError, WeightsError
from cryobench.core.hashing import content_key
from cryobench.models.encoders.checkpoints import load_strictly
from cryobench.models.encoders.contract import shape_problem
from cryobench.models.encoders.declaration import Encoder
from cryobench.models.heads.mirror import UNetDecoder
from cryobench.models.heads.reordered import ReorderedUPerNet
from cryobench.models.heads.upernet import UPerNet
from cryobench.models.layers import folded, resize
from cryobench.training.records import TrainingSpec


class Segmenter(nn.Module):
    """A frozen encoder stays in eval mode, so its batch norm and dropout are frozen too."""

    def __init__(
        self, encoder: nn.Module, decoder: nn.Module, frozen: bool, borrowed: bool = False
    ) -> None:
        super().__init__()
        self.borrowed = borrowed
        self.encoder, self.decoder, self.frozen = encoder, decoder, frozen
        if frozen:
            encoder.requires_grad_(False)
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.frozen:
            self.encoder.eval()
        return self

    def forward(self, images: Tensor) -> Tensor:
        return self.decode(self.encoder(images), images.shape[-2:])

    def decode(self, maps: Sequence[Tensor], size: Sequence[int]) -> Tensor:
        """Logits in at least fp32, so that bf16 rounds neither the loss nor the sum of windows."""
        logits = self.decoder(maps)
        return resize(
            logits.to(torch.promote_types(logits.dtype, torch.float32)).contiguous(), size
        )

    def inference(self) -> AbstractContextManager[None]:
        """Eval mode, and within the block batch norm folded: no weight may change."""
        self.eval()
        return folded(self)

    @property
    def learned(self) -> nn.Module:
        """What a checkpoint holds: all but an encoder that is in the store already."""
        return self.decoder if self.borrowed else self


def build_model(
    encoder: Encoder, spec: TrainingSpec, pretrained: Mapping[str, Tensor] | None
) -> Segmenter:
    """Also seeds torch, so that the initial weights and what follows depend only on `spec`."""
    _seed(spec.seed, "encoder")
    backbone = encoder.build(spec.encoder_config)
    if pretrained is not None:
        try:
            load_strictly(backbone, pretrained)
        except WeightsError as error:
            raise WeightsError(
                f"the stored weights no longer fit {encoder.title}: {error}. "
                f"Run `cryobench weights fetch {encoder.name}` again"
            ) from error
    with torch.no_grad():
        maps = backbone.eval()(torch.zeros(1, len(spec.channels), *spec.window))
    if problem := shape_problem(maps, 1, spec.window, spec.decoder):
        raise CryobenchError(f"{encoder.title} {problem}")

    # Its own stream, so that how an encoder is built cannot move the decoder's initial weights.
    _seed(spec.seed, "decoder")
    return Segmenter(backbone, build_decoder(maps, spec), spec.frozen, spec.borrows_encoder)


def build_decoder(
    maps: Sequence[Tensor], spec: TrainingSpec, upernet: type[UPerNet] = ReorderedUPerNet
) -> nn.Module:
    widths = [features.shape[1] for features in maps]
    if spec.decoder == "unet":
        return UNetDecoder(widths, spec.classes)
    plain = len({features.shape[-2:] for features in maps}) == 1
    return upernet(widths, spec.classes, spec.width, plain)


def _seed(seed: int, purpose: str) -> None:
    torch.manual_seed(int(content_key(seed, purpose)[:8], 16))
