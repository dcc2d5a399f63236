"""The command that takes a model out of a study."""

from typing import Annotated

import typer

from cryobench.cli.map_options import Folder, flag
from cryobench.cli.options import DEFAULT_PARAMS, Overrides, Params, open_study


def export(
    params: Params = DEFAULT_PARAMS,
    overrides: Overrides = None,
    *,
    dataset: Annotated[str, typer.Option(help="The dataset that it was trained on.")],
    out: Folder,
    encoder: Annotated[str | None, typer.Option(help="Only among this encoder's cells.")] = None,
    protocol: Annotated[str | None, typer.Option(help="Only among this protocol's.")] = None,
    seed: Annotated[int | None, typer.Option(help="Only among this seed's.")] = None,
    ensemble: Annotated[bool, flag("ensemble", "Average the cell's seeds and folds.")] = False,
    refit: Annotated[bool, flag("refit", "Train its settings again, on all labels.")] = False,
    by: Annotated[
        str,
        typer.Option(
            metavar="MEASURE",
            help="Choose by miou, front_error, lakes_found, area_bias or boundary_f1.",
        ),
    ] = "miou",
    force: Annotated[
        bool,
        flag(
            "force",
            "Export a model that is unfit or whose data has changed, and move files that you "
            "edited to kept/.",
        ),
    ] = False,
) -> None:
    """Write the model that is best on validation as a self-contained folder."""
    from cryobench.mapping import exporting
    from cryobench.mapping.caveats import bias_in_words
    from cryobench.stages.mending import mending

    study = open_study(params, overrides)
    record = mending(
        study,
        lambda: exporting.export(
            study, dataset, out, encoder, protocol, seed, ensemble, refit, by, force
        ),
    )
    cell = "{dataset}/{encoder} {protocol}, seed {seed}".format_map(record.provenance)
    members = f", as an ensemble of {1 + len(record.other_members)}" * ensemble
    best = f"by {why}" if (why := record.provenance["chosen by"]) else "on validation"
    print(f"Exported {cell}{members}{', refitted on all labels' * refit}: the best {best}.")
    if record.unfit:
        print("It is not fit for use, and its card and all its maps say so.")
    if "test_miou" in record.scores:
        print(f"Its test mIoU is {record.scores['test_miou']:.2f}.")
    if "quoted_miou" in record.scores:
        quoted = "For comparison, {quoted_miou:.2f} is the score of {quoted_from}."
        print(quoted.format_map(record.scores))
    print(bias_in_words(record.area_bias, record.classes))
    if (fit := record.calibration) and fit.error_before is not None:
        print(
            f"Calibration error on test: {fit.error_before:.1f} points before, and "
            f"{fit.error_after:.1f} after a temperature of {fit.temperature:g}."
        )
    print(f"Its card: {out / 'README.md'}")
