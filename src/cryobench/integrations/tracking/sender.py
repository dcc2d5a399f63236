"""The process that talks to W&B, and the runs that it is given.

It is a process of its own so that nothing that wandb does can stall or break a training: it may
prompt, or hang. Given the settings, it reads a run from each line and answers `sent <id>`. Given
none, it only signs in.
"""

import base64
import io
import os
import secrets
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from cryobench.config import WandbSettings
from cryobench.core.errors import SettingsError, reason_for

COMMAND = [sys.executable, "-P", "-m", __name__]
NO_KEY = "there is no API key; run `wandb login`, or set WANDB_API_KEY"


class Overlay(BaseModel):
    """A test tile with its labels and prediction.

    The pictures are PNG files in base64, and the masks hold class indices.
    """

    caption: str
    image: str
    truth: str
    prediction: str


class LoggedTable(BaseModel):
    """A table, as W&B is given it."""

    columns: list[str]
    rows: list[list[Any]]


class TrackedRun(BaseModel):
    """All that one W&B run shows. One that `stays_open` will be sent again with more history, under
    the same `id`."""

    job_type: Literal["train", "evaluate", "aggregate"]
    name: str
    group: str
    tags: list[str] = []
    config: dict[str, Any] = {}
    history: list[dict[str, float]] = []
    summary: dict[str, Any] = {}
    tables: dict[str, LoggedTable] = {}
    classes: list[str] = []
    overlays: list[Overlay] = []
    failed: bool = False
    id: str = ""
    stays_open: bool = False


def environment(root: Path) -> dict[str, str]:
    """For a process that imports wandb. Unless silent, it asks the server whose key it found."""
    defaults = {"WANDB_DIR": str(root), "WANDB_ERROR_REPORTING": "false"}
    return defaults | dict(os.environ) | {"WANDB_SILENT": "true"}


def without_key(text: str) -> str:
    key = os.environ.get("WANDB_API_KEY")
    return text.replace(key, "***") if key else text


def sign_in(root: Path, seconds: float) -> str:
    """Return the address of the server that accepts the credentials, or raise with the reason."""
    try:
        asked = subprocess.run(
            COMMAND,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=seconds,
            env=environment(root),
        )
    except subprocess.TimeoutExpired:
        raise SettingsError(f"W&B gave no answer in {seconds:g} s") from None
    if asked.returncode:
        reason = asked.stderr.strip().rpartition("\n")[2] or "no reason was given"
        raise SettingsError(without_key(reason))
    return asked.stdout.strip()


def require_key() -> None:
    """Only wandb knows where it keeps one. This neither prompts nor connects."""
    import wandb

    if not wandb.login(prompt=False, verify=False):
        raise SettingsError(NO_KEY)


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
    import numpy as np
    import wandb
    from PIL import Image

    def decoded(text: str) -> Image.Image:
        return Image.open(io.BytesIO(base64.b64decode(text)))

    labels = dict(enumerate(classes))
    masks = {
        name: {"mask_data": np.asarray(decoded(text)), "class_labels": labels}
        for name, text in (("truth", overlay.truth), ("prediction", overlay.prediction))
    }
    return wandb.Image(decoded(overlay.image), masks=masks, caption=overlay.caption)


def _serve(settings: WandbSettings) -> None:
    sender = Sender(settings)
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


def _print_server() -> None:
    import wandb

    try:
        require_key()
        api = wandb.Api()
        _ = api.viewer
    except (SettingsError, wandb.Error) as error:
        sys.exit(" ".join(str(error).split()))
    print(api.settings["base_url"])


if __name__ == "__main__":
    if len(sys.argv) > 1:
        _serve(WandbSettings.model_validate_json(sys.argv[1]))
    else:
        _print_server()
