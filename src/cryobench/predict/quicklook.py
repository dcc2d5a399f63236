"""A picture of a scene beside its map, fit for a slide."""

import textwrap
import warnings
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import shapely
from matplotlib import patheffects
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from cryobench.core.labels import NOT_PREDICTED
from cryobench.predict.prediction import Prediction
from cryobench.predict.records import Map
from cryobench.predict.zonal import Zoning
from cryobench.render.frames import Frame, frame_of
from cryobench.render.pictures import class_colours, palette, picture_in_words, stretched
from cryobench.render.words import amount

WIDTH, DPI = 13.33, 144
OUTLINE = "#e6007e"
MOST_CLASSES_LISTED, MOST_ZONES_NAMED = 20, 12
HALO = [patheffects.withStroke(linewidth=3, foreground="white")]
HATCH, HATCH_GROUND, STRIPES_ACROSS = 120, 235, 90


def write_quicklook(path: Path, prediction: Prediction, made: Map, zoning: Zoning | None) -> None:
    model, thumbnail, surface = prediction.model, prediction.thumbnail, prediction.surface
    image, frame = stretched(thumbnail.pixels, model.meanings), frame_of(surface)
    colours = palette(model.classes)[thumbnail.classes]
    tinted = 0.65 * colours + 0.35 * image.mean(axis=2, keepdims=True)
    titles = picture_in_words(model.meanings), "map"
    rows, cols = np.multiply(thumbnail.classes.shape, thumbnail.step)
    caption = textwrap.fill(made.caption(model.classes[:MOST_CLASSES_LISTED]), 165)

    style = {"text.parse_math": False, "font.size": 12}
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        height = 2.3 + 5.9 * np.clip(1 / frame.aspect, 0.25, 1) + 0.17 * caption.count("\n")
        figure = Figure((WIDTH, height), layout="constrained")
        grid = figure.add_gridspec(2, 2, height_ratios=(1, 0.01))
        for place, picture, title in zip((0, 1), (image, tinted), titles, strict=True):
            axes = figure.add_subplot(grid[0, place], title=title)
            picture = _hatched(picture, thumbnail.classes == NOT_PREDICTED)
            axes.imshow(picture, extent=(0, cols, rows, 0))
            _draw_frame(axes, frame, *surface.shape)
            if zoning:
                _draw_zones(axes, zoning, thumbnail.step / 2)
            axes.tick_params(labelsize=10)
        below = figure.add_subplot(grid[1, :])
        below.set_axis_off()
        keys = _keys(made, bool(zoning))
        below.legend(list(keys.values()), list(keys), loc="upper center", ncols=4, frameon=False)
        date = f", {made.date}" if made.date and str(made.date) not in made.path.stem else ""
        unfit = ": the model is not fit for use" * bool(model.unfit)
        figure.suptitle(f"{made.path.stem}{date}{unfit}", size=15)
        figure.supxlabel(caption, size=10)
        figure.savefig(path, dpi=DPI)


def _hatched(picture: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """Stripes, because plain grey could be rock or cloud."""
    period = max(max(gaps.shape) // STRIPES_ACROSS, 4)
    stripes = np.where(
        np.indices(gaps.shape).sum(axis=0) % period < period / 3, HATCH, HATCH_GROUND
    )
    return np.where(gaps[..., None], stripes[..., None], picture).astype(np.uint8)


def _draw_frame(axes: Axes, frame: Frame, height: int, width: int) -> None:
    def write(text: str, place: tuple[float, float], points: tuple[int, int], **style: Any) -> None:
        axes.annotate(
            text, place, points, "data", "offset points", ha="center", va="center", **style
        )

    axes.add_collection(LineCollection(frame.graticule, colors="white", linewidths=0.5, alpha=0.6))
    for axis, ticks in (axes.xaxis, frame.below), (axes.yaxis, frame.beside):
        axis.set_ticks(list(ticks), list(ticks.values()))
    for place, text in frame.within.items():
        write(text, place, (0, 0), path_effects=HALO)
    (length, label), start, foot = frame.scale, 0.04 * width, 0.95 * height
    for colour, thickness in ("white", 7), ("black", 3.5):
        axes.hlines(foot, start, start + length, colour, linewidth=thickness)
    write(label, (start + length / 2, foot), (0, 12), path_effects=HALO)
    if frame.north is not None:
        arrow = {"boxstyle": "rarrow,pad=0.25", "fc": "white", "ec": "black", "lw": 0.8}
        write("     ", (width, 0), (-24, -26), rotation=90 - frame.north, bbox=arrow)
        write("N", (width, 0), (-24, -26), fontsize=9)
    axes.set(xlim=(0, width), ylim=(height, 0), aspect=width / height / frame.aspect)


def _draw_zones(axes: Axes, zoning: Zoning, tolerance: float) -> None:
    outlines = shapely.simplify(zoning.outlines, tolerance)
    lines = list(map(shapely.get_coordinates, shapely.get_rings(shapely.get_parts(outlines))))
    width = 1.1 if len(outlines) < 200 else 0.3
    axes.add_collection(LineCollection(lines, colors=OUTLINE, linewidths=width), autolim=False)
    for name, (x, y) in zoning.label_points(MOST_ZONES_NAMED).items():
        axes.text(x, y, name, size=9, ha="center", path_effects=HALO, clip_on=True)


def _keys(made: Map, has_zones: bool) -> dict[str, Artist]:
    colours = dict(zip(made.pixels, class_colours(list(made.pixels)), strict=True))
    largest = sorted(made.pixels, key=made.pixels.__getitem__, reverse=True)[:MOST_CLASSES_LISTED]
    keys: dict[str, Artist] = {}
    for name in filter(largest.__contains__, made.pixels):
        area = amount((made.area_km2 or {}).get(name), made.pixels[name]).replace("km2", "km²")
        seen = " seen" * (made.observed < 1)
        keys[f"{name}, {area}{seen}" if made.observed else name] = Patch(color=colours[name])
    keys["not observed"] = Patch(facecolor="#ebebeb", edgecolor="#787878", hatch="////")
    return keys | ({"zones": Line2D([], [], color=OUTLINE)} if has_zones else {})
