"""The training loop. With a spec at its defaults, it is the paper's."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from itertools import islice
from typing import Any, cast

import numpy as np
import torch
from torch.optim.swa_utils import get_ema_multi_avg_fn

from cryobench.config.training import Decay
from cryobench.core.errors import DivergedError
from cryobench.core.labels import NO_DATA, Pixels
from cryobench.core.progress import log, progress_bar
from cryobench.datasets.manifest import Tile
from cryobench.datasets.patches import Patches
from cryobench.inference.devices import prefetched
from cryobench.inference.features import FeatureCache, WindowFeatures
from cryobench.inference.windows import Predictor
from cryobench.metrics.confusion import scores
from cryobench.models.spec import TrainingSpec
from cryobench.models.winograd import WinogradConvolutions
from cryobench.training import sending, shares
from cryobench.training.checkpoint import Checkpoint, Tensors
from cryobench.training.losses import Loss
from cryobench.training.records import AtPoints, Cuts, History, Validation
from cryobench.training.sampler import Batches, some_tiles
from cryobench.training.signals import deferred_stop

DECAY_AT_TENTHS = (6, 9)
DECAY = 0.1
# Reading a loss waits for a GPU, and an epoch of few tiles may be a single step.
SECONDS_BETWEEN_READS = 2.0
MOST_LOADING_THREADS = 12


class _StopRequestedError(Exception):
    """Leaves a validation, so that the model has its own weights again before it is saved."""


class Learner(ABC):
    """Fits one model. After `fit`, also one that diverged, `history` and `best_weights` are its
    outcome."""

    is_compiled = uses_winograd = False
    cuts: Cuts | None = None
    curve: tuple[AtPoints, ...] = ()

    def __init__(self, predictor: Predictor, spec: TrainingSpec, validation: Patches) -> None:
        self.predictor, self.spec, self.validation = predictor, spec, validation
        self.arithmetic = predictor.arithmetic
        self.model = predictor.model.to(self.arithmetic.device)
        self.features: FeatureCache | None = None
        self.history = History()
        self.best_weights: Tensors = {}

    @abstractmethod
    def fit(
        self,
        checkpoint: Checkpoint,
        description: str,
        pause: int | None = None,
        watch: Callable[[History], None] = lambda _: None,
    ) -> None:
        """To its end, or until it has taken `pause` steps. `watch` is given the history when an
        epoch has ended and has had its validation, and on a GPU at most every few seconds."""

    def _scored(self, epoch: int, between_tiles: Callable[[], None] = lambda: None) -> Validation:
        tiles = map(self.validation.read, self.validation.tiles)
        classes = self.spec.model.head.classes
        counts = self.predictor.counts(tiles, classes, self.features, between_tiles)
        return Validation(epoch=epoch, miou=scores(counts).miou, counts=counts.tolist())

    def _match_shares(
        self,
        patches: Patches,
        tiles: Sequence[Tile],
        of_labels: np.ndarray,
        estimate: Callable[[np.ndarray], np.ndarray] = shares.from_ground_alone,
    ) -> None:
        """Shift a model of chosen labels, so that it maps each class over its share of the ground,
        and not of the labels. `estimate` gives those from the ground's logits, less their prior."""
        rng = np.random.default_rng(self.spec.optimisation.seed)
        tiles, present = some_tiles(tiles, rng), of_labels > 0
        chance, found = shares.GROUND_PIXELS / sum(tile.box.area for tile in tiles), []
        for pixels, logits in self.predictor.whole_logits(map(patches.read, tiles)):
            is_drawn = (rng.random(pixels.labels.shape) < chance) & (pixels.labels != NO_DATA)
            found.append(logits.cpu().numpy()[present][:, is_drawn])
        prior = np.log(of_labels[present] / of_labels.sum())
        ground = np.hstack(found) - prior[:, None]
        offsets = np.zeros(len(present), np.float32)
        offsets[present] = (
            shares.eased(ground, shares.offsets_for(ground, estimate(ground))) - prior
        )
        self.model.shift(self.arithmetic.put(offsets))

    def _keep_weights(self) -> None:
        weights = self.model.learned()
        self.best_weights = {name: t.to("cpu", copy=True) for name, t in weights.items()}


class Trainer(Learner):
    """Trains a network, validates it as it goes, and can stop and resume at any step.

    `ema` is the exponential moving average of the weights. `train.average` is its span, as a share
    of the steps.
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
        super().__init__(predictor, spec, validation)
        self.batches, self.features, self._epoch_loss = batches, features, torch.zeros(())
        model, settings = self.model, spec.optimisation
        self.total_steps = settings.stop_after or batches.scheduled_steps
        self.ema: Tensors = {}
        # The untrained model's validation, if another rate of the search has made it already.
        self.untrained: Validation | None = None
        self._unread: list[tuple[torch.Tensor, int]] = []
        self._next_read = time.monotonic() + SECONDS_BETWEEN_READS
        model.freeze(settings.frozen_layers)

        if compiled:
            # A process trains many models, and torch stops compiling a function after a few.
            torch.compiler.reset()
        self._forward = torch.compile(model, dynamic=False) if compiled else model
        self.is_compiled = compiled
        # The compiler picks its own convolutions.
        self.uses_winograd = winograd and not compiled and self.arithmetic.device.type == "cpu"
        model.may_reorder = self.uses_winograd
        self._loss = Loss(self.arithmetic, settings.dice, settings.class_weights)
        parts: list[tuple[torch.nn.Module, float]] = [(model, 1.0)]
        if settings.encoder_lr_factor != 1:
            parts = [(model.encoder, settings.encoder_lr_factor), (model.head, 1.0)]
        self._rates = [settings.lr * factor for _, factor in parts]
        self._optimiser = torch.optim.AdamW(
            [{"params": [p for p in part.parameters() if p.requires_grad]} for part, _ in parts],
            lr=settings.lr,
            weight_decay=settings.weight_decay,
            fused=True,
        )

    def fit(
        self,
        checkpoint: Checkpoint,
        description: str,
        pause: int | None = None,
        watch: Callable[[History], None] = lambda _: None,
    ) -> None:
        if saved := checkpoint.load(self.model.learned()):
            self._resume(*saved)
        history = self.history
        if history.steps:
            log.info("%s: resuming at step %d of %d", description, history.steps, self.total_steps)
        started = time.monotonic() - history.seconds
        last = self.total_steps if pause is None else min(pause, self.total_steps)
        threads = min(torch.get_num_threads(), MOST_LOADING_THREADS)

        with (
            closing(
                prefetched(self._pinned_batch, range(history.steps, last), self.arithmetic, threads)
            ) as batches,
            deferred_stop() as stop,
            checkpoint.waited_for_on_error(),
            progress_bar(description, self.total_steps, history.steps) as advance,
        ):

            def safe_point() -> None:
                history.seconds = time.monotonic() - started
                # Asked once, or a signal that came in between would not wait for the writing.
                if (is_stopping := bool(stop)) or checkpoint.due:
                    checkpoint.save(history, self._state(), behind=not is_stopping)
                if is_stopping:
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
                    if not self._unread:
                        watch(history)
                if self.has_ended:
                    break
                if history.steps >= last:
                    history.seconds = time.monotonic() - started
                    checkpoint.save(history, self._state(), sending.may_outlast_training())
                    return
                self.model.train()
                for batch in islice(batches, self.batches.steps_per_epoch - step):
                    self.step(batch)
                    advance(1)
                    safe_point()
        if not self.spec.data.val:
            with self._ema_weights():
                self._keep_weights()
        if self.spec.data.is_chosen:
            self.model.load_learned(self.best_weights)
            of_labels = np.sum([tile.class_pixels for tile in self.batches.tiles], axis=0)
            self._match_shares(self.batches.patches, self.batches.tiles, of_labels)
            self._keep_weights()
        history.seconds = time.monotonic() - started

    @property
    def has_ended(self) -> bool:
        history, patience = self.history, self.spec.optimisation.patience
        return history.steps == self.total_steps or 0 < patience <= history.validations_without_gain

    def best_so_far(self) -> Validation | None:
        """With the weights as they are now among the candidates. That one stays off the record,
        so a pause cannot change which checkpoint is chosen in the end."""
        history = self.history
        epoch, step = divmod(history.steps, self.batches.steps_per_epoch)
        found = list(history.validations)
        if step or all(done.epoch != epoch for done in found):
            # An unbroken training would not have looked here, and so would not have diverged.
            with self._ema_weights(), suppress(DivergedError):
                found.append(self._scored(epoch))
        return max(found, key=lambda validation: validation.miou, default=None)

    def _pinned_batch(self, steps_taken: int) -> Pixels:
        batch = self.batches.batch(steps_taken)
        images = self.arithmetic.pinned(batch.image)
        if isinstance(self.model.recall, WindowFeatures) and not self.model.reads_image:
            self.model.recall.expect(images)
        return batch._replace(image=cast(Any, images))

    def step(self, batch: Pixels) -> None:
        """Reads nothing back from the device, except now and then the losses of past epochs."""
        history, settings = self.history, self.spec.optimisation
        scheduled = self.batches.scheduled_steps
        for group, rate in zip(self._optimiser.param_groups, self._rates, strict=True):
            group["lr"] = learning_rate(
                rate, history.steps, scheduled, settings.warmup, settings.decay
            )
        with (
            self.arithmetic.autocast(),
            WinogradConvolutions() if self.uses_winograd else nullcontext(),
        ):
            # Kept features are looked up by the pixels, which must stay on the host for that.
            is_recalled = self.model.recall and not self.model.reads_image
            images = (torch.as_tensor if is_recalled else self.arithmetic.put)(batch.image)
            logits = self._forward(images)
        loss = self._loss(logits, batch.labels)
        self._optimiser.zero_grad()
        loss.backward()
        self._optimiser.step()
        self._epoch_loss = self._epoch_loss + loss.detach()
        history.steps += 1
        if settings.average:
            self._update_ema(min(history.steps, settings.average * scheduled))
        if history.steps % self.batches.steps_per_epoch == 0 or history.steps == self.total_steps:
            self._close_epoch()

    def validate(self, epoch: int, between_tiles: Callable[[], None] = lambda: None) -> None:
        """Of the EMA's weights, if there are any."""
        self._read_losses()
        with self._ema_weights():
            known = None if self.history.steps else self.untrained
            result = known or self._scored(epoch, between_tiles)
            self.history.validations.append(result)
            if self.history.best is result:
                self._keep_weights()

    def _close_epoch(self) -> None:
        history = self.history
        steps = (history.steps - 1) % self.batches.steps_per_epoch + 1
        self._unread.append((self._epoch_loss, steps))
        self._epoch_loss = torch.zeros(())
        is_due = history.steps == self.total_steps or time.monotonic() >= self._next_read
        if is_due or not self.arithmetic.leaves_cores_free:
            self._read_losses()

    def _read_losses(self) -> None:
        losses, self._next_read = self.history.losses, time.monotonic() + SECONDS_BETWEEN_READS
        while self._unread:
            total, steps = self._unread.pop(0)
            if not math.isfinite(loss := total.item() / steps):
                raise DivergedError(f"the loss became {loss} in epoch {len(losses) + 1}")
            losses.append(loss)

    def _validate_if_due(
        self, epoch: int, is_last: bool, between_tiles: Callable[[], None]
    ) -> None:
        # With an interval, the untrained model is a candidate too. Validation cannot see what
        # corrections teach, and would often prefer the model that they correct.
        interval = 0 if self.spec.data.pieces else self.spec.optimisation.eval_interval
        is_due = is_last or (interval and epoch % interval == 0)
        is_new = all(done.epoch != epoch for done in self.history.validations)
        if is_due and is_new and self.spec.data.val:
            self.validate(epoch, between_tiles)

    def _update_ema(self, memory: float) -> None:
        """The newest weights count for one part in `memory`. Batch norm's statistics are in it."""
        live = {name: t for name, t in self.model.learned().items() if t.is_floating_point()}
        if not self.ema:
            self.ema = {name: values.clone() for name, values in live.items()}
            return
        update = get_ema_multi_avg_fn(1 - 1 / max(memory, 1))
        update([self.ema[name] for name in live], list(live.values()), None)

    @contextmanager
    def _ema_weights(self) -> Iterator[None]:
        """Within the block the model has the EMA's weights in place of its own."""
        live = self.model.learned() if self.ema else {}
        own = {name: live[name].clone() for name in self.ema}
        for name, values in self.ema.items():
            live[name].copy_(values)
        try:
            yield
        finally:
            for name, values in own.items():
                live[name].copy_(values)

    def _state(self) -> dict[str, Tensors]:
        """With the history, all that it needs in order to go on as if it had never stopped."""
        self._read_losses()
        device, random = self.arithmetic.device, {"cpu": torch.get_rng_state()}
        if device.type != "cpu":
            random[device.type] = torch.get_device_module(device).get_rng_state(device)
        return {
            "model": self.model.learned(),
            "best": self.best_weights,
            "average": self.ema,
            "random": random,
            "progress": {"epoch_loss": self._epoch_loss},
        } | {f"adam.{i}": moments for i, moments in self._optimiser.state_dict()["state"].items()}

    def _resume(self, history: History, state: dict[str, Tensors]) -> None:
        device = self.arithmetic.device
        self.history, self._epoch_loss = history, state["progress"]["epoch_loss"]
        self.model.load_learned(state["model"])
        self.best_weights = state["best"]
        self.ema = {name: values.to(device) for name, values in state["average"].items()}
        moments = {int(p.removeprefix("adam.")): v for p, v in state.items() if "adam." in p}
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": moments})
        torch.set_rng_state(state["random"]["cpu"])
        if device.type != "cpu" and device.type in state["random"]:
            torch.get_device_module(device).set_rng_state(state["random"][device.type], device)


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
