"""Choose the device, and set its arithmetic. One that was asked for and is absent is an error,
never a fallback."""

import gc
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from importlib.metadata import version
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.backends import cudnn
from torch.nn.modules.module import register_module_forward_pre_hook

from cryobench import __version__
from cryobench.config.cluster import NEEDS_GPU
from cryobench.config.training import Precision
from cryobench.core.errors import CryobenchError, SettingsError
from cryobench.core.parallel import cores
from cryobench.core.progress import log
from cryobench.inference.drivers import why_too_old, why_torch_finds_no_gpu
from cryobench.inference.records import Machine

T = TypeVar("T")

# What each process takes of a GPU besides its tensors, roughly. torch does not count it.
CUDA_CONTEXT_BYTES = 600 * 10**6


def choose_device(setting: str) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    too_old = _too_old(gpus) if setting != "cpu" else {}
    present = [f"cuda:{index}" for index in range(gpus) if index not in too_old]
    obstacle = obstacle_to_cuda() if setting == "auto" or setting.startswith("cuda") else ""
    if setting == "auto" and not present and os.environ.get(NEEDS_GPU):
        advice = "check that the node has one and its driver, or set cluster.gpu_count to 0"
        raise SettingsError(f"this pod asked for a GPU and torch finds none: {obstacle or advice}")
    first_gpu = next(iter(present), "cuda")
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    name = {"auto": present[0], "cuda": first_gpu}.get(setting, setting)
    if name not in present:
        raise SettingsError(
            f"device is {setting}, but torch finds only {', '.join(present)} on this machine"
            + (f": {obstacle}" if obstacle else ". Set device to one of those, or to auto")
        )
    if setting == "auto" and obstacle:
        _warn_once(f"device is auto, and takes {name}: {obstacle}")
    # In a pod, torch would start a thread for every core of the node.
    torch.set_num_threads(min(torch.get_num_threads(), cores()))
    return torch.device(name)


def obstacle_to_cuda() -> str:
    """Why torch cannot use a GPU that this machine has, with the fix. Empty if there is no such."""
    if torch.cuda.is_available():
        return next(iter(_too_old(torch.cuda.device_count()).values()), "")
    return why_torch_finds_no_gpu()


def _too_old(gpus: int) -> dict[int, str]:
    # torch raises here if CUDA cannot start, and its first operation will say why.
    with suppress(RuntimeError, AssertionError):
        return {index: why for index in range(gpus) if (why := why_too_old(index))}
    return {}


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def all_devices(setting: str) -> list[str]:
    """Those that workers may share: every GPU, unless the setting names one."""
    first = choose_device(setting)
    if first.type == "cuda" and ":" not in setting:
        too_old = _too_old(gpus := torch.cuda.device_count())
        return [f"cuda:{index}" for index in range(gpus) if index not in too_old]
    return [str(first)]


def keep_to(device: str) -> None:
    """For a worker. Pinned memory would otherwise take room on the first GPU too."""
    if device.startswith("cuda"):
        torch.cuda.set_device(device)


def gpu_memory(device: str) -> tuple[int, int] | None:
    """The most bytes that this process has held since `release_memory`, and those free now."""
    if not device.startswith("cuda"):
        return None
    free, _ = torch.cuda.mem_get_info(device)
    return torch.cuda.max_memory_reserved(device) + CUDA_CONTEXT_BYTES, free


def release_memory(device: str) -> None:
    gc.collect()
    if device.startswith("cuda"):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def describe_machine(device: torch.device) -> Machine:
    return Machine(
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        threads=torch.get_num_threads(),
        versions={"cryobench": __version__} | {n: version(n) for n in ("torch", "timm", "numpy")},
    )


def is_out_of_memory(error: RuntimeError) -> bool:
    """Only CUDA has a class of error for it."""
    said = "out of memory" in str(error) or "can't allocate memory" in str(error)
    return said or isinstance(error, torch.OutOfMemoryError)


@contextmanager
def explaining_memory(device: torch.device, advice: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise CryobenchError(f"{device} ran out of memory. {advice}") from error


class Arithmetic:
    """Where a model computes and how exactly: a device with a precision."""

    def __init__(self, device: torch.device, precision: Precision = "fp32") -> None:
        self.device, self.precision = device, precision
        self._is_rounded = device.type == "cuda" and precision != "fp32"
        if self._is_rounded and torch.cuda.get_device_capability(device) < (8, 0):
            raise SettingsError(
                f"{torch.cuda.get_device_name(device)} has no {precision}. Set train.precision, "
                "or predict's --precision, to fp32"
            )

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Sets torch's switches, which are the whole process's, and puts them back."""
        with ExitStack() as stack:
            stack.enter_context(_rounding(self._is_rounded))
            stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
            # Windows are all of one size, so the search for the best kernels is done once.
            cudnn.benchmark = True
            if self.device.type == "mps":
                stack.enter_context(register_module_forward_pre_hook(_contiguous_for_batch_norm))
            yield

    def autocast(self) -> AbstractContextManager[Any]:
        is_half = self.precision == "bf16"
        return torch.autocast(self.device.type, torch.bfloat16) if is_half else nullcontext()

    def put(self, values: np.ndarray | Tensor) -> Tensor:
        """A copy from ordinary memory would wait for all that a GPU has queued."""
        tensor = torch.as_tensor(values)
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    @property
    def leaves_cores_free(self) -> bool:
        return self.device.type != "cpu"


@contextmanager
def _rounding(to_tf32: bool) -> Iterator[None]:
    """Whether CUDA rounds fp32 to TF32, whatever a notebook or a plug-in has set. A CPU never does.

    torch has older and newer switches for this. Reading an older one raises if they disagree, and
    the compiler reads both. So only the newer are read here, and both are set.
    """
    backends: Any = torch.backends
    on_cuda = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    switches = *on_cuda, backends.mkldnn.matmul, backends.mkldnn.conv

    def set_all(values: Sequence[str]) -> None:
        products, convolutions, _, cpu_products, _ = values
        lower = "medium" if cpu_products == "bf16" else "high"
        torch.set_float32_matmul_precision(lower if products == "tf32" else "highest")
        cudnn.allow_tf32 = convolutions == "tf32"
        for switch, value in zip(switches, values, strict=True):
            switch.fp32_precision = value

    before = [switch.fp32_precision for switch in switches]
    set_all(["tf32" if to_tf32 else "ieee"] * len(on_cuda) + ["ieee"] * 2)
    try:
        yield
    finally:
        set_all(before)


def _contiguous_for_batch_norm(module: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
    """On MPS its gradients are wrong in any other layout, in some versions (pytorch #175189)."""
    is_batch_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
    return tuple(given.contiguous() for given in inputs) if is_batch_norm else None


def prefetched(items: Iterator[T], arithmetic: Arithmetic) -> Iterator[T]:
    """Makes the next item in a thread while the device works on this one."""
    if not arithmetic.leaves_cores_free:
        yield from items
        return
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(lambda: next(items, None))
        while (item := coming.result()) is not None:
            coming = pool.submit(lambda: next(items, None))
            yield item
