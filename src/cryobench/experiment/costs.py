"""What the trainings that are left would cost: operations, storage and, once measured, hours."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from cryobench import __version__
from cryobench.core.errors import StoreError
from cryobench.core.hashing import content_key
from cryobench.experiment.jobs import Job, make_job
from cryobench.experiment.ledger import Ledger, TrainingState
from cryobench.storage.cache import cache_folder
from cryobench.storage.folder import FolderStore

# A backward pass takes about twice the operations of a forward one.
TRAINING_PASSES = 3
BYTES_A_PARAMETER = 4


class Estimate(NamedTuple):
    """`hours` is None until a training has been timed."""

    steps: int
    flop: float
    model_bytes: int
    hours: float | None


class Estimator:
    """Hours come from the speed of finished trainings on `device`, the fastest kind so far:
    the same encoder's if it has any, and otherwise all of them."""

    def __init__(self, ledger: Ledger, states: Sequence[TrainingState]) -> None:
        self._ledger = ledger
        self._windows: dict[tuple[str, tuple[int, int]], int] = {}
        self._timed: dict[str, list[tuple[str, float, float]]] = defaultdict(list)
        for state in states if any(not state.settled for state in states) else ():
            job, record = state.job, state.record
            if job and record and record.status == "done" and (work := self._work(job)):
                self._timed[record.machine.device].append(
                    (job.training.encoder, work[0], record.history.seconds)
                )
        self.device = max(self._timed, key=lambda d: _speed(self._timed[d]), default=None)

    def cost(self, state: TrainingState) -> Estimate | None:
        """None if the data is not ingested yet, or the model cannot be counted."""
        data = self._ledger.data(state.training.dataset)
        job = data and make_job(self._ledger.study, state.training, data, None)
        if not job or not (work := self._work(job)):
            return None
        timed = self._timed[self.device] if self.device else []
        alike = [entry for entry in timed if entry[0] == state.training.encoder] or timed
        return Estimate(job.steps, *work, work[0] / _speed(alike) / 3600 if alike else None)

    def patch_bytes(self, dataset: str) -> int | None:
        if (data := self._ledger.data(dataset)) is None:
            return None
        bands, width = len(data.manifest.bands), {"uint8": 1, "int8": 1, "uint16": 2, "int16": 2}
        tiles = data.manifest.tiles
        return sum(t.box.height * t.box.width * (1 + bands * width.get(t.dtype, 4)) for t in tiles)

    def _work(self, job: Job) -> tuple[float, int] | None:
        """The operations of its steps and validations, and the size of the model that it stores."""
        if (size := _model_size(job)) is None:
            return None
        encoder, decoder, encoder_parameters, decoder_parameters = size
        spec = job.spec
        step = encoder * (1 if spec.frozen else TRAINING_PASSES) + decoder * TRAINING_PASSES
        validations = math.ceil(spec.epochs / spec.eval_interval) + 1
        inference = validations * self._validation_windows(job) * (encoder + decoder)
        is_borrowed = spec.frozen and job.encoder.weights is not None
        stored = decoder_parameters + (0 if is_borrowed else encoder_parameters)
        return job.steps * spec.batch_size * step + inference, stored * BYTES_A_PARAMETER

    def _validation_windows(self, job: Job) -> int:
        key = job.training.dataset, job.spec.window
        if key not in self._windows:
            height, width = job.spec.window
            boxes = (tile.box for tile in job.data.manifest.split("val"))
            self._windows[key] = sum(
                math.ceil(b.height / height) * math.ceil(b.width / width) for b in boxes
            )
        return self._windows[key]


def _speed(timed: Sequence[tuple[str, float, float]]) -> float:
    return sum(flop for _, flop, _ in timed) / max(sum(seconds for *_, seconds in timed), 1e-9)


def _model_size(job: Job) -> Sequence[int] | None:
    """Remembered in the user's cache, because counting needs torch and takes seconds."""
    key = content_key(__version__, job.spec.shape_key)
    cache = FolderStore(cache_folder() / "model-sizes")
    with suppress(StoreError, ValueError):
        return json.loads(cache.read_bytes(key) or b"")
    from cryobench.models.operations import model_size

    if size := model_size(job.encoder, job.spec):
        with suppress(StoreError):
            cache.write_bytes(key, json.dumps(size).encode())
    return size
