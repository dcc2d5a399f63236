"""The state of an unfinished training, in one file so that its parts always belong together."""

import re
import time
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from cryobench.config.schema import CHECKPOINT_MINUTES
from cryobench.core.errors import StoreError
from cryobench.core.progress import log
from cryobench.models.segmenter import Segmenter
from cryobench.storage import Store
from cryobench.storage.store import CHECKSUM, FORMAT
from cryobench.storage.tensors import quick_checksum, save_tensors
from cryobench.training.records import CHECKPOINT_FILE, History

# Train for this many times as long as the last checkpoint took, which caps their cost at 2 %.
WORK_PER_SAVE = 50
# Until a save has been timed. With Adam's moments and the best weights, a parameter takes 16 bytes.
PARAMETERS_SAVED_A_SECOND = 10**7
SHORTEST_SECONDS_UNSAVED = 1.0


@dataclass
class TrainingState:
    """All that a training needs in order to go on as if it had never stopped."""

    model: Segmenter
    optimiser: torch.optim.Optimizer
    device: torch.device
    history: History = field(default_factory=History)
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    average: dict[str, Tensor] = field(default_factory=dict)
    epoch_loss: Tensor = field(default_factory=lambda: torch.zeros(()))


class Checkpoint:
    """Saves and restores one training's state, as often as is cheap. Whatever it costs, no more
    than `longest_seconds` of training go unsaved: a pod gets no warning before it is killed."""

    def __init__(
        self, store: Store, folder: str, longest_seconds: float = 60 * CHECKPOINT_MINUTES
    ) -> None:
        self._store, self._longest_seconds = store, longest_seconds
        self._name = f"{folder}/{CHECKPOINT_FILE}"
        self._next_save = 0.0

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next_save

    def save(self, state: TrainingState) -> None:
        started = time.monotonic()
        parts = {
            "model": state.model.learned(),
            "best": state.best_weights,
            "average": state.average,
            "random": _random_states(state.device),
            "progress": {"epoch_loss": state.epoch_loss},
        } | {f"adam.{i}": moments for i, moments in state.optimiser.state_dict()["state"].items()}
        tensors = {
            f"{part}/{key}": tensor.cpu()
            for part, own in parts.items()
            for key, tensor in own.items()
        }
        history = state.history.model_dump_json()
        checksum = quick_checksum(tensors, f"{FORMAT}{history}")
        metadata = {"format": str(FORMAT), "history": history, CHECKSUM: checksum}
        try:
            save_tensors(self._store, self._name, tensors, metadata)
        except StoreError as error:
            # The store may be back by the time that there is a result to keep.
            log.warning("no checkpoint was saved: %s", error)
        self._plan_next(time.monotonic() - started)

    def _plan_next(self, cost: float) -> None:
        wait = min(max(WORK_PER_SAVE * cost, SHORTEST_SECONDS_UNSAVED), self._longest_seconds)
        self._next_save = time.monotonic() + wait

    def restore(self, state: TrainingState) -> None:
        """Leaves `state` as it is if there is no usable checkpoint."""
        parameters = sum(tensor.numel() for tensor in state.model.learned().values())
        self._plan_next(parameters / PARAMETERS_SAVED_A_SECOND)
        if self._store.size(self._name) is None:
            return
        try:
            state.history, parts = self._read(state.model)
        except (SafetensorError, FileNotFoundError, ValueError, KeyError, TypeError):
            log.warning("%s is damaged; training starts again", self._store.address(self._name))
            return

        state.best_weights = parts["best"]
        state.average = {name: t.to(state.device) for name, t in parts["average"].items()}
        state.epoch_loss = parts["progress"]["epoch_loss"]
        state.model.load_learned(parts["model"])
        moments = {int(p.removeprefix("adam.")): v for p, v in parts.items() if "adam." in p}
        state.optimiser.load_state_dict(state.optimiser.state_dict() | {"state": moments})
        torch.set_rng_state(parts["random"]["cpu"])
        if state.device.type != "cpu" and state.device.type in parts["random"]:
            module = torch.get_device_module(state.device)
            module.set_rng_state(parts["random"][state.device.type], state.device)

    def _read(self, model: Segmenter) -> tuple[History, dict[str, dict[str, Tensor]]]:
        with self._store.reading(self._name) as path, safe_open(path, "pt") as file:
            metadata = file.metadata()
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        # If the checksum is that of this format, another number there is only a changed digit.
        is_sound = metadata.get(CHECKSUM) == quick_checksum(
            tensors, f"{FORMAT}{metadata.get('history')}"
        )
        if not is_sound:
            self._store.check_format(self._name, int(metadata["format"]))
        if CHECKSUM in metadata and not is_sound:
            raise ValueError("it has changed")
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in tensors.items():
            part, _, key = name.partition("/")
            parts[part][key] = tensor
        if CHECKSUM not in metadata and not _is_plausible(parts, model):
            raise ValueError("it does not fit the model")
        return History.model_validate_json(metadata["history"]), parts

    def discard(self) -> None:
        self._store.delete(self._name)


def _is_plausible(parts: dict[str, dict[str, Tensor]], model: Segmenter) -> bool:
    """All that can be checked of a checkpoint that was saved without a checksum."""

    def shapes(tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
        return {name: tensor.shape for name, tensor in tensors.items()}

    try:
        torch.Generator().set_state(parts["random"]["cpu"])
    except RuntimeError:
        return False
    moments = [own for part, own in parts.items() if re.fullmatch(r"adam\.\d+", part)]
    others = {"model", "best", "average", "random", "progress"} & parts.keys()
    return (
        len(parts) == len(moments) + len(others)
        and "epoch_loss" in parts["progress"]
        and shapes(parts["model"]) == shapes(model.learned())
        and shapes(parts["best"]) in ({}, shapes(parts["model"]))
        and all(own.keys() == {"step", "exp_avg", "exp_avg_sq"} for own in moments)
    )


def _random_states(device: torch.device) -> dict[str, Tensor]:
    states = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states
