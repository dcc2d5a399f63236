"""Store the masks of a test split and each scene's counts, whatever made them."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from cryobench.datasets.manifest import Tile
from cryobench.metrics.confusion import confusion
from cryobench.store.base import Store
from cryobench.store.masks import writing_masks
from cryobench.training.records import SceneCounts


def write_predictions(
    store: Store,
    name: str,
    predictions: Iterable[tuple[Tile, np.ndarray, np.ndarray]],
    classes: int,
) -> SceneCounts:
    """`predictions` are tiles with their labels and their masks."""
    counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((classes, classes), np.int64))
    with writing_masks(store, name) as add_mask:
        for tile, labels, mask in predictions:
            counts[tile.scene] += confusion(labels, mask, classes)
            add_mask(tile.name, mask, labels)
    return SceneCounts(tuple(counts), np.stack(list(counts.values())))
