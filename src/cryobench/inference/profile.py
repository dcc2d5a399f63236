"""What a model costs to run on one window: operations, time and memory."""

import statistics
import time
import weakref
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cryobench.inference.devices import Arithmetic
from cryobench.inference.records import Profile
from cryobench.models.encoders.declaration import Encoder
from cryobench.models.segmenter import Segmenter, model_size
from cryobench.models.spec import ModelSpec

MOST_TIMED_PASSES = 10
SECONDS_OF_TIMING = 0.5


class _PeakMemory(TorchDispatchMode):
    """Follows the tensors that operations return. No allocator reports this on a CPU."""

    def __init__(self, resident: Sequence[Tensor]) -> None:
        super().__init__()
        self._alive: dict[int, int] = {}
        self.peak = 0
        self._note(resident)

    def _note(self, tensors: Sequence[Any]) -> None:
        for storage in (t.untyped_storage() for t in tensors if isinstance(t, Tensor)):
            if id(storage) not in self._alive:
                self._alive[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._alive.pop, id(storage))
        self.peak = max(self.peak, sum(self._alive.values()))

    def __torch_dispatch__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        self._note(tree_leaves(result))
        return result


@torch.no_grad()
def peak_bytes(model: nn.Module, window: Tensor) -> int:
    # torch's fused transformer layer hides its tensors, and fails here under a CPU's autocast.
    was_fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with _PeakMemory([window, *chain(model.parameters(), model.buffers())]) as memory:
            model(window)
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)
    return memory.peak


@torch.no_grad()
def profile_model(
    model: Segmenter, encoder: Encoder, spec: ModelSpec, arithmetic: Arithmetic
) -> Profile:
    window = torch.zeros(1, len(spec.encoder.channels), *spec.window, device=arithmetic.device)
    seconds: list[float] = []
    with model.inference(), arithmetic.autocast():
        # Also the warm-up.
        peak = peak_bytes(model, window)
        while len(seconds) < MOST_TIMED_PASSES and sum(seconds) < SECONDS_OF_TIMING:
            started = time.perf_counter()
            # Reading a value waits for the device.
            model(window).flatten()[0].item()
            seconds.append(time.perf_counter() - started)
    size = model_size(encoder, spec)
    return Profile(
        multiply_adds=size and (size.encoder_flop + size.head_flop) // 2,
        seconds=statistics.median(seconds),
        peak_bytes=peak,
    )
