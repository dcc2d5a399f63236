"""The rules of a recipe, and folds, which change how a dataset is split or tiled."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from cryobench.config.recipes import Rules
from cryobench.core import tiling
from cryobench.datasets.declaration import Dataset, Listing, Sample

Change = Callable[[list[Sample]], list[Sample]]


def under_rules(dataset: Dataset, rules: Rules) -> Dataset:
    """A dataset that no rule concerns stays as it is, and shares its manifest between recipes."""
    changes: list[Change] = []
    # The paper tiles a scene by its split, and a fold gives each scene every role.
    if (rules.whole_scenes or dataset.split.folds) and dataset.tile_side:
        changes.append(_whole_scenes)
    if dataset.split.folds:
        changes.append(_pooled)
    elif rules.separate_scenes and dataset.cut_from_scenes:
        changes.append(_pooled_if_scenes_straddle)
    if not changes:
        return dataset
    return replace(
        dataset,
        find=partial(_find, dataset.find, changes),
        reading=dataset.reading + "".join(change.__name__ for change in changes),
    )


def _find(find: Callable[[Path], Listing], changes: list[Change], root: Path) -> Listing:
    listing = find(root)
    for change in changes:
        listing.samples = change(listing.samples)
    return listing


def _whole_scenes(samples: list[Sample]) -> list[Sample]:
    return [replace(sample, tiling=tiling.whole) for sample in samples]


def _pooled_if_scenes_straddle(samples: list[Sample]) -> list[Sample]:
    splits = defaultdict(set)
    for sample in samples:
        if sample.scene:
            splits[sample.group or sample.scene].add(sample.split)
    return samples if all(len(found) == 1 for found in splits.values()) else _pooled(samples)


def _pooled(samples: list[Sample]) -> list[Sample]:
    """With every sample in train, ingest cuts the splits anew and keeps each group whole."""
    uses = Counter(sample.name for sample in samples)
    return [
        replace(s, split="train", name=s.name if uses[s.name] == 1 else f"{s.name}_{s.split}")
        for s in samples
    ]
