"""What a run ends with on a terminal: one table, the answers, and the warnings of those numbers."""

from collections.abc import Iterator, Sequence

from cryobench.core.text import count, few
from cryobench.datasets.manifest import THIN_VALIDATION
from cryobench.render.tables import (
    OF_A_DATASET,
    OF_A_SCORE,
    Table,
    Value,
    estimate,
    formatted,
    marked,
)
from cryobench.render.words import distinct, listed
from cryobench.report.stats.analysis import Analysis
from cryobench.report.stats.leaderboard import Entry, Row
from cryobench.report.text.answers import Answer
from cryobench.report.text.findings import (
    SYNTHETIC,
    cautions,
    in_words,
    models_in_words,
    twin_verdicts,
)
from cryobench.report.text.points import PointAnswer
from cryobench.report.text.rankings import miou_interval

MOST_ROWS, MOST_NAMED, MOST_WITH_INTERVALS = 5, 3, 2
# Most studies have these cautions, so they go by their codes.
USUAL = ("few places", "narrow intervals", "one seed", THIN_VALIDATION)
# The answers and the gaps have said these.
SAID = ("withheld", "no score")


def best_rows(analysis: Analysis, answers: Sequence[Answer]) -> tuple[dict[str, Row], int]:
    """By model: the chosen ones, entered masks and the best on test. Also how many there are."""
    rows: dict[str, Row] = {}
    for row in (row for board in analysis.boards for row in board.rows.values()):
        if scored := [entry for entry in row.entries.values() if entry.values]:
            rows.setdefault(scored[0].results[0].cell.model, row)
    ranked = sorted(rows, key=lambda name: -(rows[name].average or 0))
    chosen = {answer.result.cell.model for answer in answers}
    chosen |= {r.cell.model for r in analysis.results if not r.cell.protocol.trained}
    kept = {*[*chosen, *(n for n in ranked if n not in chosen)][: max(MOST_ROWS, len(chosen))]}
    return {name: rows[name] for name in ranked if name in kept}, len(rows)


def summary_table(analysis: Analysis, rows: dict[str, Row], among: int) -> Table:
    datasets, seeds = list(analysis.data), len(analysis.study.settings.grid.seeds)

    def score(entry: Entry) -> Value:
        if entry.mean is None:
            return str(entry)
        if len(datasets) > MOST_WITH_INTERVALS:
            return marked(formatted(entry.mean, ".1f"), entry.flagged)
        return marked(estimate(miou_interval(analysis, entry), ".1f"), entry.flagged)

    return Table(
        "summary",
        "Test mIoU (overlap with the labels, 0 to 100)"
        + f", as a mean of {seeds} seeds" * (seeds > 1)
        + "; 95 % intervals in brackets"
        * (not all(own.few_places for own in analysis.data.values()))
        + ". It has no say in the choice.",
        [
            "model" + f" ({len(rows)} of {among})" * (len(rows) < among),
            *(name + OF_A_DATASET * bool(analysis.data[name].diagnostics) for name in datasets),
        ],
        [[name, *(score(row.entries[d]) for d in datasets)] for name, row in rows.items()],
        footer=[
            ["one class everywhere", *(formatted(analysis.baselines[d], ".1f") for d in datasets)]
        ],
    )


def summary_lines(
    analysis: Analysis, rows: dict[str, Row], answers: Sequence[Answer | PointAnswer]
) -> Iterator[str]:
    """What follows the table. Of several answers, only the first has its commands."""
    said: list[str] = []
    for answer in answers:
        lines = answer.in_brief()
        commands = lines[-len(answer.commands) :] * (answer is answers[0])
        said += lines[:3] + commands if answers[1:] else lines
    yield from said
    yield from twin_verdicts(analysis)
    for reason, gaps in analysis.gaps.items():
        named = few(models_in_words(analysis, (gap.cell for gap in gaps)), MOST_NAMED, "; ")
        yield f"{count(len(gaps), 'model')} {gaps[0].status} ({named}): {reason}"
    shown = {*rows, *(answer.result.cell.model for answer in answers)}
    shown |= {r.cell.model for r in analysis.results if r.cell.model + OF_A_SCORE in "".join(said)}
    found = cautions(analysis, is_shown=lambda cell: cell.model in shown)
    yield from (in_words(own, MOST_NAMED) for own in found if own.code not in (*USUAL, *SAID))
    networks = (r for r in analysis.results if r.cell.model in shown and r.chosen)
    yield from distinct(r.jobs[0].training.fitting.warning for r in networks)
    if analysis.study.settings.report.synthetic:
        yield f"{SYNTHETIC}."
    if usual := distinct(own.code for own in found if own.code in USUAL):
        yield f"The report has more cautions: {listed(usual)}."
