"""`run` and the five stage commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cryobench.cli.options import (
    DEFAULT_PARAMS,
    KeepGoing,
    OneDataset,
    OneShard,
    Overrides,
    Params,
    Root,
    SettingsJson,
    open_study,
)
from cryobench.core.errors import SettingsError

if TYPE_CHECKING:
    from cryobench.stages import Summary

CELLS_FAILED = 1


def run(
    params: Params = DEFAULT_PARAMS, overrides: Overrides = None, keep_going: KeepGoing = False
) -> None:
    """Run all five stages on this machine, and say which model to use. Finished work is kept."""
    from cryobench import stages

    _finish(stages.run(open_study(params, overrides), keep_going))


def ingest(
    params: Params = DEFAULT_PARAMS,
    overrides: Overrides = None,
    dataset: OneDataset = None,
    keep_going: KeepGoing = False,
    settings_json: SettingsJson = None,
    root: Root = None,
) -> None:
    """Stage 1: check every file, pair images with labels, and split."""
    from cryobench import stages

    stages.ingest(open_study(params, overrides, settings_json, root), dataset, keep_going)


def patch(
    params: Params = DEFAULT_PARAMS,
    overrides: Overrides = None,
    dataset: OneDataset = None,
    keep_going: KeepGoing = False,
    settings_json: SettingsJson = None,
    root: Root = None,
) -> None:
    """Stage 2: decode the tiles once, and take band statistics."""
    from cryobench import stages

    stages.patch(open_study(params, overrides, settings_json, root), dataset, keep_going)


def train(
    params: Params = DEFAULT_PARAMS,
    overrides: Overrides = None,
    dataset: OneDataset = None,
    shard: OneShard = None,
    keep_going: KeepGoing = False,
    settings_json: SettingsJson = None,
    root: Root = None,
) -> None:
    """Stage 3: run each distinct training, or resume it."""
    from cryobench import stages

    study = open_study(params, overrides, settings_json, root)
    if not stages.train(study, dataset, shard, keep_going) and not keep_going:
        raise typer.Exit(CELLS_FAILED)


def evaluate(
    params: Params = DEFAULT_PARAMS,
    overrides: Overrides = None,
    dataset: OneDataset = None,
    shard: OneShard = None,
    keep_going: KeepGoing = False,
    settings_json: SettingsJson = None,
    root: Root = None,
) -> None:
    """Stage 4: test each chosen model once."""
    from cryobench import stages

    study = open_study(params, overrides, settings_json, root)
    if not stages.evaluate(study, dataset, shard, keep_going) and not keep_going:
        raise typer.Exit(CELLS_FAILED)


def aggregate(
    params: Params = DEFAULT_PARAMS,
    overrides: Overrides = None,
    keep_going: KeepGoing = False,
    settings_json: SettingsJson = None,
    root: Root = None,
    kfp_outputs: Annotated[
        tuple[Path, Path, str] | None,
        typer.Option(metavar="REPORT METRICS INPUT", help="Where KFP expects its artifacts."),
    ] = None,
    allow_gaps: Annotated[
        bool, typer.Option("--allow-gaps", help="Exit 0 even if some models have no score.")
    ] = False,
) -> None:
    """Stage 5: write the tables and the report from the store alone, and list any gaps."""
    from cryobench import stages
    from cryobench.report.text.exports import write_artifacts

    summary = stages.aggregate(open_study(params, overrides, settings_json, root))
    if kfp_outputs:
        write_artifacts(summary.analysis, summary.local_report, *kfp_outputs)
    _finish(summary, allow_gaps)


def score(
    params: Params = DEFAULT_PARAMS,
    overrides: Overrides = None,
    *,
    dataset: Annotated[str, typer.Option(help="One of the grid's datasets.")],
    name: Annotated[str, typer.Option(help="What the tables call these masks.")],
    predictions: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Holds <stem>.png or .tif for each test image."),
    ] = None,
    remove: Annotated[
        bool, typer.Option("--remove", help="Take the masks of this name out again.")
    ] = False,
) -> None:
    """Enter masks made by another tool into the same tables and intervals."""
    from cryobench.cli.output import print_summary
    from cryobench.stages import aggregate
    from cryobench.stages.evaluate import score_masks, withdraw_masks

    if remove == (predictions is not None):
        raise SettingsError("give either --predictions DIR or --remove")
    study = open_study(params, overrides)
    if predictions is None:
        withdraw_masks(study, dataset, name)
    else:
        score_masks(study, dataset, predictions, name)
    print_summary(aggregate(study))


def _finish(summary: "Summary", allow_gaps: bool = False) -> None:
    from cryobench.cli.output import print_summary

    print_summary(summary)
    if summary.analysis.gaps and not allow_gaps:
        raise typer.Exit(CELLS_FAILED)
