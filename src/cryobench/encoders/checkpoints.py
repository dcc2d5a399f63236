"""Read a published checkpoint without running its code, and load it with nothing left over."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from cryobench.errors import WeightsError

MOST_KEYS_SHOWN = 3


def read_checkpoint(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            head = file.read(9)
    except OSError as error:
        raise WeightsError(f"cannot read {path}: {error.strerror}") from error
    try:
        # A safetensors file is an 8-byte length and then JSON.
        if head[8:] == b"{":
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    # Damaged files raise whatever the parser happens to trip over.
    except Exception as error:
        raise WeightsError(
            f"{path} is not a whole checkpoint ({type(error).__name__}). Download it again"
        ) from error


def load_strictly(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    expected = model.state_dict()
    shared = [key for key in expected if key in state]
    faults = {
        "missing": [key for key in expected if key not in state],
        "unknown": [key for key in state if key not in expected],
        "of the wrong shape": [
            f"{key} is {list(state[key].shape)}, not {list(expected[key].shape)}"
            for key in shared
            if state[key].shape != expected[key].shape
        ],
        "not finite": [key for key in shared if not state[key].isfinite().all()],
    }
    if any(faults.values()):
        raise WeightsError("; ".join(_summaries(faults)))
    model.load_state_dict(state)


def _summaries(faults: Mapping[str, list[str]]) -> Iterable[str]:
    for fault, keys in faults.items():
        if keys:
            more = ", ..." if len(keys) > MOST_KEYS_SHOWN else ""
            yield f"tensors {fault}: {len(keys)} ({', '.join(keys[:MOST_KEYS_SHOWN])}{more})"
