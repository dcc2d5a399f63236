"""Classes and band values that would make a score mean something else than it seems to."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from cryobench.core.bands import canonical
from cryobench.core.progress import count
from cryobench.datasets.audit.scenes import Item
from cryobench.datasets.declaration import Dataset, Split
from cryobench.datasets.manifest import Finding, Tile

RARE_SHARE = 0.001
MOST_LOST_SHARE = 0.05
# Units differ by 100 or more (per cent, 8 bits, x 10,000); snow and water differ by less.
OTHER_UNITS = 50
# What these can be, in any of their usual units.
POSSIBLE = {"SLOPE": (0, 1000), "NDWI": (-10_000, 10_000), "ELEVATION": (-12_000, 30_000)}
ABSENCE = {
    "train": "no model can learn it",
    "val": "models are chosen without it",
    "test": "it counts as 0 in the mean, unless the recipe leaves it out",
}


def unlabelled(items: Sequence[Item]) -> Iterator[Finding]:
    if empty := [str(item) for item in items if not item.tiles]:
        summary = f"left out {count(len(empty), 'image')} with no labelled pixel"
        yield Finding(kind="files", summary=summary, cases=empty)


def class_balance(
    classes: Sequence[str], tiles: Sequence[Tile], splits: Sequence[Split]
) -> Iterator[Finding]:
    for split in splits:
        pixels = np.sum([tile.class_pixels for tile in tiles if tile.split == split], axis=0)
        for name, number in zip(classes, pixels, strict=True):
            if number == 0:
                summary = f"class '{name}' is absent from {split}, so {ABSENCE[split]}"
                yield Finding(kind="absent class", summary=summary, taints_scores=split != "val")
            elif number < RARE_SHARE * pixels.sum():
                summary = f"class '{name}' is only {100 * number / pixels.sum():.2g} % of {split}"
                yield Finding(kind="rare class", summary=summary)


def lost_labels(classes: Sequence[str], items: Sequence[Item]) -> Iterator[Finding]:
    """The first class is passed over: masks call a scene's empty margin background."""
    for index, name in list(enumerate(classes))[1:]:
        lost = sum(item.measures.lost[index] for item in items)
        kept = sum(tile.class_pixels[index] for item in items for tile in item.tiles)
        if lost > MOST_LOST_SHARE * (lost + kept):
            yield Finding(
                kind="nodata",
                summary=f"{lost / (lost + kept):.0%} of the pixels labelled '{name}' lie where "
                "the image has no data, and are not scored. Check its nodata value and alpha band",
                cases=[str(item) for item in items if item.measures.lost[index]],
            )


def band_values(
    dataset: Dataset, ranges: Sequence[tuple[float, float]], items: Sequence[Item]
) -> Iterator[Finding]:
    declared = {canonical(band): limits for band, limits in dataset.ranges.items()}
    names = [canonical(band) for band in dataset.bands]
    optical = [i for i, name in enumerate(names) if re.fullmatch(r"B([1-9]|8A|11|12)", name)]
    dimmest = min((ranges[i][1] for i in optical if ranges[i][1] > 0), default=np.inf)
    for index, (band, name, (low, high)) in enumerate(
        zip(dataset.bands, names, ranges, strict=True)
    ):
        least, most = declared.get(name) or POSSIBLE.get(name, (-np.inf, np.inf))
        slack = 1e-6 * max(abs(low), abs(high))
        if low < least - slack or high > most + slack:
            verb = "is declared as" if name in declared else "can only be"
            why = f"but {verb} {least:g} to {most:g}"
        elif low == high:
            why = "so it tells a model nothing"
        elif index in optical and name not in declared and high > OTHER_UNITS * dimmest:
            why = f"while another optical band reaches only {dimmest:g}. Is it reflectance?"
        elif index in optical and name not in declared and -low > max(high, 0):
            why = "mostly below zero. Is it reflectance?"
        else:
            continue
        extremes = [
            str(item)
            for item in items
            if item.measures.ranges and {low, high} & set(item.measures.ranges[index])
        ]
        summary = f"band {band} runs from {low:g} to {high:g}, {why}"
        yield Finding(kind="band values", summary=summary, cases=extremes[:2])


def mixed_scales(bands: Sequence[str], items: Sequence[Item]) -> Iterator[Finding]:
    """Files in other units than the rest are far off in every band at once."""
    measured = [item for item in items if item.measures.ranges]
    peaks = np.abs([item.measures.ranges for item in measured]).max(axis=2)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = peaks / np.quantile(peaks, 0.5, axis=0, method="lower")
    odd = (ratios > OTHER_UNITS).all(axis=1) | ((ratios < 1 / OTHER_UNITS) & (ratios > 0)).all(
        axis=1
    )
    if odd.any():
        yield Finding(
            kind="band values",
            summary=f"{count(int(odd.sum()), 'image')} may be on another scale than the rest",
            cases=[
                f"{item} ({bands[0]} reaches {peak[0]:g})"
                for item, peak, is_odd in zip(measured, peaks, odd, strict=True)
                if is_odd
            ],
        )
