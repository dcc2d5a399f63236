"""Where a product's files lie, and how they are got: in a folder, in an archive or on a server."""

import os
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import urljoin, urlsplit

from cryobench.core.errors import DataError

RASTERS = (".tif", ".tiff", ".jp2", ".vrt")
ARCHIVES = (".tar", ".tar.gz", ".tgz", ".zip")
MOST_METADATA_BYTES = 2**25

SECONDS_OF_SILENCE = 20
RETRIES, SECONDS_BEFORE_RETRY = 2, 0.5
PASSING_FAULTS = (429, 500, 502, 503, 504)
MOST_RESPONSE_BYTES = 50 * 10**6

BUCKET, BLOBS = "s3://", ".blob.core.windows.net"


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


def signed(address: str) -> str:
    """With the token that the Planetary Computer's files need, if its package is installed."""
    if (urlsplit(address).hostname or "").endswith(BLOBS):
        import requests

        try:
            # Other accounts on that service have no such token, and may need none.
            with suppress(ImportError, requests.HTTPError):
                import planetary_computer

                return planetary_computer.sign_url(address)
        except (requests.RequestException, ValueError) as error:
            raise DataError(
                f"{shown(address)} cannot be signed: the Planetary Computer gave no token "
                f"({type(error).__name__}). Try later"
            ) from None
    return address


def access_advice(address: str) -> str:
    if address.startswith(BUCKET):
        return (
            "Check your AWS keys, and AWS_ENDPOINT_URL for a service other than Amazon's. If the "
            "bucket charges its readers, agree to that with AWS_REQUEST_PAYER=requester"
        )
    if (urlsplit(address).hostname or "").endswith(BLOBS) and not find_spec("planetary_computer"):
        return "The Planetary Computer's files need `pip install 'cryobench[planetary]'`"
    return "Check the address, or try later"


def _bucket_client() -> tuple[Any, Any]:
    """With the user's credentials, or None for a public bucket."""
    return _client_under(tuple(sorted(x for x in os.environ.items() if x[0].startswith("AWS_"))))


@cache
def _client_under(environment: tuple[tuple[str, str], ...]) -> tuple[Any, Any]:
    import boto3
    import botocore.config

    session = boto3.Session()
    credentials = session.get_credentials()
    unsigned = None if credentials else botocore.config.Config(signature_version=botocore.UNSIGNED)
    return session.client("s3", config=unsigned), credentials


def _bucket_options() -> dict[str, object]:
    """What boto3 finds, in GDAL's terms."""
    client, credentials = _bucket_client()
    options: dict[str, object] = {"AWS_NO_SIGN_REQUEST": "YES"}
    if credentials:
        key, secret, token, *_ = credentials.get_frozen_credentials()
        options = {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret}
        options |= {"AWS_SESSION_TOKEN": token or "", "AWS_REGION": client.meta.region_name}
    if not (endpoint := urlsplit(client.meta.endpoint_url)).netloc.endswith(".amazonaws.com"):
        options |= {"AWS_S3_ENDPOINT": endpoint.netloc, "AWS_VIRTUAL_HOSTING": "FALSE"}
        options |= {"AWS_HTTPS": "YES" if endpoint.scheme == "https" else "NO"}
    return options


def gdal_address(asset: Asset) -> str:
    """Signed only now, since a token soon expires."""
    url = asset.address.removeprefix("/vsicurl/")
    return f"/vsicurl/{signed(url)}" if is_url(url) else asset.address


def gdal_options(assets: Iterable[Asset]) -> dict[str, object]:
    in_bucket = any(asset.shown.startswith(BUCKET) for asset in assets)
    return (_bucket_options() if in_bucket else {}) | {
        "GDAL_HTTP_CONNECTTIMEOUT": _patience(),
        "GDAL_HTTP_LOW_SPEED_TIME": _patience(),
        "GDAL_HTTP_LOW_SPEED_LIMIT": 1,
        "GDAL_HTTP_MAX_RETRY": RETRIES,
        "GDAL_HTTP_RETRY_DELAY": SECONDS_BEFORE_RETRY,
    }


def resolved(href: str, base: str) -> str:
    """A link's target. What a server's document links to is never a file on this machine."""
    if base.startswith(BUCKET) and "://" not in href:
        return urljoin(base.replace("s3", "http", 1), href).replace("http", "s3", 1)
    if is_url(base) or is_url(href):
        return urljoin(base, href)
    if "://" in href and not href.startswith("file://"):
        return href
    return os.path.normpath(Path(base).parent / href.removeprefix("file://"))


def asset_at(address: str) -> Asset:
    if is_url(address):
        return Asset(f"/vsicurl/{address}", shown(address), None)
    if "://" in address:
        return Asset(address.replace(BUCKET, "/vsis3/", 1), address, None)
    return Asset(str(Path(address).absolute()), address, Path(address))


def fetch(address: str, body: object = None) -> bytes:
    """A small document, from a file, a bucket or a URL. With a `body`, it is asked for by POST."""
    if address.startswith(BUCKET):
        return _from_bucket(address)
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
        allowed_methods=None,
        raise_on_status=False,
        respect_retry_after_header=False,
    )
    try:
        with requests.Session() as session:
            session.mount(f"{urlsplit(address).scheme}://", HTTPAdapter(max_retries=retry))
            method, url = "GET" if body is None else "POST", signed(address)
            with session.request(method, url, json=body, timeout=_patience(), stream=True) as reply:
                if reply.ok:
                    return _within_limit(reply.iter_content(2**20), address)
    except requests.Timeout:
        cause = f"it timed out after {_patience()} s"
    except requests.RequestException as error:
        cause = f"the connection failed with {type(error).__name__}"
    else:
        cause = f"the server answered {reply.status_code} {reply.reason}"
    raise DataError(f"{shown(address)} cannot be fetched: {cause}. {access_advice(address)}")


def _from_bucket(address: str) -> bytes:
    from botocore.exceptions import BotoCoreError, ClientError

    bucket, _, key = address.removeprefix(BUCKET).partition("/")
    payer = {"RequestPayer": "requester"} if os.environ.get("AWS_REQUEST_PAYER") else {}
    try:
        reply = _bucket_client()[0].get_object(Bucket=bucket, Key=key, **payer)
        return _within_limit(reply["Body"].iter_chunks(2**20), address)
    except (BotoCoreError, ClientError) as error:
        raise DataError(
            f"{address} cannot be fetched: {error}. {access_advice(address)}"
        ) from error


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
