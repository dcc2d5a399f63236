"""For each protocol: mIoU by dataset, the average and the average rank."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from cryobench.ledger import Result


@dataclass(frozen=True)
class Entry:
    """An encoder on a dataset, over its seeds. With any seed missing there is no score."""

    results: Sequence[Result]

    @property
    def values(self) -> list[float]:
        found = [scores.miou for result in self.results if (scores := result.scores)]
        return found if len(found) == len(self.results) else []

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values) if self.values else None

    @property
    def flagged(self) -> bool:
        return any(result.warnings for result in self.results)

    def __str__(self) -> str:
        if not self.values:
            return "failed" if any(r.status == "failed" for r in self.results) else "pending"
        spread = f" ± {statistics.stdev(self.values):.2f}" if len(self.values) > 1 else ""
        return f"{self.mean:.2f}{spread}"


@dataclass(frozen=True)
class Row:
    encoder: str
    entries: list[Entry]
    average: float | None
    rank: float | None


@dataclass(frozen=True)
class Leaderboard:
    title: str
    datasets: list[str]
    rows: list[Row]

    @property
    def note(self) -> str:
        """Every stratum gives at least one tile, so a small dataset gives more than its share."""
        sizes: dict[str, set[int]] = defaultdict(set)
        for entry in (entry for row in self.rows for entry in row.entries):
            for job in (r.chosen.job for r in entry.results if r.cell.fraction < 1 and r.chosen):
                sizes[f"{len(job.data.manifest.split('train')):,} in {job.training.dataset}"].add(
                    len(job.tiles)
                )
        parts = [f"{'/'.join(map(str, sorted(used)))} of {whole}" for whole, used in sizes.items()]
        return f"Training tiles: {', '.join(parts)}." if parts else ""


def leaderboards(results: Sequence[Result]) -> list[Leaderboard]:
    grouped: dict[str, dict[str, dict[str, list[Result]]]] = {}
    for result in results:
        cell = result.cell
        by_dataset = grouped.setdefault(cell.board, {}).setdefault(cell.encoder, defaultdict(list))
        by_dataset[cell.dataset].append(result)
    datasets = list(dict.fromkeys(result.cell.dataset for result in results))
    return [
        _board(
            title, datasets, {e: [Entry(found[d]) for d in datasets] for e, found in rows.items()}
        )
        for title, rows in grouped.items()
    ]


def _board(title: str, datasets: list[str], entries: dict[str, list[Entry]]) -> Leaderboard:
    means = {
        e: [entry.mean for entry in row if entry.mean is not None] for e, row in entries.items()
    }
    complete = {encoder: row for encoder, row in means.items() if len(row) == len(datasets)}
    ranks = average_ranks(complete)
    averages = {encoder: statistics.fmean(row) for encoder, row in complete.items()}
    rows = [Row(e, row, averages.get(e), ranks.get(e)) for e, row in entries.items()]
    rows.sort(key=lambda row: (row.average is None, -(row.average or 0)))
    return Leaderboard(title, datasets, rows)


def average_ranks(scores: dict[str, list[float]]) -> dict[str, float]:
    """1 is best, and tied models share the mean of their places."""
    columns = list(zip(*scores.values(), strict=True))

    def rank(value: float, column: Sequence[float]) -> float:
        return sum(other > value for other in column) + (column.count(value) + 1) / 2

    return {name: statistics.fmean(map(rank, row, columns)) for name, row in scores.items()}
