"""The audit at ingest: leaks between splits, and labels or values that would make a score mislead.

A diagnostic warns and never stops a run. Every check takes time near linear in the tiles.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from cryobench.core.bands import canonical
from cryobench.core.diagnostics import Diagnostic, Severity
from cryobench.core.text import count
from cryobench.datasets.declaration import SPLITS, Dataset, Sample, Split
from cryobench.datasets.inspection import EdgeFit, Inspection
from cryobench.datasets.leaks import Item, audited, leaks
from cryobench.datasets.manifest import Tile, is_sparse
from cryobench.datasets.oddities import mixed_offsets, odd_masks
from cryobench.datasets.shifts import shifted_labels
from cryobench.datasets.spool import Spool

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


def audit(
    dataset: Dataset,
    samples: Sequence[Sample],
    inspections: Sequence[Inspection],
    tiles: Sequence[Tile],
    ranges: Sequence[tuple[float, float]],
    edge_fits: dict[str, EdgeFit],
    spool: Spool,
    is_by_date: bool,
) -> list[Diagnostic]:
    """`ranges` are by band. `edge_fits` is a cache, and is brought up to date."""
    items, sparse = audited(samples, inspections, tiles), is_sparse(tiles)
    # A test that the files give is audited in full, however validation was cut.
    is_by_date &= any(t.roles or (t.found_in, t.split) == ("train", "test") for t in tiles)
    of_splits = _of_splits(dataset.classes, items, len(tiles[0].roles), is_by_date)
    if sparse:
        # Spots have no outlines, and their shares are not the ground's.
        of_splits = [own for own in of_splits if own.code not in ("absent class", "rare class")]
        pixels = np.sum([tile.class_pixels for tile in tiles], axis=0)
        of_splits += [
            Diagnostic("absent class", f"class '{name}' has no label, so it is never mapped")
            for name in np.compress(pixels == 0, dataset.classes)
        ]
    return [
        *of_splits,
        *_unlabelled(items, inspections),
        *_lost_labels(dataset.classes, items),
        *_band_values(dataset, ranges, items),
        *_mixed_scales(dataset.bands, items),
        *mixed_offsets(dataset.bands, items),
        *(() if sparse else odd_masks(dataset.classes, items)),
        *shifted_labels([] if sparse else items, edge_fits, spool),
    ]


def _of_splits(
    classes: Sequence[str], items: Sequence[Item], folds: int, is_by_date: bool
) -> list[Diagnostic]:
    """With folds, each is audited by itself, and a diagnostic names those that it holds for."""
    if not folds:
        return [*leaks(items, len(classes), is_by_date), *_class_balance(classes, items, SPLITS)]
    by_message = defaultdict(list)
    for fold in range(folds):
        cut = [item.in_fold(fold) for item in items]
        for found in (
            *leaks(cut, len(classes), is_by_date),
            *_class_balance(classes, cut, SPLITS[:2]),
        ):
            by_message[found.message].append((fold + 1, found))
    # The folds' tests are scored together.
    pooled = _class_balance(classes, items, ["test"])
    return [*(_merged(alike, folds) for alike in by_message.values()), *pooled]


def _merged(alike: Sequence[tuple[int, Diagnostic]], folds: int) -> Diagnostic:
    first, numbers = alike[0][1], ", ".join(str(number) for number, _ in alike)
    where = "every fold" if len(alike) == folds else f"fold{'s' * (len(alike) > 1)} {numbers}"
    cases = list(dict.fromkeys(case for _, found in alike for case in found.cases))
    return replace(first, message=f"in {where}, {first.message}", cases=cases)


def _unlabelled(items: Sequence[Item], inspections: Sequence[Inspection]) -> Iterator[Diagnostic]:
    pairs = zip(items, inspections, strict=True)
    if empty := [str(i) for i, own in pairs if not any(any(t.class_pixels) for t in own.tiles)]:
        message = f"left out {count(len(empty), 'image')} with no labelled pixel"
        yield Diagnostic("files", message, cases=empty)


def _class_balance(
    classes: Sequence[str], items: Sequence[Item], splits: Sequence[Split]
) -> Iterator[Diagnostic]:
    tiles = [tile for item in items for tile in item.tiles]
    for split in splits:
        pixels = np.sum([tile.class_pixels for tile in tiles if tile.split == split], axis=0)
        for name, number in zip(classes, pixels, strict=True):
            if number == 0:
                message = f"class '{name}' is absent from {split}, so {ABSENCE[split]}"
                severity: Severity = "warning" if split == "val" else "misleading"
                yield Diagnostic("absent class", message, severity=severity)
            elif number < RARE_SHARE * pixels.sum():
                message = f"class '{name}' is only {100 * number / pixels.sum():.2g} % of {split}"
                yield Diagnostic("rare class", message)


def _lost_labels(classes: Sequence[str], items: Sequence[Item]) -> Iterator[Diagnostic]:
    """The first class is passed over: masks call a scene's empty margin background."""
    for index, name in list(enumerate(classes))[1:]:
        lost = sum(item.measures.lost[index] for item in items)
        kept = sum(tile.class_pixels[index] for item in items for tile in item.tiles)
        if lost > MOST_LOST_SHARE * (lost + kept):
            yield Diagnostic(
                "nodata",
                f"{lost / (lost + kept):.0%} of the pixels labelled '{name}' lie where "
                "the image has no data, and are not scored. Check its nodata value and alpha "
                "band. If its black margins are data, set `nodata: []`",
                cases=[str(item) for item in items if item.measures.lost[index]],
            )


def _band_values(
    dataset: Dataset, ranges: Sequence[tuple[float, float]], items: Sequence[Item]
) -> Iterator[Diagnostic]:
    declared = {canonical(band): limits for band, limits in dataset.ranges.items()}
    names = [canonical(band) for band in dataset.bands]
    optical = [i for i, name in enumerate(names) if re.fullmatch(r"B([1-9]|8A|11|12)", name)]
    dimmest = min((ranges[i][1] for i in optical if ranges[i][1] > 0), default=np.inf)
    for index, (low, high) in enumerate(ranges):
        band, name = dataset.bands[index], names[index]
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
        message = f"band {band} runs from {low:g} to {high:g}, {why}"
        yield Diagnostic("band values", message, cases=extremes[:2])


def _mixed_scales(bands: Sequence[str], items: Sequence[Item]) -> Iterator[Diagnostic]:
    """Files in other units than the rest are far off in every band at once."""
    measured = [item for item in items if item.measures.ranges]
    peaks = np.abs([item.measures.ranges for item in measured]).max(axis=2)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = peaks / np.quantile(peaks, 0.5, axis=0, method="lower")
    are_low = (ratios > 0) & (ratios < 1 / OTHER_UNITS)
    odd = (ratios > OTHER_UNITS).all(axis=1) | are_low.all(axis=1)
    cases = [f"{measured[i]} ({bands[0]} reaches {peaks[i, 0]:g})" for i in np.flatnonzero(odd)]
    if cases:
        message = f"{count(len(cases), 'image')} may be on another scale than the rest"
        yield Diagnostic("band values", message, cases=cases)
