"""Keep a training's state in one file, so that its parts always belong together."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from safetensors import SafetensorError, safe_open
from torch import Tensor

from cryobench.config.schema import CHECKPOINT_MINUTES
from cryobench.core.errors import reason_for
from cryobench.core.memory import free_host_bytes
from cryobench.core.progress import log
from cryobench.storage import Store
from cryobench.storage.migrations import checkpoint_fits
from cryobench.storage.store import CHECKSUM, FORMAT
from cryobench.storage.tensors import quick_checksum, save_tensors
from cryobench.training import sending
from cryobench.training.records import CHECKPOINT_FILE, History

# Train for this many times as long as the last checkpoint took, which caps their cost at 2 %.
WORK_PER_SAVE = 50
# Until a save has been timed. With Adam's moments and the best weights, a parameter takes 16 bytes.
PARAMETERS_SAVED_A_SECOND = 10**7
SHORTEST_SECONDS_UNSAVED = 1.0
# Of the free memory, in which four trainings may copy at once. Beyond it, one waits for its write.
SHARE_FOR_A_COPY = 0.2

Tensors = dict[str, Tensor]


class Checkpoint:
    """Saves and loads one training's history and tensors, as often as is cheap. Whatever it costs,
    no more than `longest_seconds` of training go unsaved: a pod gets no warning of its end."""

    def __init__(
        self, store: Store, folder: str, longest_seconds: float = 60 * CHECKPOINT_MINUTES
    ) -> None:
        self._store, self._longest_seconds = store, longest_seconds
        self._name = f"{folder}/{CHECKPOINT_FILE}"
        self._address, self._next_save = store.address(self._name), 0.0

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next_save and not sending.is_busy()

    def save(self, history: History, parts: dict[str, Tensors], behind: bool = False) -> None:
        """`behind` returns once it has a copy, and writes that while the training goes on."""
        # One copy at a time, to spare memory.
        sending.wait()
        started, self._next_save = time.monotonic(), math.inf
        named = {f"{part}/{key}": t for part, own in parts.items() for key, t in own.items()}
        behind &= sum(t.nbytes for t in named.values()) < SHARE_FOR_A_COPY * free_host_bytes()
        tensors = {name: tensor.to("cpu", copy=behind) for name, tensor in named.items()}
        text = history.model_dump_json()
        if behind:
            sending.send(self._address, partial(self._write, text, tensors, started))
        else:
            # In this thread, where a second Ctrl-C can end it.
            self._write(text, tensors, started)
            # However slow the store, half of the time goes on training.
            self._next_save = max(self._next_save, 2 * time.monotonic() - started)

    def wait(self) -> None:
        """Until what is being written is in the store."""
        sending.wait(self._address)

    @contextmanager
    def waited_for_on_error(self) -> Iterator[None]:
        """A process that fails is soon ended, and its next try needs what is on its way."""
        try:
            yield
        except Exception:
            self.wait()
            raise

    def _write(self, history: str, tensors: Tensors, started: float) -> None:
        try:
            checksum = quick_checksum(tensors, f"{FORMAT}{history}")
            metadata = {"format": str(FORMAT), "history": history, CHECKSUM: checksum}
            save_tensors(self._store, self._name, tensors, metadata)
        except Exception as error:
            # The store may be back by the time that there is a result to keep, and whoever waits
            # for this write may be another training.
            log.warning("no checkpoint was saved: %s", reason_for(error))
        finally:
            self._plan_next(time.monotonic() - started)

    def load(self, learned: Tensors) -> tuple[History, dict[str, Tensors]] | None:
        """What was saved of a model with these tensors. None if nothing usable was."""
        self.wait()
        self._plan_next(sum(map(Tensor.numel, learned.values())) / PARAMETERS_SAVED_A_SECOND)
        if self._store.size(self._name) is None:
            return None
        try:
            return self._read(learned)
        except (SafetensorError, FileNotFoundError, ValueError, KeyError, TypeError):
            log.warning("%s is damaged; training starts again", self._address)
            return None

    def discard(self) -> None:
        self.wait()
        self._store.delete(self._name)

    def _plan_next(self, cost: float) -> None:
        wait = max(WORK_PER_SAVE * cost, SHORTEST_SECONDS_UNSAVED)
        # The steps taken while the last was written are unsaved until the next has been.
        self._next_save = time.monotonic() + min(wait, self._longest_seconds - 2 * cost)

    def _read(self, learned: Tensors) -> tuple[History, dict[str, Tensors]]:
        with self._store.reading(self._name) as path, safe_open(path, "pt") as file:
            metadata = file.metadata()
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        parts: dict[str, Tensors] = defaultdict(dict)
        for name, tensor in tensors.items():
            part, _, key = name.partition("/")
            parts[part][key] = tensor
        # If the checksum is that of this format, another number there is only a changed digit.
        if metadata.get(CHECKSUM) != quick_checksum(tensors, f"{FORMAT}{metadata.get('history')}"):
            self._store.check_format(self._name, int(metadata["format"]))
            if CHECKSUM in metadata or not checkpoint_fits(parts, learned):
                raise ValueError("it has changed")
        return History.model_validate_json(metadata["history"]), parts
