"""A store in a folder, on a local or shared disk, and this machine's cache."""

import glob
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from cryobench.core.errors import StoreError
from cryobench.storage.store import Store

# No live writer leaves its scratch file untouched for this long.
ABANDONED_AFTER_SECONDS = 3600


def _remove_abandoned(target: Path) -> None:
    """What killed writers of this file left behind."""
    for scratch in target.parent.glob(f".{glob.escape(target.name)}.*.partial"):
        with suppress(OSError):
            if time.time() - scratch.stat().st_mtime > ABANDONED_AFTER_SECONDS:
                scratch.unlink()


def free_bytes(folder: Path) -> int:
    """On the disk where this folder is, or would be."""
    return shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free


class FolderStore(Store):
    """A store on a disk. A file is written under a scratch name, and then renamed."""

    def __init__(self, folder: Path, if_damaged: str = Store.if_damaged) -> None:
        self.folder, self.if_damaged = folder.resolve(), if_damaged

    def address(self, name: str = "") -> str:
        return str(self.folder / name)

    def relative(self, folder: Path) -> str:
        return os.path.relpath(folder, self.folder)

    def sizes(self, folder: str) -> dict[str, int]:
        found = {}
        for path in (self.folder / folder).rglob("*"):
            # Another run may rename its scratch file at any moment.
            with suppress(FileNotFoundError):
                if path.is_file():
                    found[path.relative_to(self.folder).as_posix()] = path.stat().st_size
        return found

    def size(self, name: str) -> int | None:
        with self.explained("read", name), suppress(FileNotFoundError):
            return (self.folder / name).stat().st_size
        return None

    def revision(self, name: str) -> str | None:
        with self.explained("read", name), suppress(FileNotFoundError):
            return str((self.folder / name).stat().st_mtime_ns)
        return None

    def read_bytes(self, name: str) -> bytes | None:
        with self.explained("read", name), suppress(FileNotFoundError):
            return (self.folder / name).read_bytes()
        return None

    def local_path(self, name: str) -> Path:
        return self.folder / name

    def reading(self, name: str) -> nullcontext[Path]:
        return nullcontext(self.folder / name)

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        target = self.folder / name
        # Beside the target, because a rename is atomic only within one file system.
        scratch = target.with_name(f".{target.name}.{uuid.uuid4().hex[:12]}.partial")
        with self.explained("write", name):
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                yield scratch
                with scratch.open("r+b") as file:
                    os.fsync(file.fileno())
                scratch.replace(target)
                _remove_abandoned(target)
            finally:
                scratch.unlink(missing_ok=True)

    def delete(self, name: str) -> None:
        with self.explained("delete", name):
            (self.folder / name).unlink(missing_ok=True)

    def prune(self, folder: str) -> None:
        with suppress(OSError):
            (self.folder / folder).rmdir()

    @contextmanager
    def explained(self, action: str, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = error.strerror or error
            raise StoreError(f"cannot {action} {self.address(name)}: {cause}") from error


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cryobench"
    return Path(os.environ.get("CRYOBENCH_CACHE") or default)


def features_folder() -> Path:
    return cache_folder() / "features"
