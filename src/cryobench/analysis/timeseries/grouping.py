"""Sort a folder's maps: by the place that they show, and by the pass on which they were taken.

A pass is one way of seeing the ground: a sensor, and for radar an orbit. A lake can look a third
smaller from one radar orbit than from the next, so only dates of one pass are compared.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import date
from typing import NamedTuple

import numpy as np
import scipy
import shapely
from pyproj import Transformer

from cryobench.core.errors import SettingsError
from cryobench.core.labels import NOT_PREDICTED
from cryobench.geo.dates import Acquisition, without_dates
from cryobench.geo.sensors import sensor_called
from cryobench.predict.map_files import MapFile, tiles

ONE_PASS, JOINED = "none", " and "
# Neighbouring radar tracks cross a place about eight minutes apart. Of scenes that may not be
# radar, only morning and evening are told apart.
MINUTES_BETWEEN_TRACKS, MINUTES_BETWEEN_DIRECTIONS, MINUTES_A_DAY = 4, 180, 1440
# With fewer dates, a sensor counts as the nearest of its family.
FEWEST_DATES_ALONE = 3
# From this ratio, the pixels of two unnamed sensors show that they differ.
OTHER_SIZE = 1.3
TOUCHING_METRES, LONGEST_NAME = 100, 60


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
    """By a name for each piece of observed ground that touches no other."""
    if not all(own.file.surface.is_on_earth for own in maps):
        return {"": list(maps)}
    # Maps with one frame are of one place, whatever cloud hides in each.
    frames: dict[object, list[Dated]] = defaultdict(list)
    for own in maps:
        frames[own.file.layer.grid or own.file.path, own.file.shape].append(own)
    if len(frames) == 1:
        return {"": list(maps)}
    outlines = _outlines([[own.file for own in alike] for alike in frames.values()])
    pairs = shapely.STRtree(outlines).query(outlines, "dwithin", TOUCHING_METRES)
    links = scipy.sparse.coo_array((np.ones(pairs.shape[1]), pairs), (len(frames),) * 2)
    number, pieces = scipy.sparse.csgraph.connected_components(links, directed=False)
    places: list[list[Dated]] = [[] for _ in range(number)]
    for alike, piece in zip(frames.values(), pieces, strict=True):
        places[piece] += alike
    places = [sorted(place, key=lambda own: own.file.path) for place in places]
    return dict(zip(_names(places), places, strict=True))


def _names(places: Sequence[Sequence[Dated]]) -> list[str]:
    """The words that a place's maps all have in their names, and another's do not."""
    shared = []
    for place in places:
        first, *others = (re.findall(r"[^\W_]+", without_dates(m.file.path.stem)) for m in place)
        shared.append([word for word in first if all(word in own for own in others)])
    # A bare number or letter says little without the others.
    telling = [[w for w in own if not all(w in other for other in shared)] for own in shared]
    for words, shortest in (telling, 3), (shared, 1):
        names = ["_".join(own)[:LONGEST_NAME] for own in words]
        if len({name.lower() for name in names if len(name) >= shortest} - {"all"}) == len(places):
            return names
    return [f"place {number}" for number in range(1, len(places) + 1)]


def _outlines(frames: Sequence[Sequence[MapFile]]) -> np.ndarray:
    """Of what the maps of each frame observed, in metres on a plane round the first."""
    rings = [files[0].surface.degrees(*_observed(files).T) for files in frames]
    lon, lat = (own[0] for own in rings[0])
    local = f"+proj=aeqd +lon_0={lon} +lat_0={lat} +ellps=WGS84"
    plane = Transformer.from_crs("EPSG:4326", local, always_xy=True)
    points = [np.column_stack(plane.transform(*ring)) for ring in rings]
    return shapely.convex_hull(
        [shapely.MultiPoint(xy[np.isfinite(xy).all(axis=1)]) for xy in points]
    )


def _observed(files: Sequence[MapFile]) -> np.ndarray:
    """Points round their pixels that have a class, as (column, row). With none, the centre."""
    shape, points = files[0].shape, []
    for box in tiles(shape):
        is_seen = np.zeros(box[2:], bool)
        for file in files:
            if not is_seen.all():
                is_seen |= file.read(box) != NOT_PREDICTED
        rows = np.flatnonzero(is_seen.any(axis=1))
        for cols in is_seen.argmax(axis=1), box.width - is_seen[:, ::-1].argmax(axis=1):
            points += [np.column_stack([box.col + cols[rows], box.row + rows + n]) for n in (0, 1)]
    if not len(found := np.concatenate(points)):
        return np.array([shape[::-1]]) / 2
    # A line through them has the same hull, and is far quicker to make.
    return shapely.get_coordinates(shapely.LineString(found).convex_hull.segmentize(max(shape) / 4))
