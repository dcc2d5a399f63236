"""A picture of a scene beside its map, fit for a slide."""

import textwrap
import warnings
from pathlib import Path

import matplotlib
import numpy as np
import shapely
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from cryobench.core.bands import in_words
from cryobench.core.labels import NOT_PREDICTED
from cryobench.predict.prediction import Prediction
from cryobench.predict.records import Map
from cryobench.predict.zonal import Zoning
from cryobench.render import figures
from cryobench.render.pictures import class_colours, palette, shown_bands, stretched
from cryobench.render.words import amount

WIDTH, DPI = 13.33, 144
OUTLINE = "#e6007e"
MOST_CLASSES_LISTED, MOST_ZONES_NAMED = 20, 12


def write_quicklook(path: Path, prediction: Prediction, made: Map, zoning: Zoning | None) -> None:
    model, thumbnail, surface = prediction.model, prediction.thumbnail, prediction.surface
    bands = shown_bands(model.meanings)
    image = stretched(thumbnail.pixels, bands)
    colours = palette(len(model.classes))[thumbnail.classes]
    tinted = 0.65 * colours + 0.35 * image.mean(axis=2, keepdims=True)
    titles = ", ".join(in_words(model.meanings[band]) for band in bands), "map"
    rows, cols = np.multiply(thumbnail.classes.shape, thumbnail.step)
    caption = textwrap.fill(made.caption(model.classes[:MOST_CLASSES_LISTED]), 165)

    style = {"text.parse_math": False, "font.size": 12}
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        height = 2.3 + 5.9 * figures.map_shape(surface) + 0.17 * caption.count("\n")
        figure = Figure((WIDTH, height), layout="constrained")
        grid = figure.add_gridspec(2, 2, height_ratios=(1, 0.01))
        for place, picture, title in zip((0, 1), (image, tinted), titles, strict=True):
            axes = figure.add_subplot(grid[0, place], title=title)
            picture = figures.hatched(picture, thumbnail.classes == NOT_PREDICTED)
            figures.draw_map(axes, picture, surface, extent=(0, cols, rows, 0))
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


def _draw_zones(axes: Axes, zoning: Zoning, tolerance: float) -> None:
    outlines = shapely.simplify(zoning.outlines, tolerance)
    lines = list(map(shapely.get_coordinates, shapely.get_rings(shapely.get_parts(outlines))))
    width = 1.1 if len(outlines) < 200 else 0.3
    axes.add_collection(LineCollection(lines, colors=OUTLINE, linewidths=width), autolim=False)
    for name, (x, y) in zoning.label_points(MOST_ZONES_NAMED).items():
        axes.text(x, y, name, size=9, ha="center", path_effects=figures.HALO, clip_on=True)


def _keys(made: Map, has_zones: bool) -> dict[str, Artist]:
    colours = dict(zip(made.pixels, class_colours(len(made.pixels)), strict=True))
    largest = sorted(made.pixels, key=made.pixels.__getitem__, reverse=True)[:MOST_CLASSES_LISTED]
    keys: dict[str, Artist] = {}
    for name in filter(largest.__contains__, made.pixels):
        area = amount((made.area_km2 or {}).get(name), made.pixels[name]).replace("km2", "km²")
        seen = " seen" * (made.observed < 1)
        keys[f"{name}, {area}{seen}" if made.observed else name] = Patch(color=colours[name])
    keys["not observed"] = Patch(facecolor="#ebebeb", edgecolor="#787878", hatch="////")
    return keys | ({"zones": Line2D([], [], color=OUTLINE)} if has_zones else {})
