"""ResNet-18 and ResNet-34 (He et al., 2016), with the tensors and the first weights of timm's.

timm takes longer to import than they take to map a scene, and does not fold their batch norm.
"""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from cryobench.models.layers import Foldable, as_computed, with_batch_norm

DEPTHS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3)}
WIDTHS, IMAGENET_CLASSES = (64, 128, 256, 512), 1000


def _pair(
    inputs: int, outputs: int, kernel: int, stride: int = 1
) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return convolution, nn.BatchNorm2d(outputs)


class _Pairs(Foldable):
    def normed(self, features: Tensor, convolution: nn.Module, norm: nn.Module) -> Tensor:
        if not self.is_folded:
            return norm(convolution(features))

        def joined() -> partial[Tensor]:
            weight, bias = map(as_computed, with_batch_norm(convolution, norm))
            steps = {"stride": convolution.stride, "padding": convolution.padding}
            return partial(F.conv2d, weight=weight, bias=bias, **steps)

        return self.once(convolution, joined)(features)


class Block(_Pairs):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        shortcut = nn.Sequential(*_pair(inputs, width, 1, 2)) if inputs != width else None
        self.conv1, self.bn1 = _pair(inputs, width, 3, 2 if shortcut else 1)
        self.conv2, self.bn2 = _pair(width, width, 3)
        self.downsample = shortcut
        nn.init.zeros_(self.bn2.weight)

    def forward(self, features: Tensor) -> Tensor:
        change = self.normed(features, self.conv1, self.bn1).relu_()
        change = self.normed(change, self.conv2, self.bn2)
        change += self.normed(features, *self.downsample) if self.downsample else features
        return change.relu_()


class ResNet(_Pairs):
    def __init__(self, depths: Sequence[int]) -> None:
        super().__init__()
        self.conv1, self.bn1 = _pair(3, WIDTHS[0], 7, 2)
        for number, (width, depth) in enumerate(zip(WIDTHS, depths, strict=True)):
            inputs = [WIDTHS[max(number - 1, 0)], *[width] * (depth - 1)]
            blocks = nn.Sequential(*(Block(own, width) for own in inputs))
            self.add_module(f"layer{number + 1}", blocks)
        # timm builds a classifier and drops it, which moves the random numbers on.
        nn.Linear(WIDTHS[-1], IMAGENET_CLASSES)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [F.max_pool2d(self.normed(images, self.conv1, self.bn1).relu_(), 3, 2, 1)]
        for stage in list(self.children())[2:]:
            maps.append(stage(maps[-1]))
        return maps[1:]
