"""Cut splits, folds and few-shot subsets, keeping each group of scenes together."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import TypeVar

import numpy as np

from cryobench.config import SplitSettings
from cryobench.core.errors import DataError, unknown
from cryobench.core.hashing import seeded_order
from cryobench.core.text import count
from cryobench.datasets.declaration import Split
from cryobench.datasets.manifest import Tile, is_sparse

PERCENT: dict[Split, int] = {"test": 20, "val": 10}
MOST_DRAWS = 50
# In pixels, around the test blocks of a lone scene's folds.
USUAL_GAP = 64
# Of a class's share of a tile, by which few-shot subsets are stratified.
BINS = 3

Roles = tuple[Split, ...]
Cut = TypeVar("Cut")


def cut_tiles(
    tiles: Sequence[Tile], present: Collection[Split], settings: SplitSettings
) -> list[Tile]:
    """The tiles in their splits. Those that are not `present` in the files are cut from train."""
    classes_of = _classes_by_group(tile for tile in tiles if tile.split == "train")
    classes, sparse = set().union(*classes_of.values()), is_sparse(tiles)
    # Beside complete labels, a group with only a few extra ones would give no fair score.
    named = {*(settings.val or ()), *(settings.test or ())}
    whole = {tile.group for tile in tiles if not tile.is_extra} | named
    extra = set() if sparse else classes_of.keys() - whole
    if len(classes_of) - len(extra) <= len(PERCENT.keys() - set(present)):
        extra = set()
    corrected = {tile.group for tile in tiles if tile.corrections}

    def drawn(draw: int) -> dict[str, Split]:
        cut = cut_splits(classes_of.keys() - extra, present, settings, draw, corrected)
        return cut | dict.fromkeys(extra, "train")

    def absent(cut: dict[str, Split]) -> int:
        found = {(split, index) for group, split in cut.items() for index in classes_of[group]}
        # Spots may be too few for each split to have each class, and then training comes first.
        untrained = sum(("train", index) not in found for index in classes) * sparse
        return (len(set(cut.values())) + len(PERCENT) * untrained) * len(classes) - len(found)

    split_of = _first_best(drawn, absent)
    cut = [
        t.model_copy(update={"split": split_of[t.group]}) if t.split == "train" else t
        for t in tiles
    ]
    return sorted(cut, key=lambda tile: (tile.split, tile.sample, tile.box))


def cut_splits(
    groups: Iterable[str],
    present: Collection[Split],
    settings: SplitSettings,
    draw: int = 0,
    corrected: Collection[str] = (),
) -> dict[str, Split]:
    """The split of each group in the training data. `present` are those the files supply.
    The `corrected` groups are the last to be held out."""
    order = seeded_order(set(groups), settings.seed + (draw << 32))
    order = sorted(order, key=lambda group: group in corrected)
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


def cut_folds(
    tiles: Sequence[Tile], settings: SplitSettings, are_blocks: bool, order: Sequence[str] = ()
) -> list[Tile]:
    """The tiles with their role in each fold, in the order in which they are tested. Groups that
    are neighbours in any `order` share a fold."""
    folds = settings.folds or 0
    sizes, classes_of = Counter(tile.group for tile in tiles), _classes_by_group(tiles)
    _check(tiles, sorted(sizes), folds, "block" if are_blocks else "group")
    runs = np.array_split(_winding(tiles) if are_blocks else order, folds)
    strips = {str(group): fold for fold, run in enumerate(runs) for group in run}

    def drawn(draw: int) -> dict[str, Roles]:
        groups = seeded_order(set(sizes), settings.seed + (draw << 32))
        return _roles(groups, strips or _balanced(groups, sizes, folds), folds)

    def absent(roles: dict[str, Roles]) -> int:
        # From train or val. The folds' tests are pooled, so one of them may lack a class.
        found = {
            (fold, split, index)
            for group, own in roles.items()
            for fold, split in enumerate(own)
            for index in classes_of[group]
            if split != "test"
        }
        return 2 * folds * len(set().union(*classes_of.values())) - len(found)

    roles = _first_best(drawn, absent)
    cut = [tile.model_copy(update={"split": "test", "roles": roles[tile.group]}) for tile in tiles]
    return sorted(cut, key=lambda tile: (tile.roles.index("test"), tile.sample, tile.box))


def gap_between(blocks: Sequence[Tile], wanted: int | None) -> int:
    """In pixels. Within it of a test block, no label is trained or validated on."""
    side = min(min(block.box.height, block.box.width) for block in blocks)
    if wanted is not None and 2 * wanted >= side:
        raise DataError(
            f"split.gap: {wanted} px from each side would leave nothing of a block of {side} px. "
            f"Use at most {(side - 1) // 2}"
        )
    return min(USUAL_GAP, side // 4) if wanted is None else wanted


def stratum(class_pixels: Sequence[int]) -> tuple[int, ...]:
    """For each class: -1 if absent, or else the third (closed on the right) of its share."""
    total = max(sum(class_pixels), 1)
    return tuple(-(-BINS * pixels // total) - 1 for pixels in class_pixels)


def few_shot_subset(tiles: Sequence[Tile], fraction: float, seed: int) -> list[Tile]:
    """A prefix of one seeded order in each stratum, so a smaller fraction lies within a larger."""
    strata = defaultdict(list)
    for tile in seeded_order(tiles, seed, lambda tile: tile.name):
        strata[stratum(tile.class_pixels)].append(tile.name)
    # Exact, because 0.29 * 100 is below 29 in floating point.
    share = Fraction(str(fraction))
    chosen = {
        name
        for names in strata.values()
        for name in names[: max(1, math.floor(share * len(names)))]
    }
    return [tile for tile in tiles if tile.name in chosen]


def _first_best(drawn: Callable[[int], Cut], absent: Callable[[Cut], int]) -> Cut:
    """The first seeded cut that leaves the fewest classes out of a split. With a class absent
    from validation, a model that ignores it would be chosen."""
    tried = []
    for cut in map(drawn, range(MOST_DRAWS)):
        tried.append((missing := absent(cut), cut))
        if not missing:
            break
    return min(tried, key=lambda entry: entry[0])[1]


def share_of(split: Split, groups: int) -> int:
    """How many of so many groups are cut for a split."""
    return max(1, (groups * PERCENT[split] + 50) // 100)


def _classes_by_group(tiles: Iterable[Tile]) -> dict[str, set[int]]:
    found: dict[str, set[int]] = defaultdict(set)
    for tile in tiles:
        found[tile.group].update(index for index, pixels in enumerate(tile.class_pixels) if pixels)
    return found


def _check(tiles: Sequence[Tile], groups: Sequence[str], folds: int, unit: str) -> None:
    # Beside those that it tests, a fold needs one to validate on and one to train on.
    fewest = max(folds, 4) if folds == 2 else folds
    if len(groups) < fewest:
        raise DataError(
            f"split.folds: {folds} folds take at least {count(fewest, unit)} with labels, and "
            f"there are {len(groups)} ({', '.join(groups)}). Use another number of folds, add "
            "scenes, or choose a finer `group`"
        )
    groups_of = defaultdict(set)
    for tile in tiles:
        groups_of[tile.scene].add(tile.group)
    for scene, own in groups_of.items():
        if len(own) > 1:
            raise DataError(
                f"split.folds: scene {scene} lies in the groups {' and '.join(sorted(own))}, so a "
                "model would be tested on a scene that it trained on. Let `group` hold whole scenes"
            )


def _balanced(order: Sequence[str], sizes: Mapping[str, int], folds: int) -> dict[str, int]:
    """The fold that tests each group. Folds are even in groups, and as far as can be in tiles."""
    loads, fold_of = [(0, 0)] * folds, {}
    for group in sorted(order, key=lambda group: -sizes[group]):
        fold_of[group] = fold = loads.index(min(loads))
        loads[fold] = loads[fold][0] + 1, loads[fold][1] + sizes[group]
    return fold_of


def _winding(blocks: Sequence[Tile]) -> list[str]:
    """Their groups, in strips across the scene, so that few labels lie in a gap."""
    corners = np.array([block.box[:2] for block in blocks])
    along, across = corners.T if np.ptp(corners[:, 0]) >= np.ptp(corners[:, 1]) else corners.T[::-1]
    line = np.unique(along, return_inverse=True)[1]
    return [blocks[n].group for n in np.lexsort([np.where(line % 2, -across, across), line])]


def _roles(order: Sequence[str], fold_of: Mapping[str, int], folds: int) -> dict[str, Roles]:
    roles: dict[str, list[Split]] = {group: ["train"] * folds for group in order}
    for fold in range(folds):
        rest = [group for group in order if fold_of[group] != fold]
        # From the furthest fold. So a group validates at most once, and a block lies far from test.
        far = [group for group in rest if fold_of[group] == (fold + folds // 2) % folds]
        for group in far[: min(share_of("val", len(order)), len(rest) - 1)]:
            roles[group][fold] = "val"
    for group, fold in fold_of.items():
        roles[group][fold] = "test"
    return {group: tuple(own) for group, own in roles.items()}
