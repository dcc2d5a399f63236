"""Matrix products by the quicker of the two libraries that torch has on a CPU.

torch gives convolutions to oneDNN, and products to MKL. MKL uses AVX-512 only on Intel's
processors, and on AMD's it then runs at less than half of oneDNN's speed. The choice goes by the
kind of processor and not by a timing, so that a training rounds the same way whenever it resumes.
"""

import math
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# Below these, oneDNN's preparation costs more than it saves.
FEWEST_MULTIPLICATIONS, SHORTEST_SIDE = 2**23, 16

# The overrides are the whole process's, so the blocks that are open share one library of them.
_lock, _open_blocks = threading.RLock(), list[torch.library.Library]()


@cache
def has_slow_blas() -> bool:
    about = Path("/proc/cpuinfo")
    is_amd = about.exists() and "AuthenticAMD" in about.read_text()
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return is_amd and has_both and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is None and left.mT.is_contiguous() and right.is_contiguous():
        # A weight's gradient has this form, and the usual way would first transpose `left`.
        like = left.new_empty(len(left), right.shape[1])
        given = left.mT.to_mkldnn(), right.to_mkldnn()
        return torch.ops.aten.mkldnn_linear_backward_weights(*given, like, False)[0]
    # oneDNN refuses some strides, such as those of rows that overlap.
    right = right if right.mT.is_contiguous() else right.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, right.mT, bias, "none", [], "")


def _addmm(addend: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if addend.shape == right.shape[1:]:
        return _product(left, right, addend.contiguous())
    return _product(left, right).add_(addend)


def _bmm(lefts: Tensor, rights: Tensor) -> Tensor:
    result = lefts.new_empty(*lefts.shape[:2], rights.shape[2])
    for own, left, right in zip(result, lefts, rights, strict=True):
        own.copy_(_product(left, right))
    return result


def _baddbmm_(totals: Tensor, lefts: Tensor, rights: Tensor) -> Tensor:
    for total, left, right in zip(totals, lefts, rights, strict=True):
        total += _product(left, right)
    return totals


KERNELS: dict[str, Callable[..., Tensor]] = {
    "mm": _product,
    "addmm": _addmm,
    "bmm": _bmm,
    "baddbmm_": _baddbmm_,
}


def _either(
    ours: Callable[..., Tensor], stock: Any, keys: Any, *given: Tensor, **factors: float
) -> Tensor:
    *_, left, right = given
    pays = (
        not factors
        and all(own.dtype == torch.float32 for own in given)
        and left.ndim == right.ndim > 1
        and left.shape[-1] == right.shape[-2]
        and min(sides := (*left.shape[-2:], right.shape[-1])) >= SHORTEST_SIDE
        and math.prod(sides) >= FEWEST_MULTIPLICATIONS
    )
    return ours(*given) if pays else stock.call_boxed(keys, *given, **factors)


def _overrides() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for name, ours in KERNELS.items() if has_slow_blas() else ():
            stock = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, partial(_either, ours, stock), "CPU", with_keyset=True)
    return library


@contextmanager
def quick_products() -> Iterator[None]:
    """Within the block, in any model and in its gradients. The values differ only by rounding."""
    with _lock:
        _open_blocks.append(_open_blocks[0] if _open_blocks else _overrides())
    try:
        yield
    finally:
        with _lock:
            library = _open_blocks.pop()
            if not _open_blocks:
                library._destroy()
