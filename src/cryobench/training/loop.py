"""The training loop, as the paper describes it."""

import math
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cryobench.core.errors import DivergedError
from cryobench.core.labels import IGNORED
from cryobench.core.pixels import Pixels
from cryobench.core.progress import log, task
from cryobench.datasets.patches import Patches
from cryobench.inference.devices import prefetched
from cryobench.inference.features import FeatureCache
from cryobench.inference.windows import Predictor
from cryobench.metrics.confusion import scores
from cryobench.models.segmenter import Segmenter
from cryobench.training.batches import Batches
from cryobench.training.checkpoint import Checkpoint, TrainingState
from cryobench.training.records import Validation
from cryobench.training.signals import deferred_stop
from cryobench.training.spec import TrainingSpec

DECAY_AT_TENTHS = (6, 9)
DECAY = 0.1


def learning_rate(initial: float, step: int, total: int) -> float:
    """The rate of the 0-based `step`."""
    return initial * DECAY ** sum(step >= total * tenths // 10 for tenths in DECAY_AT_TENTHS)


def _compiled(model: Segmenter) -> Callable[[Tensor], Tensor]:
    # A process trains many models, and torch stops compiling a function after a few variants.
    torch.compiler.reset()
    return torch.compile(model, dynamic=False)


class Trainer:
    """Trains one model, validates it as it goes, and can stop and resume at any step.

    After `fit`, also one that diverged, `state` holds the history and the best weights.
    """

    def __init__(
        self,
        predictor: Predictor,
        spec: TrainingSpec,
        batches: Batches,
        validation: Patches,
        features: FeatureCache | None = None,
        compiled: bool = False,
    ) -> None:
        self.predictor, self.spec, self.batches = predictor, spec, batches
        self.validation, self.features = validation, features
        self.arithmetic = predictor.arithmetic
        self.total_steps = spec.optimisation.epochs * batches.steps_per_epoch
        model = predictor.model.to(self.arithmetic.device)
        self._forward = _compiled(model) if compiled else model
        optimiser = torch.optim.AdamW(
            [parameter for parameter in model.parameters() if parameter.requires_grad],
            lr=spec.optimisation.lr,
            weight_decay=spec.optimisation.weight_decay,
            fused=True,
        )
        self.state = TrainingState(model, optimiser, self.arithmetic.device)

    def fit(self, checkpoint: Checkpoint, description: str) -> None:
        checkpoint.restore(self.state)
        history = self.state.history
        if history.steps:
            log.info("%s: resuming at step %d of %d", description, history.steps, self.total_steps)
        started = time.monotonic() - history.seconds

        with deferred_stop() as stop, task(description, self.total_steps, history.steps) as advance:

            def safe_point() -> None:
                history.seconds = time.monotonic() - started
                if stop or checkpoint.due:
                    checkpoint.save(self.state)
                if stop:
                    log.info("%s: stopped at step %d", description, history.steps)
                    raise KeyboardInterrupt

            while True:
                epoch, step = divmod(history.steps, self.batches.steps_per_epoch)
                if step == 0 and self._validation_is_due(epoch):
                    self.validate(epoch, lambda: safe_point() if stop else None)
                if epoch == self.spec.optimisation.epochs:
                    break
                self.state.model.train()
                for batch in prefetched(self.batches.epoch(epoch, step), self.arithmetic):
                    self.step(batch)
                    advance(1)
                    safe_point()
        history.seconds = time.monotonic() - started

    def _validation_is_due(self, epoch: int) -> bool:
        # The untrained model is a candidate too.
        scheduled = (
            epoch % self.spec.optimisation.eval_interval == 0
            or epoch == self.spec.optimisation.epochs
        )
        return scheduled and all(done.epoch != epoch for done in self.state.history.validations)

    def step(self, batch: Pixels) -> None:
        """Reads nothing back from the device, except the loss at the end of an epoch."""
        state, history = self.state, self.state.history
        for group in state.optimiser.param_groups:
            group["lr"] = learning_rate(self.spec.optimisation.lr, history.steps, self.total_steps)
        with self.arithmetic.autocast():
            logits = self._forward(self.arithmetic.put(batch.image))
        labels = self.arithmetic.put(batch.labels).long()
        # A plain mean would be NaN for a batch in which no pixel has a label.
        labelled = max(1, int(np.count_nonzero(batch.labels != IGNORED)))
        loss = F.cross_entropy(logits, labels, ignore_index=IGNORED, reduction="sum") / labelled
        state.optimiser.zero_grad()
        loss.backward()
        state.optimiser.step()
        state.epoch_loss = state.epoch_loss + loss.detach()
        history.steps += 1
        if history.steps % self.batches.steps_per_epoch == 0:
            self._close_epoch()

    def _close_epoch(self) -> None:
        history = self.state.history
        loss = self.state.epoch_loss.item() / self.batches.steps_per_epoch
        if not math.isfinite(loss):
            raise DivergedError(f"the loss became {loss} in epoch {len(history.losses) + 1}")
        history.losses.append(loss)
        self.state.epoch_loss = torch.zeros(())

    def validate(self, epoch: int, between_tiles: Callable[[], None] = lambda: None) -> None:
        state, classes = self.state, self.spec.model.head.classes
        tiles = map(self.validation.read, self.validation.tiles)
        counts = self.predictor.counts(tiles, classes, self.features, between_tiles)
        result = Validation(epoch=epoch, miou=scores(counts).miou, counts=counts.tolist())
        state.history.validations.append(result)
        if state.history.best is result:
            weights = state.model.learned()
            state.best_weights = {name: t.to("cpu", copy=True) for name, t in weights.items()}
