"""Where a product's files lie, and how they are got: in a folder, in an archive or on a server."""

import os
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import urljoin, urlsplit

from cryobench.core.errors import DataError

RASTERS = (".tif", ".tiff", ".jp2", ".vrt")
ARCHIVES = (".tar", ".tar.gz", ".tgz", ".zip")
MOST_METADATA_BYTES = 2**25

SECONDS_OF_SILENCE = 20
RETRIES, SECONDS_BEFORE_RETRY = 2, 0.5
PASSING_FAULTS = (429, 500, 502, 503, 504)
MOST_RESPONSE_BYTES = 50 * 10**6


class Asset(NamedTuple):
    """A raster of a product. GDAL opens `address`, messages say `shown`, and `file` is what holds
    it on this machine, if anything does."""

    address: str
    shown: str
    file: Path | None


class Document(NamedTuple):
    """A file of metadata, which messages call `shown`."""

    shown: str
    content: bytes


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVES)


class Package:
    """`names` are relative, with forward slashes. A folder's are those `depth` levels down."""

    def __init__(self, path: Path, depth: int = 1) -> None:
        self.path = path
        self._system = "" if path.is_dir() else "zip" if path.suffix.lower() == ".zip" else "tar"
        with self._explained():
            stored = {PurePosixPath(name).as_posix(): name for name in self._list(depth)}
        self._stored = {n: s for n, s in stored.items() if not n.rpartition("/")[2].startswith(".")}
        self.names = sorted(self._stored)

    def _list(self, depth: int) -> list[str]:
        if self._system == "zip":
            with zipfile.ZipFile(self.path) as zipped:
                return [entry.filename for entry in zipped.infolist() if not entry.is_dir()]
        if self._system == "tar":
            with tarfile.open(self.path) as tar:
                return [entry.name for entry in tar if entry.isfile()]
        found = (path for n in range(1, depth + 1) for path in self.path.glob("/".join("*" * n)))
        return [path.relative_to(self.path).as_posix() for path in found if path.is_file()]

    def asset(self, name: str) -> Asset:
        shown = self.path / name
        if not self._system:
            return Asset(str(shown.absolute()), str(shown), shown)
        return Asset(f"/vsi{self._system}/{self.path.absolute()}/{name}", str(shown), self.path)

    def file(self, name: str) -> Path:
        """What holds it on disk."""
        return self.path if self._system else self.path / name

    def document(self, name: str) -> Document:
        with self._explained():
            return Document(str(self.path / name), self._read(name))

    def _read(self, name: str) -> bytes:
        if self._system == "zip":
            with zipfile.ZipFile(self.path) as zipped, zipped.open(self._stored[name]) as file:
                return file.read(MOST_METADATA_BYTES)
        if self._system == "tar":
            with tarfile.open(self.path) as tar:
                member = tar.extractfile(self._stored[name])
                return member.read(MOST_METADATA_BYTES) if member else b""
        return (self.path / name).read_bytes()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
            cause = str(error).splitlines()[0].rstrip(":")
            raise DataError(
                f"{self.path} cannot be read ({cause}). If it was cut short, download it again"
            ) from error


def is_url(address: object) -> bool:
    return isinstance(address, str) and address.lower().startswith(("http://", "https://"))


def shown(address: str) -> str:
    """Without a URL's query and user, which may hold a token."""
    if not is_url(address):
        return address
    parts = urlsplit(address)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _patience() -> int:
    return max(1, round(float(os.environ.get("GDAL_HTTP_TIMEOUT", SECONDS_OF_SILENCE))))


def gdal_options() -> dict[str, object]:
    return {
        "GDAL_HTTP_CONNECTTIMEOUT": _patience(),
        "GDAL_HTTP_LOW_SPEED_TIME": _patience(),
        "GDAL_HTTP_LOW_SPEED_LIMIT": 1,
        "GDAL_HTTP_MAX_RETRY": RETRIES,
        "GDAL_HTTP_RETRY_DELAY": SECONDS_BEFORE_RETRY,
    }


def resolved(href: str, base: str) -> str:
    """A link's target. What a server's document links to is never a file on this machine."""
    if is_url(base) or is_url(href):
        return urljoin(base, href)
    if "://" in href and not href.startswith("file://"):
        return href
    return os.path.normpath(Path(base).parent / href.removeprefix("file://"))


def asset_at(address: str) -> Asset:
    if is_url(address):
        return Asset(f"/vsicurl/{address}", shown(address), None)
    if "://" in address:
        return Asset(address, address, None)
    return Asset(str(Path(address).absolute()), address, Path(address))


def fetch(address: str) -> bytes:
    """A small document, from a file or a URL."""
    if not is_url(address):
        try:
            return Path(address).read_bytes()
        except OSError as error:
            raise DataError(f"{address} cannot be read ({error.strerror}). Check it") from error

    import requests
    from requests.adapters import HTTPAdapter, Retry

    retry = Retry(
        RETRIES,
        read=False,
        backoff_factor=SECONDS_BEFORE_RETRY,
        status_forcelist=PASSING_FAULTS,
        raise_on_status=False,
        respect_retry_after_header=False,
    )
    try:
        with requests.Session() as session:
            session.mount(f"{urlsplit(address).scheme}://", HTTPAdapter(max_retries=retry))
            with session.get(address, timeout=_patience(), stream=True) as reply:
                if reply.ok:
                    return _within_limit(reply.iter_content(2**20), address)
    except requests.Timeout:
        cause = f"it timed out after {_patience()} s"
    except requests.RequestException as error:
        cause = f"the connection failed with {type(error).__name__}"
    else:
        cause = f"the server answered {reply.status_code} {reply.reason}"
    raise DataError(f"{shown(address)} cannot be fetched: {cause}. Check the address, or try later")


def _within_limit(chunks: Iterable[bytes], address: str) -> bytes:
    content = bytearray()
    for chunk in chunks:
        content += chunk
        if len(content) > MOST_RESPONSE_BYTES:
            raise DataError(
                f"{shown(address)} answers with more than {MOST_RESPONSE_BYTES / 1e6:g} MB, which "
                "is the limit. Ask for fewer items a page, or save them in a file"
            )
    return bytes(content)
