"""Tensors in the store: always safetensors, never a pickle."""

import hashlib
from collections.abc import Mapping

import safetensors.torch
from torch import Tensor

from cryobench.errors import CryobenchError
from cryobench.hashing import file_sha256
from cryobench.store.base import Store


def serialise(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    # Copies, because safetensors refuses tensors that share memory.
    plain = {name: t.detach().to("cpu", copy=True).contiguous() for name, t in tensors.items()}
    return safetensors.torch.save(plain, metadata)


def write_tensors(store: Store, folder: str, tensors: Mapping[str, Tensor]) -> tuple[str, int]:
    """Return the file's name and size. It is named by its hash, so rival writers cannot clash."""
    content = serialise(tensors)
    name = f"{folder}/{hashlib.sha256(content).hexdigest()}.safetensors"
    store.write_bytes(name, content)
    return name, len(content)


def read_tensors(store: Store, name: str) -> dict[str, Tensor]:
    """Read what `write_tensors` wrote, and refuse it if a byte has changed."""
    path = store.local_path(name)
    if not path.exists() or file_sha256(path) != path.stem:
        raise CryobenchError(
            f"{store.address(name)} is absent or damaged. Delete it, and the next run makes it anew"
        )
    return safetensors.torch.load_file(path)
