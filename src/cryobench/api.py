"""Studies from Python. `overrides` are as for `--set`, such as "train.epochs=5"."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cryobench import stages
from cryobench.core.progress import display
from cryobench.experiment.exports import File
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study
from cryobench.mapping import exporting
from cryobench.report.analysis import Analysis
from cryobench.report.findings import findings
from cryobench.report.glaciology import Glaciology
from cryobench.report.tables import comparison_rows, result_rows


@dataclass(frozen=True)
class Results:
    """`cells` and `comparisons` are the rows of results.csv and comparisons.csv, with numbers as
    numbers and None for what is not known. `findings` are the report's sentences, by heading."""

    cells: list[dict[str, Any]]
    comparisons: list[dict[str, Any]]
    findings: dict[str, list[str]]


def run(params: File = "params.yaml", overrides: Sequence[str] = ()) -> Results:
    """All five stages, as `cryobench run`. A cell that fails raises nothing."""
    with display():
        return _results(stages.run(_study(params, overrides)).analysis)


def read_results(params: File = "params.yaml", overrides: Sequence[str] = ()) -> Results:
    """What the store holds for these settings. Nothing is trained or written."""
    return _results(Analysis(Ledger(_study(params, overrides))))


def export(
    params: File,
    dataset: str,
    folder: File,
    *,
    encoder: str | None = None,
    protocol: str | None = None,
    seed: int | None = None,
    overrides: Sequence[str] = (),
) -> Path:
    """As `cryobench export`. Returns the folder, for `load_model`."""
    exporting.export(_study(params, overrides), dataset, Path(folder), encoder, protocol, seed)
    return Path(folder)


def _study(params: File, overrides: Sequence[str]) -> Study:
    return Study.from_file(Path(params), [overrides] if isinstance(overrides, str) else overrides)


def _results(analysis: Analysis) -> Results:
    cells = list(result_rows(analysis, Glaciology(analysis)))
    return Results(cells, list(comparison_rows(analysis)), findings(analysis))
