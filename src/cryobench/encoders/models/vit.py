"""The ViT-B/16 baseline: random weights, a learned position table, all the dataset's bands."""

from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from cryobench.encoders.declaration import EncoderConfig


class ScratchViT(nn.Module):
    def __init__(self, bands: int, taps: tuple[int, ...]) -> None:
        super().__init__()
        self.taps = list(taps)
        self.vit = VisionTransformer(in_chans=bands, num_classes=0)

    def forward(self, images: Tensor) -> list[Tensor]:
        *maps, last = self.vit.forward_intermediates(
            images, indices=self.taps, norm=False, intermediates_only=True
        )
        return [*maps, self.vit.norm(last.movedim(1, -1)).movedim(-1, 1)]


def build(config: EncoderConfig) -> nn.Module:
    return ScratchViT(len(config.bands), config.taps)
