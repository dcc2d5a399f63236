"""Choose the device, and set its arithmetic. One that was asked for and is absent is an error."""

import gc
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from functools import cache
from importlib.metadata import version
from itertools import repeat, takewhile
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.backends import cudnn
from torch.nn.modules.module import register_module_forward_pre_hook

from cryobench.config.cluster import NEEDS_GPU
from cryobench.config.training import Precision, WantedPrecision
from cryobench.core import __version__
from cryobench.core.errors import CryobenchError, SettingsError
from cryobench.core.memory import free_host_bytes, reusing_memory
from cryobench.core.parallel import ahead, cores
from cryobench.core.progress import log
from cryobench.inference.records import Machine
from cryobench.models.products import quick_products

# The oldest Linux driver that runs each major version of CUDA.
OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
DRIVER_DEVICE = Path("/dev/nvidiactl")
OLDER_BUILD = (
    "install PyTorch's cu126 build of torch, or build the image with TORCH_INDEX set to its index"
)
# What each process takes of a GPU besides its tensors, roughly. torch does not count it.
CUDA_CONTEXT_BYTES = 600 * 10**6

A = TypeVar("A")
T = TypeVar("T")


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


def all_devices(setting: str) -> list[str]:
    """Those that workers may share: every GPU, unless the setting names one."""
    first = choose_device(setting)
    if first.type == "cuda" and ":" not in setting:
        too_old = _too_old(gpus := torch.cuda.device_count())
        return [f"cuda:{index}" for index in range(gpus) if index not in too_old]
    return [str(first)]


def obstacle_to_cuda() -> str:
    """Why torch cannot use a GPU that this machine has, with the fix. Empty if there is no such."""
    if torch.cuda.is_available():
        return next(iter(_too_old(torch.cuda.device_count()).values()), "")
    return _why_torch_finds_no_gpu()


class Gpu(NamedTuple):
    """As the driver reports it, whatever torch makes of it."""

    name: str
    driver: str


def installed_gpus() -> list[Gpu]:
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return [Gpu(*found) for found in re.findall(r"^(.+), (\d[\d.]*)$", listing.stdout, re.M)]


def _why_torch_finds_no_gpu() -> str:
    """With the fix. Empty if there is no NVIDIA GPU, or if it is hidden on purpose."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return ""
    gpus, cuda = installed_gpus(), torch.version.cuda
    if not gpus and not DRIVER_DEVICE.exists():
        return ""
    gpu = gpus[0].name if gpus else "NVIDIA GPU"
    if cuda is None:
        return f"this torch is built without CUDA, and cannot use the {gpu}. Install a CUDA build"
    needed = OLDEST_DRIVER.get(int(cuda.partition(".")[0]), 0)
    if gpus and int(gpus[0].driver.partition(".")[0]) < needed:
        return (
            f"the {gpu} has driver {gpus[0].driver}, and this torch is built for CUDA {cuda}, "
            f"which needs {needed} or later. Update the driver, or {OLDER_BUILD}"
        )
    return (
        f"torch cannot reach the {gpu}. Check that the folder of the driver's libcuda.so.1 is in "
        f"LD_LIBRARY_PATH (on GKE, /usr/local/nvidia/lib64), that the driver is {needed} or later, "
        "and CUDA_VISIBLE_DEVICES"
    )


def _why_too_old(index: int) -> str:
    """Torch finds such a GPU, and then fails at its first operation. Empty if it is new enough."""
    built = [int(sm) for sm in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    major, minor = torch.cuda.get_device_capability(index)
    if 10 * major + minor >= min(built, default=0):
        return ""
    return (
        f"the {torch.cuda.get_device_name(index)} has compute capability {major}.{minor}, and this "
        f"torch needs {min(built) / 10} or more. Use a newer GPU, or {OLDER_BUILD}"
    )


def lack_of_compiler(device_type: str) -> str:
    """Empty if there is one: for C++ on a CPU, and for C on a GPU."""
    variable, usual = ("CC", "gcc") if device_type == "cuda" else ("CXX", "g++")
    if any(map(shutil.which, (os.environ.get(variable, usual), "clang"))):
        return ""
    return (
        f"speed.compile needs a compiler, and there is no {usual}. Install it, build the image "
        "with COMPILER=1, or turn the setting off"
    )


def _too_old(gpus: int) -> dict[int, str]:
    # torch raises here if CUDA cannot start, and its first operation will say why.
    with suppress(RuntimeError, AssertionError):
        return {index: why for index in range(gpus) if (why := _why_too_old(index))}
    return {}


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def keep_to(device: str) -> None:
    """For a worker or a thread. Pinned memory would otherwise take room on the first GPU too."""
    if device.startswith("cuda:"):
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


def has_fast_bf16(device: torch.device) -> bool:
    """Other devices lack it, or imitate it more slowly than they compute in fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    is_native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return is_native and torch.ops.mkldnn._is_mkldnn_bf16_supported()


class Arithmetic:
    """Where a model computes and how exactly: a device with a precision."""

    def __init__(self, device: torch.device, precision: WantedPrecision = "fp32") -> None:
        if precision == "auto":
            precision = "bf16" if has_fast_bf16(device) else "fp32"
        self.device = device
        self.precision: Precision = precision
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
            stack.enter_context(_rounding(products_to_tf32=self._is_rounded))
            stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
            # Windows are all of one size, so the search for the best kernels is done once.
            cudnn.benchmark = True
            if self.device.type == "cpu":
                stack.enter_context(reusing_memory())
                stack.enter_context(quick_products())
            if self.device.type == "mps":
                stack.enter_context(register_module_forward_pre_hook(_contiguous_for_batch_norm))
            yield

    def autocast(self) -> AbstractContextManager[Any]:
        is_half = self.precision == "bf16"
        return torch.autocast(self.device.type, torch.bfloat16) if is_half else nullcontext()

    def pinned(self, values: np.ndarray | Tensor) -> Tensor:
        """A copy from ordinary memory would wait for all that a GPU has queued."""
        tensor = torch.as_tensor(values)
        return tensor.pin_memory() if self.device.type == "cuda" else tensor

    def put(self, values: np.ndarray | Tensor) -> Tensor:
        return self.pinned(values).to(self.device, non_blocking=self.device.type == "cuda")

    def free_bytes(self) -> int:
        return (gpu_memory(str(self.device)) or (0, free_host_bytes()))[1]

    @property
    def leaves_cores_free(self) -> bool:
        return self.device.type != "cpu"


@contextmanager
def _rounding(products_to_tf32: bool) -> Iterator[None]:
    """How fp32 is rounded, whatever a notebook or a plug-in has set. CUDA's convolutions always
    take TF32, which is torch's default and so the paper's. A CPU never does.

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
    set_all(["tf32" if products_to_tf32 else "ieee", "tf32", "tf32", "ieee", "ieee"])
    try:
        yield
    finally:
        set_all(before)


def _contiguous_for_batch_norm(module: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
    """On MPS its gradients are wrong in any other layout, in some versions (pytorch #175189)."""
    is_batch_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
    return tuple(given.contiguous() for given in inputs) if is_batch_norm else None


def prefetched(
    make: Callable[[A], T], arguments: Iterable[A], arithmetic: Arithmetic, at_once: int = 1
) -> Generator[T, None, None]:
    """`map`, with the next items made in threads while the device works on this one."""
    if not arithmetic.leaves_cores_free:
        yield from map(make, arguments)
        return

    def start() -> None:
        keep_to(str(arithmetic.device))
        # Whole items share out the cores better than the operations within one do.
        torch.set_num_threads(max(threads // at_once, 1))

    threads = torch.get_num_threads()
    try:
        yield from ahead(make, arguments, at_once, start)
    finally:
        torch.set_num_threads(threads)


def read_ahead(items: Iterator[T], arithmetic: Arithmetic) -> Generator[T, None, None]:
    """The same for items that must be made in their order. None of them is None."""
    with closing(prefetched(lambda _: next(items, None), repeat(0), arithmetic)) as made:
        yield from cast(Iterator[T], takewhile(lambda item: item is not None, made))
