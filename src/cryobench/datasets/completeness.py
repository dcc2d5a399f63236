"""Ask whether polygons are complete, where much ground outside them looks like their inside.

A forest learns to tell the inside from the outside. Ground that it takes for the inside, over the
share of unseen polygons that it finds, estimates what was not drawn. That stays high at any
strictness for undrawn objects, and falls for a class that is only hard. See docs/labels.md.
"""

import io
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import scipy
from PIL import Image

from cryobench.core.errors import DataError
from cryobench.core.hashing import content_key, seeded_order
from cryobench.core.labels import NO_DATA, Pixels, combine
from cryobench.core.tiling import LARGEST_WHOLE_SIDE, Box
from cryobench.datasets.declaration import Dataset, Sample
from cryobench.datasets.inspection import Inspection, InspectionCache
from cryobench.datasets.manifest import SampleRecord, tiles_key
from cryobench.render.pictures import stretched

if TYPE_CHECKING:
    from sklearn.ensemble import ExtraTreesClassifier

# Raise this when the same labels would get another answer.
VERSION = 1
# Read from images with polygons, and again from those with none.
MOST_PIXELS = 6_000_000
INSIDE, OUTSIDE, OUTSIDE_LEARNT = 3000, 40_000, 8000
# With fewer pixels, chance decides.
FEWEST_INSIDE, FEWEST_OUTSIDE = 20, 4000
# The shares of the polygons' pixels that the forest is set to find.
RECALLS = np.array([0.25, 0.5, 0.75])
# Undrawn over drawn area. Less is believed if it hardly grows from the strictest setting on.
MOST_UNDRAWN, MOST_IF_STEADY, STEADY = 1.0, 0.4, 1.5
# In mere noise, over this share of the outside is similar, and neighbours are less correlated.
MOST_SIMILAR, LEAST_PATTERN = 0.6, 0.3
# In pixels: what may be an outline's own error, and the squares that are held out together.
RIM, SQUARE = 2, 32
PICTURE_SIDE = 600
DRAWN, SIMILAR = (0, 114, 178), (230, 159, 0)


class UndrawnError(DataError):
    """`picture` is a PNG."""

    picture = b""


class _Window(NamedTuple):
    sample: Sample
    source: SampleRecord
    box: Box
    class_pixels: np.ndarray


class _Points(NamedTuple):
    """`units` are held out whole: a class's pieces, and for the outside two sets of squares."""

    features: np.ndarray
    labels: np.ndarray
    units: np.ndarray
    windows: np.ndarray


def require_complete(
    dataset: Dataset,
    samples: Sequence[Sample],
    inspections: Sequence[Inspection],
    cache: InspectionCache,
) -> None:
    """Only where the ground outside the polygons is of the first class by default."""
    presumed = [
        (sample, found)
        for sample, found in zip(samples, inspections, strict=True)
        if found.label_files and found.label_files[0].is_presumed
    ]
    key = content_key(VERSION, tiles_key(tile for _, found in presumed for tile in found.tiles))
    windows = [window for pair in presumed for window in _windows(*pair)]
    if key == cache.complete or sum(w.class_pixels[0] for w in windows) < FEWEST_OUTSIDE:
        return
    totals = np.sum([window.class_pixels for window in windows], axis=0)
    chosen, points = _sampled(windows)
    for index in range(1, len(dataset.classes)):
        own = _Points(*(column[np.isin(points.labels, (0, index))] for column in points))
        if min(np.count_nonzero(own.labels), np.count_nonzero(own.labels == 0)) < FEWEST_INSIDE:
            continue
        hits, is_similar, forest, threshold = _look_alikes(own)
        each = max(totals[0] / OUTSIDE, 1) / RECALLS / totals[index]
        ratios, surely = hits * each, ((hits - 2 * np.sqrt(hits)) * each).min()
        if ratios.min() * totals[index] > MOST_SIMILAR * totals[0] and _is_noise(own.features):
            continue
        if surely >= (MOST_IF_STEADY if ratios[-1] <= STEADY * ratios[0] else MOST_UNDRAWN):
            window = chosen[np.bincount(own.windows[is_similar]).argmax()]
            error = _question(dataset, index, windows, window, ratios[1])
            error.picture = _picture(dataset, window, forest, threshold)
            raise error
    cache.complete = key


def _windows(sample: Sample, found: Inspection) -> Iterator[_Window]:
    """A small scene is taken whole, even if it was cut into blocks."""
    parts = [(tile.box, np.array(tile.class_pixels)) for tile in found.tiles]
    if max(found.source.shape) <= LARGEST_WHOLE_SIDE:
        parts = [(Box(0, 0, *found.source.shape), np.sum([own for _, own in parts], axis=0))]
    return (_Window(sample, found.source, box, own) for box, own in parts if own.any())


def _sampled(windows: Sequence[_Window]) -> tuple[list[_Window], _Points]:
    """The windows that were read, and points in them. Those outside stand for equal areas."""
    chosen, rates = [], []
    outside = sum(window.class_pixels[0] for window in windows)
    for has_polygons in True, False:
        alike = [window for window in windows if window.class_pixels[1:].any() == has_polygons]
        order = seeded_order(range(len(alike)), 0, str)
        read = np.cumsum([0, *(alike[n].box.area for n in order)])[:-1] < MOST_PIXELS
        if own := [alike[n] for n in sorted(np.compress(read, order))]:
            pixels = np.maximum(np.sum([window.class_pixels for window in own], axis=0), 1)
            rate = INSIDE / pixels
            rate[0] = OUTSIDE * sum(w.class_pixels[0] for w in alike) / outside / pixels[0]
            chosen += own
            rates += [rate] * len(own)
    rng, found, pieces = np.random.default_rng(0), [], 0
    for _, run in groupby(enumerate(chosen), lambda entry: id(entry[1].sample)):
        with (entries := list(run))[0][1].sample.open() as reader:
            for number, window in entries:
                image, labels = combine(reader.read(window.box))
                is_drawn = (labels > 0) & (labels < NO_DATA)
                units, more = scipy.ndimage.label(is_drawn)
                chance = np.zeros(256, np.float32)
                chance[: len(rates[number])] = rates[number]
                is_taken = rng.random(labels.shape, np.float32) < chance[labels]
                is_taken &= is_drawn | ~scipy.ndimage.maximum_filter(is_drawn, 2 * RIM + 1)
                at = rows, cols = np.nonzero(is_taken)
                squares = (rows // SQUARE + cols // SQUARE) % 2
                units = np.where(is_drawn[at], units[at] + pieces, squares)
                found.append((_features(image, *at), labels[at], units, np.full(len(rows), number)))
                pieces += more
    return chosen, _Points(*map(np.concatenate, zip(*found, strict=True)))


def _features(image: np.ndarray, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
    """For each band: its level, its roughness, and how it stands out near and far."""

    def around(*steps: int) -> np.ndarray:
        down = np.clip(rows + np.array(steps)[:, None], 0, image.shape[1] - 1)
        across = np.clip(cols + np.array(steps)[:, None], 0, image.shape[2] - 1)
        return (down[:, None] * image.shape[2] + across).reshape(len(steps) ** 2, -1)

    places, found = (around(-1, 0, 1), around(-4, -2, 0, 2, 4), around(-14, -7, 0, 7, 14)), []
    for band in image:
        close, near, far = (band.take(own).astype(np.float32) for own in places)
        level = close.mean(axis=0)
        found += [level, near.mean(axis=0), near.std(axis=0)]
        found += [level - near.mean(axis=0), level - far.mean(axis=0)]
    return np.column_stack(found)


def _is_noise(features: np.ndarray) -> bool:
    """No band shows anything that could have been drawn."""
    level, near = (own - own.mean(axis=0) for own in (features[:, ::5], features[:, 1::5]))
    together = (level * near).mean(axis=0)
    return bool((together <= LEAST_PATTERN * level.std(axis=0) * near.std(axis=0)).all())


def _look_alikes(points: _Points) -> tuple[np.ndarray, np.ndarray, "ExtraTreesClassifier", float]:
    """How many points outside pass for the inside at each of RECALLS, and which do at the middle
    one. Then a forest, with its threshold for the last."""
    from sklearn.ensemble import ExtraTreesClassifier

    is_inside, halves = points.labels > 0, points.units.copy()
    _, units, sizes = np.unique(points.units[is_inside], return_inverse=True, return_counts=True)
    loads, half_of = [0, 0], np.zeros(len(sizes), int)
    for unit in np.argsort(-sizes, kind="stable"):
        half_of[unit] = half = loads.index(min(loads))
        loads[half] += sizes[unit]
    # Where one polygon is nearly all, its own two halves must do.
    is_even = min(loads) >= len(units) / 10
    halves[is_inside] = half_of[units] if is_even else np.arange(len(units)) >= len(units) / 2
    if len(set(halves[~is_inside])) == 1:
        halves[~is_inside] = np.arange(np.count_nonzero(~is_inside)) % 2
    is_learnt = is_inside | (np.arange(len(halves)) % (len(halves) // OUTSIDE_LEARNT or 1) == 0)
    passes = np.zeros((len(halves), len(RECALLS)), bool)
    for half in 1, 0:
        unseen = halves == half
        forest = ExtraTreesClassifier(20, min_samples_leaf=20, random_state=0)
        forest.fit(points.features[is_learnt & ~unseen], is_inside[is_learnt & ~unseen])
        scores = forest.predict_proba(points.features[unseen])[:, 1]
        thresholds = np.quantile(scores[is_inside[unseen]], 1 - RECALLS)
        passes[unseen] = scores[:, None] >= thresholds
    passes[is_inside] = False
    return passes.sum(axis=0), passes[:, 1], forest, thresholds[-1]


def _question(
    dataset: Dataset, index: int, windows: Sequence[_Window], shown: _Window, ratio: float
) -> UndrawnError:
    own = [window for window in windows if window.class_pixels[index]]
    sizes = [window.source.pixel_size(window.box) for window in own]
    each = [size.area / 1e6 for size in sizes if size] if all(sizes) else [1] * len(own)
    drawn, unit = np.dot(each, [w.class_pixels[index] for w in own]), "km2" if all(sizes) else "px"
    areas = (
        f"{float(f'{area:.{n}g}'):,.10g} {unit}" for area, n in ((drawn, 3), (drawn * ratio, 2))
    )
    first, name = dataset.classes[0], dataset.classes[index]
    return UndrawnError(
        f"dataset {dataset.name}: is all the '{name}' drawn? The polygons cover "
        f"{next(areas)}, and roughly {next(areas)} outside them looks the same, as in "
        f"{shown.source.file}. That ground would be learnt and scored as '{first}'. "
        "Add one of these to the dataset:\n"
        "  labelled: all         if it is all drawn\n"
        "  labelled: done.gpkg   polygons around the ground on which it is all drawn\n"
        f"  outside: ignore       if the polygons are examples. Then mark some '{first}' too, "
        "in a second file of `masks` with a field `class`"
    )


def _picture(
    dataset: Dataset, window: _Window, forest: "ExtraTreesClassifier", threshold: float
) -> bytes:
    """The image, and beside it the same with the polygons and the similar ground."""
    with window.sample.open() as reader:
        image, labels = combine(reader.read(window.box))
    step = -(-max(labels.shape) // PICTURE_SIDE)
    small = Pixels(image[:, ::step, ::step], labels[::step, ::step])
    plain, at = stretched(small, dataset.bands), np.nonzero(small.labels == 0)
    marked = plain.copy()
    scores = forest.predict_proba(_features(image, at[0] * step, at[1] * step))[:, 1]
    marked[at[0][scores >= threshold], at[1][scores >= threshold]] = SIMILAR
    marked[(small.labels > 0) & (small.labels < NO_DATA)] = DRAWN
    both = np.hstack([plain, np.full_like(plain[:, :4], 255), marked])
    Image.fromarray(both).save(file := io.BytesIO(), "png")
    return file.getvalue()
