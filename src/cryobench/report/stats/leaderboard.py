"""Models in order: on each protocol's leaderboard, and on each dataset across protocols."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from cryobench.config.protocols import Protocol
from cryobench.evaluation.results import Result
from cryobench.experiment.grid import Cell
from cryobench.experiment.selection import default_model, merit
from cryobench.experiment.study import Study


@dataclass(frozen=True)
class Entry:
    """An encoder on a dataset, over its seeds. With any seed missing there is no score."""

    results: Sequence[Result]

    @cached_property
    def values(self) -> list[float]:
        found = [scores.miou for result in self.results if (scores := result.scores)]
        return found if len(found) == len(self.results) else []

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values) if self.values else None

    @property
    def flagged(self) -> bool:
        return any(result.flagged for result in self.results)

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.values) if len(self.values) > 1 else None

    def __str__(self) -> str:
        if not self.results:
            return "not entered"
        if not self.values:
            return "failed" if any(r.status == "failed" for r in self.results) else "pending"
        spread = "" if self.deviation is None else f" ± {self.deviation:.2f}"
        return f"{self.mean:.2f}{spread}"


@dataclass(frozen=True)
class Row:
    """`name` is what people call the encoder, and `entries` are by dataset."""

    encoder: str
    name: str
    entries: dict[str, Entry]
    average: float | None
    rank: float | None


@dataclass(frozen=True)
class Leaderboard:
    """`rows` are by encoder, the best first. Their averages and ranks are over the `averaged`
    datasets, in which no labels count twice."""

    title: str
    protocol: Protocol
    fraction: float
    datasets: list[str]
    rows: dict[str, Row]
    averaged: list[str]

    @property
    def name(self) -> str:
        """For files."""
        share = f"-{100 * self.fraction:g}" if self.protocol.names_share(self.fraction) else ""
        return f"{self.protocol}{share}"

    @property
    def averages(self) -> dict[str, float]:
        """Of the models that have every cell."""
        return {name: row.average for name, row in self.rows.items() if row.average is not None}

    def averages_without(self, dataset: str) -> dict[str, float]:
        """Of the same models, the best first."""
        found = {
            name: statistics.fmean(
                self.rows[name].entries[d].mean or 0 for d in self.averaged if d != dataset
            )
            for name in self.averages
        }
        return dict(sorted(found.items(), key=lambda pair: -pair[1]))

    @property
    def note(self) -> str:
        """Every stratum gives at least one tile, so a small dataset gives more than its share."""
        parts = []
        for dataset in self.datasets if self.fraction < 1 else ():
            results = (r for row in self.rows.values() for r in row.entries[dataset].results)
            if jobs := [result.chosen for result in results if result.chosen]:
                used = "/".join(map(str, sorted({len(job.tiles) for job in jobs})))
                parts.append(
                    f"{used} of {len(jobs[0].data.manifest.split('train')):,} in {dataset}"
                )
        return f"Training tiles: {', '.join(parts)}." if parts else ""


def leaderboards(results: Sequence[Result], repeats: Collection[str] = ()) -> list[Leaderboard]:
    grouped: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        grouped[result.cell.board].append(result)
    datasets = list(dict.fromkeys(result.cell.dataset for result in results))
    return [
        _board(own, datasets, [d for d in datasets if d not in repeats]) for own in grouped.values()
    ]


def _board(results: Sequence[Result], datasets: list[str], averaged: list[str]) -> Leaderboard:
    found: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        found[result.cell.encoder][result.cell.dataset].append(result)
    entries = {name: {d: Entry(own[d]) for d in datasets} for name, own in found.items()}
    standing = standings({name: [row[d].mean for d in averaged] for name, row in entries.items()})
    called = {result.cell.encoder: result.cell.called for result in results}
    rows = {
        name: Row(name, called[name], entries[name], *place) for name, place in standing.items()
    }
    cell = results[0].cell
    if not cell.protocol.trained:
        rows = {
            name: replace(row, rank=_rank_where_entered(row, rows)) for name, row in rows.items()
        }
    return Leaderboard(cell.board, cell.protocol, cell.fraction, datasets, rows, averaged)


def _rank_where_entered(own: Row, rows: Mapping[str, Row]) -> float:
    """Masks are often made for one dataset, and are not to go unranked for lack of the others."""
    places = []
    for dataset in (name for name, entry in own.entries.items() if entry.values):
        scores = {name: row.entries[dataset].values for name, row in rows.items()}
        places.append(average_ranks({n: v for n, v in scores.items() if v})[own.encoder])
    return statistics.fmean(places)


def standings(
    scores: Mapping[str, Sequence[float | None]],
) -> dict[str, tuple[float | None, float | None]]:
    """Each model's average and average rank, the best first. One with a gap gets neither."""
    complete = {
        name: [value for value in row if value is not None]
        for name, row in scores.items()
        if None not in row
    }
    averages = {name: statistics.fmean(row) for name, row in complete.items()}
    ranks = average_ranks(complete)
    order = sorted(scores, key=lambda name: (name not in complete, -averages.get(name, 0)))
    return {name: (averages.get(name), ranks.get(name)) for name in order}


def average_ranks(scores: dict[str, list[float]]) -> dict[str, float]:
    """1 is best, and tied models share the mean of their places."""
    columns = list(zip(*scores.values(), strict=True))

    def rank(value: float, column: Sequence[float]) -> float:
        return sum(other > value for other in column) + (column.count(value) + 1) / 2

    return {name: statistics.fmean(map(rank, row, columns)) for name, row in scores.items()}


@dataclass(frozen=True)
class Contender:
    """An encoder under one protocol, with all its seeds.

    `best` is the seed that `export` would take. `boards` has several where protocols share their
    trainings, as U-Net's frozen and finetune do. `overtaken_by` is set where it is the first only
    by default, since validation is too thin to choose by.
    """

    entry: Entry
    best: Result
    boards: list[str]
    overtaken_by: "Contender | None" = None

    @property
    def name(self) -> str:
        return self.best.cell.model

    def stands_for(self, cell: Cell) -> bool:
        return cell.encoder == self.best.cell.encoder and cell.board in self.boards


def contenders(
    study: Study, results: Sequence[Result], boards: Sequence[Leaderboard], dataset: str
) -> list[Contender]:
    """The first is the one that `export` takes. Masks from another tool come last."""
    found: dict[tuple[str, ...], Contender] = {}
    for board in boards:
        for encoder, row in board.rows.items():
            entry = row.entries[dataset]
            if ready := [result for result in entry.results if result.jobs or result.evaluation]:
                same = encoder, *(result.folder for result in entry.results)
                contender = Contender(entry, max(ready, key=_merit), [])
                found.setdefault(same, contender).boards.append(board.title)
    # A tie goes to the first in the grid, and not by the leaderboards' order, which is the test's.
    places = {result.cell: place for place, result in enumerate(results)}
    in_grid_order = sorted(found.values(), key=lambda own: places[own.best.cell])
    ranked = sorted(in_grid_order, key=lambda own: _merit(own.best), reverse=True)
    trained = {r.cell: r.jobs[0] for r in results if r.jobs and r.cell.dataset == dataset}
    if (cell := default_model(study, trained)) and not ranked[0].stands_for(cell):
        default = next(own for own in ranked if own.stands_for(cell))
        is_sound, miou = _merit(default.best)
        if (is_sound, miou + study.settings.recipe_in_force.head_start) > _merit(ranked[0].best):
            others = (own for own in ranked if own is not default)
            return [replace(default, overtaken_by=ranked[0]), *others]
    return ranked


def _merit(result: Result) -> tuple[bool, float]:
    return merit(result.val_counts) if result.jobs else (False, -1.0)
