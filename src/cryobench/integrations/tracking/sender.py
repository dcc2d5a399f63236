"""The process that talks to W&B. Each line of its input is a run, and it answers `sent <id>`.

It is a process of its own so that nothing that wandb does can stall or break a training.
"""

import base64
import io
import os
import secrets
import sys
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from cryobench.config import WandbSettings
from cryobench.core.errors import reason_for
from cryobench.integrations.tracking.credentials import require_key
from cryobench.integrations.tracking.runs import Overlay, TrackedRun


class Sender:
    """Keeps the runs of the trainings that are under way open, each with its next epoch."""

    def __init__(self, settings: WandbSettings) -> None:
        self._settings, self._has_key = settings, False
        self._open: dict[str, tuple[Any, int]] = {}

    def send(self, run: TrackedRun) -> str:
        """Returns the id that the run has in W&B."""
        logged, first = self._open.pop(run.id) if run.id in self._open else (self._start(run), 0)
        try:
            # A resumed run is sent every epoch, and W&B ignores those that it has.
            for row in (row for row in run.history if row["epoch"] >= first):
                logged.log(row, step=int(row["epoch"]), commit=True)
                first = int(row["epoch"]) + 1
            logged.summary.update(run.summary)
            if run.stays_open:
                self._open[logged.id] = logged, first
            else:
                _finish(logged, run)
        except Exception:
            with suppress(Exception):
                logged.finish(exit_code=1)
            raise
        return logged.id

    def _start(self, run: TrackedRun) -> Any:
        import wandb

        settings = self._settings
        if settings.mode == "online" and not self._has_key:
            require_key()
            self._has_key = True
        start = partial(
            wandb.init,
            project=settings.project,
            entity=settings.entity,
            mode=settings.mode,
            # Offline there is nothing to resume, and `wandb sync` joins the folders of one id.
            resume="allow" if settings.mode == "online" else None,
            reinit="create_new",
            name=run.name,
            group=run.group,
            job_type=run.job_type,
            tags=run.tags,
            config=run.config,
            # This process's machine, command line and output say nothing about the run.
            settings=wandb.Settings(
                silent=True,
                console="off",
                disable_git=True,
                save_code=False,
                x_disable_meta=True,
                x_disable_stats=True,
            ),
        )
        try:
            return start(id=run.id or secrets.token_hex(6))
        except wandb.Error as error:
            # A deleted run's id can never be used again.
            if "deleted" not in str(error):
                raise
            return start(id=secrets.token_hex(6))


def _finish(logged: Any, run: TrackedRun) -> None:
    import wandb

    logged.config.update(run.config, allow_val_change=True)
    media: dict[str, Any] = {
        name: wandb.Table(columns=list(table.columns), data=table.rows)
        for name, table in run.tables.items()
    }
    if run.overlays:
        media["overlays"] = [_overlay(overlay, run.classes) for overlay in run.overlays]
    if media:
        logged.log(media)
    logged.finish(exit_code=int(run.failed))


def _overlay(overlay: Overlay, classes: list[str]) -> Any:
    import wandb

    def decoded(text: str) -> Image.Image:
        return Image.open(io.BytesIO(base64.b64decode(text)))

    labels = dict(enumerate(classes))
    masks = {
        name: {"mask_data": np.asarray(decoded(text)), "class_labels": labels}
        for name, text in (("truth", overlay.truth), ("prediction", overlay.prediction))
    }
    return wandb.Image(decoded(overlay.image), masks=masks, caption=overlay.caption)


def main() -> None:
    sender = Sender(WandbSettings.model_validate_json(sys.argv[1]))
    # wandb and its helper process get neither pipe: they could prompt on one, or hold it open.
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    for line in requests:
        try:
            answer = f"sent {sender.send(TrackedRun.model_validate_json(line))}"
        except Exception as error:
            answer = " ".join(reason_for(error).split())
        print(answer, file=answers, flush=True)


if __name__ == "__main__":
    main()
