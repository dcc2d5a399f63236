"""Reading over HTTP, and the items that a STAC document leads to."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import urljoin, urlsplit

from cryobench.core.documents import parse_json
from cryobench.core.errors import DataError
from cryobench.geo.products.product import Asset

SECONDS_OF_SILENCE = 20
RETRIES, SECONDS_BEFORE_RETRY = 2, 0.5
PASSING_FAULTS = (429, 500, 502, 503, 504)
MOST_RESPONSE_BYTES = 50 * 10**6

LINKS_TO_ITEMS = ("item", "child", "items")
# Pages, or catalogues one inside another, in a row.
MOST_PAGES, MOST_ITEMS = 100, 10_000
Found = tuple[str, dict[str, Any] | DataError]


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


def stac_items(start: str) -> list[Found]:
    """Each item with the address of its document, or what kept that document from being read.

    Past a limit all are refused, because the first pages alone would pass for the whole search.
    """

    def refusal(fact: str) -> DataError:
        return DataError(f"{shown(start)} {fact}. Narrow the search, or give it in parts")

    found: list[tuple[int, Found]] = []
    # Depth first, which meets the limit soonest. Each address has those that led to it.
    waiting: list[tuple[str, ...]] = [(start,)]
    seen = {start}
    while waiting:
        address = (trail := waiting.pop())[-1]
        if len(trail) > MOST_PAGES:
            raise refusal(f"leads on for more than {MOST_PAGES} pages, which is the limit")
        try:
            items, links, is_page = _contents(address, parse_json(fetch(address), shown(address)))
        except DataError as error:
            found.append((len(trail), (address, error)))
            continue
        if is_page and set(links) & set(trail):
            raise refusal(f"never ends: the `next` of its page {len(trail)} is an earlier page")
        found += [(len(trail), (address, item)) for item in items]
        new = [link for link in dict.fromkeys(links) if link not in seen]
        seen.update(new)
        if max(len(found), len(seen) - 1) > MOST_ITEMS:
            raise refusal(f"lists more than {MOST_ITEMS:,} items or links, which is the limit")
        waiting += [(*trail, link) for link in reversed(new)]
    return [entry for _, entry in sorted(found, key=lambda pair: pair[0])]


def _contents(address: str, document: Any) -> tuple[list[dict[str, Any]], list[str], bool]:
    """Its items, the addresses that it leads on to, and whether it is a page of a search."""
    document = document if isinstance(document, dict) else {}
    is_page = document.get("type") == "FeatureCollection"
    if "stac_version" in document and document.get("type") == "Feature":
        return [document], [], False
    features, links = document.get("features") or [] if is_page else [], document.get("links") or []
    is_whole = all(
        isinstance(listed, list) and all(isinstance(entry, dict) for entry in listed)
        for listed in (features, links)
    )
    if not is_whole or not all("stac_version" in x for x in (features if is_page else [document])):
        raise DataError(f"{shown(address)} is not a STAC item or collection. Leave it out")
    relations = ("next",) if is_page else LINKS_TO_ITEMS
    links = [link for link in links if link.get("rel") in relations]
    if any(link.get("method", "GET") != "GET" for link in links):
        raise DataError(
            f"{shown(address)} is one page of a search, whose next page needs a POST. "
            "Save all of the search's items in one file"
        )
    return features, [resolved(str(x["href"]), address) for x in links if x.get("href")], is_page
