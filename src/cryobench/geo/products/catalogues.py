"""The items that a STAC document leads to: itself, its features, or those that it links."""

from typing import Any

from cryobench.core.documents import parse_json
from cryobench.core.errors import DataError
from cryobench.geo.products.remote import fetch, resolved, shown

LINKS_TO_ITEMS = ("item", "child", "items")
# Pages, or catalogues one inside another, in a row.
MOST_PAGES, MOST_ITEMS = 100, 10_000
Found = tuple[str, dict[str, Any] | DataError]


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
