"""The scores that Cryo-Bench published, and ours beside them where they measure the same."""

import csv
import re
from importlib.resources import files
from pathlib import PurePath
from typing import NamedTuple

from cryobench.config.protocols import FROZEN
from cryobench.config.schema import changed_settings
from cryobench.render.tables import Table, Value, formatted
from cryobench.report.stats.analysis import Analysis
from cryobench.report.stats.leaderboard import Row, standings

# By the name of its file in paper/.
TITLES = {
    "v5_frozen": "Frozen, as published in version 5",
    "v5_finetune_lr_partial": "Rate search, as published in version 5 (in part)",
    "v1_frozen": "Frozen, as published in version 1",
}


class PublishedTable(NamedTuple):
    """`scores` are by our names for the encoder and the dataset."""

    title: str
    scores: dict[str, dict[str, float]]

    @property
    def datasets(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.scores.values() for name in row))


def published_tables() -> dict[str, PublishedTable]:
    found = {name: PublishedTable(title, {}) for name, title in TITLES.items()}
    for name, table in found.items():
        text = (files(__package__) / f"paper/{name}.csv").read_text("utf-8")
        for row in csv.DictReader(text.splitlines()):
            scores = table.scores.setdefault(_our_name(row["encoder"]), {})
            scores[_our_name(row["dataset"])] = float(row["miou"])
    return found


def _our_name(name: str) -> str:
    return "unet" if name == "U-Net" else re.sub(r"\W", "_", name.lower())


def as_published(name: str, table: PublishedTable) -> Table:
    scores = {e: [row.get(d) for d in table.datasets] for e, row in table.scores.items()}
    columns = ["encoder", *table.datasets]
    rows: list[list[Value]] = [[encoder, *row] for encoder, row in scores.items()]
    # A part of a table gives no average.
    if all(None not in row for row in scores.values()):
        columns += ["average", "rank"]
        rows = [[e, *scores[e], *standing] for e, standing in standings(scores).items()]
    return Table(
        f"published-{name}",
        table.title,
        columns,
        rows,
        "From Cryo-Bench, arXiv 2603.01576; not measured here.",
        best={"rank": "lowest"},
    )


def beside_published(analysis: Analysis) -> tuple[list[Table], list[str]]:
    """The tables, and why cells are left out. Empty for a study with none of the paper's data."""
    settings, table = analysis.study.settings, published_tables()["v5_frozen"]
    datasets = [d for d, data in analysis.data.items() if d in table.datasets and data.dataset.card]
    if not datasets:
        return [], []
    tables, board = [as_published("v5_frozen", table)], analysis.board(FROZEN)
    changes = [
        k for k in changed_settings(settings) if k.startswith(("rules.", "train.", "model."))
    ]
    if settings.recipe != "paper":
        return [], [f"The recipe is {settings.recipe}, and the published scores are under paper."]
    if changes or board is None:
        cause = f"changes {', '.join(changes)}" if changes else "has no frozen protocol"
        return tables, [f"No score of this study is comparable: it {cause}."]

    unlike = {d: analysis.data[d].manifest.not_comparable for d in datasets}
    reasons = [f"{name} is left out: {reason}." for name, reason in unlike.items() if reason]
    # One with random weights has another label.
    differs = {n: _difference(analysis, board.rows[n]) for n in board.rows if n in table.scores}
    reasons += [f"{name} is left out: {reason}." for name, reason in differs.items() if reason]
    rows: list[list[Value]] = [
        [dataset, name, ours, theirs, formatted(ours - theirs, "+.2f")]
        for dataset in datasets
        for name in differs
        if not (unlike[dataset] or differs[name])
        if (ours := board.rows[name].entries[dataset].mean) is not None
        for theirs in [table.scores[name][dataset]]
    ]
    beside = Table(
        "beside-published",
        "Frozen: this study beside the published scores",
        ["dataset", "encoder", "this study", "published", "difference"],
        rows,
        "A published score is from one seed, and from code with defects that are fixed here.",
        labels=2,
    )
    return [beside, *tables] if rows else tables, reasons


def _difference(analysis: Analysis, row: Row) -> str:
    """No checksum of the official files is known, so one given by hand is judged by its name."""
    if row.encoder in analysis.study.settings.encoders:
        return "it has settings of its own"
    for result in (result for entry in row.entries.values() for result in entry.results):
        weights = result.chosen.weights if result.chosen else None
        name = PurePath(weights.source).name if weights else ""
        if weights and weights.was_given and name != weights.declared.file:
            return f"its weights are from {name}, not the official {weights.declared.file}"
    return ""
