"""What `recipe: best` decides from the data and the hardware. docs/recipes.md gives the reasons.

Crops and batches enter the keys, and every machine that opens a store must find the same work in
it. So the class is found once, where the first training runs, and is kept in the store.

A rule that looks at labels is shown only those of the tiles that are trained on.
"""

import math
import os
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np
from pydantic import BaseModel

from cryobench.config import Settings
from cryobench.config.cluster import NEEDS_GPU
from cryobench.config.protocols import Trained
from cryobench.config.recipes import SET_BY_USER, Decision
from cryobench.config.schema import HardwareName
from cryobench.config.training import SMALLEST_CROP
from cryobench.core.bands import FLIPS_FALSIFY, SENSED, band_kind, may_flip, may_scale
from cryobench.core.progress import count
from cryobench.datasets.manifest import ENOUGH_TO_CHOOSE, Manifest, Tile
from cryobench.experiment.setups import Setup
from cryobench.storage import Record, Store

RECORD = "hardware.json"
LARGE_GPU_BYTES = 12e9

Block = TypeVar("Block", bound=BaseModel)

# How often each labelled pixel is trained on, if the hardware affords it.
PASSES = 40
VALIDATIONS = 8
GAIN, OFFSET = 0.2, 0.3
SCALE, SCALE_IF_THIN = 0.5, 0.2
THIN_PIXELS = 8
RARE_SHARE, RARE_CROPS = 0.05, 0.3
# Of the head's rate.
ADAPTER_RATE, BATCH_NORM_RATE, GENTLE_RATE = 0.1, 0.33, 0.01


class Budget(NamedTuple):
    """What a class of hardware affords a training."""

    title: str
    crop: int
    batch_size: int
    unet_width: int
    fewest_steps: int
    most_steps: int


BUDGETS: dict[HardwareName, Budget] = {
    "cpu": Budget("a CPU", 128, 4, 8, 400, 2000),
    "small_gpu": Budget("a small GPU", 256, 4, 16, 1000, 10_000),
    "gpu": Budget("a GPU", 256, 8, 32, 1000, 20_000),
}


class HardwareRecord(Record):
    hardware: HardwareName


class Hardware(NamedTuple):
    """`origin` says in words how the class is known."""

    name: HardwareName
    origin: str

    @property
    def budget(self) -> Budget:
        return BUDGETS[self.name]


def hardware_of(settings: Settings, store: Store) -> Hardware:
    if settings.hardware != "auto":
        return Hardware(settings.hardware, SET_BY_USER)
    if record := store.read(RECORD, HardwareRecord):
        return Hardware(record.hardware, "this store's first training ran on that")
    return Hardware(_detected(settings.device), "found on this machine")


def remember_hardware(settings: Settings, store: Store, found: Hardware) -> None:
    if settings.hardware == "auto" and store.size(RECORD) is None:
        store.write(RECORD, HardwareRecord(hardware=found.name))


def _detected(device: str) -> HardwareName:
    if device == "cpu":
        return "cpu"
    # Pods start together, on GPUs of any size, and must all agree.
    if os.environ.get(NEEDS_GPU):
        return "gpu"
    import torch

    if device != "mps" and torch.cuda.is_available():
        index = min(int(device.partition(":")[2] or 0), torch.cuda.device_count() - 1)
        is_large = torch.cuda.get_device_properties(index).total_memory >= LARGE_GPU_BYTES
        return "gpu" if is_large else "small_gpu"
    if device == "auto" and not torch.backends.mps.is_available():
        return "cpu"
    # A laptop may plan, before anything is trained, for a GPU that it does not have.
    return "gpu" if device.startswith("cuda") else "small_gpu"


def from_data(
    settings: Settings, budget: Budget, manifest: Manifest, tiles: Sequence[Tile]
) -> list[Decision]:
    """For a training on `tiles`. What the user has set stands, and later rules build on it."""
    crop = _crop(budget, manifest.tile_shape).unless_given(settings)
    batch = Decision("train.batch_size", budget.batch_size, f"it suits {budget.title}")
    batch = batch.unless_given(settings)
    per_epoch = max(1, len(tiles) // batch.value)
    pixels = batch.value * math.prod(min(crop.value or n, n) for n in manifest.tile_shape)
    length = _length(settings, budget, tiles, pixels)
    is_in_steps = length.setting == "train.steps"
    epochs = math.ceil(length.value / per_epoch) if is_in_steps else length.value
    rest = (
        Decision("model.unet_width", budget.unet_width, f"it suits {budget.title}"),
        _validations(manifest, epochs),
        *_variations(manifest.meanings),
        _scale(manifest, tiles),
        _rare_crops(manifest.classes, tiles),
    )
    return [crop, batch, length, *(decision.unless_given(settings) for decision in rest)]


def for_encoder(settings: Settings, setup: Setup, trained: Trained) -> Decision:
    """For a pretrained encoder that is not frozen."""
    if trained == "adapters":
        factor, reason = ADAPTER_RATE, "adapters change a pretrained network, and a head is new"
    elif setup.anatomy.has_batch_norm and not setup.anatomy.has_attention:
        factor, reason = BATCH_NORM_RATE, "convolutions with batch norm bear a high rate"
    else:
        factor, reason = GENTLE_RATE, "at a high rate it would forget its pre-training"
    return Decision("train.encoder_lr_factor", factor, reason).unless_given(settings)


def applied(settings: Settings, decisions: Sequence[Decision]) -> Settings:
    return reduce(lambda so_far, d: _with(so_far, d.setting, d.value), decisions, settings)


def _with(block: Block, setting: str, value: Any) -> Block:
    key, _, rest = setting.partition(".")
    return block.model_copy(
        update={key: _with(getattr(block, key), rest, value) if rest else value}
    )


def _crop(budget: Budget, tile: tuple[int, int]) -> Decision:
    """Square, so that it can be turned."""
    if min(tile) >= budget.crop:
        return Decision("train.crop", budget.crop, f"it suits {budget.title}")
    reason = f"a typical tile is only {tile[0]} x {tile[1]} px"
    return Decision("train.crop", max(min(tile), SMALLEST_CROP), reason)


def _length(settings: Settings, budget: Budget, tiles: Sequence[Tile], a_step: int) -> Decision:
    train = settings.train
    if train.steps is None and {"epochs", "steps"} & train.model_fields_set:
        return Decision("train.epochs", train.epochs, SET_BY_USER)
    labelled = sum(sum(tile.class_pixels) for tile in tiles)
    # In hundreds, so that a small edit of the labels leaves it as it is.
    wanted = 100 * round(PASSES * labelled / a_step / 100)
    steps = min(max(wanted, budget.fewest_steps), budget.most_steps)
    reason = f"{steps * a_step / labelled:.3g} passes over {labelled:,} labelled pixels"
    if steps != wanted:
        reason += f", and the {'fewest' if steps > wanted else 'most'} for {budget.title}"
    return Decision("train.steps", steps, reason).unless_given(settings)


def _validations(manifest: Manifest, epochs: int) -> Decision:
    groups = len({tile.group for tile in manifest.split("val")})
    found = count(groups, "independent place")
    if groups < ENOUGH_TO_CHOOSE:
        reason = f"validation has {found}, too few to choose an epoch by, so the last is kept"
        return Decision("train.eval_interval", epochs, reason)
    reason = f"validation has {found}, so it chooses among about {VALIDATIONS} epochs"
    return Decision("train.eval_interval", math.ceil(epochs / VALIDATIONS), reason)


def _variations(bands: Sequence[str]) -> Iterator[Decision]:
    flips = may_flip(bands)
    yield Decision(
        "train.augment.flips", flips, "no band holds a direction" if flips else FLIPS_FALSIFY
    )
    steady = "the map then hardly depends on which way is up"
    yield Decision("inference.flips", flips, steady if flips else FLIPS_FALSIFY)
    sensed = ", ".join(band for band in bands if band_kind(band) in SENSED)
    reason = f"{sensed} may be brighter or darker on another day"
    if not sensed:
        reason = "no band's name says that it is optical, thermal or radar"
    for setting, most in ("train.augment.gain", GAIN), ("train.augment.offset", OFFSET):
        yield Decision(setting, most if sensed else 0, reason)


def _scale(manifest: Manifest, tiles: Sequence[Tile]) -> Decision:
    if not may_scale(manifest.meanings):
        return Decision("train.augment.scale", 0, "a zoom would falsify the terrain")
    widths = _widths(manifest.classes, tiles)
    if not widths:
        return Decision("train.augment.scale", SCALE_IF_THIN, "no outline gives objects a size")
    name = min(widths, key=widths.__getitem__)
    found = f"the narrowest class, {name}, is about {widths[name]:.0f} px wide"
    if widths[name] < THIN_PIXELS:
        return Decision("train.augment.scale", SCALE_IF_THIN, f"{found}: more would blur it")
    return Decision("train.augment.scale", SCALE, found)


def _widths(classes: Sequence[str], tiles: Sequence[Tile]) -> dict[str, float]:
    """Twice the area over the outline, which is the width of a long strip."""
    measured = [(tile.class_pixels, tile.class_edges) for tile in tiles if tile.class_edges]
    pixels, edges = np.sum(measured, axis=0) if measured else ((), ())
    return {name: 2 * a / e for name, a, e in zip(classes, pixels, edges, strict=False) if e}


def _rare_crops(classes: Sequence[str], tiles: Sequence[Tile]) -> Decision:
    pixels = np.sum([tile.class_pixels for tile in tiles], axis=0)
    shares = {name: n / pixels.sum() for name, n in zip(classes, pixels, strict=True) if n}
    name = min(shares, key=shares.__getitem__)
    found = f"the rarest class, {name}, has {100 * shares[name]:.2g} % of the pixels"
    if shares[name] < RARE_SHARE:
        return Decision("train.rare_crops", RARE_CROPS, f"{found}, so many crops would miss it")
    return Decision("train.rare_crops", 0, found)
