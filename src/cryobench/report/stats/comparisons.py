"""Every pair of models on a leaderboard, by dataset and on the average."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from cryobench.config.protocols import Protocol
from cryobench.core.hashing import content_key
from cryobench.evaluation.results import Result
from cryobench.experiment.data import IngestedDataset
from cryobench.metrics.intervals import (
    Interval,
    Sampled,
    by_group,
    interval,
    letters,
    miou_draws,
    miou_freedom,
    miou_without_each,
    scene_interval,
)
from cryobench.report.stats.leaderboard import Entry, Leaderboard, Row

AVERAGE = "average"
WITHHELD, LOCAL = "withheld for a leak", "for these places only"
OVER_SCENES = "the paper's interval, which takes scenes as independent"


class Guest(NamedTuple):
    """A model from another leaderboard, to be compared with each one on this."""

    protocol: Protocol
    row: Row


@dataclass(frozen=True)
class Comparison:
    """One model's mIoU minus another's. Every verdict on a pair is read from its interval.

    `family` is the number of comparisons that the interval allows for. `limit` is WITHHELD or
    LOCAL where there is no interval, and else empty. On a leaderboard, it is of the models `a`
    and `b`.
    """

    ours: Sequence[Sampled]
    theirs: Sequence[Sampled]
    family: int
    limit: str
    dataset: str = ""
    a: str = ""
    b: str = ""

    @cached_property
    def difference(self) -> Interval:
        found = interval(self.ours, self.theirs, self.family)
        return Interval(found.value) if self.limit else found

    @cached_property
    def over_scenes(self) -> Interval:
        found = scene_interval(self.ours, self.theirs)
        return Interval(found.value) if self.limit == WITHHELD else found

    @property
    def beside(self) -> Interval | None:
        """The paper's interval, where it rests on other units than ours and no leak voids it."""
        is_grouped = any(len(part.without_each) < part.scenes for part in self.ours)
        is_shown = is_grouped and self.over_scenes.low is not None
        return self.over_scenes if is_shown else None

    @property
    def told_apart(self) -> bool:
        _, low, high, *_ = self.difference
        return low is not None and high is not None and (low > 0 or high < 0)

    @property
    def verdict(self) -> str:
        if self.told_apart:
            return "ahead" if self.difference.value > 0 else "behind"
        return self.limit or "not apart"

    def in_words(self, digits: int) -> str:
        """The difference with its intervals, each under its name."""
        spans = []
        if self.difference.low is not None:
            allowing = f", allowing for {self.family:,} comparisons" * (self.family > 1)
            spans.append("95 % interval {1} to {2}".format(*signed(self.difference, digits)))
            spans[0] += allowing
        if self.beside:
            spans.append(f"{OVER_SCENES}: " + "{1} to {2}".format(*signed(self.beside, digits)))
        return f"{self.difference.value:+.{digits}f}" + f" ({'; '.join(spans)})" * bool(spans)


def signed(found: Interval, digits: int) -> list[str]:
    """The value and any ends. An end is not rounded to zero, which would hide its verdict."""
    ends = [end for end in found[1:3] if end is not None]
    kept = (np.sign(end) * max(abs(end), 10**-digits) for end in ends)
    return [f"{number:+.{digits}f}" for number in (found.value, *kept)]


class Resampled:
    """Every evaluation, resampled by scenes and by groups. Those of one dataset are paired, and
    so are those of `twins`.

    `scenes` has each dataset's test scenes, in the one order in which `counts` gives them, and
    `groups` the numbers of their independent groups.
    """

    def __init__(
        self,
        results: Sequence[Result],
        data: Mapping[str, IngestedDataset],
        draws: int,
        skip_absent: bool,
        twins: Mapping[str, str],
    ) -> None:
        self._skip_absent = skip_absent
        self.scenes: dict[str, tuple[str, ...]] = {}
        by_dataset: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        orders: dict[str, tuple[str, ...]] = {}
        for result in results:
            if result.evaluation:
                dataset, own = result.cell.dataset, result.evaluation.scenes
                order = orders.setdefault(twins.get(dataset, dataset), own.names)
                self.scenes[dataset] = order
                by_dataset[dataset][result.folder] = own.in_order(order)
        self.groups = {name: data[name].groups_of(scenes) for name, scenes in self.scenes.items()}
        self._limits = {
            name: WITHHELD if data[name].has_leak else LOCAL * bool(data[name].few_places)
            for name in self.scenes
        }
        self._counts = dict(by_dataset)
        self._draws: dict[tuple[str, str], np.ndarray] = {}
        self._sampled: dict[tuple[str, ...], Sampled] = {}
        for dataset, counts in by_dataset.items():
            seed = int(content_key(twins.get(dataset, dataset)), 16)
            rows = miou_draws(list(counts.values()), draws, seed, skip_absent)
            self._draws |= zip(product([dataset], counts), rows, strict=True)

    def limit(self, dataset: str) -> str:
        """Why its models get no verdict, or empty. The average takes the gravest of any."""
        own = [limit for name, limit in self._limits.items() if dataset in (name, AVERAGE)]
        return next((limit for limit in (WITHHELD, LOCAL) if limit in own), "")

    def counts(self, result: Result) -> np.ndarray:
        """Each scene's confusion matrix."""
        return self._counts[result.cell.dataset][result.folder]

    def of_entry(self, entry: Entry) -> list[Sampled]:
        """Empty if it has no score."""
        if not entry.values:
            return []
        dataset = entry.results[0].cell.dataset
        key = dataset, *(result.folder for result in entry.results)
        if key not in self._sampled:
            groups = [by_group(self.counts(r), self.groups[dataset]) for r in entry.results]
            self._sampled[key] = Sampled(
                np.array(entry.values),
                np.mean([self._draws[dataset, folder] for folder in key[1:]], axis=0),
                len(self.scenes[dataset]),
                np.mean([miou_without_each(own, self._skip_absent) for own in groups], axis=0),
                miou_freedom(groups[0]),
            )
        return [self._sampled[key]]

    def of(self, row: Row, averaged: Sequence[str]) -> dict[str, list[Sampled]]:
        """By dataset and for the average, where it has a score."""
        found = {name: own for name, entry in row.entries.items() if (own := self.of_entry(entry))}
        every = [part for name, [part] in found.items() if name in averaged]
        return found if row.average is None else found | {AVERAGE: every}


class Contest:
    """A leaderboard with its intervals. `guests` are by the name that they go by here, and
    `rows` are the board's and theirs."""

    def __init__(
        self, board: Leaderboard, resampled: Resampled, guests: Mapping[str, Guest]
    ) -> None:
        self.board, self.guests, self._resampled = board, guests, resampled
        self.rows = board.rows | {name: guest.row for name, guest in guests.items()}
        self._sampled = {name: resampled.of(row, board.averaged) for name, row in self.rows.items()}
        # Each guest is a family of its own, so that inviting one moves no other verdict.
        families = [
            list(combinations(board.rows, 2)),
            *(list(product(board.rows, [guest])) for guest in guests),
        ]
        self.comparisons = [
            comparison
            for dataset in (*board.datasets, AVERAGE)
            for family in families
            for comparison in self._compare(dataset, family)
        ]
        self._by_pair = {(c.dataset, c.a, c.b): c for c in self.comparisons}
        self.averages = {name: interval(self._sampled[name][AVERAGE]) for name in board.averages}
        self.over_scenes = {n: scene_interval(self._sampled[n][AVERAGE]) for n in board.averages}
        self.limit = resampled.limit(AVERAGE)
        self.letters = self._letters()

    def of_twins(self, dataset: str, first: str) -> list[Comparison]:
        """Each model's score on a dataset, less that on the `first` with the same labels."""
        both = {
            n: s
            for n, s in self._sampled.items()
            if n in self.board.rows and {dataset, first} <= {*s}
        }
        limit = self._resampled.limit(dataset) or self._resampled.limit(first)
        return [
            Comparison(s[dataset], s[first], len(both), limit, dataset, n, first)
            for n, s in both.items()
        ]

    def between(self, a: str, b: str, dataset: str = AVERAGE) -> Comparison | None:
        if found := self._by_pair.get((dataset, b, a)):
            return replace(found, a=a, b=b, ours=found.theirs, theirs=found.ours)
        return self._by_pair.get((dataset, a, b))

    def _compare(self, dataset: str, pairs: Sequence[tuple[str, str]]) -> Iterator[Comparison]:
        scored = [pair for pair in pairs if all(dataset in self._sampled[name] for name in pair)]
        for a, b in scored:
            sides = self._sampled[a][dataset], self._sampled[b][dataset]
            limit = self._resampled.limit(dataset)
            yield Comparison(*sides, len(scored), limit, dataset, a, b)

    def _letters(self) -> dict[str, str]:
        """Empty where there is no verdict."""
        if self.limit:
            return {}
        ranked = list(self.averages)
        apart = [p for p in combinations(ranked, 2) if self._by_pair[AVERAGE, *p].told_apart]
        return letters(ranked, apart)
