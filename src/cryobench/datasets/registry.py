"""The datasets that a study can name, as its recipe and folds split and tile them."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from cryobench.config import FolderSettings, Settings
from cryobench.config.recipes import Rules
from cryobench.core import tiling
from cryobench.core.errors import SettingsError, unknown
from cryobench.datasets.builtin import BUILT_IN
from cryobench.datasets.declaration import Dataset, Listing, Sample
from cryobench.datasets.folders import folder_dataset

Change = Callable[[list[Sample]], list[Sample]]


def available_datasets(settings: Settings | None = None) -> dict[str, Dataset]:
    """The user's declaration wins, so that a new built-in name never breaks a study."""
    found = dict(BUILT_IN)
    for name, block in settings.datasets.items() if settings else ():
        if isinstance(block, FolderSettings):
            found[name] = folder_dataset(name, block)
        elif name in BUILT_IN:
            reading = found[name].reading + block.split.model_dump_json(exclude_defaults=True)
            found[name] = replace(found[name], split=block.split, reading=reading)
        else:
            raise SettingsError(
                f"datasets.{name} needs images, masks, bands and classes. `split` is enough only "
                f"for a built-in dataset: {unknown('name', name, BUILT_IN)}"
            )
    return found


def under_rules(dataset: Dataset, rules: Rules) -> Dataset:
    """A dataset that no rule concerns stays as it is, and shares its manifest between recipes."""
    # The names enter the key of the manifest.
    changes: dict[str, Change] = {}
    # The paper tiles a scene by its split, and a fold gives each scene every role.
    if (rules.whole_scenes or dataset.split.folds) and dataset.tile_side:
        changes["_whole_scenes"] = _whole_scenes
    if dataset.split.folds:
        changes["_pooled"] = _pooled
    elif rules.separate_scenes and dataset.cut_from_scenes:
        changes["_pooled_if_scenes_straddle"] = _pooled_if_scenes_straddle
    if not changes:
        return dataset
    return replace(
        dataset,
        find=partial(_find, dataset.find, list(changes.values())),
        reading=dataset.reading + "".join(changes),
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
