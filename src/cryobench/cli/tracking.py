"""Commands for Weights & Biases."""

from typing import Annotated

import typer

from cryobench.cli.options import DEFAULT_PARAMS, Overrides, Params, open_study
from cryobench.core.errors import SettingsError

NOT_ALL_SENT = 1


def replay(
    params: Params = DEFAULT_PARAMS,
    overrides: Overrides = None,
    again: Annotated[bool, typer.Option("--again", help="Also what was sent before.")] = False,
) -> None:
    """Send the store's finished work to W&B, as after an outage or an offline cluster."""
    from cryobench.core.progress import count
    from cryobench.experiment.grid import cells
    from cryobench.experiment.ledger import Ledger
    from cryobench.integrations.tracking.mirror import Mirror, in_force
    from cryobench.report.analysis import Analysis

    study = open_study(params, overrides)
    if (settings := in_force(study.settings.wandb)) is None:
        raise SettingsError("W&B is off. Set wandb.project, and do not set WANDB_MODE=disabled")
    with Mirror(study, again) as mirror:
        mirror.catch_up(cells(study))
        mirror.report(Analysis(Ledger(study)))
    print(f"Logged {count(mirror.sent, 'run')} in the project {settings.project}, {settings.mode}.")
    if mirror.unsent:
        raise typer.Exit(NOT_ALL_SENT)


def dashboard(params: Params = DEFAULT_PARAMS, overrides: Overrides = None) -> None:
    """Save a W&B workspace with the grid's tables, scores, curves and masks."""
    from cryobench.integrations.tracking.dashboard import save_dashboard

    print(f"Dashboard: {save_dashboard(open_study(params, overrides))}")
