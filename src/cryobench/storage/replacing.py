"""Replace several files of a folder together: all of them, or none."""

import errno
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from cryobench.storage.folder import ABANDONED_AFTER_SECONDS

MADE, REPLACED, ADDED, LOCK = "made", "replaced", "added", "lock"


@contextmanager
def replacing(folder: Path, first: str = "") -> Iterator[tuple[Path, Path]]:
    """A folder for scratch, and one whose files move to `folder` if the block ends well.

    What they replace is put aside until the last has moved, and comes back after any failure.
    The file called `first` leads, and hidden ones, which describe the rest, come last.
    """
    folder.mkdir(parents=True, exist_ok=True)
    recover(folder)
    scratch = Path(tempfile.mkdtemp(".partial", ".", folder))
    try:
        with locked(scratch, wait=True):
            (made := scratch / MADE).mkdir()
            yield scratch, made
            (scratch / REPLACED).mkdir()
            names = files_in(made)
            for name in sorted(names, key=lambda n: (n != Path(first), str(n).startswith("."))):
                if (folder / name).is_file():
                    _move(folder / name, scratch / REPLACED / name)
                else:
                    (scratch / ADDED / name).parent.mkdir(parents=True, exist_ok=True)
                    (scratch / ADDED / name).touch()
                _move(made / name, folder / name)
            # The one step at which the new files become the folder's.
            (scratch / REPLACED).rename(scratch / "discarded")
    finally:
        _clear_away(scratch)


def recover(folder: Path) -> None:
    """Undo and remove what killed processes have left in a folder. A live one holds its lock."""
    for scratch in folder.glob(".????????.partial"):
        with suppress(OSError):
            # Without that folder, its owner may be about to take the lock.
            is_old = time.time() - scratch.stat().st_mtime > ABANDONED_AFTER_SECONDS
            if (scratch / MADE).is_dir() or (is_old and scratch.is_dir()):
                with locked(scratch, wait=False) as is_held:
                    if is_held or is_old:
                        _clear_away(scratch)


@contextmanager
def locked(folder: Path, wait: bool) -> Iterator[bool]:
    """False on a file system that has no locks, as some NFS servers do."""
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / LOCK, timeout=-1 if wait else 0))
            is_held = True
        except OSError as error:
            if error.errno != errno.ENOLCK:
                raise
            is_held = False
        yield is_held


def _clear_away(scratch: Path) -> None:
    for name in files_in(scratch / ADDED) if (scratch / REPLACED).is_dir() else ():
        if not (scratch / MADE / name).exists():
            (scratch.parent / name).unlink(missing_ok=True)
    for name in files_in(scratch / REPLACED):
        _move(scratch / REPLACED / name, scratch.parent / name)
    shutil.rmtree(scratch, ignore_errors=True)


def files_in(folder: Path) -> list[Path]:
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)
