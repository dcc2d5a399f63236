"""Run a scheduler's tasks in several worker processes at once."""

import gc
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Generator, Hashable, Iterator
from contextlib import ExitStack, suppress
from multiprocessing.connection import Pipe, wait

from cryobench.core.errors import CryobenchError
from cryobench.core.memory import free_host_bytes, own_bytes
from cryobench.core.progress import log, progress_bar
from cryobench.experiment.grid import Training
from cryobench.experiment.jobs import Job
from cryobench.experiment.scheduler import Scheduler
from cryobench.experiment.study import Study
from cryobench.runtime.admission import HOST, Admission, Layout, Tenant
from cryobench.runtime.heartbeat import Watchers
from cryobench.runtime.worker import Brief, Ended, News, Said, Stepped, Task
from cryobench.storage.store import clear_failure, record_failure
from cryobench.training.records import History
from cryobench.training.signals import deferred_stop

SECONDS_BETWEEN_LOOKS = 0.1
# The optimiser takes its memory in the first step, and the second is like all the rest.
REPORTS_UNTIL_MEASURED = 2


class _Process:
    """One worker, bound to a device."""

    def __init__(self, brief: Brief, threads: int) -> None:
        self.line, theirs = Pipe()
        self.device = brief.device
        program = "from cryobench.runtime.worker import main; main()"
        with theirs:
            self.popen = subprocess.Popen(
                [sys.executable, "-P", "-c", program, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={"OMP_NUM_THREADS": str(threads), **os.environ}
                | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                # A terminal's Ctrl-C is for the stage, which then stops its workers in order.
                start_new_session=True,
            )
        self.send(brief)

    def send(self, message: Brief | Task | int) -> None:
        # If it has died, reading will say so.
        with suppress(OSError):
            self.line.send(message)

    def receive(self) -> News:
        try:
            return self.line.recv()
        except (EOFError, OSError):
            status = self.popen.wait()
        if status == -signal.SIGKILL:
            return Ended("its process was killed, most likely for lack of memory")
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return Ended(f"its process died ({how})")

    def close(self) -> None:
        self.popen.kill()
        self.popen.wait()
        self.line.close()


class _Running:
    """A task in a worker, with its memory and its progress bar."""

    def __init__(self, job: Job, label: str, process: _Process, is_alone: bool) -> None:
        self.job, self.label, self.process, self.is_alone = job, label, process, is_alone
        self.tenant = Tenant(_kind(job), process.device)
        self.reports, self._done, self.bar = 0, 0, ExitStack()
        self._advance: Callable[[int], None] | None = None

    def show(self, news: Stepped) -> None:
        if self._advance:
            self._advance(news.done - self._done)
        else:
            self._advance = self.bar.enter_context(progress_bar(self.label, news.total, news.done))
        self._done, self.reports = news.done, self.reports + 1


def _kind(job: Job) -> Hashable:
    model, optimisation = job.spec.model, job.spec.optimisation
    return model.architecture_key, model.trained, optimisation.batch_size, optimisation.precision


def _release_gpus() -> None:
    """What a notebook's earlier run or map left in torch's cache is of no use to a worker."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()


class Pool:
    """Keeps the workers busy. A task that fails is tried once more at the end, alone, since
    another may have taken its memory."""

    def __init__(
        self,
        study: Study,
        scheduler: Scheduler,
        layout: Layout,
        watchers: Watchers,
        keep_going: bool,
    ) -> None:
        self._scheduler, self._watchers = scheduler, watchers
        self._study, self._layout, self._keep_going = study, layout, keep_going
        self._admission = Admission(layout)
        self._running: list[_Running] = []
        self._idle: list[_Process] = []
        self._to_retry: dict[str, Job] = {}
        self._encoded: set[Training] = set()
        self._free: dict[str, int] = {}

    def run(self) -> Generator[Job, None, None]:
        """Yields each job once its task is over. The caller settles it before the next."""
        if self._layout.devices[0].startswith("cuda"):
            _release_gpus()
        with deferred_stop() as stop:
            try:
                waiting = self._scheduler.ready()
                while not stop and self._fill(waiting):
                    for job in self._hear():
                        yield job
                        waiting = self._scheduler.ready()
            finally:
                self._stop()

    def _fill(self, waiting: list[Job]) -> bool:
        """Start what has room. Returns whether anything runs."""
        if any(running.is_alone for running in self._running):
            return True
        taken = {running.job.key for running in self._running} | self._to_retry.keys()
        self._free[HOST] = free_host_bytes()
        for job in (job for job in waiting if job.key not in taken):
            if self._waits_for_features(job):
                continue
            tenants = [running.tenant for running in self._running]
            if not (device := self._admission.device_for(_kind(job), tenants, self._free)):
                break
            self._start(job, device, is_alone=False)
        # One that has nothing to do would only hold memory.
        if self._to_retry or len(self._idle) + len(self._running) > self._layout.workers:
            while self._idle:
                self._idle.pop().close()
        if self._to_retry and not self._running:
            job = self._to_retry.pop(next(iter(self._to_retry)))
            self._start(job, self._layout.devices[0], is_alone=True)
        return bool(self._running)

    def _waits_for_features(self, job: Job) -> bool:
        """Those with fixed windows would each encode the same ones, if they started together."""
        encoding = job.training.encoding
        if not job.spec.data.fixed_windows or encoding in self._encoded:
            return False
        return any(r.job.training.encoding == encoding for r in self._running)

    def _start(self, job: Job, device: str, is_alone: bool) -> None:
        study, label = self._study, self._scheduler.label(job)
        clear_failure(study.store, "train", job.key)
        # A second try within the stage is no death of its pod.
        if not is_alone:
            self._watchers.began(job)
        if process := next((idle for idle in self._idle if idle.device == device), None):
            self._idle.remove(process)
        else:
            brief = Brief(study.settings, study.root, device, self._keep_going)
            process = _Process(brief, self._layout.threads)
        self._running.append(_Running(job, label, process, is_alone))
        self._tell_sharers(device)
        process.send(Task(job.training, job.key, job.pause, label, is_alone))

    def _tell_sharers(self, device: str) -> None:
        sharers = [running.process for running in self._running if running.process.device == device]
        for process in sharers:
            process.send(len(sharers))

    def _hear(self) -> Iterator[Job]:
        """Yields the jobs whose tasks are over."""
        ready = wait([running.process.line for running in self._running], SECONDS_BETWEEN_LOOKS)
        for running in list(self._running):
            tenant = running.tenant
            tenant.note(HOST, own_bytes(running.process.popen.pid))
            news = running.process.receive() if running.process.line in ready else None
            if isinstance(news, Said):
                log.log(news.level, "%s", news.text)
            elif isinstance(news, History):
                self._watchers.learned(running.job, news)
            elif isinstance(news, Stepped):
                running.show(news)
                if news.gpu:
                    taken, self._free[tenant.device] = news.gpu
                    tenant.note(tenant.device, taken)
            if running.reports >= REPORTS_UNTIL_MEASURED or news == Ended():
                self._admission.measure(tenant)
            if isinstance(news, Ended) and self._is_over(running, news):
                yield running.job

    def _is_over(self, running: _Running, news: Ended) -> bool:
        job = running.job
        self._running.remove(running)
        self._tell_sharers(running.process.device)
        self._encoded.add(job.training.encoding)
        running.bar.close()
        # After an error on a GPU, a process cannot be trusted with another training.
        if news == Ended() and not running.is_alone:
            self._idle.append(running.process)
        else:
            running.process.close()
        if news.fatal:
            raise news.fatal
        if news.trouble and not running.is_alone:
            log.warning("%s: %s. It will be tried again alone", running.label, news.trouble)
            self._to_retry[job.key] = job
            return False
        if news.trouble:
            record_failure(self._study.store, "train", job.key, CryobenchError(news.trouble))
            log.error("%s: %s", running.label, news.trouble)
        return True

    def _stop(self) -> None:
        """Wait for each to save its training. A second Ctrl-C does not wait."""
        with ExitStack() as closing:
            for process in (*self._idle, *(running.process for running in self._running)):
                closing.callback(process.close)
                process.popen.terminate()
            for running in self._running:
                closing.callback(running.bar.close)
                while not isinstance(news := running.process.receive(), Ended):
                    if isinstance(news, Said):
                        log.log(news.level, "%s", news.text)
