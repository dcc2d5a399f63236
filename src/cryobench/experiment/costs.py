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
from cryobench.experiment.grid import Training
from cryobench.experiment.jobs import Job, make_job
from cryobench.experiment.ledger import Ledger
from cryobench.storage.cache import cache_folder
from cryobench.storage.folder import FolderStore

# A backward pass takes about twice the operations of a forward one.
TRAINING_PASSES = 3
# With adapters, only the attention, a third of a transformer, needs its weights' gradients.
ENCODER_PASSES = {"head": 1, "adapters": 7 / 3, "all": TRAINING_PASSES}
BYTES_A_PARAMETER = 4


class Estimate(NamedTuple):
    """What one training would take. `hours` is None until a training has been timed."""

    steps: int
    flop: float
    model_bytes: int
    hours: float | None


class Estimator:
    """Foretells what a grid's trainings cost.

    Hours come from the speed of finished trainings on `device`, the fastest kind so far: the same
    encoder's if it has any, and otherwise all of them.
    """

    def __init__(self, ledger: Ledger, among: Sequence[Training]) -> None:
        self._ledger = ledger
        self._windows: dict[tuple[str, tuple[int, int]], int] = {}
        self._timed: dict[str, list[tuple[str, float, float]]] = defaultdict(list)
        for job in () if all(map(ledger.has_ended, among)) else map(ledger.job, among):
            if job and job.is_done and (work := self._work(job)):
                self._timed[job.record.machine.device].append(
                    (job.training.encoder, work[0], job.record.history.seconds)
                )
        self.device = max(self._timed, key=lambda d: _speed(self._timed[d]), default=None)

    def cost(self, training: Training) -> Estimate | None:
        """None if the data is not ingested yet, or the model cannot be counted."""
        data = self._ledger.data(training.dataset)
        job = data and make_job(self._ledger.study, training, data, None)
        if not job or not (work := self._work(job)):
            return None
        timed = self._timed[self.device] if self.device else []
        alike = [entry for entry in timed if entry[0] == training.encoder] or timed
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
        encoder, head, encoder_parameters, head_parameters, adapter_parameters = size
        spec = job.spec
        step = encoder * ENCODER_PASSES[spec.model.trained] + head * TRAINING_PASSES
        validations = math.ceil(spec.optimisation.epochs / spec.optimisation.eval_interval) + 1
        inference = validations * self._validation_windows(job) * (encoder + head)
        is_borrowed = spec.model.trained != "all" and job.encoder.weights is not None
        stored = head_parameters + (0 if is_borrowed else encoder_parameters)
        stored += adapter_parameters * spec.model.adapters.rank if spec.model.adapters else 0
        return (
            job.steps * spec.optimisation.batch_size * step + inference,
            stored * BYTES_A_PARAMETER,
        )

    def _validation_windows(self, job: Job) -> int:
        key = job.spec.data.val, job.spec.model.window
        if key not in self._windows:
            height, width = job.spec.model.window
            boxes = (tile.box for tile in job.data.manifest.split("val"))
            self._windows[key] = sum(
                math.ceil(b.height / height) * math.ceil(b.width / width) for b in boxes
            )
        return self._windows[key]


def _speed(timed: Sequence[tuple[str, float, float]]) -> float:
    return sum(flop for _, flop, _ in timed) / max(sum(seconds for *_, seconds in timed), 1e-9)


def _model_size(job: Job) -> Sequence[int] | None:
    """Remembered in the user's cache, because counting needs torch and takes seconds."""
    key = content_key(__version__, job.spec.model.architecture_key)
    cache = FolderStore(cache_folder() / "model-sizes")
    with suppress(StoreError, ValueError):
        return json.loads(cache.read_bytes(key) or b"")
    from cryobench.models.operations import model_size

    if size := model_size(job.encoder, job.spec.model):
        with suppress(StoreError):
            cache.write_bytes(key, json.dumps(size).encode())
    return size
