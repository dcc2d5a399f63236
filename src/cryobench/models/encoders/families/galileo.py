"""Galileo for one date: a transformer over the patches of every band group that the data has."""

from collections.abc import Sequence
from typing import Any

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn import functional as F

from cryobench.models.encoders.catalogue import GALILEO_GROUPS
from cryobench.models.encoders.declaration import EncoderConfig
from cryobench.models.encoders.families.parts import (
    State,
    fused_attention,
    layer_norm,
    renamed,
    tapped,
    tensors_in,
    whole_patches,
    without,
)

# Width, blocks and heads.
SIZES = {"galileo_nano": (128, 4, 8), "galileo_tiny": (192, 12, 3), "galileo_base": (768, 12, 12)}
STORED_PATCH = 8
# Positions count in tens of metres.
METRES_A_UNIT = 10
TERRAIN = "SRTM"
# The tables are as large as in pre-training, which had more groups, and dates in series.
DATED_GROUPS, STATIC_GROUPS, DATES, MONTHS = 7, 3, 24, 12
OTHER_INPUTS = (
    r"(time_embed|static_embed|space_time_embed\.NDVI|space_embed\.(DW|WC))\.|s?t_channel_embed$"
)


class Galileo(nn.Module):
    resampling: Tensor

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        width, depth, heads = SIZES[config.name]
        self.taps, self.patch = config.taps, int(config.options["patch"])
        self.month, self.metres = int(config.options["month"]), config.options["resolution"]
        self.groups = {
            group: [config.bands.index(band) for band in bands]
            for group, bands in GALILEO_GROUPS.items()
            if bands[0] in config.bands
        }
        # Every group's, so that one set of weights serves any dataset.
        self.embed = nn.ModuleDict(
            {
                group: nn.Conv2d(len(bands), width, STORED_PATCH)
                for group, bands in GALILEO_GROUPS.items()
            }
        )
        quarter = width // 4
        self.s_t_channel_embed = nn.Parameter(0.02 * torch.randn(DATED_GROUPS, quarter))
        self.sp_channel_embed = nn.Parameter(0.02 * torch.randn(STATIC_GROUPS, quarter))
        # These two were fixed in pre-training, and stay so.
        self.register_buffer("pos_embed", torch.zeros(DATES, quarter))
        self.register_buffer("month_embed", torch.zeros(MONTHS, quarter))
        self.register_buffer("resampling", _kernel_resampling(self.patch), persistent=False)
        self.blocks = nn.ModuleList(
            Block(width, heads, qkv_bias=True, norm_layer=layer_norm(1e-5)) for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, images: Tensor) -> list[Tensor]:
        # Pre-training put two deviations either side of the mean at 0 and 1.
        scaled = whole_patches(images, self.patch) / 4 + 0.5
        grid = [side // self.patch for side in scaled.shape[-2:]]
        places = self._places(grid)
        tokens = [
            self._patches(group, scaled[:, bands]) + self._encoding(group, places)
            for group, bands in self.groups.items()
        ]
        return [
            self.norm(found).unflatten(1, (len(tokens), *grid)).mean(dim=1).movedim(-1, 1)
            for found in tapped(self.blocks, torch.cat(tokens, dim=1), self.taps)
        ]

    def _patches(self, group: str, bands: Tensor) -> Tensor:
        layer: Any = self.embed[group]
        kernel = (layer.weight.flatten(2) @ self.resampling.T).unflatten(2, (self.patch, -1))
        return F.conv2d(bands, kernel, layer.bias, stride=self.patch).flatten(2).mT

    def _encoding(self, group: str, places: Tensor) -> Tensor:
        """Four quarters of the width: the group, the date's place in a series, the month, and the
        place on the ground. Terrain has no date."""
        tables: Any = self
        if group == TERRAIN:
            which = F.pad(self.sp_channel_embed[0], (0, 2 * places.shape[1]))
        else:
            own = self.s_t_channel_embed[list(GALILEO_GROUPS).index(group)]
            which = torch.cat([own, tables.pos_embed[0], tables.month_embed[self.month]])
        return torch.cat([which.expand(len(places), -1), places], dim=1)

    def _places(self, grid: Sequence[int]) -> Tensor:
        device, quarter = self.resampling.device, self.s_t_channel_embed.shape[1]
        step = self.patch * self.metres / METRES_A_UNIT
        rows, cols = torch.meshgrid(
            [step * torch.arange(n, device=device) for n in grid], indexing="ij"
        )
        # Half the usual exponent, as in pre-training.
        frequencies = 10_000 ** -(torch.arange(quarter // 4, device=device) / quarter)
        angles = (axis.reshape(-1, 1) * frequencies for axis in (cols, rows))
        return torch.cat([wave for angle in angles for wave in (angle.sin(), angle.cos())], dim=1)


def _kernel_resampling(patch: int) -> Tensor:
    """The matrix that turns a stored kernel into the one that answers a shrunken patch most
    nearly as the stored one answers the whole."""
    units = torch.eye(STORED_PATCH**2).view(-1, 1, STORED_PATCH, STORED_PATCH)
    shrunken = F.interpolate(units, (patch, patch), mode="bicubic", antialias=True)
    return torch.linalg.pinv(shrunken.flatten(1))


def build(config: EncoderConfig) -> nn.Module:
    return Galileo(config)


def convert(checkpoint: Any, config: EncoderConfig) -> State:
    state = without(renamed(tensors_in(checkpoint), {r"\.backbone": ""}), OTHER_INPUTS)
    ours = {
        r"^space(_time)?_embed\.(\w+)\.proj": r"embed.\2",
        r"^month_embed\.weight": "month_embed",
    }
    return fused_attention(renamed(state, ours))
