"""Reading over HTTP: how long to wait, and how a failure is told."""

import os
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import urljoin, urlsplit

from cryobench.core.errors import DataError
from cryobench.geo.products.product import Asset

SECONDS_OF_SILENCE = 20
RETRIES, SECONDS_BEFORE_RETRY = 2, 0.5
PASSING_FAULTS = (429, 500, 502, 503, 504)
MOST_RESPONSE_BYTES = 50 * 10**6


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
