"""The class of hardware that `recipe: best` sizes its trainings for.

Crops and batches enter the keys, and every machine that opens a store must find the same work in
it. So the class is found once, where the first training runs, and is kept in the store.
"""

import os
from typing import NamedTuple

from cryobench.config import Settings
from cryobench.config.cluster import NEEDS_GPU
from cryobench.config.recipes import SET_BY_USER
from cryobench.config.schema import HardwareName
from cryobench.storage import Record, Store

RECORD = "hardware.json"
LARGE_GPU_BYTES = 12e9


class Budget(NamedTuple):
    """What a class of hardware affords a training."""

    title: str
    crop: int
    batch_size: int
    unet_width: int
    fewest_steps: int
    most_steps: int


BUDGETS: dict[HardwareName, Budget] = {
    "cpu": Budget("a CPU", 128, 4, 8, 400, 2000),
    "small_gpu": Budget("a small GPU", 256, 4, 16, 1000, 10_000),
    "gpu": Budget("a GPU", 256, 8, 32, 1000, 20_000),
}


class HardwareRecord(Record):
    hardware: HardwareName


class Hardware(NamedTuple):
    """`origin` says in words how the class is known."""

    name: HardwareName
    origin: str

    @property
    def budget(self) -> Budget:
        return BUDGETS[self.name]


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
