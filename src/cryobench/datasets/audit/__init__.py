"""The audit at ingest: leaks between splits, and data that contradicts its declaration.

A finding warns and never stops a run. Every check takes time near linear in the tiles.
"""

from collections.abc import Sequence

from cryobench.datasets.audit import footprints, leaks, shifts, values
from cryobench.datasets.audit.scenes import audited
from cryobench.datasets.declaration import Dataset, Sample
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
        *leaks.copies(items),
        *footprints.overlaps(items),
        *leaks.shared_names(items),
        *leaks.lone_scene(items),
        *leaks.repeated_places(items, len(dataset.classes)),
        *values.unlabelled(items),
        *values.class_balance(dataset.classes, tiles),
        *values.lost_labels(dataset.classes, items),
        *values.band_values(dataset, ranges, items),
        *values.mixed_scales(dataset.bands, items),
        *shifts.shifted_labels(items, edge_fits),
    ]
