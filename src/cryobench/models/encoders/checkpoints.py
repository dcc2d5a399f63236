"""Read a published checkpoint without running its code, and load it with nothing left over."""

import argparse
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cryobench.core.errors import WeightsError, reason_for
from cryobench.models.encoders.declaration import (
    Encoder,
    EncoderConfig,
    VariantAbsentError,
    is_users,
)

MOST_KEYS_SHOWN = 3
DRAWS = {"uniform_", "normal_", "erfinv_", "kaiming_uniform_", "kaiming_normal_"}


class _YacsNode:
    """Stands in for yacs's config class. torch fills only plain dicts, so it becomes one."""

    def __new__(cls) -> Any:
        return OrderedDict()


class _DefaultDict:
    """Stands in for a defaultdict, likewise."""

    def __new__(cls, _default: object = None) -> Any:
        return OrderedDict()


_NUMPY_BUILDERS = {
    "multiarray.scalar": np.float64(0).__reduce__()[0],
    "multiarray._reconstruct": np.zeros(0).__reduce__()[0],
}
# Not the dtype of objects, with which an array's bytes could be taken for pointers.
_PLAIN_DTYPES = {type(np.dtype(code)) for code in "?bBhHiIlLqQefdSU"}

# Training scripts save their arguments, paths, logs and NumPy values beside the weights.
ALLOWED: list[Any] = [
    argparse.Namespace,
    (_YacsNode, "yacs.config.CfgNode"),
    (_DefaultDict, "collections.defaultdict"),
    *(dict, list, int, float),
    *(
        (pure, f"{module}.{name}")
        for module in ("pathlib", "pathlib._local")
        for system, pure in (("Posix", PurePosixPath), ("Windows", PureWindowsPath))
        for name in (f"{system}Path", f"Pure{system}Path")
    ),
    *(
        (builder, f"numpy.{core}.{name}")
        for name, builder in _NUMPY_BUILDERS.items()
        for core in ("core", "_core")
    ),
    np.ndarray,
    np.dtype,
    *_PLAIN_DTYPES,
]


def read_checkpoint(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            head = file.read(256)
    except OSError as error:
        raise WeightsError(f"cannot read {path}: {error.strerror}") from error
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)", head, re.IGNORECASE):
        raise WeightsError(
            f"{path} is a web page, not a checkpoint: the server sent a sign-in or error page"
        )
    if head.startswith(b"version https://git-lfs"):
        raise WeightsError(f"{path} is a Git LFS pointer, not a checkpoint. Run `git lfs pull`")
    try:
        # A safetensors file is an 8-byte length and then JSON.
        if head[8:9] == b"{":
            return safetensors.torch.load_file(path)
        if archived := head.startswith(b"PK"):
            _check_archive(path)
        with torch.serialization.safe_globals(ALLOWED):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=archived)
    # Damaged files raise whatever the parser happens to trip over.
    except Exception as error:
        refused = re.search(r"(?:GLOBAL |but got <class ')([\w.]+)", str(error))
        if refused and isinstance(error, pickle.UnpicklingError):
            raise WeightsError(
                f"{path} holds a pickled {refused[1]}, which could run code and is not loaded. "
                "If you trust the file, save just its tensors as safetensors, and pass that"
            ) from error
        raise WeightsError(
            f"{path} is truncated or not a checkpoint ({type(error).__name__}). Download it again"
        ) from error


def _check_archive(path: Path) -> None:
    """torch does not check its own CRCs, so damage in the middle would load as wrong weights."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            # torch can be told to write none.
            if member.CRC:
                with archive.open(member) as content:
                    while content.read(2**24):
                        pass


def load_variants(forms: Sequence[Encoder], path: Path) -> Iterator[tuple[Encoder, nn.Module]]:
    """Each of these variants that the file holds, with its weights. It must hold at least one."""
    checkpoint, absences = read_checkpoint(path), []
    for form in forms:
        config = form.trial_config()
        try:
            state = _converted(form, checkpoint, config)
            model = form.build(config)
            load_strictly(model, state)
        except VariantAbsentError as absence:
            absences.append(str(absence))
            continue
        except WeightsError as error:
            raise WeightsError(f"{path} is not a checkpoint of {form.title}: {error}") from error
        yield form, model
    if len(absences) == len(forms):
        title = forms[0].title if len(forms) == 1 else forms[0].name
        raise WeightsError(f"{path} is not a checkpoint of {title}: {absences[0]}")


def _converted(form: Encoder, checkpoint: Any, config: EncoderConfig) -> Mapping[str, Tensor]:
    try:
        return form.convert(checkpoint, config) if form.convert else checkpoint
    # What a converter meets in a file of another layout.
    except (LookupError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise WeightsError(f"it has another layout ({reason_for(error)})") from error


def to_be_loaded(encoder: Encoder) -> AbstractContextManager[Any]:
    """Within the block, parameters start as zeros: drawing them is most of a build's time."""
    # A user's network may draw values that are not stored, and they would come out differently.
    return nullcontext() if is_users(encoder) else _NoDraws()


class _NoDraws(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if isinstance(target, nn.Parameter) and getattr(func, "__name__", "") in DRAWS:
            target.detach().zero_()
            return target
        return func(*args, **kwargs)


def load_strictly(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    if not isinstance(state, Mapping) or not all(isinstance(t, Tensor) for t in state.values()):
        raise WeightsError("it is not a plain state dict, and the encoder's `convert` makes none")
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
