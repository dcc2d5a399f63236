"""The audit at ingest: leaks between splits, and labels or values that would make a score mislead.

A finding warns and never stops a run. Every check takes time near linear in the tiles.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cryobench.core.bands import canonical
from cryobench.core.diagnostics import Diagnostic
from cryobench.core.hashing import content_key
from cryobench.core.labels import combine
from cryobench.core.parallel import map_on_cores
from cryobench.core.text import count
from cryobench.datasets import leaks
from cryobench.datasets.declaration import SPLITS, Dataset, Sample, Split
from cryobench.datasets.inspection import Inspection
from cryobench.datasets.leaks import Item, audited
from cryobench.datasets.manifest import Source, Tile
from cryobench.datasets.measures import EDGE_FIT_VERSION, EdgeFit, Peak, best_fit, edge_fit
from cryobench.geo.ground import affine_map, to_degrees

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

MOST_TILES = 256
MOST_IN_PLACE = 0.8
COMPASS = ("north", "north-east", "east", "south-east", "south", "south-west", "west", "north-west")
ADVICE = "Check the georeferencing and dates of both, and view one over the other"


def audit(
    dataset: Dataset,
    samples: Sequence[Sample],
    inspections: Sequence[Inspection],
    tiles: Sequence[Tile],
    ranges: Sequence[tuple[float, float]],
    edge_fits: dict[str, EdgeFit],
) -> list[Diagnostic]:
    items = audited(samples, inspections, tiles)
    return [
        *_of_splits(dataset, samples, inspections, tiles),
        *unlabelled(items),
        *lost_labels(dataset.classes, items),
        *band_values(dataset, ranges, items),
        *mixed_scales(dataset.bands, items),
        *shifted_labels(items, edge_fits),
    ]


def _of_splits(
    dataset: Dataset,
    samples: Sequence[Sample],
    inspections: Sequence[Inspection],
    tiles: Sequence[Tile],
) -> list[Diagnostic]:
    """With folds, each is audited by itself, and a finding names those that it holds for."""

    def leaked(cut: Sequence[Tile]) -> list[Diagnostic]:
        items = audited(samples, inspections, cut)
        return [
            *leaks.copies(items),
            *leaks.overlaps(items),
            *leaks.shared_names(items),
            *leaks.lone_scene(items),
            *leaks.repeated_places(items, len(dataset.classes)),
        ]

    if not (folds := len(tiles[0].roles)):
        return [*leaked(tiles), *class_balance(dataset.classes, tiles, SPLITS)]
    found = defaultdict(list)
    for fold in range(folds):
        cut = [tile.model_copy(update={"split": tile.roles[fold]}) for tile in tiles]
        for finding in (*leaked(cut), *class_balance(dataset.classes, cut, SPLITS[:2])):
            found[finding.message].append((fold + 1, finding))
    # The folds' tests are scored together.
    pooled = class_balance(dataset.classes, tiles, ["test"])
    return [*(_merged(alike, folds) for alike in found.values()), *pooled]


def _merged(alike: Sequence[tuple[int, Diagnostic]], folds: int) -> Diagnostic:
    first, numbers = alike[0][1], ", ".join(str(number) for number, _ in alike)
    where = "every fold" if len(alike) == folds else f"fold{'s' * (len(alike) > 1)} {numbers}"
    cases = list(dict.fromkeys(case for _, finding in alike for case in finding.cases))
    return replace(first, message=f"in {where}, {first.message}", cases=cases)


def unlabelled(items: Sequence[Item]) -> Iterator[Diagnostic]:
    if empty := [str(item) for item in items if not item.tiles]:
        summary = f"left out {count(len(empty), 'image')} with no labelled pixel"
        yield Diagnostic("files", summary, cases=empty)


def class_balance(
    classes: Sequence[str], tiles: Sequence[Tile], splits: Sequence[Split]
) -> Iterator[Diagnostic]:
    for split in splits:
        pixels = np.sum([tile.class_pixels for tile in tiles if tile.split == split], axis=0)
        for name, number in zip(classes, pixels, strict=True):
            if number == 0:
                summary = f"class '{name}' is absent from {split}, so {ABSENCE[split]}"
                yield Diagnostic(
                    "absent class", summary, severity="misleading" if split != "val" else "warning"
                )
            elif number < RARE_SHARE * pixels.sum():
                summary = f"class '{name}' is only {100 * number / pixels.sum():.2g} % of {split}"
                yield Diagnostic("rare class", summary)


def lost_labels(classes: Sequence[str], items: Sequence[Item]) -> Iterator[Diagnostic]:
    """The first class is passed over: masks call a scene's empty margin background."""
    for index, name in list(enumerate(classes))[1:]:
        lost = sum(item.measures.lost[index] for item in items)
        kept = sum(tile.class_pixels[index] for item in items for tile in item.tiles)
        if lost > MOST_LOST_SHARE * (lost + kept):
            yield Diagnostic(
                "nodata",
                f"{lost / (lost + kept):.0%} of the pixels labelled '{name}' lie where "
                "the image has no data, and are not scored. Check its nodata value and alpha band",
                cases=[str(item) for item in items if item.measures.lost[index]],
            )


def band_values(
    dataset: Dataset, ranges: Sequence[tuple[float, float]], items: Sequence[Item]
) -> Iterator[Diagnostic]:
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
        yield Diagnostic("band values", summary, cases=extremes[:2])


def mixed_scales(bands: Sequence[str], items: Sequence[Item]) -> Iterator[Diagnostic]:
    """Files in other units than the rest are far off in every band at once."""
    measured = [item for item in items if item.measures.ranges]
    peaks = np.abs([item.measures.ranges for item in measured]).max(axis=2)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = peaks / np.quantile(peaks, 0.5, axis=0, method="lower")
    odd = (ratios > OTHER_UNITS).all(axis=1) | ((ratios < 1 / OTHER_UNITS) & (ratios > 0)).all(
        axis=1
    )
    if odd.any():
        yield Diagnostic(
            "band values",
            f"{count(int(odd.sum()), 'image')} may be on another scale than the rest",
            cases=[
                f"{item} ({bands[0]} reaches {peak[0]:g})"
                for item, peak, is_odd in zip(measured, peaks, odd, strict=True)
                if is_odd
            ],
        )


class _Proof(NamedTuple):
    """What it takes to believe a shift: see `Peak`. The shift is in pixels."""

    least_height: float
    most_rival: float
    smallest_shift: float

    def clear_fit(self, fits: Sequence[EdgeFit]) -> Peak | None:
        peak = best_fit(fits)
        is_clear = peak and peak.height >= self.least_height and peak.rival <= self.most_rival
        return peak if is_clear else None

    def is_off(self, peak: Peak) -> bool:
        is_far = math.hypot(peak.down, peak.right) >= self.smallest_shift
        return is_far and peak.in_place < MOST_IN_PLACE


# A single pixel may be rounding, or the habit of a drawing tool.
TOGETHER = _Proof(6, 0.7, 2)
# Each image is another chance of a false alarm, so one alone must be clearer.
ALONE = _Proof(7, 0.55, 3)


def shifted_labels(items: Sequence[Item], cache: dict[str, EdgeFit]) -> Iterator[Diagnostic]:
    """`cache` is brought up to date."""
    fits = _measured(items, cache)
    alone = {item: peak for item, found in fits.items() if (peak := ALONE.clear_fit(found))}
    off = {item: peak for item, peak in alone.items() if ALONE.is_off(peak)}
    shared = TOGETHER.clear_fit([fit for found in fits.values() for fit in found])
    if shared and TOGETHER.is_off(shared):
        others = [
            i for i, p in alone.items() if math.dist(p[:2], shared[:2]) >= ALONE.smallest_shift
        ]
        if len(others) <= len(alone) / 2:
            alike = [item for item in fits if item not in others]
            but = f", in all but {len(others):,} of {len(fits):,} images measured" if others else ""
            shift = _described(shared, [item.source for item in alike])
            summary = f"the labels are shifted from the image's edges by {shift}{but}. {ADVICE}"
            yield Diagnostic("shifted labels", summary, cases=list(map(str, alike)))
            off = {item: peak for item, peak in off.items() if item in others}
    if off:
        yield Diagnostic(
            "shifted labels",
            f"the labels of {count(len(off), 'image')}, of {len(fits):,} measured, are "
            f"shifted from the image's edges. {ADVICE}",
            cases=[f"{item} by {_described(peak, [item.source])}" for item, peak in off.items()],
        )


def _key(tile: Tile) -> str:
    return content_key(EDGE_FIT_VERSION, tile.image_hash, tile.label_hash)


def _measured(items: Sequence[Item], cache: dict[str, EdgeFit]) -> dict[Item, list[EdgeFit]]:
    """A fixed number of tiles, chosen by their content and spread over the images."""
    ranked = [
        (rank, tile.image_hash, index, tile)
        for index, item in enumerate(items)
        for rank, tile in enumerate(
            sorted(
                (tile for tile in item.tiles if np.count_nonzero(tile.class_pixels) > 1),
                key=lambda tile: tile.image_hash,
            )
        )
    ]
    chosen: dict[Item, list[Tile]] = {}
    first = sorted(ranked, key=lambda entry: entry[:3])[:MOST_TILES]
    # From the top down, because a PNG can be read in no other way.
    for *_, index, tile in sorted(first, key=lambda entry: (entry[2], entry[3].box)):
        chosen.setdefault(items[index], []).append(tile)

    def measure(item: Item) -> dict[str, EdgeFit]:
        with item.sample.open() as reader:
            new = [tile for tile in chosen[item] if _key(tile) not in cache]
            return {_key(tile): edge_fit(combine(reader.read(tile.box))) for tile in new}

    known = {
        _key(t): cache[_key(t)] for tiles in chosen.values() for t in tiles if _key(t) in cache
    }
    if waiting := [i for i, tiles in chosen.items() if any(_key(t) not in cache for t in tiles)]:
        for found in map_on_cores(measure, waiting, "compare labels with edges"):
            known |= found
    cache.clear()
    cache.update(known)
    fits = {item: [known[_key(tile)] for tile in tiles] for item, tiles in chosen.items()}
    return {item: found for item, found in fits.items() if any(fit.length for fit in found)}


def _described(peak: Peak, sources: Sequence[Source]) -> str:
    """Metres and a bearing are given only if they hold for all of these images."""
    steps = [(peak.right, "right", "left"), (peak.down, "down", "up")]
    way = " and ".join(f"{abs(n)} px {ahead if n > 0 else back}" for n, ahead, back in steps if n)
    if peak.right and peak.down:
        way = f"{math.hypot(peak.down, peak.right):.1f} px, {way}"
    lengths, bearings = zip(*(_on_ground(peak, source) for source in sources), strict=True)
    ground = []
    if not np.isnan(lengths).any() and max(lengths) <= 1.1 * min(lengths):
        ground.append(f"{float(f'{np.median(lengths):.3g}'):,g} m")
    if len(set(bearings)) == 1 and bearings[0]:
        ground.append(bearings[0])
    return f"{way} ({' '.join(ground)})" if ground else way


def _on_ground(peak: Peak, source: Source) -> tuple[float, str]:
    """The shift's length in metres, or NaN, and its bearing from true north, if known."""
    from pyproj import Geod

    size, bearing = source.pixel_size(), ""
    if size and source.place and (degrees := to_degrees(source.place.crs)):
        row, col = (side / 2 for side in source.shape)
        cols, rows = np.array([col, col + peak.right]), np.array([row, row + peak.down])
        lon, lat = degrees.transform(*affine_map(source.place.transform, cols, rows))
        azimuth, *_ = Geod(ellps="WGS84").inv(lon[0], lat[0], lon[1], lat[1])
        bearing = COMPASS[round(azimuth / 45) % 8] if math.isfinite(azimuth) else ""
    metres = math.hypot(peak.down * size.height, peak.right * size.width) if size else math.nan
    return metres, bearing
