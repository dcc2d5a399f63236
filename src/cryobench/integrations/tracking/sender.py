"""The process that talks to W&B. It reads a run from each line of its input, and answers `sent`.

It is a process of its own so that nothing that wandb does can stall or break a training.
"""

import base64
import io
import os
import secrets
import sys
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from cryobench.config import WandbSettings
from cryobench.integrations.tracking.runs import Overlay, TrackedRun


def send(run: TrackedRun, settings: WandbSettings) -> None:
    import wandb

    logged = wandb.init(
        project=settings.project,
        entity=settings.entity,
        mode=settings.mode,
        # A deleted run's id can never be used again, so each attempt has its own.
        id=secrets.token_hex(6),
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
    for row in run.history:
        logged.log(row, step=int(row["epoch"]))
    media: dict[str, Any] = {
        name: wandb.Table(columns=list(table.columns), data=table.rows)
        for name, table in run.tables.items()
    }
    if run.overlays:
        media["overlays"] = [_overlay(overlay, run.classes) for overlay in run.overlays]
    if media:
        logged.log(media)
    logged.summary.update(run.summary)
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
    settings = WandbSettings.model_validate_json(sys.argv[1])
    # wandb and its helper process get neither pipe: they could prompt on one, or hold it open.
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    for line in requests:
        try:
            send(TrackedRun.model_validate_json(line), settings)
            answer = "sent"
        except Exception as error:
            answer = " ".join(f"{type(error).__name__}: {error}".split())
            # Or the next run would be logged into this one.
            with suppress(Exception):
                sys.modules["wandb"].finish(exit_code=1)
        print(answer, file=answers, flush=True)


if __name__ == "__main__":
    main()
