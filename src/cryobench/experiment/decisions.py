"""How a recipe decides a training's settings from its data and the hardware.

Crops and batches enter the keys, and every machine that opens a store must find the same work in
it. So the class of hardware is found once, where the first training runs, and is kept in the store.
"""

import os
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel

from cryobench.config import Settings
from cryobench.config.cluster import NEEDS_GPU
from cryobench.config.protocols import Trained
from cryobench.config.recipes import SET_BY_USER, Decision
from cryobench.config.schema import HardwareName
from cryobench.core.parallel import map_on_cores
from cryobench.datasets.manifest import Manifest, Tile
from cryobench.experiment.setups import Setup
from cryobench.storage import Record, Store
from cryobench.training.records import TrainingRecord

RECORD = "hardware.json"
LARGE_GPU_BYTES = 12e9

Block = TypeVar("Block", bound=BaseModel)


@dataclass(frozen=True)
class Facts:
    """What a recipe's rules are shown of one training. They look at the labels of `tiles` alone,
    which are those that it learns from. `decided` has what earlier rules settled, by setting."""

    settings: Settings
    hardware: HardwareName
    manifest: Manifest
    tiles: Sequence[Tile]
    setup: Setup
    trained: Trained
    decided: dict[str, Any] = field(default_factory=dict)


Rule = Callable[[Facts], Iterable[Decision]]


def decide(facts: Facts) -> list[Decision]:
    """By the recipe's rules, in order. What the user has set stands, and later ones build on it."""
    decisions = []
    for rule in pkgutil.resolve_name(facts.settings.recipe_in_force.data_rules):
        for proposed in rule(facts):
            decisions.append(decision := proposed.unless_given(facts.settings))
            facts.decided[decision.setting] = decision.value
    return decisions


def applied(settings: Settings, decisions: Sequence[Decision]) -> Settings:
    return reduce(lambda so_far, d: _with(so_far, d.setting, d.value), decisions, settings)


def _with(block: Block, setting: str, value: Any) -> Block:
    key, _, rest = setting.partition(".")
    return block.model_copy(
        update={key: _with(getattr(block, key), rest, value) if rest else value}
    )


def earlier_trainings(store: Store) -> list[TrainingRecord]:
    """Those of an earlier version. Two may suit one cell, so the ones that it last reported come
    first. Its report is moved to kept/ by the next."""
    names = sorted(name for name in store.sizes("trainings") if name.endswith("/training.json"))
    records = map_on_cores(partial(store.read_unless_damaged, kind=TrainingRecord), names)
    found = [record for record in records if record and record.is_earlier]
    reported = b""
    for name in ("report/kept/results.csv", "report/results.csv") if found else ():
        reported = reported or store.read_bytes(name) or b""
    return sorted(found, key=lambda record: record.spec.key.encode() not in reported)


class HardwareRecord(Record):
    hardware: HardwareName


class Hardware(NamedTuple):
    """`origin` says in words how the class is known."""

    name: HardwareName
    origin: str


def hardware_of(settings: Settings, store: Store) -> Hardware:
    if settings.hardware != "auto":
        return Hardware(settings.hardware, SET_BY_USER)
    if record := store.read(RECORD, HardwareRecord):
        return Hardware(record.hardware, "this store's first training ran on that")
    return Hardware(_detected(settings.device), "found on this machine")


def remember_hardware(settings: Settings, store: Store, found: Hardware) -> None:
    if settings.hardware == "auto" and store.size(RECORD) is None:
        store.write(RECORD, HardwareRecord(hardware=found.name))


def _detected(device: str) -> HardwareName:
    if device == "cpu":
        return "cpu"
    # Pods start together, on GPUs of any size, and must all agree.
    if os.environ.get(NEEDS_GPU):
        return "gpu"
    import torch

    if device != "mps" and torch.cuda.is_available():
        index = min(int(device.partition(":")[2] or 0), torch.cuda.device_count() - 1)
        is_large = torch.cuda.get_device_properties(index).total_memory >= LARGE_GPU_BYTES
        return "gpu" if is_large else "small_gpu"
    if device == "auto" and not torch.backends.mps.is_available():
        return "cpu"
    # A laptop may plan, before anything is trained, for a GPU that it does not have.
    return "gpu" if device.startswith("cuda") else "small_gpu"
