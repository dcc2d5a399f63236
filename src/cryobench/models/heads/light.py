"""A narrow feature pyramid (Lin et al., 2017), for a small share of UPerNet's operations."""

from collections.abc import Sequence

from torch import Tensor, nn

from cryobench.models.heads.catalogue import Shapes
from cryobench.models.layers import ConvBnRelu, resize

# Maps of one size are made a pyramid by these factors, shallow to deep.
PLAIN_SCALES = (4, 2, 1)
# No level is made finer than this stride.
FINEST_STRIDE = 2


class LightHead(nn.Module):
    """From the deepest map to the finest: narrow it, add what came before, and convolve."""

    def __init__(self, shapes: Shapes, width: int, classes: int) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(ConvBnRelu(channels, width, 1) for channels in shapes.widths)
        self.smoothing = nn.ModuleList(ConvBnRelu(width, width, 3) for _ in shapes.widths)
        self.classifier = nn.Conv2d(width, classes, 1)
        most = max(shapes.image[1] // shapes.maps[0][1] // FINEST_STRIDE, 1)
        scales = PLAIN_SCALES if shapes.is_plain else ()
        self.scales = [min(scale, most) for scale in scales] + [1] * len(shapes.maps)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        above: list[Tensor] = []
        for level in reversed(range(len(maps))):
            size = [side * self.scales[level] for side in maps[level].shape[-2:]]
            total = resize(self.laterals[level](maps[level]), size)
            above = [self.smoothing[level](sum((resize(part, size) for part in above), total))]
        return self.classifier(above[0])
