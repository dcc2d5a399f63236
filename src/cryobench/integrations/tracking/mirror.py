"""Send finished work to W&B in the background, once, and never at the cost of the work."""

import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from types import TracebackType
from typing import TYPE_CHECKING, Self

from cryobench.config import WandbSettings
from cryobench.core.errors import reason_for
from cryobench.core.hashing import content_key
from cryobench.core.progress import count, log
from cryobench.experiment.grid import Cell
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.results import result_of
from cryobench.experiment.study import Study

if TYPE_CHECKING:
    from cryobench.integrations.tracking.runs import Pending
    from cryobench.report.analysis import Analysis


def in_force(settings: WandbSettings) -> WandbSettings | None:
    """None if W&B is off. WANDB_MODE can hold it back, but cannot turn it on."""
    wish = os.environ.get("WANDB_MODE", "")
    if settings.project is None or wish == "disabled":
        return None
    return (
        settings.model_copy(update={"mode": "offline"})
        if wish in ("offline", "dryrun")
        else settings
    )


def has_api_key() -> bool:
    from requests.utils import get_netrc_auth

    server = os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")
    return bool(os.environ.get("WANDB_API_KEY") or get_netrc_auth(server))


class Mirror:
    """Sends what a stage finishes to W&B, for as long as its block runs.

    Leaving the block waits while runs are getting through, and gives up when one takes longer than
    `wandb.timeout`. What was sent is noted in the store; the rest can be replayed.
    """

    def __init__(self, study: Study, again: bool = False) -> None:
        self._study, self._again = study, again
        self._settings = in_force(study.settings.wandb)
        self._queue: queue.SimpleQueue[Pending | None] = queue.SimpleQueue()
        self._queued: set[str] = set()
        self._thread = threading.Thread(target=self._deliver, daemon=True)
        self._process: subprocess.Popen[str] | None = None
        self.sent, self.problem = 0, ""
        if self._settings:
            place = self._settings.model_dump(exclude={"timeout"}), os.environ.get("WANDB_BASE_URL")
            self._folder = f"tracking/{content_key(place)}"
            if self._settings.mode == "online" and not has_api_key():
                self.problem = "there is no API key; set WANDB_API_KEY"

    def __enter__(self) -> Self:
        return self

    def catch_up(self, cells: Sequence[Cell]) -> None:
        """Queue whatever these cells have finished."""
        if self._settings:
            from cryobench.integrations.tracking.runs import finished_runs

            ledger = Ledger(self._study)
            self._add(finished_runs(self._study, [result_of(ledger, cell) for cell in cells]))

    def report(self, analysis: "Analysis") -> None:
        if self._settings:
            from cryobench.integrations.tracking.runs import grid_run

            self._add([grid_run(analysis)])

    def _add(self, pending: Iterable["Pending"]) -> None:
        noted = {} if self._again else self._study.store.sizes(self._folder)
        for key, make in pending:
            if key not in self._queued and f"{self._folder}/{key}" not in noted:
                self._queued.add(key)
                self._queue.put((key, make))
        if self._queued and not self.problem and self._process is None and self._settings:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "cryobench.integrations.tracking.sender",
                    self._settings.model_dump_json(),
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={
                    "WANDB_DIR": str(self._study.root),
                    "WANDB_ERROR_REPORTING": "false",
                    **os.environ,
                },
                encoding="utf-8",
                start_new_session=True,
            )
            self._thread.start()

    def _deliver(self) -> None:
        process = self._process
        if not (process and process.stdin and process.stdout):
            return
        try:
            for key, make in iter(self._queue.get, None):
                print(make().model_dump_json(), file=process.stdin, flush=True)
                if (answer := process.stdout.readline().strip()) != "sent":
                    self.problem = self.problem or answer or "its process ended"
                    continue
                self._study.store.write_bytes(f"{self._folder}/{key}", b"")
                self.sent += 1
            process.stdin.close()
            process.wait()
        except Exception as error:
            self.problem = self.problem or reason_for(error)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if self._process and self._settings:
            self._queue.put(None)
            before = -1
            while kind is None and self._thread.is_alive() and self.sent > before:
                before = self.sent
                self._thread.join(self._settings.timeout)
            if self.unsent:
                self.problem = self.problem or (
                    "interrupted" if kind else "it did not answer in time"
                )
            if self._process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
        if self.unsent:
            key = os.environ.get("WANDB_API_KEY")
            log.warning(
                "%s did not reach W&B (%s). `cryobench wandb replay` sends them from the store",
                count(self.unsent, "run"),
                self.problem.replace(key, "***") if key else self.problem,
            )

    @property
    def unsent(self) -> int:
        return len(self._queued) - self.sent
