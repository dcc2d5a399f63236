"""Any timm backbone, as four feature levels."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from cryobench.core.errors import WeightsError
from cryobench.models.encoders.declaration import EncoderConfig, usual_taps
from cryobench.models.encoders.families import resnet
from cryobench.models.encoders.registry import TIMM_PREFIX

LEVELS = 4
LONGEST_CAUSE = 300


class TimmBackbone(nn.Module):
    takes_any_layout = True

    def __init__(self, features: nn.Module) -> None:
        super().__init__()
        self.features = features
        self.channels_last = getattr(self.features, "output_fmt", None) == "NHWC"

    def forward(self, images: Tensor) -> list[Tensor]:
        return [m.movedim(-1, 1) if self.channels_last else m for m in self.features(images)]


def _features(model: str, **loading: Any) -> nn.Module:
    import timm

    return timm.create_model(model, features_only=True, out_indices=_levels(model), **loading)


@cache
def _levels(model: str) -> tuple[int, ...]:
    """The last four strides of a pyramid, or blocks at the paper's depths in a plain ViT."""
    import timm

    try:
        # Cached, so it must leave the random state alone or the first build would differ.
        with torch.random.fork_rng(devices=[]):
            stages = timm.create_model(model, features_only=True).feature_info.info
    except (RuntimeError, AttributeError, AssertionError) as error:
        raise WeightsError(f"timm cannot give feature maps for {model}: {error}") from error
    last_at_stride = {stage["reduction"]: index for index, stage in enumerate(stages)}
    if len(last_at_stride) > 1:
        return tuple(last_at_stride.values())[-LEVELS:]
    return usual_taps(len(stages))


def build(config: EncoderConfig) -> nn.Module:
    model = config.name.removeprefix(TIMM_PREFIX)
    depths = resnet.DEPTHS.get(model.partition(".")[0])
    return TimmBackbone(resnet.ResNet(depths) if depths else _features(model))


def convert(checkpoint: Any, config: EncoderConfig) -> dict[str, Tensor]:
    import timm

    model = config.name.removeprefix(TIMM_PREFIX)
    if not isinstance(checkpoint, dict) or not checkpoint:
        raise WeightsError("it holds no state dict")

    def loading() -> dict[str, Any]:
        overlay = {"state_dict": dict(checkpoint), "custom_load": False}
        return {"pretrained": True, "pretrained_cfg_overlay": overlay}

    try:
        # timm loads a feature extractor leniently, but the whole classifier strictly.
        timm.create_model(model, **loading())
    except (RuntimeError, KeyError, AttributeError) as error:
        raise WeightsError(" ".join(str(error).split())[:LONGEST_CAUSE]) from error
    return TimmBackbone(_features(model, **loading())).state_dict()
