"""Every rate that a cell tried, and what became of it."""

from collections import Counter
from collections.abc import Iterator

from cryobench.experiment.jobs import Job
from cryobench.experiment.results import Result
from cryobench.render.tables import CsvRow, Table, Value
from cryobench.report.analysis import Analysis

CANDIDATE_COLUMNS = ("fold", "lr", "status", "steps", "val_miou", "chosen")


def candidate_rows(analysis: Analysis, result: Result) -> Iterator[CsvRow]:
    """None for a cell that had no rates to choose from."""
    if len({training.lr for training in result.candidates}) < 2:
        return
    chosen = {job.training for job in result.choice.jobs} if result.choice else set()
    for training, job in result.candidates.items():
        steps, counts = _reached(job)
        yield {
            "fold": training.part + 1 if isinstance(training.part, int) else None,
            "lr": training.lr,
            "status": analysis.ledger.status(training)[0],
            "steps": steps,
            "val_miou": analysis.study.scores(counts).miou if counts else None,
            "chosen": training in chosen,
        }


def _reached(job: Job | None) -> tuple[int, list[list[int]] | None]:
    if job and job.ending:
        return job.record.history.steps, job.record.history.best.counts if job.is_done else None
    return max(job.rungs.items(), default=(0, None)) if job else (0, None)


def halving_table(analysis: Analysis) -> Table | None:
    board = analysis.search_board
    if not (board and any(result.pruned for result in analysis.results)):
        return None
    rates = analysis.study.settings.lr_search.rates
    rows: list[list[Value]] = []
    for name, row in board.rows.items():
        for dataset, entry in row.entries.items():
            found = [own for result in entry.results for own in candidate_rows(analysis, result)]
            fates = (Counter(_fate(own) for own in found if own["lr"] == lr) for lr in rates)
            rows.append([name, dataset, *map(_in_words, fates)])
    return Table(
        "halving",
        "What became of each rate",
        ["encoder", "dataset", *(f"{rate:g}" for rate in rates)],
        rows,
        "A pruned rate was behind on validation, and was stopped early. It might have caught up: "
        "set lr_search.halving to false and run again, and it goes on from where it stopped.",
        labels=2 + len(rates),
    )


def _fate(row: CsvRow) -> str:
    if row["status"] == "pruned":
        return f"pruned at step {row['steps']}"
    return "chosen" if row["chosen"] else str(row["status"])


def _in_words(fates: Counter[str]) -> str:
    return ", ".join(fate + f" ({n})" * (fates.total() > 1) for fate, n in fates.most_common())
