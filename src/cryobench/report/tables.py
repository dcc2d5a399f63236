"""The CSV files. A value that is not known is empty, never 0."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence

from cryobench.bands import describe
from cryobench.ledger import Ledger, Result
from cryobench.study import Study

CELL_COLUMNS = ("dataset", "encoder", "protocol", "seed", "fraction")
RESULT_COLUMNS = (
    *CELL_COLUMNS,
    *("lr", "status", "miou", "f1", "precision", "recall", "val_miou", "best_epoch"),
    *("train_tiles", "test_scenes", "window", "bands", "parameters", "recipe"),
    *("variant", "taps", "normalisation"),
    *(
        "data_version",
        "data_pin",
        "weights_sha256",
        "training",
        "evaluation",
        "reason",
        "warnings",
        "data_warnings",
    ),
)
CLASS_COLUMNS = (*CELL_COLUMNS, "class", "pixels", "iou", "f1", "precision", "recall")


def results_table(study: Study, results: Sequence[Result]) -> str:
    return _csv(RESULT_COLUMNS, (result_row(study, result) for result in results))


def result_row(study: Study, result: Result) -> dict[str, object]:
    setup = study.setups[result.cell.dataset, result.cell.encoder]
    row = _cell_columns(result) | {
        "status": result.status,
        "recipe": study.settings.recipe,
        "bands": describe(setup.channels),
        "variant": setup.encoder.variant,
        "taps": " ".join(map(str, setup.encoder.taps)),
        "normalisation": setup.normalisation,
        "reason": result.reason,
        "warnings": "; ".join(result.warnings),
    }
    if len(result.candidates) == 1:
        row["lr"] = result.candidates[0].training.lr
    if result.chosen:
        job, record = result.chosen.job, result.chosen.record
        row |= {
            "lr": job.spec.lr,
            "val_miou": record.history.best.miou,
            "best_epoch": record.history.best.epoch,
            "train_tiles": len(job.tiles),
            "window": "{}x{}".format(*job.spec.window),
            "parameters": record.parameters,
            "data_version": job.data.version,
            "data_pin": job.data.pin,
            "data_warnings": "; ".join(job.data.manifest.caveats),
            "weights_sha256": job.spec.weights_sha256,
            "training": job.folder,
        }
    if result.chosen and result.evaluation and (scores := result.scores):
        row |= {
            "miou": scores.miou,
            "f1": float(scores.f1.mean()),
            "precision": float(scores.precision.mean()),
            "recall": float(scores.recall.mean()),
            "test_scenes": len(result.evaluation.scenes),
            "evaluation": result.chosen.evaluation_folder,
        }
    return row


def class_table(results: Sequence[Result]) -> str:
    return _csv(CLASS_COLUMNS, (row for result in results for row in _class_rows(result)))


def _class_rows(result: Result) -> Iterable[dict[str, object]]:
    if not (result.chosen and result.evaluation and (scores := result.scores)):
        return
    pixels = result.evaluation.counts.sum(axis=1)
    for index, name in enumerate(result.chosen.job.data.manifest.classes):
        values = {score: float(by_class[index]) for score, by_class in vars(scores).items()}
        yield _cell_columns(result) | {"class": name, "pixels": int(pixels[index])} | values


def audit_table(ledger: Ledger) -> str:
    rows = (
        {"dataset": name, "kind": finding.kind, "summary": finding.summary, "files": case}
        for name in ledger.study.datasets
        if (data := ledger.data(name))
        for finding in data.manifest.findings
        for case in finding.cases or [""]
    )
    return _csv(("dataset", "kind", "summary", "files"), rows)


def _cell_columns(result: Result) -> dict[str, object]:
    return {column: getattr(result.cell, column) for column in CELL_COLUMNS}


def _csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    writer.writeheader()
    writer.writerows({column: _inert(value) for column, value in row.items()} for row in rows)
    return text.getvalue()


def _inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value
