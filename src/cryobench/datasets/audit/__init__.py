"""The audit at ingest: leaks between splits, and data that contradicts its declaration.

A finding warns and never stops a run. Every check takes time near linear in the tiles.
"""

from collections import defaultdict
from collections.abc import Sequence

from cryobench.datasets.audit import footprints, leaks, shifts, values
from cryobench.datasets.audit.scenes import audited
from cryobench.datasets.declaration import SPLITS, Dataset, Sample
from cryobench.datasets.edges import EdgeFit
from cryobench.datasets.inspection import Inspection
from cryobench.datasets.manifest import Finding, Tile


def audit(
    dataset: Dataset,
    samples: Sequence[Sample],
    inspections: Sequence[Inspection],
    tiles: Sequence[Tile],
    ranges: Sequence[tuple[float, float]],
    edge_fits: dict[str, EdgeFit],
) -> list[Finding]:
    items = audited(samples, inspections, tiles)
    return [
        *_of_splits(dataset, samples, inspections, tiles),
        *values.unlabelled(items),
        *values.lost_labels(dataset.classes, items),
        *values.band_values(dataset, ranges, items),
        *values.mixed_scales(dataset.bands, items),
        *shifts.shifted_labels(items, edge_fits),
    ]


def _of_splits(
    dataset: Dataset,
    samples: Sequence[Sample],
    inspections: Sequence[Inspection],
    tiles: Sequence[Tile],
) -> list[Finding]:
    """With folds, each is audited by itself, and a finding names those that it holds for."""

    def leaked(cut: Sequence[Tile]) -> list[Finding]:
        items = audited(samples, inspections, cut)
        return [
            *leaks.copies(items),
            *footprints.overlaps(items),
            *leaks.shared_names(items),
            *leaks.lone_scene(items),
            *leaks.repeated_places(items, len(dataset.classes)),
        ]

    if not (folds := len(tiles[0].roles)):
        return [*leaked(tiles), *values.class_balance(dataset.classes, tiles, SPLITS)]
    found = defaultdict(list)
    for fold in range(folds):
        cut = [tile.model_copy(update={"split": tile.roles[fold]}) for tile in tiles]
        for finding in (*leaked(cut), *values.class_balance(dataset.classes, cut, SPLITS[:2])):
            found[finding.summary].append((fold + 1, finding))
    # The folds' tests are scored together.
    pooled = values.class_balance(dataset.classes, tiles, ["test"])
    return [*(_merged(alike, folds) for alike in found.values()), *pooled]


def _merged(alike: Sequence[tuple[int, Finding]], folds: int) -> Finding:
    first, numbers = alike[0][1], ", ".join(str(number) for number, _ in alike)
    where = "every fold" if len(alike) == folds else f"fold{'s' * (len(alike) > 1)} {numbers}"
    cases = list(dict.fromkeys(case for _, finding in alike for case in finding.cases))
    return first.model_copy(update={"summary": f"in {where}, {first.summary}", "cases": cases})
