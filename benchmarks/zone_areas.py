"""Whether the areas that `assess` corrects by zone are better than the mapped ones.

python benchmarks/zone_areas.py [MAP OUTLINES]

With a map of two classes and the outlines of its last, it also draws samples from that map. The
outlines are then the truth, and with a buffer of 100 m the zones too.
"""

import sys
from pathlib import Path

import numpy as np
from scipy import special

import cryobench
from cryobench.analysis.reference import open_reference
from cryobench.cli.output import print_table
from cryobench.core.tiling import Box
from cryobench.metrics.stratified import Stratified, allocate
from cryobench.predict.map_files import open_map
from cryobench.predict.zonal import Zoning

DRAWS, ZONES = 300, 60
# The share that is mapped as the class, the shares of the rest and of it that are wrong, and how
# much the log odds of those differ between zones.
SYNTHETIC = {
    "too much everywhere": (0.6, 0.03, 0.2, 0.3),
    "errors differ by zone": (0.6, 0.1, 0.1 * 0.4 / 0.6, 1),
    "a class of 2 %": (0.02, 0.002, 0.2, 0.7),
    "errors nearly cancel": (0.6, 0.1, 0.1 * 0.4 / 0.6, 0.3),
    "errors cancel exactly": (0.6, 0.1, 0.1 * 0.4 / 0.6, 0),
}


def synthetic(share: float, missed: float, false: float, spread: float) -> np.ndarray:
    """Areas by zone, mapped class and true class. The last zone is the ground in none."""
    rng = np.random.default_rng(0)
    sizes = np.r_[rng.lognormal(8, 1.3, ZONES), 0][:, None] * [1 - share, share]
    wrong = special.expit(special.logit([missed, false]) + rng.normal(0, spread, sizes.shape))
    return sizes[..., None] * np.where(np.eye(2), 1 - wrong[..., None], wrong[..., None])


def of_map(path: Path, outlines: Path) -> np.ndarray:
    zones = cryobench.read_zones(outlines, buffer=100)
    areas = np.zeros((len(zones.names) + 1, 2, 2))
    with open_map(path) as file, open_reference(cryobench.Reference(outlines), file) as truth:
        box = Box(0, 0, *file.shape)
        np.add.at(areas, (Zoning(zones, file.surface).numbered(box), file.read(box), truth(box)), 1)
    return areas


def simulate(areas: np.ndarray, points: int) -> list[str]:
    rng, mapped, true = np.random.default_rng(0), areas.sum(axis=2), areas[:-1, :, 1].sum(axis=1)
    given = allocate(points, mapped.sum(axis=0), np.full(2, points))
    chances = (areas / mapped.sum(axis=0)[:, None]).swapaxes(0, 1).reshape(2, -1)
    found = []
    for drawn in rng.multinomial(given, chances, (DRAWS, 2)):
        counts = drawn.reshape(2, -1, 2).swapaxes(0, 1)
        zones = (Stratified(*own, False, counts.sum(0)) for own in zip(counts, mapped, strict=True))
        found.append([(zone.areas.value, *zone.better_areas) for zone in zones][:-1])
    always, value, low, high = np.moveaxis(np.array(found)[..., 1], 2, 0)
    is_given, covers = ~np.isnan(value), (low <= true) & (true <= high)
    error, before = abs(always - true), np.broadcast_to(abs(mapped[:-1, 1] - true), always.shape)
    with np.errstate(invalid="ignore", divide="ignore"):
        shares = [
            (error > before).mean(),
            (error > before)[is_given].sum() / is_given.sum(),
            covers[is_given].sum() / is_given.sum(),
            covers.mean(),
        ]
    after = np.where(is_given, error, before)
    return [
        f"{is_given.sum() / DRAWS:.2f} of {len(true)}",
        *(f"{100 * share:.1f}" for share in shares),
        *(f"{100 * own.sum() / true.sum() / DRAWS:.2f}" for own in (before, error, after)),
    ]


def main() -> None:
    maps = {name: synthetic(*errors) for name, errors in SYNTHETIC.items()}
    if paths := list(map(Path, sys.argv[1:])):
        maps[paths[0].name] = of_map(*paths)
    rows = [
        [name, str(points), *simulate(areas, points)]
        for name, areas in maps.items()
        for points in (300, 3000, 30_000)
    ]
    header = ["map", "points", "corrected", "worse if all were", "worse", "coverage", "of all"]
    errors = ["error: mapped", "all corrected", "as given"]
    print_table("The last class by zone, in per cent", [*header, *errors], rows)


if __name__ == "__main__":
    main()
