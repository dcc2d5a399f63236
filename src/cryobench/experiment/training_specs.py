"""From the `train:` block to the parts of a spec, for one dataset's bands, classes and tiles."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from cryobench.config.training import WEIGHTINGS, AugmentSettings, TrainSettings
from cryobench.core.band_kinds import SENSED, band_kind, may_flip, may_scale
from cryobench.datasets.manifest import Tile
from cryobench.training.spec import AugmentSpec, OptimisationSpec, TrainingSpec


def augment_spec(wanted: AugmentSettings, bands: Sequence[str]) -> AugmentSpec:
    """What would change none of these bands is left at its default, and so stays out of the key."""
    kinds = list(map(band_kind, bands))
    sensed = {kind: tuple(i for i, own in enumerate(kinds) if own == kind) for kind in SENSED}
    sensors = tuple(filter(None, sensed.values())) if wanted.gain or wanted.offset else ()
    radar = sensed["radar"] if wanted.speckle else ()
    return AugmentSpec(
        flips=wanted.flips and may_flip(bands),
        scale=wanted.scale if may_scale(bands) else 0,
        gain=wanted.gain if sensors else 0,
        offset=wanted.offset if sensors else 0,
        speckle=wanted.speckle if radar else 0,
        sensors=sensors,
        radar=radar,
    )


def class_weights(
    wanted: str | Mapping[str, float], classes: Sequence[str], tiles: Sequence[Tile]
) -> tuple[float, ...]:
    """Empty if all classes weigh the same. Shares are those of the tiles that are trained on."""
    if wanted == "none":
        return ()
    if isinstance(wanted, str):
        pixels = np.sum([tile.class_pixels for tile in tiles], axis=0)
        found = np.where(pixels, pixels, pixels.max()) / pixels.max()
        # Rounded, as they enter the key.
        weights = [float(f"{share ** -WEIGHTINGS[wanted]:.4g}") for share in found]
    else:
        weights = [wanted.get(name, 1.0) for name in classes]
    return tuple(weights) if len(set(weights)) > 1 else ()


def optimisation_spec(
    train: TrainSettings, seed: int, lr: float, weights: tuple[float, ...], has_own_rate: bool
) -> OptimisationSpec:
    """`has_own_rate` says that the encoder is pretrained, and is trained further."""
    same = OptimisationSpec.model_fields.keys() - {"lr", "steps", "class_weights"}
    fields = train.model_dump(include=same if has_own_rate else same - {"encoder_lr_factor"})
    return OptimisationSpec(seed=seed, lr=lr, class_weights=weights, **fields)


def with_equal_pixels(
    spec: TrainingSpec, tiles: int, crop: int, tile: tuple[int, int]
) -> TrainingSpec:
    """An epoch with as many labelled pixels as crops of side `crop` would give: the fewest steps
    that hold them, with labels on just enough of each window."""
    usual, own = spec.steps_per_epoch(tiles), spec.model.window
    wanted, seen = (math.prod(map(min, sides, tile)) for sides in ((crop, crop), own))
    steps = math.ceil(Fraction(usual * wanted, seen))
    share = usual * wanted / (steps * seen)
    epoch = {"epoch_steps": None if steps == usual else steps, "label_share": share}
    return spec.model_copy(update={"data": spec.data.model_copy(update=epoch)})


def with_steps(spec: TrainingSpec, tiles: int, steps: int) -> TrainingSpec:
    """As long as `steps` of an ordinary epoch: equal pixels may need more steps, or fewer.

    A whole number of epochs has the same key as if it had been given as `epochs`.
    """
    usual, own = max(1, tiles // spec.optimisation.batch_size), spec.steps_per_epoch(tiles)
    total = math.ceil(Fraction(steps * own, usual))
    length = {"epochs": math.ceil(total / own), "steps": total if total % own else None}
    return spec.model_copy(update={"optimisation": spec.optimisation.model_copy(update=length)})
