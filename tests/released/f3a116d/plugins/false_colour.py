"""A plug-in encoder: an ImageNet ResNet-18 that sees near infrared, red and green."""

from torch import Tensor, nn
from torchvision.models import resnet18
from torchvision.models.feature_extraction import create_feature_extractor

from cryobench import Encoder, EncoderConfig, Weights


class FalseColour(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.net = create_feature_extractor(resnet18(), ["layer1", "layer2", "layer3", "layer4"])

    def forward(self, images: Tensor) -> list[Tensor]:
        return list(self.net(images).values())


def convert(checkpoint: dict[str, Tensor], config: EncoderConfig) -> dict[str, Tensor]:
    return {f"net.{key}": value for key, value in checkpoint.items() if not key.startswith("fc.")}


ENCODER = Encoder(
    name="false_colour",
    summary="ResNet-18 on false colour",
    build=FalseColour,
    convert=convert,
    bands=("B8", "B4", "B3"),
    input_size=224,
    fixed_size=False,
    weights=Weights("model.safetensors", hub="timm/resnet18.a1_in1k"),
    licence="Apache-2.0",
    citation="He et al. 2015, arXiv:1512.03385",
)
