"""How often the 95 % intervals of areas and trends hold the truth.

python benchmarks/coverage.py [MAP OUTLINES]

With a map and the outlines of its last class, it also draws samples from that map.
"""

import sys
from pathlib import Path

import numpy as np

import cryobench
from cryobench.cli.output import print_table
from cryobench.metrics.stratified import Stratified, allocate
from cryobench.metrics.trends import trend

TRIALS = 2000
# Shares of the scene, by mapped class and then true class. The last class is judged.
MAPS = {
    "half the scene": [[0.45, 0.05], [0.1, 0.4]],
    "1 %, a tenth of it missed": [[0.988, 0.001], [0.002, 0.009]],
    "1 %, half of it missed": [[0.989, 0.005], [0.001, 0.005]],
}


def of_areas(truth: np.ndarray, points: int) -> list[str]:
    mapped, true, rng = truth.sum(axis=1), truth[:, -1].sum(), np.random.default_rng(0)
    given, rows = allocate(points, mapped, np.full(len(mapped), points)), []
    for counts in rng.multinomial(given, truth / mapped[:, None], (TRIALS, len(mapped))):
        found = Stratified(counts, mapped)
        value, low, high = (ends[-1] for ends in found.areas)
        is_within = abs(value - true) <= 1.96 * found.standard_errors[-1]
        rows.append([low <= true <= high, is_within, (high - low) / true])
    return [f"{100 * mean:.1f}" for mean in np.mean(rows, axis=0)]


def of_trends(dates: int, memory: float) -> str:
    rng, covered = np.random.default_rng(0), 0
    for _ in range(TRIALS):
        noise = rng.normal(size=dates + 20)
        for index in range(1, len(noise)):
            noise[index] += memory * noise[index - 1]
        found = trend(np.sort(rng.choice(7000, dates, replace=False)), noise[20:])
        assert found
        covered += (found.rate.low or 0) <= 0 <= (found.rate.high or 0)
    return f"{100 * covered / TRIALS:.1f}"


def main() -> None:
    maps = {name: np.array(shares) for name, shares in MAPS.items()}
    if paths := list(map(Path, sys.argv[1:])):
        counts = cryobench.assess(paths[0], paths[1]).counts
        maps[paths[0].name] = np.array([list(row.values()) for row in counts.values()], float)
    rows = [
        [name, str(n), *of_areas(truth, n)] for name, truth in maps.items() for n in (300, 3000)
    ]
    header = ["the class", "points", "coverage, %", "of 1.96 SE, %", "width, % of the area"]
    print_table("Areas", header, rows)
    memories = 0, 0.5, 0.8
    rows = [[str(n), *(of_trends(n, memory) for memory in memories)] for n in (5, 10, 20, 60)]
    print_table("Trends: coverage, %", ["dates", *(f"correlation {m}" for m in memories)], rows)


if __name__ == "__main__":
    main()
