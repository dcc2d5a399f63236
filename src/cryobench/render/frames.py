"""What goes round a map, on a page or in a picture: coordinates, a scale bar and north."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from contourpy import contour_generator

from cryobench.geo.surface import Surface
from cryobench.render.charts import round_ticks

GRATICULE_POINTS, MOST_TICKS = 65, 4


class Frame(NamedTuple):
    """Places are in a raster's columns and rows. `aspect` is its true width over its height.

    `below` and `beside` are the labels at its edges, and `within` those of the graticule round a
    pole. `scale` is a length in columns, true at the centre, with its label. `north` is in degrees
    clockwise from the top.
    """

    aspect: float
    scale: tuple[float, str]
    below: dict[float, str]
    beside: dict[float, str]
    graticule: list[np.ndarray]
    within: dict[tuple[float, float], str]
    north: float | None


def frame_of(surface: Surface) -> Frame:
    (height, width), (tall, wide, _) = surface.shape, surface.central_size
    aspect, scale = width * wide / (height * tall), _scale(surface)
    rooms = min(aspect, 1), min(1 / aspect, 1)
    cols, rows = np.meshgrid(*(np.linspace(0, n, GRATICULE_POINTS) for n in (width, height)))
    degrees = np.array(surface.degrees(cols, rows)) if surface.is_on_earth else np.array(np.nan)
    if not np.isfinite(degrees).all():
        below, beside = map(_thinned, (round_ticks(0, n, finest=1) for n in (width, height)), rooms)
        return Frame(aspect, scale, below, beside, [], {}, None)
    (lon, lat), middle = degrees, (GRATICULE_POINTS // 2,) * 2
    lon = (lon - lon[middle] + 180) % 360 + lon[middle] - 180
    # Round a pole, longitude jumps.
    has_pole = np.ptp(lon) > 180
    fields = {"NS": lat} if has_pole else {"EW": lon, "NS": lat}
    levels = {key: round_ticks(own.min(), own.max(), MOST_TICKS + 1) for key, own in fields.items()}
    lines = [
        (level, np.asarray(line))
        for key, own in fields.items()
        for level in levels[key]
        for line in contour_generator(cols, rows, own).lines(level)
    ]
    graticule = [line for _, line in lines]
    if has_pole:
        within = {tuple(line[len(line) // 2]): _in_degrees(level, "NS") for level, line in lines}
        return Frame(aspect, scale, {}, {}, graticule, within, None)
    shrink = {"EW": math.cos(math.radians(lat[middle])), "NS": 1}

    def ticks(edge: tuple[int | slice, ...], places: np.ndarray) -> dict[float, str]:
        key = max(fields, key=lambda key: np.ptp(fields[key][edge]) * shrink[key])
        found = _crossings(fields[key][edge], places[edge], levels[key])
        return {place: _in_degrees(found[place], key) for place in sorted(found)}

    below, beside = map(_thinned, (ticks(np.s_[-1, :], cols), ticks(np.s_[:, 0], rows)), rooms)
    down, across = (slope[middle] for slope in np.gradient(lat))
    north = math.degrees(math.atan2(across / (wide * width), -down / (tall * height)))
    return Frame(aspect, scale, below, beside, graticule, {}, north)


def _scale(surface: Surface) -> tuple[float, str]:
    """In pixels if the raster has no size."""
    side = surface.central_size[1]
    most = side * surface.shape[1] / 4
    decade = 10 ** math.floor(math.log10(most))
    length = max(step * decade for step in (1, 2, 5) if step * decade <= most)
    metres = f"{length / 1000:g} km" if length >= 1000 else f"{length:g} m"
    return length / side, metres if surface.has_size else f"{length:g} px"


def _thinned(ticks: dict[float, str], room: float) -> dict[float, str]:
    """So that labels do not touch on an edge with this share of the longer one's length."""
    return dict(list(ticks.items())[:: math.ceil(len(ticks) / (MOST_TICKS * room)) or 1])


def _crossings(
    values: np.ndarray, places: np.ndarray, levels: Iterable[float]
) -> dict[float, float]:
    found = {}
    for level in levels:
        for i in np.flatnonzero(np.diff(values >= level)):
            share = (level - values[i]) / (values[i + 1] - values[i])
            found[places[i] + share * (places[i + 1] - places[i])] = level
    return found


def _in_degrees(value: float, letters: str) -> str:
    value = round((value + 180) % 360 - 180, 7)
    return f"{abs(value):.9g}°{letters[int(value < 0)]}"
