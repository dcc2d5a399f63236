"""From a dataset's files to its manifest: check everything, then split."""

from collections import defaultdict
from pathlib import Path

from cryobench.datasets.declaration import SPLITS, Dataset, Sample, Split
from cryobench.datasets.inspection import Inspection, InspectionCache, inspect
from cryobench.datasets.manifest import Manifest, Tile
from cryobench.datasets.splits import cut_splits
from cryobench.errors import DataError, bullets
from cryobench.parallel import map_on_cores
from cryobench.progress import count


def survey(dataset: Dataset, root: Path, cache: InspectionCache) -> Manifest:
    """Raises one DataError that lists every problem. `cache` is brought up to date."""
    try:
        return _survey(dataset, root, cache)
    except _Problems as problems:
        found = problems.args[0]
    except (DataError, OSError) as error:
        found = [str(error)]
    raise DataError(bullets(f"dataset {dataset.name} has {count(len(found), 'problem')}", found))


class _Problems(Exception):
    pass


def _survey(dataset: Dataset, root: Path, cache: InspectionCache) -> Manifest:
    listing = dataset.find(root)
    present = {sample.split for sample in listing.samples}
    training = [sample for sample in listing.samples if sample.split == "train"]
    lone = training[0] if len(training) == 1 and present != set(SPLITS) else None

    def attempt(sample: Sample) -> tuple[str, Inspection] | DataError:
        try:
            return inspect(dataset, sample, sample is lone, cache)
        except DataError as error:
            return error

    outcomes = map_on_cores(attempt, listing.samples, f"ingest {dataset.name}")
    cache.entries = dict(outcome for outcome in outcomes if isinstance(outcome, tuple))
    if problems := listing.problems + [str(o) for o in outcomes if isinstance(o, DataError)]:
        raise _Problems(problems)
    if not training:
        raise DataError("it has no train split. Add a train folder, or drop {split} from the paths")

    tiles, warnings = [], list(listing.warnings)
    for inspection in cache.entries.values():
        labelled = [tile for tile in inspection.tiles if any(tile.class_pixels)]
        tiles += labelled
        if not labelled:
            first = inspection.tiles[0]
            warnings.append(f"{first.found_in}/{first.sample} has no labelled pixel; left out")
    if empty := [split for split in present if all(tile.split != split for tile in tiles)]:
        raise DataError(f"{empty[0]} has no labelled pixel: all are nodata or ignored")

    split_of = cut_splits((t.group for t in tiles if t.split == "train"), present, dataset.split)
    tiles = [
        tile.model_copy(update={"split": split_of[tile.group]}) if tile.split == "train" else tile
        for tile in tiles
    ]
    tiles.sort(key=lambda tile: (tile.split, tile.sample, tile.box))
    warnings += _absent_classes(tiles, dataset.classes) + _mixed_types(tiles)
    warnings += _shared_groups(tiles)
    return Manifest(bands=dataset.bands, classes=dataset.classes, tiles=tiles, warnings=warnings)


def _absent_classes(tiles: list[Tile], classes: tuple[str, ...]) -> list[str]:
    effects = {
        "train": "no model can learn it",
        "val": "models are chosen without it",
        "test": "its IoU counts as 0 in the mean",
    }
    return [
        f"class '{name}' is absent from {split}, so {effects[split]}"
        for split in SPLITS
        for index, name in enumerate(classes)
        if not any(tile.class_pixels[index] for tile in tiles if tile.split == split)
    ]


def _mixed_types(tiles: list[Tile]) -> list[str]:
    examples = {tile.dtype: tile.sample for tile in tiles}
    if len(examples) == 1:
        return []
    found = ", ".join(f"{dtype} ({sample})" for dtype, sample in examples.items())
    return [f"images mix pixel types: {found}. Check that their values are on one scale"]


def _shared_groups(tiles: list[Tile]) -> list[str]:
    splits: dict[str, set[Split]] = defaultdict(set)
    for tile in tiles:
        # A group that is just the file's name means nothing across folders: 1.png is in each.
        if tile.group != tile.sample:
            splits[tile.group].add(tile.split)
    return [
        f"leak: group '{group}' is in {' and '.join(s for s in SPLITS if s in found)}"
        for group, found in splits.items()
        if len(found) > 1
    ]
