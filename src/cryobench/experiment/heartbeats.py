"""What the stages that are at work leave in the store, and what their silence means.

A killed process cannot write why. So a stage keeps a record up to date while it runs and removes
it at its end: one that has stopped changing is the trace of a death.
"""

import platform
import time
from contextlib import suppress
from functools import cached_property
from typing import Literal

import psutil
from pydantic import BaseModel, Field
from rich.filesize import decimal

from cryobench.storage import Record, Store

FOLDER = "activity"
# A record for each Kubeflow run that is not known to have ended.
SUBMISSIONS = "submissions"
SECONDS_BETWEEN_BEATS = 30
STALLED_AFTER_SECONDS = 5 * SECONDS_BETWEEN_BEATS
# Of the memory limit. The allocation that kills comes after the last look.
NEAR_THE_LIMIT = 0.8
FULL_BELOW_BYTES = 2 * 10**8

Stage = Literal["ingest", "patch", "train", "evaluate"]


class Tries(BaseModel, frozen=True):
    """How often a training has been started from one revision of its checkpoint, and in all."""

    checkpoint: str | None
    number: int
    starts: int = 1


class HeartbeatRecord(Record):
    """One stage's process, as it last reported.

    `pipeline` names the Kubeflow run of a pod, and `study` is the id in its claims. `doing` are its
    open tasks in words, and `tries` are of the trainings under way, by key. Times are seconds since
    1970. `is_over` is set by someone who knows that its run has ended, and `cause` by someone who
    knows why it died.
    """

    stage: Stage
    shards: list[str]
    pipeline: str
    study: str = ""
    host: str
    pid: int
    born: float
    heard: float = 0
    doing: list[str] = Field(default_factory=list)
    tries: dict[str, Tries] = Field(default_factory=dict)
    deaths_before: int = 0
    memory_bytes: int = 0
    memory_limit: int = 0
    free_disk_bytes: int | None = None
    is_over: bool = False
    cause: str = ""

    @cached_property
    def is_alive(self) -> bool:
        if self.is_over:
            return False
        if self.host != platform.node():
            return time.time() - self.heard < STALLED_AFTER_SECONDS
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            # Its number may have gone to another process since.
            is_same = abs(process.create_time() - self.born) < SECONDS_BETWEEN_BEATS
            return is_same and process.status() != psutil.STATUS_ZOMBIE
        return False

    @property
    def title(self) -> str:
        return f"the {self.stage} {'pod' if self.pipeline else 'process on'} {self.host}"

    @property
    def last_heard(self) -> str:
        when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(self.heard))
        return f"{when}, at {'; '.join(self.doing)}" if self.doing else when

    @property
    def obituary(self) -> str:
        """Why the cells that it had in hand are unfinished, and what to do."""
        again = "Submit again" if self.pipeline else "Run again"
        times = f" It died {self.deaths_before + 1} times." if self.deaths_before else ""
        return (
            f"{self.title} stopped, and was last heard from on {self.last_heard}.{times} "
            f"{self.cause or self.likely_cause}. {again} to go on"
        )

    @property
    def likely_cause(self) -> str:
        memory = f"{decimal(self.memory_bytes)} of {decimal(self.memory_limit)} of memory"
        if self.memory_bytes >= NEAR_THE_LIMIT * self.memory_limit > 0:
            return f"It held {memory}, so it was most likely killed for lack of more. {self.remedy}"
        if self.free_disk_bytes is not None and self.free_disk_bytes < FULL_BELOW_BYTES:
            advice = "Raise cluster.disk" if self.pipeline else "Free some space"
            free = decimal(self.free_disk_bytes)
            return f"Its disk had {free} free, which most likely ended it. {advice}"
        if any(tries.number > 1 for tries in self.tries.values()):
            return (
                "It died at the same point more than once, most likely killed for a sudden need "
                f"of memory. {self.remedy}"
            )
        fate = "pre-empted, or lost with its node" if self.pipeline else "killed, or switched off"
        return f"It held only {memory}, so it was most likely {fate}, unless memory ran out at once"

    def explain(self, message: str) -> str:
        """What Kubeflow says of its pod, with what follows from that."""
        said = f"Kubeflow says: {message}"
        if "OOMKilled" in message:
            return f"{said}. {self.remedy}"
        # A bare exit code names no cause.
        return f"{said}. {self.likely_cause}" if "exit code" in message else said

    @property
    def remedy(self) -> str:
        """For lack of memory."""
        if self.stage in ("ingest", "patch"):
            return "Raise cluster.cpu_pods.memory" if self.pipeline else "Close other programs"
        lower = "Raise cluster.memory, or lower" if self.pipeline else "Lower"
        return f"{lower} train.batch_size or workers"


def read_heartbeats(store: Store) -> dict[str, HeartbeatRecord]:
    """By file, the most recently heard first."""
    names = [name for name in store.sizes(FOLDER) if name.endswith(".json")]
    found = {n: record for n in names if (record := store.read_unless_damaged(n, HeartbeatRecord))}
    return dict(sorted(found.items(), key=lambda pair: -pair[1].heard))


def mark_over(store: Store, pipeline: str, causes: dict[str, str] | None = None) -> None:
    """Once a run has no pod at work, its last to die need not be waited for. `causes` are what
    the backend says, by the number that ends a pod's name."""
    for name, record in read_heartbeats(store).items():
        if record.pipeline == pipeline:
            said = (causes or {}).get(record.host.rpartition("-")[2])
            cause = record.cause or (record.explain(said) if said else "")
            store.write(name, record.model_copy(update={"is_over": True, "cause": cause}))
    store.delete(f"{SUBMISSIONS}/{pipeline}.json")
