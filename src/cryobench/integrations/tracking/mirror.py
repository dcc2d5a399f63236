"""Send work and a dashboard to W&B: in the background, once, and never at the work's cost.

`runs` loads much of the report, so it is imported only when W&B is on.
"""

import os
import queue
import signal
import subprocess
import threading
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import TYPE_CHECKING, Literal

from cryobench.config import WandbSettings
from cryobench.core.errors import CryobenchError, SettingsError, reason_for
from cryobench.core.hashing import content_key
from cryobench.core.progress import log
from cryobench.core.text import count
from cryobench.evaluation.results import result_of
from cryobench.experiment.grid import Cell
from cryobench.experiment.jobs import Job
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study
from cryobench.integrations.tracking.sender import COMMAND, environment, sign_in, without_key
from cryobench.storage import Record
from cryobench.training.records import History

if TYPE_CHECKING:
    from cryobench.integrations.tracking.runs import Pending
    from cryobench.report.stats.analysis import Analysis


def in_force(settings: WandbSettings) -> WandbSettings | None:
    """None if W&B is off. WANDB_MODE can hold it back, but cannot turn it on."""
    wish = os.environ.get("WANDB_MODE", "")
    if settings.project is None or wish == "disabled":
        return None
    is_held_back = wish in ("offline", "dryrun")
    return settings.model_copy(update={"mode": "offline"}) if is_held_back else settings


class RunId(Record):
    """The W&B run of a training that has not ended, so that whoever resumes it can go on there."""

    id: str


class Mirror(AbstractContextManager["Mirror"]):
    """Sends what a stage does to W&B, for as long as its block runs.

    Leaving the block waits while runs are getting through, and gives up when one takes longer than
    `wandb.timeout`. What was sent is noted in the store; the rest can be replayed.
    """

    def __init__(self, study: Study, again: bool = False) -> None:
        self._study, self._again = study, again
        settings = in_force(study.settings.wandb)
        self.is_on, self._settings = settings is not None, settings or study.settings.wandb
        place = self._settings.model_dump(exclude={"timeout"}), os.environ.get("WANDB_BASE_URL")
        self._folder = f"tracking/{content_key(place)}"
        self._queue: queue.SimpleQueue[tuple[Pending, bool] | None] = queue.SimpleQueue()
        self._queued: set[str] = set()
        self._followed: dict[str, tuple[Job, list[Cell], History]] = {}
        self._ids: dict[str, str] = {}
        self._answers = 0
        self._thread = threading.Thread(target=self._deliver, daemon=True)
        self._process: subprocess.Popen[str] | None = None
        self.sent, self._problem = 0, ""

    def follow(self, job: Job, cells: list[Cell], history: History) -> None:
        """Show a training's curves so far."""
        # Each message has the whole history, so none need wait behind a slow connection.
        is_new = job.key not in self._followed
        self._followed[job.key] = job, cells, history.model_copy(deep=True)
        if is_new or self._queue.qsize() < len(self._followed):
            self._update(job.key, "running")

    def leave(self, job: Job, is_paused: bool) -> None:
        """Close the run of a training that has stopped short of its end."""
        if job.key in self._followed and f"train-{job.key}" not in self._queued:
            self._update(job.key, "paused" if is_paused else "failed")
        self._followed.pop(job.key, None)

    def _update(self, key: str, status: Literal["running", "paused", "failed"]) -> None:
        from cryobench.integrations.tracking.runs import unfinished_training

        make = partial(unfinished_training, *self._followed[key], status)
        self._put((f"train-{key}", make), is_last=False)

    def catch_up(self, cells: Sequence[Cell]) -> None:
        """Queue whatever these cells have finished."""
        if self.is_on:
            from cryobench.integrations.tracking.runs import finished_runs

            ledger = Ledger(self._study)
            self._add(finished_runs(self._study, [result_of(ledger, cell) for cell in cells]))

    def report(self, analysis: "Analysis") -> None:
        if self.is_on:
            from cryobench.integrations.tracking.runs import grid_run

            self._add([grid_run(analysis)])

    def _add(self, pending: Iterable["Pending"]) -> None:
        noted = {} if self._again else self._study.store.sizes(self._folder)
        for key, make in pending:
            if key not in self._queued and f"{self._folder}/{key}" not in noted:
                self._queued.add(key)
                self._put((key, make), is_last=True)

    def _put(self, pending: "Pending", is_last: bool) -> None:
        self._queue.put((pending, is_last))
        if self._process is None:
            self._process = subprocess.Popen(
                [*COMMAND, self._settings.model_dump_json()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=environment(self._study.root),
                encoding="utf-8",
                start_new_session=True,
            )
            self._thread.start()

    def _deliver(self) -> None:
        process = self._process
        if not (process and process.stdin and process.stdout):
            return
        try:
            for (key, make), is_last in iter(self._queue.get, None):
                run = make().model_copy(update={"id": self._id_of(key)})
                print(run.model_dump_json(), file=process.stdin, flush=True)
                answer = process.stdout.readline().strip()
                if answer.startswith("sent "):
                    self._note(key, run.id, answer.removeprefix("sent "), is_last)
                else:
                    self._problem = self._problem or answer or "its process ended"
            process.stdin.close()
            process.wait()
        except Exception as error:
            self._problem = self._problem or reason_for(error)

    def _id_of(self, key: str) -> str:
        """Empty for a run that W&B has not seen."""
        if key not in self._ids and key.startswith("train-") and not self._again:
            kept = self._study.store.read_unless_damaged(f"{self._folder}/{key}.json", RunId)
            self._ids[key] = kept.id if kept else ""
        return self._ids.get(key, "")

    def _note(self, key: str, asked_id: str, given_id: str, is_last: bool) -> None:
        store, name = self._study.store, f"{self._folder}/{key}"
        self._ids[key], self._answers = given_id, self._answers + 1
        if is_last:
            store.write_bytes(name, b"")
            self.sent += 1
            if asked_id:
                store.delete(f"{name}.json")
        elif given_id != asked_id:
            store.write(f"{name}.json", RunId(id=given_id))

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._process is None:
            return
        self._queue.put(None)
        before = -1
        while kind is None and self._thread.is_alive() and self._answers > before:
            before = self._answers
            self._thread.join(self._settings.timeout)
        # Before the kill, which the thread would take for the problem.
        problem = self._problem or ("interrupted" if kind else "it did not answer in time")
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        if self.unsent:
            log.warning(
                "%s did not reach W&B (%s). `cryobench wandb replay` sends them from the store",
                count(self.unsent, "run"),
                without_key(problem),
            )

    @property
    def unsent(self) -> int:
        return len(self._queued) - self.sent


def save_dashboard(study: Study) -> str:
    """Return its address."""
    from cryobench.integrations.tracking.runs import workspace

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
