"""Cut the splits that a dataset lacks from its training data, keeping each group whole."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from cryobench.config import SplitSettings
from cryobench.core.errors import DataError, unknown
from cryobench.core.hashing import seeded_order
from cryobench.core.progress import count
from cryobench.datasets.declaration import Split
from cryobench.datasets.manifest import Tile

PERCENT: dict[Split, int] = {"test": 20, "val": 10}
MOST_DRAWS = 50


def share_of(split: Split, groups: int) -> int:
    """How many of so many groups are cut for a split."""
    return max(1, (groups * PERCENT[split] + 50) // 100)


def classes_by_group(tiles: Iterable[Tile]) -> dict[str, set[int]]:
    found: dict[str, set[int]] = defaultdict(set)
    for tile in tiles:
        found[tile.group].update(index for index, pixels in enumerate(tile.class_pixels) if pixels)
    return found


def cut_with_every_class(
    classes_of: Mapping[str, set[int]], present: Collection[Split], settings: SplitSettings
) -> dict[str, Split]:
    """The first seeded cut that leaves the fewest classes out of a split. With a class absent
    from validation, a model that ignores it would be chosen."""
    classes, cuts = set().union(*classes_of.values()), []
    for draw in range(MOST_DRAWS):
        cut = cut_splits(classes_of, present, settings, draw)
        found = {(split, index) for group, split in cut.items() for index in classes_of[group]}
        gaps = len(set(cut.values())) * len(classes) - len(found)
        if not gaps:
            return cut
        cuts.append((gaps, cut))
    return min(cuts, key=lambda entry: entry[0])[1]


def cut_splits(
    groups: Iterable[str], present: Collection[Split], settings: SplitSettings, draw: int = 0
) -> dict[str, Split]:
    """The split of each group in the training data. `present` are those the files supply."""
    order = seeded_order(set(groups), settings.seed + (draw << 32))
    named: dict[Split, tuple[str, ...] | None] = {"test": settings.test, "val": settings.val}
    assigned: dict[str, Split] = {}
    for split, names in named.items():
        if names and split in present:
            raise DataError(
                f"split.{split} names groups, but the files already give a {split} split"
            )
        for name in names or ():
            if name not in order:
                raise DataError(f"split.{split}: {unknown('group', name, sorted(order))}")
            assigned[name] = split

    free = [group for group in order if group not in assigned]
    for split in PERCENT:
        if split not in present and not named[split]:
            size = share_of(split, len(order))
            assigned |= dict.fromkeys(free[:size], split)
            free = free[size:]
    if not free:
        missing = " and ".join(split for split in PERCENT if split not in present)
        raise DataError(
            f"the training data has {count(len(order), 'group')} ({', '.join(sorted(order))}): "
            f"none is left to train on once {missing} are cut. Add scenes, choose a finer "
            "`group`, or supply {split} folders"
        )
    return assigned | dict.fromkeys(free, "train")
