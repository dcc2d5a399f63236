"""What W&B is shown of a training, an evaluation and the whole grid, and the panels for it."""

import base64
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from cryobench.config.heads import HEAD_KINDS
from cryobench.core.bands import describe
from cryobench.core.hashing import content_key
from cryobench.core.labels import Pixels
from cryobench.datasets.manifest import Manifest, Tile
from cryobench.datasets.patches import Patches, is_patched
from cryobench.evaluation.results import Result
from cryobench.experiment import grid
from cryobench.experiment.evaluations import EvaluationRecord, png, reading_masks
from cryobench.experiment.grid import Cell
from cryobench.experiment.jobs import Job
from cryobench.experiment.study import Study
from cryobench.integrations.tracking.sender import LoggedTable, Overlay, TrackedRun
from cryobench.render.pictures import picture_in_words, stretched
from cryobench.report.stats.analysis import Analysis
from cryobench.report.stats.leaderboard import Leaderboard, Row
from cryobench.storage import Store
from cryobench.training.records import History

LONGEST_TAG = 64
LONGEST_NAME = 128

TILES_SHOWN = 3
LONGEST_SIDE = 256
MOST_BARS = 100


# A run's key, and how to make it: most keys have been sent already.
Pending = tuple[str, Callable[[], TrackedRun]]


def score_key(dataset: str, board: str, recipe: str) -> str:
    """Its own key for each dataset, protocol and recipe, so that no panel can mix two."""
    return f"miou/{dataset}/{board}" + ("" if recipe == "paper" else f"/{recipe}")


def table_key(name: str, recipe: str) -> str:
    """A panel joins the tables of one key from all runs."""
    return name if recipe == "paper" else f"{name}_{recipe}"


def finished_runs(study: Study, results: Sequence[Result]) -> Iterator[Pending]:
    """One for each training and evaluation, however many cells share it."""
    trainings: dict[str, tuple[Job, list[Cell]]] = {}
    evaluations: dict[str, tuple[Result, EvaluationRecord, list[Cell]]] = {}
    for result in results:
        for job in result.candidates.values():
            if job and job.stored_record:
                trainings.setdefault(job.key, (job, []))[1].append(result.cell)
        if result.jobs and result.evaluation and result.scores:
            found = result, result.evaluation, list[Cell]()
            evaluations.setdefault(result.evaluation_key, found)[2].append(result.cell)
    for key, training in trainings.items():
        yield f"train-{key}", partial(_training, *training)
    for key, evaluation in evaluations.items():
        # A protocol that is added later must reach its own panel.
        keys = (score_key(c.dataset, c.board, study.settings.recipe) for c in evaluation[2])
        boards = content_key(sorted(keys))[:8]
        yield f"evaluate-{key}-{boards}", partial(_evaluation, study, *evaluation)


def _common(job: Job, cells: list[Cell]) -> dict[str, Any]:
    training, protocols = job.training, list(dict.fromkeys(cell.protocol.name for cell in cells))
    labels = [f"dataset:{training.dataset}", f"encoder:{training.encoder}", f"seed:{training.seed}"]
    config = job.spec.model_dump(mode="json") | {
        "head": HEAD_KINDS[job.spec.model.head.kind].name,
        "dataset": training.dataset,
        "encoder": training.encoder,
        "protocol": "+".join(protocols),
        "fraction": training.fraction,
        "bands": describe(job.spec.model.encoder.channels),
        "data_version": job.data.whole.version,
        "data_pin": job.data.pin,
        "store_folder": job.folder,
    }
    if job.stored_record:
        config["device"] = job.stored_record.machine.device
    del config["channels"]
    if isinstance(training.part, int):
        config["fold"] = training.part + 1
    return {
        "name": str(training)[:LONGEST_NAME],
        "group": cells[0].shard[:LONGEST_NAME],
        "tags": [tag[:LONGEST_TAG] for tag in (*labels, *(f"protocol:{p}" for p in protocols))],
        "config": config,
    }


def _rows(job: Job, history: History) -> list[dict[str, float]]:
    rows = {epoch: {"train/loss": loss} for epoch, loss in enumerate(history.losses, 1)}
    for validation in [] if job.data.whole.has_chosen_labels else history.validations:
        rows.setdefault(validation.epoch, {})["val/miou"] = validation.miou
    return [{"epoch": epoch} | rows[epoch] for epoch in sorted(rows)]


def unfinished_training(
    job: Job, cells: list[Cell], history: History, status: Literal["running", "paused", "failed"]
) -> TrackedRun:
    return TrackedRun(
        job_type="train",
        **_common(job, cells),
        history=_rows(job, history),
        summary={"status": status},
        failed=status == "failed",
        stays_open=status == "running",
    )


def _training(job: Job, cells: list[Cell]) -> TrackedRun:
    record, history = job.record, job.record.history
    summary = {"status": record.status, "seconds": history.seconds, "parameters": record.parameters}
    if record.status == "done" and not job.data.whole.has_chosen_labels:
        summary |= {"val/best_miou": history.best.miou, "val/best_epoch": history.best.epoch}
    return TrackedRun(
        job_type="train",
        **_common(job, cells),
        history=_rows(job, history),
        summary=summary | ({"reason": record.reason} if record.reason else {}),
        failed=record.status != "done",
    )


def _evaluation(
    study: Study, result: Result, record: EvaluationRecord, cells: list[Cell]
) -> TrackedRun:
    settings, manifest = study.settings, result.jobs[0].data.whole.manifest
    common = _common(result.jobs[0], cells)
    common["name"] = result.title[:LONGEST_NAME]
    if manifest.folds:
        folders = " ".join(job.folder for job in result.jobs)
        common["config"] |= {"fold": "all", "lr": result.rate, "store_folder": folders}
    found = study.scores(record.counts)
    columns = (values.tolist() for values in found.by_class.values())
    by_class = list(zip(manifest.classes, *columns, strict=True))
    summary = {"test/miou": found.miou} | {f"test/iou/{name}": iou for name, iou, *_ in by_class}

    return TrackedRun(
        job_type="evaluate",
        **common,
        summary=summary
        | {score_key(c.dataset, c.board, settings.recipe): found.miou for c in cells},
        tables={
            "classes": LoggedTable(
                columns=["class", *found.by_class], rows=list(map(list, by_class))
            )
        },
        classes=list(manifest.classes),
        overlays=list(_overlays(study.store, manifest, record.masks_file)),
    )


def grid_run(analysis: Analysis) -> Pending:
    """Keyed by what it shows, so an unchanged report is not sent twice."""
    results = analysis.every_result
    datasets = [name for name in analysis.study.datasets if name not in analysis.at_points]
    recipe = analysis.study.settings.recipe
    scores = [f"mIoU {name}" for name in datasets]
    leaderboard = LoggedTable(
        columns=["protocol", "encoder", *scores, "average", "rank", "warnings"],
        rows=[
            [board.title, name, *_scores(row), _warnings(board, row)]
            for board in analysis.boards
            for name, row in board.rows.items()
        ],
    )
    pair = "protocol", "dataset", "encoder_a", "encoder_b"
    comparisons = LoggedTable(
        columns=[*pair, "difference", "low", "high", "verdict"],
        rows=[
            [contest.board.title, own.dataset, own.a, own.b, *own.difference[:3], own.verdict]
            for contest in analysis.contests
            for own in contest.comparisons
        ],
    )
    done = sum(result.status == "done" for result in results)
    run = TrackedRun(
        job_type="aggregate",
        name="leaderboard",
        group="leaderboard",
        summary={"cells/done": done, "cells/missing": len(results) - done},
        tables={
            table_key("leaderboard", recipe): leaderboard,
            table_key("comparisons", recipe): comparisons,
        },
    )
    return f"aggregate-{content_key(run.model_dump())}", partial(_dated, run)


def _scores(row: Row) -> list[float | None]:
    return [*(entry.mean for entry in row.entries.values()), row.average, row.rank]


def _warnings(board: Leaderboard, row: Row) -> str:
    found = (
        f"{result.cell.dataset}: {warning}"
        for entry in row.entries.values()
        for result in entry.results
        if result.data
        for warning in (
            *result.warnings,
            *(own.message for own in result.data.diagnostics),
            *(f"lr {training.lr:g} was {fate}" for training, fate in result.pruned.items()),
        )
    )
    return "; ".join(dict.fromkeys([*found, *filter(None, [board.protocol.fitting.warning])]))


def _dated(run: TrackedRun) -> TrackedRun:
    """A panel shows the tables of all aggregate runs, so each row says when it held."""
    now = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime())
    tables = {
        name: LoggedTable(
            columns=["reported", *table.columns], rows=[[now, *row] for row in table.rows]
        )
        for name, table in run.tables.items()
    }
    return run.model_copy(update={"name": f"leaderboard, {now}", "tables": tables})


def _overlays(store: Store, manifest: Manifest, masks_file: str) -> Iterator[Overlay]:
    """Of a sample of the test tiles, at a small size. None if the patches were deleted."""
    if not is_patched(store, manifest, ["test"]):
        return
    patches = Patches(store, manifest, "test")
    with reading_masks(store, masks_file) as read_mask:
        for tile in _sample(patches.tiles):
            pixels = Pixels(*map(_thinned, patches.read(tile)))
            pictures = {
                "image": stretched(pixels, manifest.meanings),
                "truth": pixels.labels,
                "prediction": _thinned(read_mask(tile.name)),
            }
            encoded = {name: base64.b64encode(png(own)).decode() for name, own in pictures.items()}
            shown = picture_in_words(manifest.meanings, manifest.band_labels)
            yield Overlay(caption=f"{tile.name}, {shown}", **encoded)


def _thinned(values: np.ndarray) -> np.ndarray:
    step = math.ceil(max(values.shape[-2:]) / LONGEST_SIDE)
    return np.array(values[..., ::step, ::step])


def _sample(tiles: list[Tile]) -> list[Tile]:
    """Evenly spaced among those with a boundary to find, whatever the models made of them."""
    mixed = [tile for tile in tiles if np.count_nonzero(tile.class_pixels) > 1] or tiles
    places = np.linspace(0, len(mixed) - 1, min(TILES_SHOWN, len(mixed)))
    return [mixed[round(place)] for place in places]


def workspace(study: Study) -> Any:
    """No panel averages over runs: a project may hold those of earlier settings too."""
    import wandb_workspaces.reports.v2 as panels
    from wandb_workspaces import workspaces

    recipe = study.settings.recipe
    boards = dict.fromkeys(cell.board for cell in grid.cells(study))
    sections: dict[str, list[Any]] = {
        "Leaderboard": [
            panels.WeavePanelSummaryTable(table_name=table_key(name, recipe))
            for name in ("leaderboard", "comparisons")
        ],
        **{
            f"Test mIoU: {board}": [
                panels.BarPlot(
                    title=name,
                    metrics=[score_key(name, board, recipe)],
                    max_runs_to_show=MOST_BARS,
                    max_bars_to_show=MOST_BARS,
                )
                for name in study.datasets
            ]
            for board in boards
        },
        "Training": [panels.LinePlot(x="epoch", y=[key]) for key in ("train/loss", "val/miou")],
        "Classes and masks": [
            panels.WeavePanelSummaryTable(table_name="classes"),
            panels.MediaBrowser(media_keys=["overlays"]),
        ],
    }
    return workspaces.Workspace(
        entity=study.settings.wandb.entity or "",
        project=study.settings.wandb.project or "",
        name="cryobench",
        sections=[
            workspaces.Section(name=name, panels=found, is_open=True)
            for name, found in sections.items()
        ],
    )
