"""Parameter counts are the paper's, for two classes."""

import pytest
import torch
from torch.nn import functional as F

from cryobench.models.encoders.catalogue import VIT
from cryobench.models.encoders.families.unet import UNetEncoder
from cryobench.models.heads import Shapes
from cryobench.models.heads.unet import MirrorHead
from cryobench.models.heads.upernet import UPerNet, average_into_bins


def parameters(*modules):
    return sum(p.numel() for module in modules for p in module.parameters())


@pytest.mark.parametrize(
    ("bands", "classes", "expected"),
    [(3, 2, 14_788_994), (10, 2, 14_788_994 + 7 * 576), (3, 6, 14_788_994 + 4 * 65)],
)
def test_unet_parameters(bands, classes, expected):
    with torch.device("meta"):
        decoder = MirrorHead(Shapes((), [[n] for n in (64, 128, 256, 512, 512)]), 64, classes)
        assert parameters(UNetEncoder(bands, 64), decoder) == expected


@pytest.mark.parametrize(
    ("widths", "plain", "expected"),
    [
        ([384] * 4, True, 30_888_834),
        ([768] * 4, True, 39_344_898),
        ([1024] * 4, True, 46_948_354),
        ([3072] * 4, True, 164_399_106),
        ([128, 256, 512, 1024], False, 33_246_210),
        ([256, 512, 1024, 1024], False, 33_704_962),
        ([768], True, 21_640_194),
    ],
)
def test_upernet_parameters(widths, plain, expected):
    with torch.device("meta"):
        assert parameters(UPerNet(widths, 2, 512, plain)) == expected


def test_vit_has_the_papers_size_a_live_position_table_and_a_final_norm_on_the_last_tap():
    vit = VIT.build(VIT.trial_config())
    assert parameters(vit) == 85_798_656
    assert vit.vit.pos_embed.requires_grad
    assert vit.vit.pos_embed.std() > 0.01

    images = torch.randn(1, 3, 224, 224)
    with torch.no_grad():
        maps = vit(images)
        tokens = vit.vit.forward_features(images)[0, 1:]
    assert [tuple(features.shape) for features in maps] == [(1, 768, 14, 14)] * 4
    torch.testing.assert_close(maps[-1][0, :, 2, 5], tokens[2 * 14 + 5])


@pytest.mark.parametrize("size", [(7, 7), (2, 5), (15, 14), (1, 1)])
@pytest.mark.parametrize("bins", [1, 2, 3, 6])
def test_pooling_equals_torchs(size, bins):
    features = torch.randn(2, 3, *size, dtype=torch.float64)
    expected = F.adaptive_avg_pool2d(features, bins)
    torch.testing.assert_close(average_into_bins(features, bins), expected)


def test_upernet_equals_the_published_order_of_layers():
    net = UPerNet([6] * 4, 3, 5, plain=True).double().eval()
    maps = [torch.randn(2, 6, 7, 9, dtype=torch.float64) for _ in range(4)]

    def up(features, like):
        return F.interpolate(features, like.shape[-2:], mode="bilinear", align_corners=False)

    a, b, c, d = net.neck[0](maps[0]), net.neck[1](maps[1]), maps[2], F.max_pool2d(maps[3], 2)
    pooling = net.pyramid_pooling
    pooled = [
        up(branch(F.adaptive_avg_pool2d(d, bins)), d)
        for bins, branch in zip((1, 2, 3, 6), pooling.branches, strict=True)
    ]
    p3 = pooling.bottleneck(torch.cat([d, *pooled], 1))
    p2 = net.laterals[2](c) + up(p3, c)
    p1 = net.laterals[1](b) + up(p2, b)
    p0 = net.laterals[0](a) + up(p1, a)
    levels = [net.smoothing[0](p0), net.smoothing[1](p1), net.smoothing[2](p2), p3]
    expected = net.classifier(net.fusion(torch.cat([up(level, a) for level in levels], 1)))

    assert expected.shape == (2, 3, 28, 36)
    torch.testing.assert_close(net(maps), expected)


def test_unet_keeps_an_odd_size():
    maps = UNetEncoder(2, 4)(torch.randn(2, 2, 37, 53))
    head = MirrorHead(Shapes((2, 37, 53), [m.shape[1:] for m in maps]), 4, 3)
    assert head(maps).shape == (2, 3, 37, 53)
