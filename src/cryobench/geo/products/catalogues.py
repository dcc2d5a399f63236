"""The items that a STAC document leads to: itself, its features, or those that it links."""

from collections.abc import Iterator
from typing import Any

from cryobench.core.errors import DataError
from cryobench.geo.products.remote import fetch_json, resolved, shown

LINKS_TO_ITEMS = ("item", "child", "items")


def stac_items(address: str) -> Iterator[tuple[str, dict[str, Any] | DataError]]:
    """Each item with the address of its document, or what kept that document from being read."""
    waiting, seen = [address], set()
    while waiting:
        if (address := waiting.pop(0)) in seen:
            continue
        seen.add(address)
        try:
            items, links = _contents(address, fetch_json(address))
        except DataError as error:
            yield address, error
            continue
        yield from ((address, item) for item in items)
        waiting += [resolved(link, address) for link in links]


def _contents(address: str, document: Any) -> tuple[list[dict[str, Any]], list[str]]:
    document = document if isinstance(document, dict) else {}
    is_page = document.get("type") == "FeatureCollection"
    if "stac_version" in document and document.get("type") == "Feature":
        return [document], []
    features = document.get("features") or [] if is_page else []
    is_stac = [isinstance(found, dict) and "stac_version" in found for found in features]
    if not (all(is_stac) if is_page else "stac_version" in document):
        raise DataError(f"{shown(address)} is not a STAC item or collection. Leave it out")
    relations = ("next",) if is_page else LINKS_TO_ITEMS
    links = [link for link in document.get("links") or [] if link.get("rel") in relations]
    if any(link.get("method", "GET") != "GET" for link in links):
        raise DataError(
            f"{shown(address)} is one page of a search, whose next page needs a POST. "
            "Save all of the search's items in one file"
        )
    return features, [link["href"] for link in links if "href" in link]
