"""Tell the store, and W&B, how a stage's work goes for as long as it lasts."""

import os
import platform
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Self

import psutil

from cryobench.config.cluster import PIPELINE, RETRIES
from cryobench.core.errors import CryobenchError, StoreError, reason_for
from cryobench.core.hashing import content_key
from cryobench.core.memory import memory_limit, own_bytes
from cryobench.core.progress import log, open_tasks
from cryobench.experiment import heartbeats
from cryobench.experiment.grid import Cell, candidates, cells, shards
from cryobench.experiment.heartbeats import HeartbeatRecord, Stage, Tries, read_heartbeats
from cryobench.experiment.jobs import Job
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.scheduler import Scheduler
from cryobench.experiment.study import Study
from cryobench.integrations.tracking.mirror import Mirror
from cryobench.runtime.cleaning import Owner
from cryobench.storage.folder import FolderStore, cache_folder, free_bytes
from cryobench.storage.store import record_failure
from cryobench.training.records import CHECKPOINT_FILE, History

SECONDS_BETWEEN_LOOKS = 0.5
# Memory that has risen by this share of the limit is noted at once, since the end may be near.
NOTABLE_RISE = 0.05
# One death at a point may be a pre-emption.
FEWEST_DEATHS_TO_GIVE_UP = 2


class Heartbeat:
    """A failure to write is never the stage's: its own work will meet the same fault."""

    def __init__(self, study: Study, stage: Stage, cells: Sequence[Cell]) -> None:
        self._store, self._process = study.store, psutil.Process()
        self._disk = self._store.folder if isinstance(self._store, FolderStore) else cache_folder()
        self._name = f"{heartbeats.FOLDER}/{stage}-{content_key(shards(cells))}.json"
        self._record = HeartbeatRecord(
            stage=stage,
            shards=shards(cells),
            pipeline=os.environ.get(PIPELINE, ""),
            study=Owner.of(study).id,
            host=platform.node(),
            pid=os.getpid(),
            born=self._process.create_time(),
            memory_limit=memory_limit(),
        )
        self._ended, self._writing = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._keep_beating, daemon=True)

    def __enter__(self) -> Self:
        own = self._record
        for name, other in read_heartbeats(self._store).items():
            is_retry = own.pipeline and other.pipeline == own.pipeline and not other.is_over
            if name == self._name and is_retry:
                own.tries, own.deaths_before = other.tries, other.deaths_before + 1
            elif (
                other.stage == own.stage and {*other.shards} <= {*own.shards} and not other.is_alive
            ):
                # Some backends never retry a pod that ran out of memory, so its deaths are counted
                # over submissions, until it is given more.
                if own.pipeline and other.memory_limit == own.memory_limit:
                    own.tries = other.tries | own.tries
                with suppress(StoreError):
                    self._store.delete(name)
        self._beat()
        self._thread.start()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self._ended.set()
        self._thread.join()
        # Elsewhere, whoever started it has seen the error.
        if isinstance(error, Exception) and self._record.pipeline:
            self._record.is_over, self._record.cause = True, f"Its error: {reason_for(error)}"
            self._record.tries = {}
            self._beat()
            return
        with suppress(StoreError):
            self._store.delete(self._name)

    def begin(self, job: Job) -> None:
        """Note a training before it can kill its pod."""
        if self._record.pipeline:
            checkpoint, deaths = self._deaths_at_checkpoint(job)
            before = self._record.tries.get(job.key)
            starts = before.starts + 1 if before else 1
            tries = Tries(checkpoint=checkpoint, number=deaths + 1, starts=starts)
            self._record.tries = self._record.tries | {job.key: tries}
            self._beat()

    def end(self, job: Job) -> None:
        self._record.tries = {k: own for k, own in self._record.tries.items() if k != job.key}

    def reason_to_give_up(self, job: Job) -> str:
        """On a pod's last retry, a training that ended every earlier one would end this too, and
        with it the rest of the shard and the report."""
        if job.key not in self._record.tries or not self._deaths_at_checkpoint(job)[1]:
            return ""
        deaths = self._record.tries[job.key].starts
        if deaths < max(int(os.environ.get(RETRIES, 0)), FEWEST_DEATHS_TO_GIVE_UP):
            return ""
        return (
            f"its pod died {deaths} times in this training, and the last time got no further. It "
            f"was most likely killed for lack of memory. {self._record.remedy}"
        )

    def _deaths_at_checkpoint(self, job: Job) -> tuple[str | None, int]:
        checkpoint = self._store.revision(f"{job.folder}/{CHECKPOINT_FILE}")
        before = self._record.tries.get(job.key)
        return checkpoint, before.number if before and before.checkpoint == checkpoint else 0

    def _keep_beating(self) -> None:
        while not self._ended.wait(SECONDS_BETWEEN_LOOKS):
            record = self._record
            has_risen = self._memory() - record.memory_bytes > NOTABLE_RISE * record.memory_limit
            if has_risen or time.time() - record.heard >= heartbeats.SECONDS_BETWEEN_BEATS:
                self._beat()

    def _memory(self) -> int:
        with suppress(psutil.Error):
            family = self._process, *self._process.children(True)
            return sum(own_bytes(one.pid) for one in family)
        return self._record.memory_bytes

    def _beat(self) -> None:
        with self._writing, suppress(StoreError):
            record = self._record
            record.heard, record.doing = time.time(), list(map(str, open_tasks.copy()))
            record.memory_bytes = self._memory()
            with suppress(OSError):
                record.free_disk_bytes = free_bytes(self._disk)
            self._store.write(self._name, record)


class Watchers:
    """Those who follow each task: the heartbeat and W&B. They are in the stage's process, wherever
    the tasks run."""

    def __init__(
        self, ledger: Ledger, selected: Sequence[Cell], heartbeat: Heartbeat, mirror: Mirror
    ) -> None:
        self._ledger, self._selected = ledger, selected
        self._heartbeat, self._mirror = heartbeat, mirror

    def drop_fatal_jobs(self, scheduler: Scheduler) -> None:
        for job in scheduler.ready():
            if reason := self._heartbeat.reason_to_give_up(job):
                scheduler.give_up(job)
                store = self._ledger.study.store
                record_failure(store, "train", job.key, CryobenchError(reason))
                log.error("%s: %s", scheduler.label(job), reason)

    def began(self, job: Job) -> None:
        self._heartbeat.begin(job)

    def learned(self, job: Job, history: History) -> None:
        if self._mirror.is_on:
            self._mirror.follow(job, self._cells_by_key[job.key], history)

    def ended(self, job: Job) -> None:
        training = job.training
        self._heartbeat.end(job)
        shard = cells(self._ledger.study, shard=f"{training.dataset}/{training.encoder}")
        self._mirror.catch_up(shard)
        self._mirror.leave(job, is_paused=job.pause is not None)

    @cached_property
    def _cells_by_key(self) -> dict[str, list[Cell]]:
        found = defaultdict(list)
        for cell in self._selected:
            for job in filter(None, map(self._ledger.job, candidates(self._ledger.study, cell))):
                found[job.key].append(cell)
        return found
