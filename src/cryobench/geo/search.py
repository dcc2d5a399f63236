"""Find scenes in a STAC catalogue, judge their cloud over an area, and save their items."""

import json
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from cryobench.core.bands import DEFAULT_FLAGS
from cryobench.core.errors import DataError, File, SettingsError, unknown
from cryobench.core.hashing import content_key
from cryobench.core.parallel import map_on_cores
from cryobench.core.progress import busy, log
from cryobench.core.text import count, few
from cryobench.geo.assets import SECONDS_OF_SILENCE, is_url, resolved, shown
from cryobench.geo.dates import LONGEST_OVERPASS, MONTHS
from cryobench.geo.extents import Area, in_pixels, read_area
from cryobench.geo.objects import Shapes, as_file
from cryobench.geo.products import flags_at
from cryobench.geo.sensors.declaration import Product
from cryobench.geo.stac import AREA, MOST_ITEMS, file_stem, stac_product
from cryobench.storage.guard import OverwriteGuard

ITEMS_A_PAGE = 100


@dataclass(frozen=True)
class Found:
    """A saved item. `clear` is the share of the area that its overpass saw clear, from 0 to 1, or
    None if that was not asked."""

    path: Path
    date: date | None
    clear: float | None


class _Candidate(NamedTuple):
    """`inside` and `clear` are by point of the area."""

    item: dict[str, Any]
    product: Product
    inside: np.ndarray
    clear: np.ndarray | None = None


def search(
    catalogue: str,
    collection: str,
    area: Shapes,
    dates: str,
    folder: File,
    *,
    months: str | Sequence[int] | None = None,
    max_cloud: float | None = None,
    clearest: bool = False,
    force: bool = False,
) -> list[Found]:
    """Find the scenes of an area in a STAC catalogue, and save each as `<folder>/<id>.json`.

    This is what `cryobench search` does. No band is downloaded: `predict` and a dataset's `images`
    take the saved items, and read only the rectangle round the area.

    Args:
        catalogue: The address of a STAC API.
        collection: The id of one of its collections, such as "sentinel-2-l2a".
        area: Polygons, as a file or a GeoDataFrame.
        dates: The first and the last, such as "2016/2024" or "2020-06-01/2020-09-30". Either may
            be "..", for no limit.
        folder: Where the items are saved. Those of an earlier search of the same collection and
            area, if this one does not find them, go to its folder kept/.
        months: Only these months, such as "7-9", "dec-feb" or [7, 8, 9].
        max_cloud: In per cent: the most of the area that an overpass may leave unseen.
        clearest: Keep only each year's overpass that saw most of the area. With `months` that
            span New Year, each season is a year.
        force: Replace items that you edited. They go to the folder kept/.

    Returns:
        For each item by date: its `path`, its `date`, and the share of the area that was `clear`.

    Raises:
        CryobenchError: If an option is invalid, the catalogue cannot be searched, or it has no
            such scene or over 10,000.

    Example:
        found = cryobench.search(url, "sentinel-2-l2a", "lake.gpkg", "2018/2024", "scenes",
                                 months="8-10", clearest=True)
        maps = [model.write_map(scene.path, "maps") for scene in found]
    """
    if max_cloud is not None and not 0 <= max_cloud <= 100:
        raise SettingsError(f"--max-cloud is in per cent, from 0 to 100, and not {max_cloud:g}")
    season, ground = _months(months), read_area(area := as_file(area, "area"))
    candidates = [
        own
        for own in _candidates(_items(catalogue, collection, ground, _period(dates)), ground)
        if not own.product.date or own.product.date.month in season
    ]
    if not candidates:
        raise DataError(
            f"{collection} has no scene of {area} in {dates}{', in those months' * bool(months)}. "
            "Widen the search"
        )
    overpasses = _overpasses(
        _judged(candidates, ground) if clearest or max_cloud is not None else candidates
    )
    if max_cloud is not None:
        best = max(map(_clear_share, overpasses))
        overpasses = [
            own for own in overpasses if 100 * (1 - _clear_share(own)) <= max_cloud + 1e-9
        ]
        if not overpasses:
            raise DataError(
                f"none of {count(len(candidates), 'scene')} is that clear over {area}. The best "
                f"leaves {100 * (1 - best):.0f} % unseen. Raise --max-cloud, or widen the search"
            )
    if clearest:
        overpasses = _clearest_of_each_year(overpasses, _first_month(season))
    return _saved(overpasses, ground, Path(folder), collection, force)


def _period(text: str) -> str:
    """As pystac-client takes it, which fills out a year or a month."""
    ends = [end.strip() or ".." for end in text.split("/")]
    try:
        if len(ends) > 2 or not all(re.fullmatch(r"\.\.|\d{4}(-\d\d){0,2}", end) for end in ends):
            raise ValueError(text)
        days = [date.fromisoformat(f"{end}-01-01"[:10]) for end in ends if end != ".."]
    except ValueError as error:
        raise SettingsError(
            f"--dates is like 2016/2024 or 2020-06-01/2020-09-30, and not '{text}'"
        ) from error
    if not days or (len(days) == 2 and str(days[0])[: len(ends[1])] > ends[1]):
        raise SettingsError(f"--dates must run from an earlier date to a later, unlike '{text}'")
    return "/".join(ends)


def _months(given: str | Sequence[int] | None) -> list[int]:
    """In the order of the season."""

    def number(word: str) -> int:
        if word[:3] in MONTHS or (word.isdecimal() and 1 <= int(word) <= 12):
            return int(word) if word.isdecimal() else MONTHS.index(word[:3]) + 1
        raise SettingsError(f"--months is like 7-9, 6,8 or dec-feb, and not '{given}'")

    text = given if isinstance(given, str) else ",".join(map(str, given or range(1, 13)))
    found = []
    for part in text.lower().replace("–", "-").split(","):
        first, last = (number(end.strip()) for end in (*part.split("-", 1), part)[:2])
        found += [(first + step - 1) % 12 + 1 for step in range((last - first) % 12 + 1)]
    return list(dict.fromkeys(found))


def _first_month(season: list[int]) -> int:
    """Of a year that does not cut the season in two."""
    if len(season) == 12:
        return season[0]
    return max({*range(1, 13)} - {*season}) + 1 if {12, 1} <= {*season} else 1


def _bounds(outline: np.ndarray) -> list[float]:
    """West is beyond east across the date line, as STAC has it."""
    lons, lats = np.unwrap(outline[:, 0], period=360), outline[:, 1]
    if abs(lons[-1] - lons[0]) > 180:
        return [-180, lats.min(), 180, 90] if lats[0] > 0 else [-180, -90, 180, lats.max()]
    west, east = ((edge + 180) % 360 - 180 for edge in (lons.min(), lons.max()))
    return [float(west), float(lats.min()), float(east), float(lats.max())]


def _items(catalogue: str, collection: str, area: Area, period: str) -> list[dict[str, Any]]:
    """With addresses that hold wherever they are saved."""
    import pystac
    from pystac_client import Client
    from pystac_client.errors import ClientTypeError
    from pystac_client.exceptions import APIError
    from pystac_client.warnings import DoesNotConformTo, PystacClientWarning

    if not is_url(catalogue):
        raise SettingsError(f"--catalogue is an address that starts with https://, not {catalogue}")
    try:
        with busy(f"search {collection}"), warnings.catch_warnings():
            warnings.simplefilter("ignore", PystacClientWarning)
            client = Client.open(catalogue, timeout=3 * SECONDS_OF_SILENCE)
            # One past the limit, or the first pages would pass for the whole search.
            items = list(
                client.search(
                    collections=[collection],
                    bbox=_bounds(area.outline),
                    datetime=period,
                    limit=ITEMS_A_PAGE,
                    max_items=MOST_ITEMS + 1,
                ).items_as_dicts()
            )
            names = [] if items else [own.id for own in client.get_collections()]
    except (
        APIError,
        ClientTypeError,
        AttributeError,
        DoesNotConformTo,
        pystac.STACError,
        pystac.STACTypeError,
        ValueError,
        KeyError,
        TypeError,
    ) as error:
        told = re.sub(r"\?\S+", "", str(error).strip())[:300]
        raise DataError(
            f"{shown(catalogue)} cannot be searched ({told}). Check that it is the address of a "
            "STAC API, or try later"
        ) from error
    if names and collection not in names:
        raise SettingsError(f"--collection: {unknown('collection', collection, names)}")
    if len(items) > MOST_ITEMS:
        raise DataError(f"the search finds over {MOST_ITEMS:,} items, the limit. Give fewer dates")
    for item in items:
        own = (link["href"] for link in item.get("links", ()) if link.get("rel") == "self")
        base = resolved(next(own, ""), catalogue.rstrip("/") + "/")
        for asset in item.get("assets", {}).values():
            asset["href"] = resolved(asset["href"], base)
        # A link may hold the token with which the catalogue was asked.
        item["links"] = [
            x | {"href": shown(x["href"])} for x in item.get("links", ()) if "href" in x
        ]
    return list({item["id"]: item for item in items}.values())


def _candidates(items: list[dict[str, Any]], area: Area) -> Iterator[_Candidate]:
    """Those that reach the area itself, and not merely the rectangle round it."""
    for item in items:
        inside = np.ones(len(area.points), bool)
        if item.get("geometry"):
            footprint = shapely.make_valid(shapely.geometry.shape(item["geometry"]))
            inside = shapely.intersects_xy(footprint, *area.points.T)
        if inside.any():
            yield _Candidate(item, stac_product("", item, with_metadata=False), inside)


def _judged(candidates: list[_Candidate], area: Area) -> list[_Candidate]:
    def judged(own: _Candidate) -> _Candidate:
        if own.product.quality:
            hidden = flags_at(
                own.product.quality, DEFAULT_FLAGS, lambda s: in_pixels(area.points, s)
            )
            return own._replace(clear=1.0 * (own.inside & ~hidden))
        cloud = 0 if own.product.taken.is_radar else own.item["properties"].get("eo:cloud_cover")
        if not isinstance(cloud, int | float) or cloud < 0:
            raise DataError(
                f"{own.product.name} has neither cloud flags nor a cloud cover, so it cannot be "
                "judged. Search without --max-cloud and --clearest"
            )
        return own._replace(clear=own.inside * (1 - cloud / 100))

    if blind := [
        c.product.name for c in candidates if not (c.product.quality or c.product.taken.is_radar)
    ]:
        log.warning("with no cloud flags, these are judged by their whole tile: %s", few(blind))
    return map_on_cores(judged, candidates, "judge the cloud")


def _overpasses(candidates: list[_Candidate]) -> list[list[_Candidate]]:
    """By date. An area may lie on several tiles of one."""
    found: list[list[_Candidate]] = []
    for own in sorted(candidates, key=lambda own: (_start(own), own.product.name)):
        last = found[-1][-1] if found else own
        platforms = {one.item["properties"].get("platform") for one in (last, own)}
        if found and len(platforms) == 1 and _start(own) - _start(last) <= LONGEST_OVERPASS:
            found[-1].append(own)
        else:
            found.append([own])
    return found


def _start(candidate: _Candidate) -> datetime:
    moment = candidate.product.taken.moment
    return datetime.combine(moment.date, moment.time or time()) if moment else datetime.min


def _clear_share(overpass: Sequence[_Candidate]) -> float:
    return float(np.max([own.clear for own in overpass if own.clear is not None], axis=0).mean())


def _clearest_of_each_year(
    overpasses: list[list[_Candidate]], first_month: int
) -> list[list[_Candidate]]:
    """Of equals, the latest in the season, with only the tiles that add to what it saw."""
    by_year = defaultdict(list)
    for own in overpasses:
        start = _start(own[0])
        by_year[start.year - (start.month < first_month)].append(own)
    found = []
    for year in by_year.values():
        kept: list[_Candidate] = []
        for tile in sorted(max(year[::-1], key=_clear_share), key=lambda own: -_clear_share([own])):
            if not kept or _clear_share([*kept, tile]) > _clear_share(kept):
                kept.append(tile)
        found.append(kept)
    return found


def _saved(
    overpasses: list[list[_Candidate]], area: Area, folder: Path, collection: str, force: bool
) -> list[Found]:
    outline = {"type": "LineString", "coordinates": area.outline.round(9).tolist()}
    guard, found = OverwriteGuard(folder, f"search/{content_key(collection, outline)}", force), []
    with guard.replacing() as (_, made):
        for overpass in overpasses:
            clear = None if overpass[0].clear is None else _clear_share(overpass)
            for item, product, *_ in overpass:
                name = f"{file_stem(item['id'])}.json"
                item["properties"][AREA] = outline
                (made / name).write_text(json.dumps(item, indent=1))
                found.append(Found(folder / name, product.date, clear))
    return found
