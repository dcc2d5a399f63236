"""Tensors in the store: always safetensors, never a pickle."""

import hashlib
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path, PurePosixPath
from typing import Any

import safetensors.torch
import torch
import xxhash
from safetensors import SafetensorError
from torch import Tensor

from cryobench.core.errors import CryobenchError
from cryobench.storage.store import Store


def save_tensors(
    store: Store, name: str, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> int:
    """Return the file's size."""
    plain, storages = {}, set()
    for key, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        # safetensors refuses tensors that share memory, as tied weights do.
        plain[key] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    with store.writing(name) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode
        try:
            safetensors.torch.save_file(plain, scratch, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        # The library makes the file private, but a store may be shared.
        scratch.chmod(mode)
        return scratch.stat().st_size


def tensors_sha256(tensors: Mapping[str, Tensor]) -> str:
    """Of names, shapes and values, whatever a library's way of laying them out in a file."""
    return _digested(tensors, hashlib.sha256())


def quick_checksum(tensors: Mapping[str, Tensor], text: str) -> str:
    """Of the same and a text. It is only against accidents, and many times as quick."""
    return _digested(tensors, xxhash.xxh3_64(text.encode()))


def _digested(tensors: Mapping[str, Tensor], digest: Any) -> str:
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_tensors(store: Store, folder: str, tensors: Mapping[str, Tensor]) -> tuple[str, int]:
    """Return the file's name and size. It is named by its hash, so rival writers cannot clash."""
    name = f"{folder}/{tensors_sha256(tensors)}.safetensors"
    return name, save_tensors(store, name, tensors)


def sound_tensors(path: Path, sha256: str) -> dict[str, Tensor] | None:
    """None if the file is absent, or a value has changed."""
    try:
        tensors = safetensors.torch.load_file(path)
    except (SafetensorError, FileNotFoundError):
        return None
    return tensors if tensors_sha256(tensors) == sha256 else None


def read_tensors(store: Store, name: str, keep_copy: bool = False) -> dict[str, Tensor]:
    """Read what `write_tensors` wrote."""
    with nullcontext(store.local_path(name)) if keep_copy else store.reading(name) as path:
        tensors = sound_tensors(path, PurePosixPath(name).stem)
    if tensors is None and keep_copy and store.drop_copy(name):
        tensors = sound_tensors(store.local_path(name), PurePosixPath(name).stem)
    if tensors is None:
        raise CryobenchError(
            f"{store.address(name)} is absent or damaged. Delete it, and the next run makes it anew"
        )
    return tensors
