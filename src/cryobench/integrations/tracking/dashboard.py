"""A saved W&B workspace for the grid."""

from typing import Any

from cryobench.core.errors import CryobenchError, SettingsError, reason_for
from cryobench.experiment.grid import cells
from cryobench.experiment.study import Study
from cryobench.integrations.tracking.credentials import sign_in
from cryobench.integrations.tracking.mirror import in_force
from cryobench.integrations.tracking.runs import score_key, table_key

MOST_BARS = 100


def workspace(study: Study) -> Any:
    """No panel averages over runs: a project may hold those of earlier settings too."""
    import wandb_workspaces.reports.v2 as panels
    from wandb_workspaces import workspaces

    recipe = study.settings.recipe
    boards = dict.fromkeys(cell.board for cell in cells(study))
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


def save_dashboard(study: Study) -> str:
    """Return its address."""
    settings = in_force(study.settings.wandb)
    if settings is None or settings.entity is None or settings.mode != "online":
        raise SettingsError(
            "a dashboard is saved on the server: it needs wandb.project, wandb.entity and online "
            "mode"
        )
    sign_in(study.root, settings.timeout)
    try:
        return workspace(study).save().url
    except Exception as error:
        raise CryobenchError(f"W&B did not save the dashboard: {reason_for(error)}") from error
