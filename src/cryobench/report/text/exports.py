"""The results as files for programs: the public CSV files, and Kubeflow's artifacts."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from cryobench.core.diagnostics import Diagnostic
from cryobench.core.errors import SettingsError
from cryobench.core.tiling import Box
from cryobench.evaluation.metrics import MeasureId
from cryobench.evaluation.results import Result
from cryobench.exporting.methods import bands_seen
from cryobench.metrics.confusion import accuracy
from cryobench.metrics.intervals import interval
from cryobench.render.tables import CsvRow, csv_text
from cryobench.render.words import distinct
from cryobench.report.stats.analysis import Analysis
from cryobench.report.stats.comparisons import AVERAGE
from cryobench.report.text.descriptions import CANDIDATE_COLUMNS, candidate_rows, head_of
from cryobench.report.text.field_scores import note_on
from cryobench.storage.folder import FolderStore

CELL_COLUMNS = ("dataset", "encoder", "protocol", "seed", "fraction")
HEADLINE_MEASURES = ("boundary_f1", "front_error_m", "missed_fronts", "fronts")
RESULT_COLUMNS = (
    *CELL_COLUMNS,
    *("lr", "status", "miou", "f1", "precision", "recall", "val_miou", "best_epoch"),
    *("train_tiles", "test_scenes", "window", "bands", "parameters", "recipe"),
    *("variant", "taps", "normalisation", "data_version", "data_pin", "weights_sha256"),
    *("training", "evaluation", "reason", "warnings", "data_warnings"),
    *("rules", "baseline_miou", *HEADLINE_MEASURES[:3], "arithmetic", "head", "train_seconds"),
    *("fronts", "test_groups", "unfit", "formula", "held_out_labels", "held_out_accuracy"),
)
WARNINGS = ("warnings", "data_warnings")
CLASS_COLUMNS = (*CELL_COLUMNS, "class", "pixels", "iou", "f1", "precision", "recall", *WARNINGS)
MEASURE_COLUMNS = (*CELL_COLUMNS, *MeasureId._fields, "value", "low", "high", "note", *WARNINGS)
COMPARISON_COLUMNS = (
    *("protocol", "dataset", "encoder_a", "encoder_b", "difference", "low", "high"),
    *("fraction", "protocol_b", "covers", "p", "corrected_p", "told_apart", "warnings"),
    *("verdict", "comparisons", "scenes_low", "scenes_high", "data_warnings"),
)
SPLIT_COLUMNS = (
    "dataset",
    "image",
    "split",
    "fold",
    "scene",
    "group",
    "date",
    "file",
    *Box._fields,
)


def csv_files(analysis: Analysis) -> dict[str, str]:
    results = analysis.results
    measures = (
        cell
        | key._asdict()
        | (found._asdict() if found else {})
        | {"note": note_on(key, analysis.measures(result))}
        for result, cell in zip(results, map(_cell_columns, results), strict=True)
        for key, found in analysis.measures(result).items()
    )
    audit = (
        {"dataset": name, "kind": finding.code, "summary": finding.message, "files": case}
        for name, data in analysis.every_data.items()
        for finding in data.manifest.findings
        for case in finding.cases or [""]
    )
    tried = (_cell_columns(r) | row for r in results for row in candidate_rows(analysis, r))
    return {
        "candidates.csv": csv_text((*CELL_COLUMNS, *CANDIDATE_COLUMNS, *WARNINGS), tried),
        "results.csv": csv_text(RESULT_COLUMNS, result_rows(analysis)),
        "comparisons.csv": csv_text(COMPARISON_COLUMNS, comparison_rows(analysis)),
        "classes.csv": csv_text(CLASS_COLUMNS, (row for r in results for row in _class_rows(r))),
        "measures.csv": csv_text(MEASURE_COLUMNS, measures),
        "audit.csv": csv_text(("dataset", "kind", "summary", "files"), audit),
        "splits.csv": csv_text(SPLIT_COLUMNS, _split_rows(analysis)),
    }


def _split_rows(analysis: Analysis) -> Iterator[CsvRow]:
    """One for each image and fold, or for each tile of an image that lies in several splits."""
    for name, data in analysis.every_data.items():
        by_sample = defaultdict(list)
        is_uncut = any(result.is_cross_validated for result in analysis.at_points.get(name, ()))
        for tile in data.manifest.tiles:
            by_sample[tile.found_in, tile.sample].append(tile)
        for source in data.manifest.sources:
            tiles = by_sample[source.found_in, source.name]
            row: CsvRow = {
                "dataset": name,
                "image": source.name,
                "file": source.file,
                "date": source.date,
            }
            is_whole = len({(tile.split, tile.roles) for tile in tiles}) == 1
            if not tiles:
                yield row | {"split": "left out"}
            for tile in tiles[:1] if is_whole else tiles:
                row |= {"scene": tile.scene, "group": tile.group}
                row |= (Box(0, 0, *source.shape) if is_whole else tile.box)._asdict()
                for fold, split in enumerate(tile.roles, 1) if tile.roles else [(None, tile.split)]:
                    yield row | {"fold": fold, "split": "all" if is_uncut else split}


def result_rows(analysis: Analysis) -> Iterator[CsvRow]:
    settings = analysis.study.settings
    for result in analysis.every_result:
        row = (
            dict.fromkeys(RESULT_COLUMNS) | _cell_columns(result) | _model_columns(analysis, result)
        )
        row |= {
            "status": result.status,
            "recipe": settings.recipe,
            "rules": " ".join(settings.rules_in_force.names),
            "reason": result.reason,
            "warnings": "; ".join(result.warnings),
            "unfit": result.unfit,
        }
        if data := result.data:
            row |= {
                "data_version": data.version,
                "data_pin": data.pin,
                "baseline_miou": analysis.baselines.get(result.cell.dataset),
            }
        if (counts := result.at_points) is not None:
            row |= {"held_out_labels": round(counts.sum()), "held_out_accuracy": accuracy(counts)}
        if result.evaluation and (found := result.scores):
            row |= {name: found.mean(name) for name in ("f1", "precision", "recall")}
            headline = {n: analysis.measures(result).get(MeasureId(n)) for n in HEADLINE_MEASURES}
            row |= {name: own.value for name, own in headline.items() if own}
            row |= {
                "miou": found.miou,
                "test_scenes": len(result.evaluation.scenes),
                "test_groups": len(set(analysis.resampled.groups[result.cell.dataset])),
                "evaluation": result.folder,
            }
        yield row


def _model_columns(analysis: Analysis, result: Result) -> CsvRow:
    if not result.cell.protocol.trained:
        return {}
    setup = analysis.study.setups[result.cell.dataset, result.cell.encoder]
    row: CsvRow = {
        "bands": setup.seen,
        "head": head_of(analysis, result),
        "variant": setup.encoder.variant,
        "taps": " ".join(map(str, setup.encoder.taps)),
        "normalisation": setup.normalisation,
        "arithmetic": analysis.study.settings.train.precision,
    }
    # `seen` has the encoder's names, which are Sentinel-2's, and may be other bands in this data.
    if result.data and any(c.how == "matched" and c.name != c.source for c in setup.channels):
        row["bands"] = bands_seen(setup, result.data.manifest)
    if len({training.lr for training in result.candidates}) == 1:
        row["lr"] = next(iter(result.candidates)).lr or None
    if job := result.chosen:
        row |= {
            "lr": result.rate,
            "arithmetic": " ".join(dict.fromkeys(own.record.precision for own in result.jobs)),
            "formula": "; ".join(own.formula for own in result.jobs if own.formula),
            "val_miou": None if result.is_at_points else analysis.validation_miou(result),
            "best_epoch": result.epoch,
            "train_seconds": result.train_seconds,
            "train_tiles": min(len(own.tiles) for own in result.jobs),
            "window": "{}x{}".format(*job.spec.model.window),
            "parameters": job.record.parameters,
            "weights_sha256": job.spec.model.encoder.weights_sha256,
            "training": " ".join(own.folder for own in result.jobs),
        }
    return row


def comparison_rows(analysis: Analysis) -> Iterator[CsvRow]:
    def on(dataset: str, found: Sequence[Diagnostic]) -> list[str]:
        if dataset == AVERAGE:
            return [f"{own.subject}: {own.message}" for own in found]
        return [own.message for own in found if own.subject == dataset]

    of_intervals = [own for name in analysis.data for own in analysis.interval_diagnostics(name)]
    of_data = [own for data in analysis.data.values() for own in data.diagnostics]
    for contest in analysis.contests:
        board = contest.board
        for found in contest.comparisons:
            of_models = distinct(
                f"{name}: {own.message}"
                for name in (found.a, found.b)
                for dataset, entry in contest.rows[name].entries.items()
                if found.dataset in (dataset, AVERAGE)
                for result in entry.results
                for own in result.diagnostics
            )
            protocol_b = contest.guests.get(found.b, board).protocol.name
            values = (
                *(board.protocol.name, found.dataset, found.a, found.b, *found.difference[:3]),
                *(board.fraction, protocol_b, found.difference.covers or "no interval"),
                None if found.limit else interval(found.ours, found.theirs).p,
                *(found.difference.p, None if found.limit else found.told_apart),
                "; ".join([*on(found.dataset, of_intervals), *of_models]),
                *(found.verdict, found.family, *found.over_scenes[1:3]),
                "; ".join(on(found.dataset, of_data)),
            )
            yield dict(zip(COMPARISON_COLUMNS, values, strict=True))


def _class_rows(result: Result) -> Iterator[CsvRow]:
    if not (result.data and result.evaluation and (found := result.scores)):
        return
    pixels = result.evaluation.counts.sum(axis=1)
    for index, name in enumerate(result.data.manifest.classes):
        values = {
            score: float(v[index]) for score, v in found.by_class.items() if found.counted[index]
        }
        yield _cell_columns(result) | {"class": name, "pixels": int(pixels[index])} | values


def _cell_columns(result: Result) -> CsvRow:
    """Which cell a row is of, and what a reader of its numbers must know."""
    row = {column: getattr(result.cell, column) for column in CELL_COLUMNS}
    protocol, row["warnings"] = (
        result.cell.protocol,
        "; ".join(d.message for d in result.diagnostics),
    )
    if result.data:
        row["data_warnings"] = "; ".join(d.message for d in result.data.diagnostics)
    return row | {"protocol": protocol.name} | ({} if protocol.trained else {"seed": None})


def _headline_metrics(analysis: Analysis) -> dict[str, float]:
    results = analysis.every_result
    done = sum(result.status == "done" for result in results)
    flagged = sum(bool(r.diagnostics or r.data.diagnostics) for r in results if r.data)
    return {
        "cells done": done,
        "cells missing": len(results) - done,
        "cells with warnings": flagged,
    } | {
        f"average mIoU, {board.title}, {name}": round(average, 2)
        for board in analysis.boards
        for name, average in board.averages.items()
    }


def write_artifacts(
    analysis: Analysis, page: Path, report: Path, metrics: Path, executor_input: str
) -> None:
    """KFP takes an artifact's metrics from a file that its executor input names."""
    values = _headline_metrics(analysis)
    try:
        outputs = json.loads(executor_input)["outputs"]
        answer = Path(outputs["outputFile"])
        artifacts = outputs["artifacts"]
        artifacts["metrics"]["artifacts"][0]["metadata"] = values
    except (ValueError, LookupError, TypeError) as error:
        raise SettingsError("--kfp-outputs must end with KFP's executor input") from error
    for path, content in [
        (report, page.read_bytes()),
        (metrics, json.dumps(values).encode()),
        (answer, json.dumps({"artifacts": artifacts}).encode()),
    ]:
        FolderStore(path.parent).write_bytes(path.name, content)
