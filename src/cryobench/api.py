"""Studies from Python: run one, read its results, and export a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from cryobench import stages
from cryobench.config.loading import settings_from_dict
from cryobench.core.errors import File
from cryobench.core.progress import display
from cryobench.datasets.objects import with_files
from cryobench.experiment.ledger import Ledger, note_changes
from cryobench.experiment.study import Study
from cryobench.exporting import writing
from cryobench.render.notebooks import Tabular
from cryobench.report.stats.analysis import Analysis
from cryobench.report.text.answers import answers
from cryobench.report.text.exports import CELL_COLUMNS, WARNINGS, comparison_rows, result_rows
from cryobench.report.text.findings import findings
from cryobench.report.text.points import point_answers
from cryobench.report.text.summary import best_rows, summary_lines
from cryobench.stages.patch import repairing

Params = File | Mapping[str, Any]


@dataclass(frozen=True)
class Results(Tabular):
    """A study's scores as plain Python values, for your own tables and plots.

    `run` and `read_results` return one. Numbers are numbers, and what is not known is None.
    `to_pandas` gives `cells` or `comparisons` as a DataFrame.

    Attributes:
        cells: The rows of results.csv, one for each dataset, encoder, protocol and seed.
        comparisons: The rows of comparisons.csv, one for each pair of models.
        findings: The report's sentences, under a leaderboard's title or under "Cautions".
        answers: For each dataset, the lines that say which model to use and what to type.

    Example:
        results = cryobench.read_results("params.yaml")
        for cell in results.cells:
            print(cell["encoder"], cell["protocol"], cell["miou"])
        print(*results.answers["lakes"], sep="\\n")
    """

    _TABLES: ClassVar = {
        "cells": (
            *(*CELL_COLUMNS, "status", "miou", "val_miou", "held_out_accuracy"),
            *("reason", "unfit", *WARNINGS),
        ),
        "comparisons": (
            *("dataset", "encoder_a", "protocol", "encoder_b", "protocol_b", "fraction"),
            *("difference", "low", "high", "verdict", "warnings"),
        ),
    }

    cells: list[dict[str, Any]]
    comparisons: list[dict[str, Any]]
    findings: dict[str, list[str]]
    answers: dict[str, list[str]] = field(default_factory=dict)
    _summary: Sequence[str] = field(default=(), repr=False, compare=False)

    def _sentences(self) -> list[str]:
        return [line for line in self._summary if not line.strip().startswith("cryobench ")]


def run(params: Params = "params.yaml", overrides: Sequence[str] = ()) -> Results:
    """Train and test a study's models, and write its report, as `cryobench run` does.

    Work that the store already holds is not done again, so a run that was stopped goes on.

    Args:
        params: The settings file, or a dict of what it would hold. Paths in a file start at its
            folder, and paths in a dict at the working folder. In a dict, a dataset may hold xarray
            objects and GeoDataFrames in place of paths: see docs/notebooks.md.
        overrides: Changes to the settings, each as for `--set`, such as "train.epochs=5".

    Returns:
        The results. A cell that fails raises nothing: its `status` is "failed", with a `reason`.

    Raises:
        CryobenchError: The settings, the data, the weights or the store cannot be used. The
            message says what to do.

    Example:
        results = cryobench.run("params.yaml", ["grid.seeds=[0, 1, 2]"])
        print(results.cells[0]["miou"])
    """
    with display():
        return _results(stages.run(_study(params, overrides)).analysis)


def read_results(params: Params = "params.yaml", overrides: Sequence[str] = ()) -> Results:
    """Read the scores that a study has so far. Nothing is trained, and the store is not changed.

    Args:
        params: The settings file, or a dict of what it would hold.
        overrides: The changes with which the study was run, each as for `--set`.

    Returns:
        The results. A cell that has not run yet has the `status` "pending".

    Raises:
        CryobenchError: The settings cannot be used, or the store cannot be read.

    Example:
        table = cryobench.read_results("params.yaml").to_pandas()
    """
    ledger = Ledger(_study(params, overrides))
    note_changes(ledger, ledger.study.datasets)
    return _results(Analysis(ledger))


def export(
    params: Params,
    dataset: str,
    folder: File,
    *,
    encoder: str | None = None,
    protocol: str | None = None,
    seed: int | None = None,
    ensemble: bool = False,
    refit: bool = False,
    by: str = "miou",
    overrides: Sequence[str] = (),
    force: bool = False,
    onnx: bool = False,
) -> Path:
    """Write the model that is best on validation as a folder, as `cryobench export` does.

    The folder needs neither the study nor the network. An earlier export in it is replaced, and
    survives if this one fails.

    Args:
        params: The settings file, or a dict of what it would hold.
        dataset: The dataset that the model was trained on.
        folder: Where to write it.
        encoder: Choose only among this encoder's models.
        protocol: Choose only among this protocol's.
        seed: Choose only among this seed's.
        ensemble: Average all the seeds and folds of the best encoder and protocol.
        refit: Train the chosen settings again, on all labels. That model has no test score.
        by: What "best" means: "miou" or another metric, such as "front_error", "lakes_found",
            "area_bias" or "boundary_f1".
        overrides: The changes with which the study was run, each as for `--set`.
        force: Export a model that is not fit for use, which then says so in every output, or one
            whose data has changed, which then has no scores. Also replace files in the folder
            that you made or edited: they go to its folder kept/.
        onnx: Also write model.onnx, which runs without cryobench or torch.

    Returns:
        The folder, for `load_model`.

    Raises:
        CryobenchError: No such model has been trained, the folder cannot be written, or ONNX
            cannot hold the model. Without `force`, also in the three cases that it allows.

    Example:
        folder = cryobench.export("params.yaml", "fronts", "model", by="front_error")
        classes = cryobench.load_model(folder).predict("scene.tif")
    """
    study = _study(params, overrides)
    repairing(
        study,
        lambda: writing.export(
            study, dataset, Path(folder), encoder, protocol, seed, ensemble, refit, by, force, onnx
        ),
    )
    return Path(folder)


def _study(params: Params, overrides: Sequence[str]) -> Study:
    overrides = [overrides] if isinstance(overrides, str) else overrides
    if isinstance(params, Mapping):
        return Study.from_settings(settings_from_dict(with_files(params), overrides), Path())
    return Study.from_file(Path(params), overrides)


def _results(analysis: Analysis) -> Results:
    tested, at_points = answers(analysis), point_answers(analysis)
    brief = {own.dataset: own.in_brief() for each in (tested, at_points) for own in each}
    summary = summary_lines(analysis, best_rows(analysis, tested)[0], [*tested, *at_points])
    rows = list(result_rows(analysis)), list(comparison_rows(analysis))
    return Results(*rows, findings(analysis), brief, list(summary))
