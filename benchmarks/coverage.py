"""How often the 95 % intervals of models and areas hold the truth.

python benchmarks/coverage.py [MAP OUTLINES]

With a map and the outlines of its last class, it also draws samples from that map.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit

import cryobench
from cryobench.cli.output import print_table
from cryobench.metrics.confusion import scores
from cryobench.metrics.intervals import (
    Interval,
    Sampled,
    area_bias,
    by_group,
    interval,
    miou_draws,
    miou_freedom,
    miou_without_each,
    scene_interval,
)
from cryobench.metrics.stratified import Stratified, allocate

TRIALS = 2000
# Shares of the scene, by mapped class and then true class. The last class is judged.
MAPS = {
    "half the scene": [[0.45, 0.05], [0.1, 0.4]],
    "1 %, a tenth of it missed": [[0.988, 0.001], [0.002, 0.009]],
    "1 %, half of it missed": [[0.989, 0.005], [0.001, 0.005]],
}
PLACES: dict[str, tuple[Any, ...]] = {
    "alike in size": (0.0, False),
    "sizes vary twofold": (0.7, False),
    "sizes vary fourfold": (1.4, False),
    "a model fails at a few": (0.7, True),
    "sizes vary fourfold, and no place leans": (1.4, False, 0.0),
}


def visited(
    rng: np.random.Generator,
    groups: int,
    visits: int,
    sizes: float,
    is_skewed: bool,
    leans: float = 0.3,
) -> tuple[list[np.ndarray], np.ndarray]:
    """Two models' counts on each scene of some lakes, and the scenes' groups.

    A place has its size, its share of lake, its difficulty, its lean towards too much or too little
    lake, and its own effect on each model. `sizes` is the spread of the logarithm of size. If
    `is_skewed`, one model fails badly at a few.
    """
    group = np.arange(groups).repeat(visits)
    size = 1e5 * rng.lognormal(0, sizes, groups)[group]
    lake, hard = size * rng.beta(1, 5, groups)[group], rng.normal(0, 0.5, groups)
    effects = rng.normal(0, 0.1 if is_skewed else 0.4, (2, groups))
    effects[1] += 0.2 + is_skewed * rng.exponential(0.6, groups)
    lean, counts = rng.normal(0, leans, groups) * [[-1], [1]], []
    for effect in effects:
        odds = (hard + effect + lean - 2.2)[:, group] + rng.normal(0, 0.2, (2, len(group)))
        missed, false = expit(odds) * [lake, np.minimum(lake, size - lake)]
        matrices = [size - lake - false, false, missed, lake - missed]
        counts.append(np.rint(matrices).astype(int).T.reshape(-1, 2, 2))
    return counts, group


def of_models(
    groups: int,
    visits: int,
    sizes: float = 0.7,
    is_skewed: bool = False,
    leans: float = 0.3,
    trials: int = TRIALS,
) -> list[float]:
    """For a difference in mIoU, by groups and by scenes, and for an area bias by groups."""
    rng, held = np.random.default_rng(0), []
    everywhere = [own.sum(axis=0) for own in visited(rng, 500_000, 1, sizes, is_skewed, leans)[0]]
    gap = scores(everywhere[0]).miou - scores(everywhere[1]).miou
    bias = 100 * (everywhere[0][:, 1].sum() / everywhere[0][1].sum() - 1)
    for trial in range(trials):
        counts, group = visited(rng, groups, visits, sizes, is_skewed, leans)
        sides = []
        for own, draws in zip(counts, miou_draws(counts, 1000, trial), strict=True):
            pooled, miou = by_group(own, group), np.array([scores(own.sum(axis=0)).miou])
            left_out = miou_without_each(pooled)
            sides.append([Sampled(miou, draws, len(own), left_out, miou_freedom(pooled))])
        areas = counts[0][:, 1].sum(axis=1), counts[0][:, :, 1].sum(axis=1)
        ours, theirs = sides
        of_area = area_bias(*(by_group(own, group) for own in areas))
        found = interval(ours, theirs), scene_interval(ours, theirs), of_area
        held.append(list(map(holds, found, (gap, gap, bias))))
    return (100 * np.mean(held, axis=0)).tolist()


def holds(found: Interval | None, truth: float) -> bool:
    return bool(found and found.low and found.high and found.low <= truth <= found.high)


def print_models() -> None:
    rows = [
        [name, str(groups), str(visits), *(f"{x:.1f}" for x in of_models(groups, visits, *world))]
        for name, world in PLACES.items()
        for groups, visits in ((5, 10), (10, 10), (30, 10), (10, 1))
    ]
    header = ["places", "groups", "scenes each", "mIoU by groups", "by scenes", "area bias"]
    print_table("Models: coverage, %", header, rows)


def of_areas(truth: np.ndarray, points: int) -> list[str]:
    mapped, true, rng = truth.sum(axis=1), truth[:, -1].sum(), np.random.default_rng(0)
    given, rows = allocate(points, mapped, np.full(len(mapped), points)), []
    for counts in rng.multinomial(given, truth / mapped[:, None], (TRIALS, len(mapped))):
        found = Stratified(counts, mapped)
        value, low, high = (ends[-1] for ends in found.areas)
        is_within = abs(value - true) <= 1.96 * found.standard_errors[-1]
        rows.append([low <= true <= high, is_within, (high - low) / true])
    return [f"{100 * mean:.1f}" for mean in np.mean(rows, axis=0)]


def main() -> None:
    print_models()
    maps = {name: np.array(shares) for name, shares in MAPS.items()}
    if paths := list(map(Path, sys.argv[1:])):
        counts = cryobench.assess(paths[0], paths[1]).counts
        maps[paths[0].name] = np.array([list(row.values()) for row in counts.values()], float)
    rows = [
        [name, str(n), *of_areas(truth, n)] for name, truth in maps.items() for n in (300, 3000)
    ]
    header = ["the class", "points", "coverage, %", "of 1.96 SE, %", "width, % of the area"]
    print_table("Areas", header, rows)


if __name__ == "__main__":
    main()
