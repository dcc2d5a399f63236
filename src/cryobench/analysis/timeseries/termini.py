"""The position of a calving front on each date, along a centre line or in a box, and its lines."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from cryobench.analysis.timeseries.cloud import CLOUDY, Screen
from cryobench.analysis.timeseries.stack import Stack
from cryobench.core.errors import DataError
from cryobench.core.labels import NOT_PREDICTED
from cryobench.core.progress import log
from cryobench.core.text import few
from cryobench.geo.surface import Surface
from cryobench.geo.vectors.features import Features
from cryobench.geo.vectors.placing import read_overlay, shapes_in_pixels
from cryobench.geo.vectors.writing import writing_geopackage
from cryobench.metrics.shapes import ICE, WATER, ice_ends, overrun_ends
from cryobench.metrics.trends import bridge
from cryobench.predict.map_files import values_at
from cryobench.predict.vectors import WIDEST_GAP_PIXELS, front_lines
from cryobench.predict.zonal import feature_names
from cryobench.render.words import percent

SAMPLES_A_PIXEL = 4
MOST_TRANSECTS, MOST_SAMPLES, MOST_GAUGES = 100, 200_000, 1000
# Of the rectangle that holds it. A box that was drawn by hand is not quite one.
LEAST_FILLED = 0.8
# Cloud is looked for where it moves a front by this much.
LEAST_CLOUD_PIXELS = 1.5


@dataclass(frozen=True)
class Gauge:
    """A line or a box, in columns and rows. Each of its `ways` is a set of parallel transects, as
    (transect, sample, 2), with the length of a step. The maps decide which runs out to sea."""

    name: str
    shape: shapely.Geometry
    ways: list[tuple[np.ndarray, float]]


@dataclass(frozen=True)
class Terminus:
    """`positions` are by date, from the gauge's upstream end, and NaN where `reasons` says why.
    `points` are where they lie on its middle transect. A `doubtful` date is used though it stands
    out. `resolution` is the step in which a position is measured."""

    gauge: Gauge
    positions: np.ndarray
    points: np.ndarray
    observed: np.ndarray
    reasons: list[str]
    doubtful: np.ndarray
    resolution: float


def read_gauges(path: Path, surface: Surface, are_boxes: bool, may_miss: bool) -> list[Gauge]:
    """With `may_miss`, those that lie elsewhere are passed over."""
    features = read_overlay(path, None, "" if are_boxes else "Line")
    rows = np.flatnonzero(shapely.get_dimensions(features.shapes) == 1 + are_boxes)
    kind = "polygons" if are_boxes else "lines"
    if not 0 < len(rows) <= MOST_GAUGES:
        raise DataError(
            f"{path} holds {len(rows):,} {kind}. Give 1 to {MOST_GAUGES:,} lines with "
            "--centre-line, or as many boxes with --box"
        )
    if others := [f"feature {number}" for number in np.delete(features.ids, rows)]:
        log.warning("%s: these are not %s, and are left out: %s", path, kind, few(others))
    names = feature_names(features, rows, None)
    named = zip(rows.tolist(), names, strict=True)
    return [own for row, name in named if (own := _gauge(features, row, name, surface, may_miss))]


def _gauge(
    features: Features, row: int, name: str, surface: Surface, may_miss: bool
) -> Gauge | None:
    shape, called = features.shapes[row], f"'{name}' in {features.path}"
    is_line = shapely.get_dimensions(shape) == 1
    parts = shapely.get_parts(shapely.line_merge(shape) if is_line else shape)
    if len(parts) != 1:
        raise DataError(f"{called} is in {len(parts)} pieces. Draw it as one")
    [shape] = shapes_in_pixels(features, parts, surface)
    height, width = surface.shape
    if not (np.isfinite(shape.bounds).all() and shape.intersects(shapely.box(0, 0, width, height))):
        if may_miss:
            return None
        raise DataError(f"{called} does not lie on the maps. Check its coordinates")
    if not WIDEST_GAP_PIXELS <= shape.length <= MOST_SAMPLES / SAMPLES_A_PIXEL:
        raise DataError(
            f"{called} is {shape.length:,.1f} px long, and must be {WIDEST_GAP_PIXELS} to "
            f"{MOST_SAMPLES // SAMPLES_A_PIXEL:,}. Check its coordinates"
        )
    # In a plane of true lengths, because a pixel need not be square.
    sides = surface.sizes(shape.centroid.y, shape.centroid.x)[1::-1]
    flat, step = shapely.transform(shape, lambda xy: xy * sides), sides.min() / SAMPLES_A_PIXEL
    if is_line:
        along = _centres(flat.length / step)
        points = shapely.get_coordinates(flat.interpolate(along, normalized=True))
        ways = [(points[None] / sides, float(surface.lengths(np.array([shape]))[0]) / len(along))]
    else:
        rectangle = flat.minimum_rotated_rectangle
        if not flat.area > LEAST_FILLED * rectangle.area:
            raise DataError(f"{called} is far from a rectangle. Draw one, or a centre line")
        corner, first, _, second, _ = shapely.get_coordinates(rectangle)
        ways = []
        for down, across in (first - corner, second - corner), (second - corner, first - corner):
            along = _centres(np.hypot(*down) / step)[:, None]
            starts = _centres(min(np.hypot(*across) / sides.min(), MOST_TRANSECTS))[:, None, None]
            points = (corner + starts * across + along * down) / sides
            ways.append((points, float(np.hypot(*down)) / len(along)))
    return Gauge(name, shape, ways)


def _centres(steps: float) -> np.ndarray:
    """Of equal steps from 0 to 1."""
    return (np.arange(math.ceil(steps - 1e-6)) + 0.5) / math.ceil(steps - 1e-6)


def terminus(
    stack: Stack,
    gauge: Gauge,
    front: tuple[int, int],
    set_aside: Sequence[str],
    least: float,
    screen: Screen,
) -> Terminus:
    """A front through time, less the dates that cloud has spoilt."""
    ways = [way for points, step in gauge.ways for way in _both_ways(stack, points, step, front)]
    found = _followed(stack, gauge, ways, set_aside, least)
    pixel = SAMPLES_A_PIXEL * ways[0].step
    smallest = np.array([LEAST_CLOUD_PIXELS * pixel])
    cloudy, doubtful = np.zeros((2, len(stack.dates)), bool)
    for own in stack.by_pass.values():
        odd = screen.only(own)(found.positions[None, own], smallest, can_fill=False)
        [cloudy[own]], [doubtful[own]] = odd
    reasons = [CLOUDY if is_odd else own for is_odd, own in zip(cloudy, set_aside, strict=True)]
    clear = _followed(stack, gauge, ways, reasons, least)
    return replace(clear, doubtful=doubtful, observed=found.observed)


def _followed(
    stack: Stack, gauge: Gauge, ways: Sequence["_Way"], set_aside: Sequence[str], least: float
) -> Terminus:
    """In a box it is the mean over the transects that ever show a front: the ice's area over its
    width. A transect that is hidden on one date is filled from the dates around it."""
    trusted = np.array([not reason for reason in set_aside])
    way = max(ways, key=lambda way: way.leaning[trusted].sum())
    is_found = np.isfinite(way.ends) & trusted[:, None]
    # A transect along a rock wall shows a front only now and then.
    found = is_found.sum(axis=0)
    is_blank = ~is_found & ~way.is_hidden & np.isnan(way.overruns)
    usual = (found > 0) & ((found >= is_blank[trusted].sum(axis=0)) | (len(found) == 1))
    observed = is_found[:, usual].sum(axis=1) / max(usual.sum(), 1)
    ends = np.where(trusted[:, None], np.where(is_found, way.ends, way.overruns), np.nan)[:, usual]
    is_hidden, points, step = way.is_hidden[:, usual], way.points, way.step
    before, after, weight = bridge(stack.days, np.isfinite(ends))
    earlier, later = (np.take_along_axis(ends, dates, axis=0) for dates in (before, after))
    means = (earlier + weight * (later - earlier)).sum(axis=1) / max(usual.sum(), 1)

    def reason(index: int) -> str:
        if observed[index] and observed[index] >= least:
            return ""
        if observed[index]:
            return f"{percent(observed[index])} of the front found"
        return "the front is hidden" if is_hidden[index].any() else "no front found"

    reasons = [own or reason(index) for index, own in enumerate(set_aside)]
    means[[bool(reason) for reason in reasons]] = np.nan
    middle = points[len(points) // 2]
    places = [np.interp(means, np.arange(len(middle)) + 0.5, values) for values in middle.T]
    doubtful, resolution = np.zeros(len(means), bool), SAMPLES_A_PIXEL * step / max(usual.sum(), 1)
    return Terminus(
        gauge, means * step, np.column_stack(places), observed, reasons, doubtful, resolution
    )


class _Way(NamedTuple):
    """Transects that run one way. `leaning` is how well each date has ice first and water last.
    The next three are by date and transect."""

    leaning: np.ndarray
    ends: np.ndarray
    overruns: np.ndarray
    is_hidden: np.ndarray
    points: np.ndarray
    step: float


def _both_ways(
    stack: Stack, points: np.ndarray, step: float, front: tuple[int, int]
) -> Iterator[_Way]:
    cols, rows = np.floor(points.reshape(-1, 2)).astype(int).T
    doubt, samples = WIDEST_GAP_PIXELS * SAMPLES_A_PIXEL, points.shape[1]
    falling, found = np.linspace(1, -1, samples) / samples, {1: list[tuple](), -1: list[tuple]()}
    for index in range(len(stack.dates)):
        values = values_at(partial(stack.read, index), rows, cols).reshape(points.shape[:2])
        for way, by_date in found.items():
            own = values[:, ::way]
            sides = np.select([own == front[0], own == front[1]], [ICE, WATER]).astype(np.int8)
            hidden = own == NOT_PREDICTED
            ends = ice_ends(sides, hidden, doubt), overrun_ends(sides, hidden)
            by_date.append(((sides @ falling).mean(), *ends, hidden.any(axis=1)))
    for way, by_date in found.items():
        leaning, found_ends, overruns, is_hidden = map(np.array, zip(*by_date, strict=True))
        yield _Way(leaning, found_ends, overruns, is_hidden, points[:, ::way], step)


def write_lines(
    path: Path,
    stack: Stack,
    front: tuple[int, int],
    termini: Sequence[Terminus],
    set_aside: Sequence[str],
) -> list[np.ndarray]:
    """Returns each date's fronts, in columns and rows."""
    surface, dates = stack.surface, np.array(stack.dates, "datetime64[D]")
    none = np.zeros(0, object), np.zeros(0)
    found = [
        none if reason else front_lines(partial(stack.read, index), surface, *front)
        for index, reason in enumerate(set_aside)
    ]
    lines, km = zip(*found, strict=True)
    with writing_geopackage(path, surface.where.map_crs) as package:
        fields = {"date": dates.repeat(list(map(len, lines))), "length_km": np.concatenate(km)}
        package.add("fronts", "LineString", surface.on_map(np.concatenate(lines)), fields)
        for own in termini:
            used = np.isfinite(own.positions)
            fields = {
                "date": dates[used],
                "front": np.full(used.sum(), own.gauge.name, object),
                f"position_{stack.length_unit}": own.positions[used],
            }
            points = surface.on_map(shapely.points(own.points[used]))
            package.add("positions", "Point", points, fields)
    return list(lines)
