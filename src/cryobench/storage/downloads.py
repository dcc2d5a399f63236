"""Downloads that resume where they broke off, and archives that unpack only where they should."""

import gzip
import io
import shutil
import stat
import tarfile
import time
import zipfile
import zlib
from collections.abc import Callable, Sequence
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import IO, Any

from filelock import FileLock

from cryobench.core.documents import most_unpacked
from cryobench.core.errors import CryobenchError, DataError
from cryobench.core.hashing import content_key
from cryobench.core.progress import log, progress_bar
from cryobench.storage.folder import free_bytes

CHUNK = 2**16
TIMEOUT_SECONDS = 60
# The waits before further tries. A try that gains bytes starts the count again.
RETRY_SECONDS = (1, 3)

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


class DownloadError(CryobenchError):
    """A file cannot be downloaded, or there is no room for it."""


def require_space(folder: Path, needed: int, purpose: str) -> None:
    if (free := free_bytes(folder)) < needed:
        raise DownloadError(
            f"{purpose} needs {needed / 1e9:.1f} GB in {folder}, and {free / 1e9:.1f} GB is free"
        )


def download(url: str, folder: Path, file: str) -> Path:
    """The whole file, in a sub-folder of its own. The caller checks it, and then discards it."""
    import requests

    target = folder / content_key(url)[:12] / file
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{file}.partial")
    with FileLock(target.with_name("lock")):
        waits = iter(RETRY_SECONDS)
        while not target.exists():
            before = _size(partial)
            try:
                _continue(url, partial, file)
                partial.replace(target)
            except requests.RequestException as error:
                if _size(partial) > before:
                    waits = iter(RETRY_SECONDS)
                status = error.response.status_code if error.response is not None else None
                cause = f"HTTP {status}" if status else type(error).__name__
                wait = next(waits, None)
                if wait is None or (status and status < HTTPStatus.INTERNAL_SERVER_ERROR):
                    raise DownloadError(f"cannot download {url} ({cause})") from error
                log.warning("%s: %s; trying again", file, cause)
                time.sleep(wait)
    return target


def discard(downloaded: Path) -> None:
    shutil.rmtree(downloaded.parent, ignore_errors=True)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _continue(url: str, partial: Path, description: str) -> None:
    import requests

    version = partial.with_name("version")
    headers = {"Accept-Encoding": "identity"}
    # Without If-Range, the start of an old file could be joined to the end of a new one.
    if _size(partial) and _size(version):
        headers |= {"Range": f"bytes={_size(partial)}-", "If-Range": version.read_text()}
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        is_past_the_end = response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
        if is_past_the_end and "Range" in headers:
            partial.unlink()
            return _continue(url, partial, description)
        response.raise_for_status()
        done = _size(partial) if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
        left = int(response.headers.get("Content-Length", 0))
        require_space(partial.parent, left, f"downloading {description}")
        with (
            partial.open("ab" if done else "wb") as output,
            progress_bar(f"download {description}", done + left, done) as advance,
        ):
            version.write_text(
                response.headers.get("ETag") or response.headers.get("Last-Modified", "")
            )
            for chunk in response.iter_content(CHUNK):
                output.write(chunk)
                advance(len(chunk))
    return None


def unpack(parts: Sequence[Path], folder: Path) -> None:
    """`parts` are one archive, or the pieces of one tar file in their order."""
    size = sum(part.stat().st_size for part in parts)
    target = _Target(parts[0], folder, most_unpacked(size, ALWAYS_ALLOWED_BYTES, MOST_BYTES))
    with parts[0].open("rb") as file:
        head = file.read(4)
    if head == b"Rar!":
        raise DataError(f"{parts[0]} is a RAR archive. Unpack it, and pass the folder to --from")
    try:
        with progress_bar(f"unpack {parts[0].name}", size) as advance:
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
