"""One table for each dataset, with all its models and any entered masks."""

import statistics
from typing import Literal

from cryobench.metrics.intervals import Interval, interval
from cryobench.render.tables import Shown, Table, Value, estimate, marked, shown
from cryobench.render.words import duration
from cryobench.report.analysis import Analysis
from cryobench.report.contenders import Contender
from cryobench.report.efficiency import Cost, cost_of
from cryobench.report.field_tables import BEST, BRACKETS, measure_cell
from cryobench.report.glaciology import Glaciology, Key, lakes_counted
from cryobench.report.leaderboard import Entry

FIELD_COLUMNS = {
    "front error, m": Key("front_error_m"),
    "lakes found, %": Key("lakes_found_percent"),
}


def miou_interval(analysis: Analysis, entry: Entry) -> Interval | None:
    if not (sampled := analysis.resampled.of_entry(entry)):
        return None
    found = interval(sampled)
    if found.low is None or found.high is None:
        return found
    return found._replace(low=max(found.low, 0), high=min(found.high, 100))


def validation_miou(analysis: Analysis, contender: Contender) -> float | None:
    """The mean over its seeds that have a model."""
    choices = [result.choice for result in contender.entry.results if result.choice]
    found = [analysis.study.scores(choice.val_counts).miou for choice in choices]
    return statistics.fmean(found) if found else None


def standings_table(
    analysis: Analysis, glaciology: Glaciology, costs: list[Cost], dataset: str
) -> Table:
    scored = [own for own in analysis.contenders[dataset] if own.entry.values]
    scored.sort(key=lambda own: -(own.entry.mean or 0))
    measures = [glaciology.over_seeds(own.entry) for own in scored]
    fields = {name: key for name, key in FIELD_COLUMNS.items() if any(key in m for m in measures)}
    extent = next((cost.extent for cost in costs if cost.dataset == dataset), "100 km2")
    rows: list[list[Value]] = []
    for own, found in zip(scored, measures, strict=True):
        cell, entry = own.best.cell, own.entry
        cost = cost_of(costs, cell) if own.best.choice else None
        seconds = [result.train_seconds for result in entry.results if result.train_seconds]
        rows.append(
            [
                *(cell.encoder, " = ".join(own.boards)),
                1 + sum((other.entry.mean or 0) > (entry.mean or 0) for other in scored),
                marked(estimate(miou_interval(analysis, entry), ".2f"), entry.flagged),
                validation_miou(analysis, own),
                *(measure_cell(key, found) for key in fields.values()),
                _time(statistics.fmean(seconds) if seconds else None),
                _time(cost.mapping_seconds if cost else None),
            ]
        )
    times = ["time to train", f"time to map {extent}"]
    columns = ["encoder", "protocol", "rank", "test mIoU", "validation mIoU", *fields, *times]
    best: dict[str, Literal["lowest", "zero"]] = dict.fromkeys(["rank", *times], "lowest")
    constant = ["best constant", "", None, analysis.baselines[dataset]]
    lakes = next((lakes_counted(m) for m in measures if Key("lakes_found_percent") in m), None)
    return Table(
        f"{dataset}-models",
        f"{dataset}: all models",
        columns,
        rows,
        "Each figure is a mean over the seeds. The rank is by test mIoU, but only validation may "
        f"choose a model. {BRACKETS} The best constant answers with one class everywhere. The time "
        "to train is for the chosen rate alone. The time to map is an estimate from one window on "
        "the device that tested it, without reading files. In the CSV file, times are in seconds."
        + (" Lakes found are of the {:,.0f} of {}.".format(*lakes) if lakes else "")
        + " The time to map is that of one fold's model."
        * bool(analysis.data[dataset].manifest.folds),
        labels=2,
        footer=[[*constant, *[None] * (len(columns) - len(constant))]],
        best=best
        | {name: BEST[key.measure] for name, key in fields.items() if key.measure in BEST},
    )


def _time(seconds: float | None) -> Shown:
    return shown(None) if seconds is None else Shown(seconds, duration(seconds))
