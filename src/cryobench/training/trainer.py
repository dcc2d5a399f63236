"""The training loop. With a spec at its defaults, it is the paper's."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import islice
from types import FrameType

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from cryobench.config.training import Decay
from cryobench.core.errors import DivergedError
from cryobench.core.labels import Pixels
from cryobench.core.progress import log, task
from cryobench.datasets.patches import Patches
from cryobench.inference.devices import prefetched
from cryobench.inference.features import FeatureCache
from cryobench.inference.windows import Predictor
from cryobench.metrics.confusion import scores
from cryobench.models.segmenter import Segmenter
from cryobench.models.spec import TrainingSpec
from cryobench.models.winograd import WinogradConvolutions
from cryobench.training.checkpoint import Checkpoint, TrainingState
from cryobench.training.losses import Loss
from cryobench.training.records import History, Validation
from cryobench.training.sampler import Batches

DECAY_AT_TENTHS = (6, 9)
DECAY = 0.1

_holds_every_signal = False


class _StopRequestedError(Exception):
    """Leaves a validation, so that the model has its own weights again before it is saved."""


def _compiled(model: Segmenter) -> Callable[[Tensor], Tensor]:
    # A process trains many models, and torch stops compiling a function after a few variants.
    torch.compiler.reset()
    return torch.compile(model, dynamic=False)


class Trainer:
    """Trains one model, validates it as it goes, and can stop and resume at any step.

    After `fit`, also one that diverged, `state` holds the history and the best weights. `watch` is
    given the history whenever an epoch has ended and has had its validation.
    """

    def __init__(
        self,
        predictor: Predictor,
        spec: TrainingSpec,
        batches: Batches,
        validation: Patches,
        features: FeatureCache | None = None,
        compiled: bool = False,
        winograd: bool = False,
    ) -> None:
        self.predictor, self.spec, self.batches = predictor, spec, batches
        self.validation, self.features = validation, features
        self.arithmetic = predictor.arithmetic
        settings = spec.optimisation
        self.total_steps = settings.stop_after or batches.scheduled_steps
        model = predictor.model.to(self.arithmetic.device)
        self.is_compiled = compiled
        self.watch: Callable[[History], None] | None = None
        # The compiler picks its own convolutions.
        self.uses_winograd = winograd and not compiled and self.arithmetic.device.type == "cpu"
        self._forward = _compiled(model) if compiled else model
        self._loss = Loss(self.arithmetic, settings.dice, settings.class_weights)
        parts: list[tuple[torch.nn.Module, float]] = [(model, 1.0)]
        if settings.encoder_lr_factor != 1:
            parts = [(model.encoder, settings.encoder_lr_factor), (model.head, 1.0)]
        self._rates = [settings.lr * factor for _, factor in parts]
        optimiser = torch.optim.AdamW(
            [{"params": [p for p in part.parameters() if p.requires_grad]} for part, _ in parts],
            lr=settings.lr,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        self.state = TrainingState(model, optimiser, self.arithmetic.device)

    def fit(self, checkpoint: Checkpoint, description: str, pause: int | None = None) -> None:
        """To its end, or until it has taken `pause` steps."""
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

            def between_tiles() -> None:
                if stop:
                    raise _StopRequestedError

            while True:
                left = self.total_steps - history.steps
                epoch, step = divmod(history.steps, self.batches.steps_per_epoch)
                if not left or not step:
                    try:
                        self._validate_if_due(epoch + bool(step), not left, between_tiles)
                    except _StopRequestedError:
                        safe_point()
                    if self.watch:
                        self.watch(history)
                if self.has_ended:
                    break
                if pause is not None and (left := pause - history.steps) <= 0:
                    history.seconds = time.monotonic() - started
                    checkpoint.save(self.state)
                    return
                self.state.model.train()
                batches = islice(self.batches.epoch(epoch, step), left)
                for batch in prefetched(batches, self.arithmetic):
                    self.step(batch)
                    advance(1)
                    safe_point()
        if not self.spec.data.val:
            with wearing(self.state.model, self.state.average):
                self._keep_weights()
        history.seconds = time.monotonic() - started

    @property
    def has_ended(self) -> bool:
        history, patience = self.state.history, self.spec.optimisation.patience
        return history.steps == self.total_steps or 0 < patience <= history.validations_without_gain

    def best_so_far(self) -> Validation:
        """With the weights as they are now among the candidates. That one stays off the record,
        so a pause cannot change which checkpoint is chosen in the end."""
        history = self.state.history
        epoch, step = divmod(history.steps, self.batches.steps_per_epoch)
        if not step and history.validations[-1].epoch == epoch:
            return history.best
        # An unbroken training would not have looked here, and so would not have diverged.
        with wearing(self.state.model, self.state.average), suppress(DivergedError):
            return max(history.best, self._scored(epoch), key=lambda found: found.miou)
        return history.best

    def _validate_if_due(
        self, epoch: int, is_last: bool, between_tiles: Callable[[], None]
    ) -> None:
        # The untrained model is a candidate too.
        is_due = is_last or epoch % self.spec.optimisation.eval_interval == 0
        is_new = all(done.epoch != epoch for done in self.state.history.validations)
        if is_due and is_new and self.spec.data.val:
            self.validate(epoch, between_tiles)

    def step(self, batch: Pixels) -> None:
        """Reads nothing back from the device, except the loss at the end of an epoch."""
        state, history, settings = self.state, self.state.history, self.spec.optimisation
        scheduled = self.batches.scheduled_steps
        for group, rate in zip(state.optimiser.param_groups, self._rates, strict=True):
            group["lr"] = learning_rate(
                rate, history.steps, scheduled, settings.warmup, settings.decay
            )
        with (
            self.arithmetic.autocast(),
            WinogradConvolutions() if self.uses_winograd else nullcontext(),
        ):
            logits = self._forward(self.arithmetic.put(batch.image))
        loss = self._loss(logits, batch.labels)
        state.optimiser.zero_grad()
        loss.backward()
        state.optimiser.step()
        state.epoch_loss = state.epoch_loss + loss.detach()
        history.steps += 1
        if settings.average:
            memory = min(history.steps, settings.average * scheduled)
            add_to_average(state.average, state.model, memory)
        if history.steps % self.batches.steps_per_epoch == 0 or history.steps == self.total_steps:
            self._close_epoch()

    def _close_epoch(self) -> None:
        history = self.state.history
        steps = (history.steps - 1) % self.batches.steps_per_epoch + 1
        loss = self.state.epoch_loss.item() / steps
        if not math.isfinite(loss):
            raise DivergedError(f"the loss became {loss} in epoch {len(history.losses) + 1}")
        history.losses.append(loss)
        self.state.epoch_loss = torch.zeros(())

    def validate(self, epoch: int, between_tiles: Callable[[], None] = lambda: None) -> None:
        """Of the averaged weights, if there are any."""
        state = self.state
        with wearing(state.model, state.average):
            result = self._scored(epoch, between_tiles)
            state.history.validations.append(result)
            if state.history.best is result:
                self._keep_weights()

    def _scored(self, epoch: int, between_tiles: Callable[[], None] = lambda: None) -> Validation:
        tiles = map(self.validation.read, self.validation.tiles)
        classes = self.spec.model.head.classes
        counts = self.predictor.counts(tiles, classes, self.features, between_tiles)
        return Validation(epoch=epoch, miou=scores(counts).miou, counts=counts.tolist())

    def _keep_weights(self) -> None:
        weights = self.state.model.learned()
        self.state.best_weights = {name: t.to("cpu", copy=True) for name, t in weights.items()}


def learning_rate(
    highest: float, step: int, total: int, warmup: float = 0.0, decay: Decay = "stepped"
) -> float:
    """The rate of the 0-based `step`. `warmup` is the share of the steps over which it rises."""
    rising = int(warmup * total)
    if step < rising:
        return highest * (step + 1) / (rising + 1)
    if decay == "cosine":
        return highest * (1 + math.cos(math.pi * (step - rising) / (total - rising))) / 2
    return highest * DECAY ** sum(step >= total * tenths // 10 for tenths in DECAY_AT_TENTHS)


def add_to_average(average: dict[str, Tensor], model: Segmenter, memory: float) -> None:
    """The newest weights count for one part in `memory`. Batch norm's statistics are included."""
    live = {name: t for name, t in model.learned().items() if t.is_floating_point()}
    if not average:
        average.update({name: values.clone() for name, values in live.items()})
        return
    update = get_ema_multi_avg_fn(1 - 1 / max(memory, 1))
    update([average[name] for name in live], list(live.values()), None)


@contextmanager
def wearing(model: Segmenter, weights: dict[str, Tensor]) -> Iterator[None]:
    """Within the block the model has these weights in place of its own."""
    live = model.learned() if weights else {}
    own = {name: live[name].clone() for name in weights}
    for name, values in weights.items():
        live[name].copy_(values)
    try:
        yield
    finally:
        for name, values in own.items():
            live[name].copy_(values)


def hold_every_signal() -> None:
    """For a worker, which both a scheduler and the train stage may signal. The stage ends it if
    the user will not wait."""
    global _holds_every_signal
    _holds_every_signal = True


@contextmanager
def deferred_stop() -> Iterator[list[int]]:
    """Yields a list that gains the signal. It is raised again when the block ends, and a second
    signal is not held back."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return
    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def note(number: int, _frame: FrameType | None) -> None:
        received.append(number)
        if not _holds_every_signal:
            restore()

    for number, handler in previous.items():
        if handler != signal.SIG_IGN:
            signal.signal(number, note)
    try:
        yield received
    finally:
        restore()
        if received:
            signal.raise_signal(received[0])
            # Reached when the signal has no effect, as for process 1 in a container.
            raise SystemExit(128 + received[0])
