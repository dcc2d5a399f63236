"""Sort a folder's maps: by the place that they show, and by the pass on which they were taken.

A pass is one way of seeing the ground: a sensor, and for radar an orbit. A lake can look a third
smaller from one radar orbit than from the next, so only dates of one pass are compared.
"""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import date
from typing import NamedTuple

import numpy as np
import shapely
from pyproj import Transformer
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from cryobench.core.errors import SettingsError
from cryobench.geo.dates import Acquisition
from cryobench.geo.rasters import corners
from cryobench.geo.sensors import sensor_called
from cryobench.predict.map_files import MapFile

ONE_PASS, JOINED = "none", " and "
# Neighbouring radar tracks cross a place about eight minutes apart. Of scenes that may not be
# radar, only morning and evening are told apart.
MINUTES_BETWEEN_TRACKS, MINUTES_BETWEEN_DIRECTIONS, MINUTES_A_DAY = 4, 180, 1440
# With fewer dates, a sensor counts as the nearest of its family.
FEWEST_DATES_ALONE = 3
# From this ratio, the pixels of two unnamed sensors show that they differ.
OTHER_SIZE = 1.3
TOUCHING_METRES = 100


class Dated(NamedTuple):
    """`date` is that of its overpass, or the middle of its year or month if it `is_rough`."""

    file: MapFile
    taken: Acquisition
    date: date
    is_rough: bool = False


def passes_of(maps: Sequence[Dated], expression: str | None) -> list[str]:
    """The name of each map's pass. The user's `expression` picks it from the file's name."""
    if expression == ONE_PASS:
        return [""] * len(maps)
    if expression:
        return [_picked(expression, own.file.path.stem) for own in maps]
    sizes = np.sqrt([own.file.surface.central_size[2] for own in maps])
    by_size = _clusters(np.log(sizes), np.log(OTHER_SIZE))
    sensors = [
        own.taken.sensor or f"{np.median(sizes[by_size == kind]):.2g} m" * bool(by_size.any())
        for own, kind in zip(maps, by_size, strict=True)
    ]
    keys, days = list(zip(sensors, _looks(maps), strict=True)), defaultdict(set)
    families = {
        key: sensor_called(own.taken.sensor).family for key, own in zip(keys, maps, strict=True)
    }
    for key, own in zip(keys, maps, strict=True):
        days[key].add(own.date.toordinal())
    joined = {key: [key] for key in days}
    for key in sorted(days, key=lambda key: len(days[key])):
        kin = [k for k in joined if k != key and (families[k], k[1]) == (families[key], key[1])]
        if kin and len(days[key]) < FEWEST_DATES_ALONE:
            nearest = min(
                kin, key=lambda k: np.abs(np.subtract.outer([*days[k]], [*days[key]])).min()
            )
            days[nearest] |= days[key]
            joined[nearest] += joined.pop(key)
    names = {
        key: f"{JOINED.join(sorted(filter(None, (s for s, _ in own))))} {key[1]}".strip()
        for own in joined.values()
        for key in own
    }
    return [names[key] or "other" * (len(joined) > 1) for key in keys]


def _picked(expression: str, name: str) -> str:
    try:
        found = re.search(expression, name)
    except re.error as error:
        raise SettingsError(
            f"--passes: '{expression}' is not a regular expression: {error}"
        ) from error
    if not found:
        raise SettingsError(f"--passes: '{expression}' finds nothing in {name}")
    return " ".join(filter(None, found.groups() or [found.group()]))


def _looks(maps: Sequence[Dated]) -> list[str]:
    """Each one's radar orbit. A satellite flies each at one time of day, which so names it."""
    looks = [own.taken.orbit * (own.taken.is_radar is not False) for own in maps]
    clocks = {
        index: 60 * clock.hour + clock.minute + clock.second / 60
        for index, own in enumerate(maps)
        if own.taken.is_radar is not False and own.taken.moment and (clock := own.taken.moment.time)
    }
    if not clocks or all(look[-1:].isdigit() for look in looks):
        return looks
    minutes = np.array(list(clocks.values()))
    # From the middle of the longest gap, so that midnight parts nothing.
    ordered = np.sort(minutes)
    start = ordered[
        (np.diff(ordered, append=ordered[0] + MINUTES_A_DAY).argmax() + 1) % len(ordered)
    ]
    since = (minutes - start) % MINUTES_A_DAY
    is_radar = any(own.taken.is_radar for own in maps)
    kinds = _clusters(since, MINUTES_BETWEEN_TRACKS if is_radar else MINUTES_BETWEEN_DIRECTIONS)
    for index, kind in zip(clocks, kinds, strict=True) if kinds.any() else ():
        usual = int(np.median(since[kinds == kind]) + start) % MINUTES_A_DAY
        looks[index] = f"{usual // 60:02}:{usual % 60:02} UTC"
    return looks


def _clusters(values: np.ndarray, gap: float) -> np.ndarray:
    """Numbered from 0 up, with a new one after each wider gap."""
    order = np.argsort(values)
    return np.cumsum(np.diff(values[order], prepend=values.min()) > gap)[np.argsort(order)]


def places_of(maps: Sequence[Dated]) -> dict[str, list[Dated]]:
    """By a name for each piece of ground that touches no other. Pieces that are mapped on the same
    dates are one place, with the name ''."""
    if not all(own.file.surface.is_on_earth for own in maps):
        return {"": list(maps)}
    outlines = _outlines([own.file for own in maps])
    pairs = shapely.STRtree(outlines).query(outlines, "dwithin", TOUCHING_METRES)
    links = coo_array((np.ones(pairs.shape[1]), pairs), (len(maps),) * 2)
    number, pieces = connected_components(links, directed=False)
    places = [
        [own for own, n in zip(maps, pieces, strict=True) if n == piece] for piece in range(number)
    ]
    days = [{own.date for own in place} for place in places]
    if 2 * len(set.intersection(*days)) > len(set.union(*days)):
        return {"": list(maps)}
    # By the words that their maps' names start with, if those differ.
    stems = ([own.file.path.stem for own in place] for place in places)
    starts = map(os.path.commonprefix, stems)
    names = [re.sub(r"(?:[\W_]+(?:19|20?)\d*.*|[\W_]+)$|^[\W_]+", "", start) for start in starts]
    if len({name.lower() for name in names} - {"", "all"}) < len(places):
        names = [f"place {number}" for number in range(1, len(places) + 1)]
    return dict(zip(names, places, strict=True))


def _outlines(files: Sequence[MapFile]) -> np.ndarray:
    """In metres, on a plane round the first."""
    rings = []
    for file in files:
        ring = shapely.LinearRing(corners(file.shape)).segmentize(max(file.shape) / 4)
        rings.append(file.surface.degrees(*shapely.get_coordinates(ring).T))
    lon, lat = (own[0] for own in rings[0])
    local = f"+proj=aeqd +lon_0={lon} +lat_0={lat} +ellps=WGS84"
    plane = Transformer.from_crs("EPSG:4326", local, always_xy=True)
    points = [np.column_stack(plane.transform(*ring)) for ring in rings]
    return shapely.convex_hull(
        [shapely.MultiPoint(xy[np.isfinite(xy).all(axis=1)]) for xy in points]
    )
