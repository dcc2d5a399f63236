"""A store in a folder, on a local or shared disk."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cryobench.errors import StoreError
from cryobench.store.base import Store


class FolderStore(Store):
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()

    def address(self, name: str = "") -> str:
        return str(self.folder / name)

    def size(self, name: str) -> int | None:
        with self._explained("read", name), suppress(FileNotFoundError):
            return (self.folder / name).stat().st_size
        return None

    def read_bytes(self, name: str) -> bytes | None:
        with self._explained("read", name), suppress(FileNotFoundError):
            return (self.folder / name).read_bytes()
        return None

    def local_path(self, name: str) -> Path:
        return self.folder / name

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        target = self.folder / name
        # Beside the target, because a rename is atomic only within one file system.
        scratch = target.with_name(f".{target.name}.{uuid.uuid4().hex[:12]}.partial")
        with self._explained("write", name):
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                yield scratch
                with scratch.open("r+b") as file:
                    os.fsync(file.fileno())
                scratch.replace(target)
            finally:
                scratch.unlink(missing_ok=True)

    def delete(self, name: str) -> None:
        with self._explained("delete", name):
            (self.folder / name).unlink(missing_ok=True)

    @contextmanager
    def _explained(self, action: str, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = error.strerror or error
            raise StoreError(f"cannot {action} {self.address(name)}: {cause}") from error
