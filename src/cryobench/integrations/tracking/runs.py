"""What W&B is shown of a training, an evaluation and the whole grid. Plain data, no wandb."""

import base64
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from cryobench.core.bands import describe
from cryobench.core.hashing import content_key
from cryobench.core.labels import Pixels
from cryobench.datasets.manifest import Manifest, Tile
from cryobench.datasets.patches import Patches, is_patched
from cryobench.evaluation.results import Result
from cryobench.experiment.evaluations import EvaluationRecord, png, reading_masks
from cryobench.experiment.grid import Cell
from cryobench.experiment.jobs import Job
from cryobench.experiment.selection import Choice
from cryobench.experiment.study import Study
from cryobench.models.heads.catalogue import HEAD_KINDS
from cryobench.render.pictures import shown_bands, stretched
from cryobench.report.stats.analysis import Analysis
from cryobench.report.stats.leaderboard import Leaderboard, Row
from cryobench.report.text.rankings import PROBE_CAVEAT
from cryobench.storage import Store
from cryobench.training.records import History

LONGEST_TAG = 64
LONGEST_NAME = 128

TILES_SHOWN = 3
LONGEST_SIDE = 256


class Overlay(BaseModel):
    """A test tile with its labels and prediction.

    The pictures are PNG files in base64, and the masks hold class indices.
    """

    caption: str
    image: str
    truth: str
    prediction: str


class LoggedTable(BaseModel):
    """A table, as W&B is given it."""

    columns: list[str]
    rows: list[list[Any]]


class TrackedRun(BaseModel):
    """All that one W&B run shows. One that `stays_open` will be sent again with more history, under
    the same `id`."""

    job_type: Literal["train", "evaluate", "aggregate"]
    name: str
    group: str
    tags: list[str] = []
    config: dict[str, Any] = {}
    history: list[dict[str, float]] = []
    summary: dict[str, Any] = {}
    tables: dict[str, LoggedTable] = {}
    classes: list[str] = []
    overlays: list[Overlay] = []
    failed: bool = False
    id: str = ""
    stays_open: bool = False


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
    evaluations: dict[str, tuple[Choice, EvaluationRecord, list[Cell]]] = {}
    for result in results:
        for job in result.candidates.values():
            if job and job.ending:
                trainings.setdefault(job.key, (job, []))[1].append(result.cell)
        if (choice := result.choice) and result.evaluation:
            found = choice, result.evaluation, list[Cell]()
            evaluations.setdefault(choice.evaluation_key, found)[2].append(result.cell)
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
    if job.ending:
        config["device"] = job.ending.machine.device
    del config["channels"]
    if isinstance(training.part, int):
        config["fold"] = training.part + 1
    return {
        "name": str(training)[:LONGEST_NAME],
        "group": cells[0].shard[:LONGEST_NAME],
        "tags": [tag[:LONGEST_TAG] for tag in (*labels, *(f"protocol:{p}" for p in protocols))],
        "config": config,
    }


def _rows(history: History) -> list[dict[str, float]]:
    rows = {epoch: {"train/loss": loss} for epoch, loss in enumerate(history.losses, 1)}
    for validation in history.validations:
        rows.setdefault(validation.epoch, {})["val/miou"] = validation.miou
    return [{"epoch": epoch} | rows[epoch] for epoch in sorted(rows)]


def unfinished_training(
    job: Job, cells: list[Cell], history: History, status: Literal["running", "paused", "failed"]
) -> TrackedRun:
    return TrackedRun(
        job_type="train",
        **_common(job, cells),
        history=_rows(history),
        summary={"status": status},
        failed=status == "failed",
        stays_open=status == "running",
    )


def _training(job: Job, cells: list[Cell]) -> TrackedRun:
    record, history = job.record, job.record.history
    summary = {"status": record.status, "seconds": history.seconds, "parameters": record.parameters}
    if record.status == "done":
        summary |= {"val/best_miou": history.best.miou, "val/best_epoch": history.best.epoch}
    return TrackedRun(
        job_type="train",
        **_common(job, cells),
        history=_rows(history),
        summary=summary | ({"reason": record.reason} if record.reason else {}),
        failed=record.status != "done",
    )


def _evaluation(
    study: Study, choice: Choice, record: EvaluationRecord, cells: list[Cell]
) -> TrackedRun:
    settings, manifest = study.settings, choice.jobs[0].data.whole.manifest
    common = _common(choice.jobs[0], cells)
    common["name"] = str(choice)[:LONGEST_NAME]
    if manifest.folds:
        folders = " ".join(job.folder for job in choice.jobs)
        common["config"] |= {"fold": "all", "lr": choice.rate, "store_folder": folders}
    found = study.scores(record.counts)
    columns = (values.tolist() for values in found.by_class.values())
    by_class = list(zip(manifest.classes, *columns, strict=True))
    summary = {"test/miou": found.miou} | {f"test/iou/{name}": iou for name, iou, *_ in by_class}

    def encoded(values: Any) -> str:
        return base64.b64encode(png(values)).decode()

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
        overlays=[
            Overlay(
                caption=p.tile,
                image=encoded(p.image),
                truth=encoded(p.truth),
                prediction=encoded(p.mask),
            )
            for p in previews(study.store, manifest, record.masks_file)
        ],
    )


def grid_run(analysis: Analysis) -> Pending:
    """Keyed by what it shows, so an unchanged report is not sent twice."""
    results, datasets = analysis.results, analysis.study.datasets
    recipe = analysis.study.settings.recipe
    leaderboard = [
        [
            board.title,
            name,
            *(e.mean for e in row.entries.values()),
            row.average,
            row.rank,
            _warnings(board, row),
        ]
        for board in analysis.boards
        for name, row in board.rows.items()
    ]
    comparisons = [
        [contest.board.title, found.dataset, found.a, found.b, *found.difference[:3], found.verdict]
        for contest in analysis.contests
        for found in contest.comparisons
    ]
    done = sum(result.status == "done" for result in results)
    run = TrackedRun(
        job_type="aggregate",
        name="leaderboard",
        group="leaderboard",
        summary={"cells/done": done, "cells/missing": len(results) - done},
        tables={
            table_key("leaderboard", recipe): LoggedTable(
                columns=[
                    "protocol",
                    "encoder",
                    *(f"mIoU {name}" for name in datasets),
                    "average",
                    "rank",
                    "warnings",
                ],
                rows=leaderboard,
            ),
            table_key("comparisons", recipe): LoggedTable(
                columns=[
                    "protocol",
                    "dataset",
                    "encoder_a",
                    "encoder_b",
                    "difference",
                    "low",
                    "high",
                    "verdict",
                ],
                rows=comparisons,
            ),
        },
    )
    return f"aggregate-{content_key(run.model_dump())}", partial(_dated, run)


def _warnings(board: Leaderboard, row: Row) -> str:
    found = (
        f"{result.cell.dataset}: {warning}"
        for entry in row.entries.values()
        for result in entry.results
        if result.data
        for warning in (
            *result.warnings,
            *result.data.caveats,
            *(f"lr {training.lr:g} was {fate}" for training, fate in result.pruned.items()),
        )
    )
    return "; ".join(dict.fromkeys([*found, *[PROBE_CAVEAT] * board.protocol.probes]))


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


@dataclass(frozen=True)
class Preview:
    """A test tile at a small size: an RGB picture, its labels, and a model's mask."""

    tile: str
    image: np.ndarray
    truth: np.ndarray
    mask: np.ndarray


def previews(store: Store, manifest: Manifest, masks_file: str) -> list[Preview]:
    """Of a sample of the test tiles. Empty if the patches were deleted."""
    if not is_patched(store, manifest, ["test"]):
        return []
    patches, result = Patches(store, manifest, "test"), []
    with reading_masks(store, masks_file) as read_mask:
        for tile in _sample(patches.tiles):
            pixels = Pixels(*map(_thinned, patches.read(tile)))
            image = stretched(pixels, shown_bands(manifest.meanings))
            result.append(Preview(tile.name, image, pixels.labels, _thinned(read_mask(tile.name))))
    return result


def _thinned(values: np.ndarray) -> np.ndarray:
    step = math.ceil(max(values.shape[-2:]) / LONGEST_SIDE)
    return np.array(values[..., ::step, ::step])


def _sample(tiles: list[Tile]) -> list[Tile]:
    """Evenly spaced among those with a boundary to find, whatever the models made of them."""
    mixed = [tile for tile in tiles if np.count_nonzero(tile.class_pixels) > 1] or tiles
    places = np.linspace(0, len(mixed) - 1, min(TILES_SHOWN, len(mixed)))
    return [mixed[round(place)] for place in places]
