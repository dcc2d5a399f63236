"""The report's figures. Each is None where the study has too little to show."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cryobench.evaluation.results import Result
from cryobench.experiment.study import Study
from cryobench.metrics.confusion import accuracy
from cryobench.report.html import drawing
from cryobench.report.stats.analysis import Analysis
from cryobench.report.stats.comparisons import AVERAGE, OVER_SCENES, Contest
from cryobench.report.stats.leaderboard import Entry

MOST_POINTS = 80
# More lines than this cannot be told apart by colour.
MOST_LINES = 7

Curves = dict[str, dict[str, dict[float, float | None]]]


@dataclass(frozen=True)
class Drawn:
    """A figure. `panels` are SVG, each of a size that fits a phone. `footnotes` go with
    it when it leaves the page."""

    name: str
    caption: str
    panels: Sequence[str]
    footnotes: Sequence[str] = ()


class TrainingCurves(NamedTuple):
    validation: dict[float, float | None]
    loss: dict[float, float | None]


def training_curves(study: Study, result: Result) -> TrainingCurves | None:
    """Of the chosen rate and the first fold. A long training's losses are averaged in runs."""
    if result.chosen is None or result.chosen.training.fitting.on_pixels:
        return None
    history = result.chosen.record.history
    run = -(-len(history.losses) // MOST_POINTS) or 1
    runs = {
        start + len(own): own
        for start in range(0, len(history.losses), run)
        for own in [history.losses[start : start + run]]
    }
    return TrainingCurves(
        {own.epoch: round(study.scores(own.counts).miou, 2) for own in history.validations},
        {epoch: float(f"{sum(own) / len(own):.3g}") for epoch, own in runs.items()},
    )


def heat_map(contest: Contest) -> Drawn | None:
    board = contest.board
    values = {row.name: [e.mean for e in row.entries.values()] for row in board.rows.values()}
    if sum(any(row) for row in values.values()) < 2 or len(board.datasets) < 2:
        return None
    # Even a gap that could be chance must not look like the whole scale.
    unsure = (abs(c.difference.value) for c in contest.comparisons if not c.told_apart)
    span = round(max(2 * drawing.LEAST_SPAN, 2 * max(unsure, default=0)))
    caption = (
        f"{board.title}: test mIoU. The darkest is a dataset's best, and the palest would be "
        f"{span} points behind it."
    )
    return Drawn(f"heat-map-{board.name}", caption, drawing.heat_map(values, board.datasets, span))


def forests(analysis: Analysis, contest: Contest) -> list[Drawn]:
    """Against each U-Net, or against the leader where there is none."""
    board, result = contest.board, []
    references = analysis.references(contest) or {
        n: analysis.names[n] for n in [*board.averages][:1]
    }
    datasets = [AVERAGE, *board.datasets] if len(board.datasets) > 1 else board.datasets
    for reference, called in references.items():
        panels = {
            dataset: {
                analysis.names[name]: (found.difference, found.told_apart, found.beside)
                for name in contest.rows
                if (found := contest.between(name, reference, dataset))
            }
            for dataset in datasets
        }
        compared = {name for panel in panels.values() for name in panel}
        if names := [row.name for row in contest.rows.values() if row.name in compared]:
            result.append(
                Drawn(
                    f"forest-{board.name}{'-fixed-rate' * (reference in contest.guests)}",
                    f"{board.title}: each model against {called}, with 95 % intervals. Right is "
                    "better. The intervals allow for all comparisons, and a filled mark can be "
                    "told apart from it. A cross has no verdict: there are too few places, or a "
                    "leak."
                    + f" A dotted line is {OVER_SCENES}."
                    * any(own[2] for panel in panels.values() for own in panel.values()),
                    drawing.forest(
                        panels, names, f"mIoU minus that of {analysis.names[reference]}"
                    ),
                )
            )
    return result


def against_cost(contest: Contest, costs: Mapping[str, float]) -> Drawn | None:
    board = contest.board
    points = {
        board.rows[n].name: (costs[n], own) for n, own in contest.averages.items() if n in costs
    }
    if len(points) < 2:
        return None
    panels = drawing.scatter(points, "G multiply-adds for a megapixel", "average test mIoU")
    caption = f"{board.title}: accuracy against cost, with 95 % intervals. Top left is best."
    return Drawn(f"cost-{board.name}", caption, panels)


def rate_curves(analysis: Analysis) -> Drawn | None:
    if (board := analysis.search_board) is None:
        return None

    def curve(entry: Entry) -> dict[float, float | None]:
        found: dict[float, list[float]] = defaultdict(list)
        for training, job in (pair for r in entry.results for pair in r.candidates.items()):
            done = [job.record] if job and job.is_done else []
            found[training.lr] += [analysis.study.scores(r.history.best.counts).miou for r in done]
        runs = sum(len({training.part for training in r.candidates}) for r in entry.results)
        return {lr: statistics.fmean(v) if len(v) == runs else None for lr, v in found.items()}

    networks = {n for (_, n), setup in analysis.study.setups.items() if not setup.encoder.fitting}
    rows = (row for name, row in board.rows.items() if name in networks)
    lines = {row.name: {d: curve(e) for d, e in row.entries.items()} for row in rows}
    caption = (
        "Validation mIoU at each rate, as a mean over seeds: test is read only for the chosen "
        "one. A rate that diverged or was pruned leaves a gap."
    )
    return _curves("rates", caption, lines, "learning rate", "validation mIoU")


def label_curves(analysis: Analysis) -> Drawn | None:
    boards = [*analysis.few_shot_boards, *filter(None, [analysis.all_labels_board])]
    if len({board.fraction for board in boards}) < 2:
        return None
    lines = {
        row.name: {
            d: {100 * b.fraction: b.rows[name].entries[d].mean for b in boards} for d in row.entries
        }
        for name, row in boards[-1].rows.items()
    }
    caption = "Label efficiency: test mIoU on nested shares of the training tiles."
    return _curves("labels", caption, lines, "training tiles asked for, %", "test mIoU")


def learning_curve(result: Result) -> Drawn | None:
    """Of a model that was cross-validated on chosen labels."""
    curve = result.curve
    if len(curve) < 2 or not result.data:
        return None
    lines: dict[str, dict[float, float | None]] = defaultdict(dict)
    for own in curve:
        lines["all held-out labels"][round(own.labels)] = accuracy(own.counts)
        for at, (name, row) in enumerate(
            zip(result.data.manifest.classes, own.counts, strict=True)
        ):
            if sum(row) and len(own.counts) < MOST_LINES:
                lines[name][round(own.labels)] = 100 * row[at] / sum(row)
    name = result.cell.dataset
    caption = (
        f"{name}: the share of held-out labels that is right, when a quarter, a half or all of the "
        "other places' labels are learnt from."
    )
    panels = drawing.curves({"Score by labels": lines}, "labels learnt from", ["right, %"])
    return Drawn(f"{name}-learning-curve", caption, panels)


def training(analysis: Analysis, dataset: str) -> Drawn | None:
    """Of the models that are best on validation."""
    found = {
        own.name: curves
        for own in analysis.contenders[dataset][: MOST_LINES - 1]
        if (curves := training_curves(analysis.study, own.best))
    }
    if not found:
        return None
    panels = {
        "Score": {name: curves.validation for name, curves in found.items()},
        "Loss": {name: curves.loss for name, curves in found.items()},
    }
    labels = ["validation mIoU", "training loss"]
    rising = "A score that still rises at the end asks for longer training. "
    # One validation at the end is no curve.
    if all(len(curves.validation) < 2 for curves in found.values()):
        panels, labels, rising = {"Loss": panels["Loss"]}, labels[1:], ""
    caption = (
        f"{dataset}: training curves of the best models, each with its best seed"
        f"{' and its first fold' * bool(analysis.data[dataset].manifest.folds)}. {rising}"
        "The loss is what training makes small."
    )
    return Drawn(f"{dataset}-training", caption, drawing.curves(panels, "epoch", labels, False))


def _curves(name: str, caption: str, lines: Curves, x_label: str, y_label: str) -> Drawn | None:
    """`lines` are by model and dataset. A few models share a panel, and many get one each."""
    if not any(any(line.values()) for own in lines.values() for line in own.values()):
        return None
    by_model = len(lines) > MOST_LINES
    if not by_model:
        datasets = next(iter(lines.values()))
        lines = {d: {model: own[d] for model, own in lines.items()} for d in datasets}
    return Drawn(name, caption, drawing.curves(lines, x_label, [y_label], one_scale=by_model))
