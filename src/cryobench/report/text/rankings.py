"""The tables that rank and compare models: on each leaderboard, and on each dataset."""

import statistics

from cryobench.config.schema import changed_settings
from cryobench.core.text import count
from cryobench.evaluation.metrics import ALL_LAKES, FRONT_ERROR, LAKES_FOUND, lakes_counted
from cryobench.metrics.intervals import Interval, interval
from cryobench.render.tables import (
    OF_A_DATASET,
    UNKNOWN,
    Shown,
    Table,
    Value,
    estimate,
    formatted,
    marked,
    shown,
)
from cryobench.render.words import duration, listed
from cryobench.report.stats.analysis import Analysis
from cryobench.report.stats.comparisons import LOCAL, OVER_SCENES, WITHHELD, Contest, signed
from cryobench.report.stats.leaderboard import Entry, Leaderboard
from cryobench.report.text.field_scores import BRACKETS, measure_cell

SCENE_COLUMNS = ["scenes low", "scenes high"]
SCENES_NOTE = f"From scenes low to scenes high is {OVER_SCENES}."
FIELD_COLUMNS = {FRONT_ERROR.heading: FRONT_ERROR, "lakes found, %": LAKES_FOUND}


def _entry_cell(entry: Entry) -> Shown:
    if entry.mean is None:
        return Shown(None, str(entry), {"note": str(entry)})
    more = {} if entry.deviation is None else {"sd": entry.deviation}
    return marked(Shown(entry.mean, str(entry), more), entry.flagged)


def within_scale(found: Interval | None) -> tuple[float | None, float | None]:
    """The ends of an interval of mIoU, from 0 to 100."""
    if not found or found.low is None or found.high is None:
        return None, None
    return max(found.low, 0.0), min(found.high, 100.0)


def leaderboard_table(analysis: Analysis, contest: Contest) -> Table:
    board, rows = contest.board, []
    is_grouped = any(len(set(own)) < len(own) for own in analysis.resampled.groups.values())
    is_beside = is_grouped and any(own.low is not None for own in contest.over_scenes.values())
    for name, row in board.rows.items():
        cells, within = (
            map(_entry_cell, row.entries.values()),
            within_scale(contest.averages.get(name)),
        )
        rows.append(
            [
                analysis.named(name),
                *cells,
                row.average,
                *within,
                row.rank,
                contest.letters.get(name),
            ]
        )
        rows[-1] += within_scale(contest.over_scenes.get(name)) * is_beside
    constant = [analysis.baselines.get(dataset) for dataset in board.datasets]
    averaged = [analysis.baselines.get(dataset) for dataset in board.averaged]
    mean = None if None in averaged else statistics.fmean(value or 0 for value in averaged)
    flagged = {name for name, data in analysis.data.items() if data.diagnostics}
    datasets = [name + OF_A_DATASET * (name in flagged) for name in board.datasets]
    covers = {found.covers for found in contest.averages.values()} - {""}
    notes = [f"From low to high, the average's 95 % interval covers {what}." for what in covers]
    if any(
        entry.deviation is not None for r in board.rows.values() for entry in r.entries.values()
    ):
        notes.append("A score is the mean over seeds ± their standard deviation.")
    if contest.letters and len(board.rows) > 1:
        notes.append("Models that share a letter cannot be told apart.")
    if contest.averages and not covers:
        notes.append(f"There is no interval: the scores hold {LOCAL}.")
    if contest.limit == WITHHELD:
        notes.append("There are no letters: a leak withholds every verdict.")
    if twins := list(analysis.twins):
        notes.append(f"The average and rank leave out {listed(twins)}, whose labels count already.")
    if is_beside:
        notes.append(SCENES_NOTE)
    if board.protocol.searches_rate:
        rates = ", ".join(f"{rate:g}" for rate in analysis.study.settings.lr_search.rates)
        notes.append(
            f"A network's rate is the best on validation of {rates}: our choice, as the paper "
            "gives none."
        )
        if pruned := sum(len(result.pruned) for result in analysis.results):
            notes.append(f"Halving pruned {count(pruned, 'training')}.")
    notes.append(board.protocol.fitting.warning)
    if not board.protocol.trained:
        notes.append("Masks are ranked among themselves, on the datasets that they are for.")
    settings = analysis.study.settings
    recipe = "own settings" if changed_settings(settings) else f"recipe {settings.recipe}"
    columns = ["encoder", *datasets, "average", "low", "high", "rank", "group"]
    return Table(
        f"leaderboard-{board.name}",
        f"{board.title}: test mIoU, {recipe}",
        columns + SCENE_COLUMNS * is_beside,
        rows,
        " ".join(filter(None, [*notes, board.note])),
        footer=[["best constant", *constant, mean, *[None] * (4 + 2 * is_beside)]],
        best={"rank": "lowest", "group": "lowest"},
    )


def left_out_table(board: Leaderboard) -> Table | None:
    if len(board.averaged) < 2 or len(board.averages) < 2:
        return None
    rankings = [board.averages, *map(board.averages_without, board.averaged)]

    def place(averages: dict[str, float], name: str) -> Shown:
        number = 1 + sum(other > averages[name] for other in averages.values())
        return Shown(number, f"{number} ({averages[name]:.2f})", {"mIoU": averages[name]})

    columns = ["encoder", "all", *(f"without {dataset}" for dataset in board.averaged)]
    return Table(
        f"left-out-{board.name}",
        f"{board.title}: the ranking with each dataset left out",
        columns,
        [[Shown(n, board.rows[n].name), *(place(own, n) for own in rankings)] for n in rankings[0]],
        "The place, and the average mIoU that gives it.",
        best=dict.fromkeys(columns, "lowest"),
    )


def against_unet_table(analysis: Analysis, contest: Contest) -> Table:
    board = contest.board
    gaps = [
        found
        for reference in analysis.references(contest)
        for name in contest.rows
        if (found := contest.between(name, reference))
    ]
    is_beside = any(gap.beside for gap in gaps)
    rows: list[list[Value]] = [
        [
            *(analysis.named(gap.a), analysis.named(gap.b), gap.verdict),
            *_signed_cells(gap.difference),
            formatted(gap.difference.p, ".2g"),
            *(_signed_cells(gap.over_scenes)[1:] if is_beside else ()),
        ]
        for gap in gaps
    ]
    columns = ["encoder", "against", "verdict", "difference", "low", "high", "corrected p"]
    return Table(
        f"against-unet-{board.name}",
        f"{board.title}: average mIoU against U-Net",
        columns + SCENE_COLUMNS * is_beside,
        rows,
        "The difference is the model's score minus U-Net's. Its 95 % interval, from low to high, "
        "allows for all the comparisons that were made, and gives the verdict."
        + f" {SCENES_NOTE}"
        * is_beside,
        labels=3,
        best={"corrected p": "lowest"},
    )


def _signed_cells(found: Interval) -> list[Shown]:
    return list(map(Shown, found[:3], [*signed(found, 2), UNKNOWN, UNKNOWN]))


def twins_table(analysis: Analysis) -> Table:
    return Table(
        "dataset-pairs",
        "Datasets with the same labels and split",
        ["dataset", "against", "encoder", "protocol", "verdict", "difference", "low", "high"],
        [
            [gap.dataset, gap.b, model, board, gap.verdict, *_signed_cells(gap.difference)]
            for board, gap in analysis.twin_comparisons
            for model in [analysis.named(gap.a)]
        ],
        "The difference is one model's test mIoU on the dataset, minus that on the one that it is "
        "held against. Both are scored on the same places. Its 95 % interval, from low to high, "
        "allows for all the models of a protocol, and gives the verdict.",
        labels=5,
    )


def retention_table(analysis: Analysis) -> Table | None:
    whole, boards = analysis.all_labels_board, analysis.few_shot_boards
    if not (whole and boards):
        return None
    rows: list[list[Value]] = []
    for name, row in whole.rows.items():
        few = (v for b in boards for v in (b.averages.get(name), analysis.retention(b, [name])))
        rows.append([analysis.named(name), row.average, *few])
    together = [v for b in boards for v in (None, analysis.retention(b, analysis.pretrained))]
    shares = [f"{100 * board.fraction:g} %" for board in boards]
    return Table(
        "retention",
        "Few-shot retention",
        ["encoder", "all labels"]
        + [name for share in shares for name in (f"{share} of labels", f"retention at {share}")],
        rows,
        "Retention is 100 x the few-shot average mIoU / the frozen average mIoU. For several "
        "models it is the ratio of their means.",
        footer=[["pretrained models", None, *together]] if len(analysis.pretrained) > 1 else [],
    )


def search_gains(analysis: Analysis) -> dict[str, list[float | None]]:
    """For each model: lr_search minus finetune on each dataset, and then on the average."""
    searched = analysis.search_board
    fixed = searched and analysis.board(searched.protocol.plain)
    if not (searched and fixed):
        return {}

    def scores(board: Leaderboard, name: str) -> list[float | None]:
        row = board.rows[name]
        return [*(entry.mean for entry in row.entries.values()), row.average]

    return {
        name: [
            None if after is None or before is None else after - before
            for after, before in zip(scores(searched, name), scores(fixed, name), strict=True)
        ]
        for name in searched.rows
    }


def gain_table(analysis: Analysis) -> Table:
    gains = search_gains(analysis)
    return Table(
        "search-gain",
        "Gain from the rate search",
        ["encoder", *analysis.study.datasets, "average"],
        [[analysis.named(n), *(formatted(g, "+.2f") for g in row)] for n, row in gains.items()],
        f"Test mIoU under lr_search minus that under finetune, whose rate is "
        f"{analysis.study.settings.train.lr:g}. Validation picks the rate, so it can be negative.",
    )


def miou_interval(analysis: Analysis, entry: Entry) -> Interval | None:
    if not (sampled := analysis.resampled.of_entry(entry)):
        return None
    found = interval(sampled)
    return Interval(found.value, *within_scale(found))


def standings_table(analysis: Analysis, dataset: str) -> Table:
    scored = [own for own in analysis.contenders[dataset] if own.entry.values]
    scored.sort(key=lambda own: -(own.entry.mean or 0))
    measures = [analysis.measures(*own.entry.results) for own in scored]
    fields = {n: m for n, m in FIELD_COLUMNS.items() if any(m.key in own for own in measures)}
    extent = next((c.extent for c in analysis.costs.values() if c.dataset == dataset), "100 km2")
    rows: list[list[Value]] = []
    for own, found in zip(scored, measures, strict=True):
        cell, entry = own.best.cell, own.entry
        cost = analysis.cost_of(cell) if own.best.jobs else None
        seconds = [result.train_seconds for result in entry.results if result.train_seconds]
        rows.append(
            [
                *(analysis.named(cell.encoder), Shown(" = ".join(own.boards), cell.how)),
                1 + sum((other.entry.mean or 0) > (entry.mean or 0) for other in scored),
                marked(estimate(miou_interval(analysis, entry), ".2f"), entry.flagged),
                analysis.validation_miou(*entry.results) if own.best.jobs else None,
                *(measure_cell(metric.key, found) for metric in fields.values()),
                _time(statistics.fmean(seconds) if seconds else None),
                _time(cost.mapping_seconds if cost else None),
            ]
        )
    times = ["time to train", f"time to map {extent}"]
    columns = ["encoder", "protocol", "rank", "test mIoU", "validation mIoU", *fields, *times]
    constant = ["best constant", "", None, analysis.baselines[dataset]]
    lakes = next((lakes_counted(m, ALL_LAKES) for m in measures if LAKES_FOUND.key in m), None)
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
        best={n: m.best for n, m in fields.items()} | dict.fromkeys(["rank", *times], "lowest"),
    )


def _time(seconds: float | None) -> Shown:
    return shown(None) if seconds is None else Shown(seconds, duration(seconds))
