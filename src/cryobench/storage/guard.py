"""The overwrite guard: a file that the user made or changed is hers.

Each set of outputs has a record of what was written. A file that differs from it stops the command,
or with --force is moved to kept/. The files of a set are replaced together: all of them, or none.
"""

import errno
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path, PurePosixPath

from filelock import FileLock

from cryobench.core.errors import DataError
from cryobench.core.progress import log
from cryobench.core.text import few
from cryobench.storage.folder import ABANDONED_AFTER_SECONDS, FolderStore
from cryobench.storage.migrations import NOT_NOTED, Fields
from cryobench.storage.store import Record, Store

# In a folder of outputs.
RECORDS, KEPT = ".cryobench", "kept"
# In a scratch folder.
MADE, REPLACED, ADDED, LOCK = "made", "replaced", "added", "lock"
# A GIS writes these when it only looks at a raster, so they stop nothing. The first may hold more.
NOTES = ".aux.xml"
SIDECARS = NOTES, ".ovr"


class Written(Record):
    """The checksums of a set of outputs, by name. `source` is a key of what they are made from."""

    source: str = ""
    checksums: dict[str, str] = {}  # noqa: RUF012 (pydantic copies it)


class OverwriteGuard:
    """Writes one set of outputs in a folder, such as a map with its polygons, or a model.

    `name` tells the set from the folder's others. An earlier one from another `source` is not
    replaced either, and messages say that it is `of_another`. For a set that has no record,
    `unrecorded` gives the fields of one if an earlier version wrote it: see migrations.py.
    """

    def __init__(
        self,
        folder: Path,
        name: str,
        force: bool = False,
        *,
        source: str = "",
        of_another: str = "",
        unrecorded: Callable[[], Fields | None] = lambda: None,
    ) -> None:
        # Or a killed command's half-moved files would pass for hers.
        recover(folder)
        self.folder, self._files = folder, FolderStore(folder)
        self._record, self._force, self._unrecorded = f"{RECORDS}/{name}.json", force, unrecorded
        self._source, self._of_another = source, of_another
        # By name: why a file is hers although it is unchanged.
        self.claims: dict[str, str] = {}
        # Files that need no keeping, since the new ones hold the same.
        self.reproduced: set[str] = set()

    @property
    def written(self) -> Written:
        found = self._files.read_unless_damaged(self._record, Written)
        return found or Written.model_validate(self._unrecorded() or {"source": self._source})

    def is_intact(self, name: str) -> bool:
        """Whether this file is there, and as it was written."""
        noted = self.written.checksums.get(name)
        return bool(noted) and noted == checksum(self._files, name) and not self._is_open(name)

    def check(self, names: Iterable[str]) -> list[str]:
        """Raises if one of these is hers, unless forced. Returns those that are to be kept."""
        return self._check({name: checksum(self._files, name) for name in names}, self.written)

    @contextmanager
    def replacing(self, first: str = "") -> Iterator[tuple[Path, Path]]:
        """A folder for scratch, and one whose files replace the earlier set if the block ends well.

        The file called `first` leads. What the new set lacks would pass for a part of it, and so
        goes to kept/, unless she has edited it.
        """
        files = self._files
        with ExitStack() as until_moved:
            with replacing(self.folder, first) as (scratch, made):
                yield scratch, made
                staged = FolderStore(made)
                new = {name: checksum(staged, name) or "" for name in _files_in(made)}
                until_moved.enter_context(folder_lock(self.folder))
                # Only now, since another command may have written here meanwhile.
                written = self.written
                names = new | written.checksums
                found = {n: checksum(files, n) for n in {*names, *(n + NOTES for n in names)}}
                kept = self._check({n: found[n] for n in new if found[n] != new[n]}, written)
                rest = {n: own for n, own in written.checksums.items() if found[n] and n not in new}
                unchanged = (n for n, own in rest.items() if own in (found[n], NOT_NOTED))
                stale = [name for name in unchanged if not self._is_open(name)]
                left = {name: own for name, own in rest.items() if name not in stale}
                notes = (name + NOTES for name in (*new, *stale))
                hers = [name for name in notes if found[name] not in (None, new.get(name))]
                keep(files, [*kept, *stale, *hers])
                checksums = {name: own for name, own in new.items() if _is_guarded(name)} | left
                staged.write(self._record, Written(source=self._source, checksums=checksums))
            # A GIS would go on showing the old raster from these.
            sidecars = {name + ending for name in (*new, *stale) for ending in SIDECARS} - {*new}
            for name in (*stale, *sidecars):
                files.delete(name)
        if left:
            log.warning("%s: left from before, since you edited it: %s", self.folder, few([*left]))

    def _is_open(self, name: str) -> bool:
        """A GIS holds edits in SQLite's log, which would play onto whatever file takes the name."""
        return bool(self._files.size(f"{name}-wal"))

    def _check(self, checksums: Mapping[str, str | None], written: Written) -> list[str]:
        kept = []
        for name, found in checksums.items():
            if (self.folder / name).is_dir():
                raise DataError(f"{self.folder / name} is a folder. Move it away")
            if self._is_open(name):
                raise DataError(f"{self.folder / name} is open, with edits. Close it in your GIS")
            if found is None or not _is_guarded(name):
                continue
            noted = written.checksums.get(name)
            if noted is None:
                objection = "exists, and is not from this command"
            elif written.source != self._source:
                objection = f"exists, and is {self._of_another}"
            elif noted not in (found, NOT_NOTED):
                objection = "was edited since it was written"
            else:
                objection = self.claims.get(name, "")
            if objection and not self._force:
                raise DataError(
                    f"{self.folder / name} {objection}. Name another folder, move it away, or "
                    f"give --force, which moves it to {self.folder / KEPT}"
                )
            if objection or (noted == NOT_NOTED and name not in self.reproduced):
                kept.append(name)
        return kept


def _is_guarded(name: str) -> bool:
    return not name.startswith(f"{RECORDS}/") and not name.endswith(SIDECARS)


def checksum(files: Store, name: str) -> str | None:
    """None if it is absent. A CRC, because a table's can be continued as rows are added."""
    with files.reading(name) as path:
        if not path.is_file():
            return None
        crc = 0
        with path.open("rb", buffering=0) as file:
            while block := file.read(2**20):
                crc = zlib.crc32(block, crc)
    return str(crc)


def keep(files: Store, names: Iterable[str], folder: str = "") -> None:
    """Copy some files of a folder into its kept/, each under a name that is free, and say so."""
    places = []
    for name in names:
        own, path = checksum(files, folder + name), PurePosixPath(folder, KEPT, name)
        numbered = (path.with_stem(f"{path.stem}.{n}") if n > 1 else path for n in count(1))
        place = next(str(one) for one in numbered if checksum(files, str(one)) in (None, own))
        with files.reading(folder + name) as original, files.writing(place) as copy:
            shutil.copyfile(original, copy)
        places.append(place.removeprefix(f"{folder}{KEPT}/"))
    if places:
        log.warning(
            "what was there before is kept in %s: %s", files.address(folder + KEPT), few(places)
        )


def write_views(store: Store, folder: str, contents: Mapping[str, bytes]) -> None:
    """For files that must agree with a store, such as a report, and so cannot wait for --force.

    One that she changed goes to kept/ first. Of earlier ones, only the unchanged are removed.
    """
    record = f"{folder}{RECORDS}/written.json"
    noted = (store.read_unless_damaged(record, Written) or Written()).checksums
    new = {name: str(zlib.crc32(content)) for name, content in contents.items()}
    present = store.sizes(folder.rstrip("/"))
    found = {
        n: checksum(store, folder + n) for n in sorted({*new, *noted}) if folder + n in present
    }
    keep(store, [n for n in new if found.get(n) not in (None, new[n], noted.get(n))], folder)
    for name, content in contents.items():
        if found.get(name) != new[name]:
            store.write_bytes(folder + name, content)
    for name in noted.keys() - new.keys():
        if found.get(name) == noted[name]:
            store.delete(folder + name)
    store.write(record, Written(checksums=new))


def folder_lock(folder: Path) -> AbstractContextManager[object]:
    """Held while a folder's outputs and their records change, so that commands can share it."""
    (folder / RECORDS).mkdir(exist_ok=True)
    return _locked(folder / RECORDS, wait=True)


@contextmanager
def replacing(folder: Path, first: str = "") -> Iterator[tuple[Path, Path]]:
    """A folder for scratch, and one whose files move to `folder` if the block ends well.

    What they replace is put aside until the last has moved, and comes back after any failure.
    The file called `first` leads, and hidden ones, which describe the rest, come last.
    """
    with FolderStore(folder).explained("write in", ""):
        folder.mkdir(parents=True, exist_ok=True)
        recover(folder)
        scratch = Path(tempfile.mkdtemp(".partial", ".", folder))
        try:
            with _locked(scratch, wait=True):
                (made := scratch / MADE).mkdir()
                yield scratch, made
                (scratch / REPLACED).mkdir()
                for name in sorted(_files_in(made), key=lambda n: (n != first, n.startswith("."))):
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
                with _locked(scratch, wait=False) as is_held:
                    if is_held or is_old:
                        _clear_away(scratch)


@contextmanager
def _locked(folder: Path, wait: bool) -> Iterator[bool]:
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
    for name in _files_in(scratch / ADDED) if (scratch / REPLACED).is_dir() else ():
        if not (scratch / MADE / name).exists():
            (scratch.parent / name).unlink(missing_ok=True)
    for name in _files_in(scratch / REPLACED):
        _move(scratch / REPLACED / name, scratch.parent / name)
    shutil.rmtree(scratch, ignore_errors=True)


def _files_in(folder: Path) -> list[str]:
    return [p.relative_to(folder).as_posix() for p in sorted(folder.rglob("*")) if p.is_file()]


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)
