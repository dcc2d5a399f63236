"""Unpack a ZIP or tar archive, and nothing outside the target folder."""

import gzip
import io
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Any

from cryobench.core.documents import most_unpacked
from cryobench.core.errors import DataError
from cryobench.core.progress import task
from cryobench.storage.downloads import require_space

# The largest real archive holds 40,000 files and 60 GB, and barely shrinks.
MOST_FILES = 2_000_000
MOST_BYTES = 10**12
ALWAYS_ALLOWED_BYTES = 10**9
# zipfile raises RuntimeError for a password, or for a compression that it lacks.
DAMAGE = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    gzip.BadGzipFile,
    RuntimeError,
)


def unpack(parts: Sequence[Path], folder: Path) -> None:
    """`parts` are one archive, or the pieces of one tar file in their order."""
    size = sum(part.stat().st_size for part in parts)
    target = _Target(parts[0], folder, most_unpacked(size, ALWAYS_ALLOWED_BYTES, MOST_BYTES))
    with parts[0].open("rb") as file:
        head = file.read(4)
    if head == b"Rar!":
        raise DataError(f"{parts[0]} is a RAR archive. Unpack it, and pass the folder to --from")
    try:
        with task(f"unpack {parts[0].name}", size) as advance:
            if head.startswith(b"PK"):
                _unzip(parts[0], target, advance)
            else:
                _untar(parts, target, advance)
    except DAMAGE as error:
        raise DataError(
            f"{parts[0]} is not a whole ZIP or tar archive ({error}). Get it again"
        ) from error


class _Target:
    """Refuses what zipfile would rename in silence, and the links that tarfile's filter keeps."""

    def __init__(self, archive: Path, folder: Path, most_bytes: int) -> None:
        self.archive, self.folder = archive, folder
        self._most_bytes, self._bytes, self._files = most_bytes, 0, 0

    def admit(self, files: int, size: int) -> None:
        self._files, self._bytes = self._files + files, self._bytes + size
        if self._files > MOST_FILES or self._bytes > self._most_bytes:
            raise DataError(
                f"{self.archive} unpacks to more than {MOST_FILES:,} files or "
                f"{self._most_bytes / 1e9:,.0f} GB, the limit for its size. If that is right, "
                "unpack it yourself and pass the folder to --from"
            )
        require_space(self.folder, size, f"unpacking {self.archive.name}")

    def path(self, name: str) -> Path:
        relative = PurePosixPath(name.replace("\\", "/"))
        if relative.is_absolute() or ".." in relative.parts or name[1:2] == ":":
            raise DataError(
                f"{self.archive} would write outside its folder, to {name}. It is refused"
            )
        return self.folder / relative

    def write(self, name: str, content: IO[bytes]) -> None:
        path = self.path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with content, path.open("wb") as output:
            shutil.copyfileobj(content, output, 2**20)

    def refuse_special(self, name: str) -> DataError:
        return DataError(f"{self.archive} holds a link or device, {name}. It is refused")


def _unzip(path: Path, target: _Target, advance: Callable[[int], None]) -> None:
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        target.admit(len(members), sum(member.file_size for member in members))
        for member in members:
            if stat.S_ISLNK(member.external_attr >> 16):
                raise target.refuse_special(member.filename)
            target.write(member.filename, archive.open(member))
            advance(member.compress_size)


def _untar(parts: Sequence[Path], target: _Target, advance: Callable[[int], None]) -> None:
    with io.BufferedReader(_Joined(parts, advance), 2**20) as joined:
        # tarfile's own gzip stream skips the checksum, so damage would go unnoticed.
        stream: Any = gzip.open(joined) if joined.peek(2)[:2] == b"\x1f\x8b" else joined  # noqa: SIM115
        with tarfile.open(fileobj=stream, mode="r|*") as archive:
            for member in archive:
                if member.islnk() and (original := target.path(member.linkname)).is_file():
                    target.admit(1, original.stat().st_size)
                    target.write(member.name, io.BytesIO(original.read_bytes()))
                elif member.isfile() and (content := archive.extractfile(member)):
                    target.admit(1, member.size)
                    target.write(member.name, content)
                elif not member.isdir():
                    raise target.refuse_special(member.name)
        while stream.read(2**20):
            pass


class _Joined(io.RawIOBase):
    """Several files read as one, which saves writing their concatenation."""

    def __init__(self, parts: Sequence[Path], advance: Callable[[int], None]) -> None:
        self._files, self._advance = [part.open("rb") for part in parts], advance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while self._files:
            if length := self._files[0].readinto(buffer):
                self._advance(length)
                return length
            self._files.pop(0).close()
        return 0

    def close(self) -> None:
        while self._files:
            self._files.pop().close()
        super().close()
