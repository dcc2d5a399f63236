"""The rules by which `recipe: best` decides settings. docs/best.md gives the reasons."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cryobench.config.heads import UPERNET
from cryobench.config.recipes import SET_BY_USER, Decision
from cryobench.config.schema import HardwareName
from cryobench.config.training import SMALLEST_CROP, AugmentSettings, AugmentSpec
from cryobench.core.bands import FLIPS_FALSIFY, SENSED, band_kind, may_flip, may_scale
from cryobench.core.labels import SPOT
from cryobench.datasets.declaration import Dataset
from cryobench.datasets.manifest import Manifest, Tile
from cryobench.experiment.decisions import Facts, Rule
from cryobench.models.encoders.catalogue import CONVNEXT, FOREST, LOGISTIC, THRESHOLD

# How often each labelled pixel is trained on, if the hardware affords it.
PASSES = 40
WINDOW = 512
GAIN, OFFSET, DROPOUT = 0.25, 0.3, 0.2
SCALE, SCALE_IF_THIN = 0.5, 0.2
THIN_PIXELS = 3
RARE_CROPS = 0.4
SPOTS_TO_FINETUNE = 3000
# Of the head's rate.
ADAPTER_RATE, BATCH_NORM_RATE, CONVOLUTION_RATE, ATTENTION_RATE = 0.1, 0.05, 0.025, 0.01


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


def shortlist(datasets: Sequence[Dataset]) -> Iterator[Decision]:
    """The encoders of a grid that names none. The first is the default."""
    network = "the most accurate in our trials; it takes any bands, suits a CPU, and is Apache-2.0"
    yield Decision("grid.encoders", CONVNEXT.name, network)
    forest = "it fits in seconds, and can win where a pixel's own values tell its class"
    yield Decision("grid.encoders", FOREST.name, forest)
    if any(len(dataset.classes) == 2 for dataset in datasets):
        threshold = "with two classes, one cut of a band or an index may be enough"
        yield Decision("grid.encoders", THRESHOLD.name, threshold)


def suited(manifest: Manifest) -> Iterator[Decision]:
    """The encoders for chosen labels, in place of the shortlist's."""
    if not manifest.has_chosen_labels:
        return
    spots = sum(tile.spots for tile in manifest.tiles if tile.found_in == "train")
    found = f"the labels touch {spots:,} squares of {SPOT} px"
    if spots >= SPOTS_TO_FINETUNE:
        yield Decision("grid.encoders", CONVNEXT.name, f"{found}, which is enough to fine-tune")
        yield Decision("grid.encoders", LOGISTIC.name, "it fits in seconds, and may still win")
    else:
        reason = f"{found}, and fine-tuning starts at {SPOTS_TO_FINETUNE:,}"
        yield Decision("grid.encoders", LOGISTIC.name, reason)


def _batches(facts: Facts) -> Iterator[Decision]:
    """The crops are square, so that they can be turned."""
    budget, tile = BUDGETS[facts.hardware], facts.manifest.tile_shape
    suits = f"it suits {budget.title}"
    if min(tile) >= budget.crop:
        yield Decision("train.crop", budget.crop, suits)
    else:
        reason = f"a typical tile is only {tile[0]} x {tile[1]} px"
        yield Decision("train.crop", max(min(tile), SMALLEST_CROP), reason)
    yield Decision("train.batch_size", budget.batch_size, suits)


def _length(facts: Facts) -> Iterator[Decision]:
    budget, train = BUDGETS[facts.hardware], facts.settings.train
    if train.steps is None and {"epochs", "steps"} & train.model_fields_set:
        yield Decision("train.epochs", train.epochs, SET_BY_USER)
        return
    crop, batch_size = facts.decided["train.crop"], facts.decided["train.batch_size"]
    a_step = batch_size * math.prod(min(crop or n, n) for n in facts.manifest.tile_shape)
    labelled = sum(sum(tile.class_pixels) for tile in facts.tiles)
    # In hundreds, so that a small edit of the labels leaves it as it is.
    wanted = 100 * round(PASSES * labelled / a_step / 100)
    steps = min(max(wanted, budget.fewest_steps), budget.most_steps)
    reason = f"{steps * a_step / labelled:.3g} passes over {labelled:,} labelled pixels"
    if steps != wanted:
        reason += f", and the {'fewest' if steps > wanted else 'most'} for {budget.title}"
    yield Decision("train.steps", steps, reason)


def _head(facts: Facts) -> Iterator[Decision]:
    budget = BUDGETS[facts.hardware]
    if not facts.setup.has_own_head:
        reason = "it keeps thin objects and sharp edges, for little arithmetic"
        yield Decision("model.head", facts.settings.recipe_in_force.head, reason)
    yield Decision("model.unet_width", budget.unet_width, f"it suits {budget.title}")


def _arithmetic(facts: Facts) -> Iterator[Decision]:
    yield Decision("train.precision", "auto", "bf16 where the device is fast at it, or else fp32")


def _validations(facts: Facts) -> Iterator[Decision]:
    if facts.settings.train.patience:
        yield Decision("train.eval_interval", facts.settings.train.eval_interval, "for patience")
    else:
        reason = "the last weights are settled, and a choice among earlier ones follows noise"
        yield Decision("train.eval_interval", 0, reason)


def _windows(facts: Facts) -> Iterator[Decision]:
    setup = facts.setup
    head = setup.head_under(facts.settings)
    if setup.encoder.fixed_size or setup.anatomy.has_attention or head is UPERNET:
        yield Decision("inference.overlap", 0.25, "a window knows least at its edges")
    else:
        yield Decision("model.window", WINDOW, "convolutions gain from seeing more than a crop")
        yield Decision("inference.overlap", 0.125, "it hides the seams between large windows")


def _variations(facts: Facts) -> Iterator[Decision]:
    bands = facts.manifest.meanings
    flips = may_flip(bands)
    yield Decision(
        "train.augment.flips", flips, "no band holds a direction" if flips else FLIPS_FALSIFY
    )
    sensed = ", ".join(band for band in bands if band_kind(band) in SENSED)
    reason = f"{sensed} may be brighter or darker on another day"
    if not sensed:
        reason = "no band's name says that it is optical, thermal or radar"
    for setting, most in ("train.augment.gain", GAIN), ("train.augment.offset", OFFSET):
        yield Decision(setting, most if sensed else 0, reason)


def _scale(facts: Facts) -> Iterator[Decision]:
    if not may_scale(facts.manifest.meanings):
        reason = "a zoom falsifies slopes a little, and helps all the same"
        yield Decision("train.augment.scale_terrain", True, reason)
    if widths := _widths(facts.manifest.classes, facts.tiles):
        name = min(widths, key=widths.__getitem__)
        scale, reason = SCALE, f"the narrowest class, {name}, is about {widths[name]:.0f} px wide"
        if widths[name] < THIN_PIXELS:
            scale, reason = SCALE_IF_THIN, f"{reason}: more would blur it"
    else:
        scale, reason = SCALE_IF_THIN, "no outline gives objects a size"
    yield Decision("train.augment.scale", scale, reason)


def _widths(classes: Sequence[str], tiles: Sequence[Tile]) -> dict[str, float]:
    """Twice the area over the outline, which is the width of a long strip."""
    measured = [(tile.class_pixels, tile.class_edges) for tile in tiles if tile.class_edges]
    pixels, edges = np.sum(measured, axis=0) if measured else ((), ())
    return {name: 2 * a / e for name, a, e in zip(classes, pixels, edges, strict=False) if e}


def _dropout(facts: Facts) -> Iterator[Decision]:
    bands = facts.manifest.meanings
    if extras := AugmentSpec.of(AugmentSettings(dropout=DROPOUT), bands).extras:
        names = ", ".join(bands[band] for kind in extras for band in kind)
        reason = f"the model should not lean on {names}, which may differ in another region"
        yield Decision("train.augment.dropout", DROPOUT, reason)


def _aim(facts: Facts) -> Iterator[Decision]:
    classes = facts.manifest.classes
    pixels = np.sum([tile.class_pixels for tile in facts.tiles], axis=0)
    shares = {name: n / pixels.sum() for name, n in zip(classes, pixels, strict=True) if n}
    name = min(shares, key=shares.__getitem__)
    found = f"the rarest class, {name}, has {100 * shares[name]:.2g} % of the pixels"
    yield Decision("train.rare_crops", RARE_CROPS, found)
    yield Decision("train.labelled_crops", True, "no crop is spent on padding or unlabelled ground")


def _encoder(facts: Facts) -> Iterator[Decision]:
    """For a pretrained one that is not frozen."""
    setup = facts.setup
    if facts.trained == "head" or not setup.encoder.weights:
        return
    if facts.trained == "adapters":
        reason = "adapters change a pretrained network, and a head is new"
        yield Decision("train.encoder_lr_factor", ADAPTER_RATE, reason)
        return
    anatomy = setup.anatomy
    factor = BATCH_NORM_RATE if anatomy.has_batch_norm else CONVOLUTION_RATE
    factor = ATTENTION_RATE if anatomy.has_attention else factor
    reason = "at a higher rate it would forget its pre-training"
    yield Decision("train.encoder_lr_factor", factor, reason)
    frozen = {}
    if anatomy.has_batch_norm:
        frozen["batch_norm"] = "a few crops would spoil batch norm's statistics"
    if anatomy.has_depthwise:
        frozen["depthwise"] = "learning depthwise kernels would take nearly half of a CPU's step"
    # A widened first layer has yet to learn what the further bands mean.
    if anatomy.has_first_stage and not setup.is_widened:
        frozen["first_stage"] = "the first stage serves as it is"
    if frozen:
        yield Decision("train.frozen_layers", tuple(frozen), ", and ".join(frozen.values()))


RULES: tuple[Rule, ...] = (
    *(_batches, _length, _head, _arithmetic, _validations, _windows),
    *(_variations, _scale, _dropout, _aim, _encoder),
)
