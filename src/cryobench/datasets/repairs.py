"""Cut a user's dataset so that no copy and no overlap lies on two sides of a split.

The plain cut stands if it has no such leak. Else linked groups move together. If that leaves too
few places, the latest dates are held out, and failing that the two ends of the ground.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from cryobench.config import SplitSettings
from cryobench.core.diagnostics import Diagnostic
from cryobench.core.errors import DataError
from cryobench.core.text import count, few
from cryobench.datasets.declaration import Split
from cryobench.datasets.leaks import Item, centres, copies, overlapping_across, overlapping_items
from cryobench.datasets.manifest import Tile
from cryobench.datasets.splits import PERCENT, cut_folds, cut_tiles, share_of

# Of the tiles. With less, one great cluster has gone to the test, and the cut is of no use.
LEAST_TO_TRAIN_ON = 1 / 3

Pair = tuple[Item, Item]


class Cut(NamedTuple):
    tiles: list[Tile]
    by: Literal["", "date", "strips"] = ""
    diagnostics: Sequence[Diagnostic] = ()


def cut_without_leaks(
    items: Sequence[Item], present: Collection[Split], settings: SplitSettings
) -> Cut:
    """`present` are the splits that the files give."""
    cutter = _Cutter(items, present, settings)
    if settings.by == "date":
        return cutter.by_date()
    try:
        plain = Cut(cutter.cut())
    except DataError:
        # One or two places, each a group, can still be followed through their dates.
        if not (settings.val or settings.test or settings.folds):
            with suppress(DataError):
                return cutter.by_date()
        raise
    overlaps = list(overlapping_items(cutter.own))
    if not (crossing := _crossing(plain, [*cutter.copies, *overlaps])):
        return plain
    with suppress(DataError):
        return cutter.by_place([*cutter.copies, *overlaps], crossing)
    are_dates = all(one.sample.date != other.sample.date for one, other in crossing)
    is_hers = any(item.sample.group for item in items) and not _crossing(plain, cutter.copies)
    if settings.val or settings.test or (is_hers and are_dates):
        return plain
    for repair in (cutter.by_date, cutter.in_strips):
        with suppress(DataError):
            return repair()
    return plain


def _crossing(cut: Cut, pairs: Iterable[Pair]) -> list[Pair]:
    sides = {(tile.found_in, tile.sample): (tile.split, tile.roles) for tile in cut.tiles}
    return [(one, other) for one, other in pairs if sides[one.key] != sides[other.key]]


class _Cutter:
    """Each way of cutting raises DataError where it cannot be used. `own` are the images that are
    cut, and not those of a split that the files give."""

    def __init__(
        self, items: Sequence[Item], present: Collection[Split], settings: SplitSettings
    ) -> None:
        self._items, self._present, self._settings = items, present, settings
        self.own = [i for i in items if i.tiles and (settings.folds or i.sample.split == "train")]
        self.copies = list(copies(self.own))

    def cut(self, units: dict[Item, str] | None = None, order: Sequence[str] = ()) -> list[Tile]:
        """With `units` in place of groups. Any `order` is theirs from training's end to test's."""
        settings, groups = self._settings, {i.key: i.tiles[0].group for i in self._items if i.tiles}
        tiles = [
            tile.model_copy(update={"group": units[item]}) if units and item in units else tile
            for item in self._items
            for tile in item.tiles
        ]
        if settings.folds:
            found = cut_folds(tiles, settings, are_blocks=False, order=order)
        else:
            wanted = [split for split in PERCENT if split not in self._present and order]
            if len(order) <= len(wanted) and order:
                raise DataError(f"there are too few to cut {' and '.join(wanted)} from")
            rest, named = list(order), dict[str, tuple[str, ...]]()
            for split in wanted:
                named[split] = tuple(rest.pop() for _ in range(share_of(split, len(order))))
            found = cut_tiles(tiles, self._present, settings.model_copy(update=named))
        return [t.model_copy(update={"group": groups[t.found_in, t.sample]}) for t in found]

    def _units(self, pairs: Iterable[Pair], *traits: Callable[[Item], object]) -> dict[Item, str]:
        """A name for each image, shared by those that are paired or have a trait in common. That
        of a group which the user has held out wins."""
        linked, first = DisjointSet(self.own), dict[object, Item]()
        for item in self.own:
            for trait in traits:
                linked.merge(item, first.setdefault((trait, trait(item)), item))
        for pair in pairs:
            linked.merge(*pair)
        held_out = [*(self._settings.test or ()), *(self._settings.val or ())]
        units: dict[Item, str] = {}
        for subset in linked.subsets():
            groups = {*map(_group, subset)}
            named = [group for group in held_out if group in groups]
            name = min(groups) if _group in traits else min(str(item.key) for item in subset)
            units |= {i: _group(i) if _group(i) in named else [*named, name][0] for i in subset}
        return units

    def by_place(self, pairs: Sequence[Pair], crossing: Sequence[Pair]) -> Cut:
        tiles = self.cut(self._units(pairs, _group))
        cut = [tile for tile in tiles if tile.roles or tile.found_in == "train"]
        trained = np.mean([np.equal(tile.roles or [tile.split], "train") for tile in cut])
        if trained < LEAST_TO_TRAIN_ON:
            raise DataError("it leaves too little to train on")
        message = "images that are copies or overlap on the ground were kept in one split"
        cases = [f"{one} and {other}" for one, other in crossing]
        return Cut(tiles, "", [Diagnostic("split", message, cases=cases)])

    def by_date(self) -> Cut:
        if undated := [str(item) for item in self.own if not item.sample.date]:
            raise DataError(
                f"split.by: {few(undated, 3)} must have one date in its name, as in lake_2021-08-30"
            )
        units = self._units(self.copies, lambda item: item.sample.date, _scene)
        latest = {units[item]: None for item in sorted(self.own, key=lambda i: str(i.sample.date))}
        try:
            return Cut(self.cut(units, list(latest)), "date")
        except DataError as error:
            raise DataError(
                f"split.by: it has {count(len(latest), 'date')}, and {error}"
            ) from error

    def in_strips(self) -> Cut:
        """Validation is at one end and test at the other, and what overlaps either is left out."""
        if self._settings.folds or not all(item.source.place for item in self.own):
            raise DataError("strips are for one cut of georeferenced images")
        units, places = self._units(self.copies, _group), centres(self.own)
        longest = np.linalg.svd(places - places.mean(axis=0), full_matrices=False)[2][0]
        along = np.argsort(
            places @ longest * np.sign(longest[np.abs(longest).argmax()]), kind="stable"
        )
        order = list({units[self.own[index]]: None for index in along})
        val = 0 if "val" in self._present else share_of("val", len(order))
        test = len(order) - (0 if "test" in self._present else share_of("test", len(order)))
        tiles = self.cut(units, [*order[val:test], *order[:val], *order[test:]])
        sources, before = {item.key: item.source for item in self.own}, len(tiles)
        while between := overlapping_across(tiles, sources):
            tiles = [tile for tile in tiles if id(tile) not in between]
        if len({tile.split for tile in tiles}) < 3:
            raise DataError("nothing is left between its ends")
        message = (
            "the images overlap throughout, so the splits are strips of the ground, and "
            f"{count(before - len(tiles), 'tile')} between them cannot be used. Scores are "
            "optimistic for other places"
        )
        return Cut(tiles, "strips", [Diagnostic("split", message, severity="misleading")])


def _group(item: Item) -> str:
    return item.tiles[0].group


def _scene(item: Item) -> str:
    return item.tiles[0].scene
