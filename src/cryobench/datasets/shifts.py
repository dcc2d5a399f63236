"""Find labels that are shifted from their images, by sliding their outlines over the edges.

docs/audit.md describes the method, and what it misses.
"""

import base64
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from pyproj import Geod
from scipy.fft import irfft2, next_fast_len, rfft2
from scipy.ndimage import gaussian_filter

from cryobench.core import tiling
from cryobench.core.diagnostics import Diagnostic
from cryobench.core.hashing import content_key
from cryobench.core.labels import NO_DATA, Pixels, combine
from cryobench.core.parallel import map_on_cores
from cryobench.core.text import count
from cryobench.datasets.inspection import EdgeFit
from cryobench.datasets.leaks import Item
from cryobench.datasets.manifest import SampleRecord, Tile
from cryobench.datasets.spool import Spool
from cryobench.geo.ground import affine_map, to_degrees

# Raise this when the same tile would give another fit: stored ones are then measured again.
EDGE_FIT_VERSION = 4
# In pixels, each way.
REACH = 32
SIDE = 2 * REACH + 1
MOST_BANDS = 8
SURROUNDINGS, BLOCK = 6, 3
# Outlines shorter than this, in pixels, fit something wherever they are put.
SHORTEST_OUTLINE = 60
# A longer outline counts for no more, so that one tile cannot outvote the rest.
LONGEST_OUTLINE = 2000
PEAK_RADIUS = 5

MOST_TILES = 256
MOST_IN_PLACE = 0.8
COMPASS = ("north", "north-east", "east", "south-east", "south", "south-west", "west", "north-west")
ADVICE = "Check the georeferencing and dates of both, and view one over the other"


class Peak(NamedTuple):
    """The labels lie `down` and `right` of where they fit best. `height` is that fit above the
    median one, in standard deviations. `in_place` is the fit where they are and `rival` the best
    one elsewhere, each as a share of the best."""

    down: int
    right: int
    height: float
    in_place: float
    rival: float


class _Proof(NamedTuple):
    """What it takes to believe a shift: see `Peak`. The shift is in pixels."""

    least_height: float
    most_rival: float
    smallest_shift: float

    def clear_fit(self, fits: Sequence[EdgeFit]) -> Peak | None:
        peak = _best_fit(fits)
        is_clear = peak and peak.height >= self.least_height and peak.rival <= self.most_rival
        return peak if is_clear else None

    def is_off(self, peak: Peak) -> bool:
        is_far = math.hypot(peak.down, peak.right) >= self.smallest_shift
        return is_far and peak.in_place < MOST_IN_PLACE


# A single pixel may be rounding, or the habit of a drawing tool.
TOGETHER = _Proof(6, 0.7, 2)
# Each image is another chance of a false alarm, so one alone must be clearer.
ALONE = _Proof(7, 0.55, 3)


def shifted_labels(
    items: Sequence[Item], known: dict[str, EdgeFit], spool: Spool
) -> Iterator[Diagnostic]:
    """`known` is brought up to date."""
    fits = _measured(_chosen(items), known, spool)
    alone = {item: peak for item, found in fits.items() if (peak := ALONE.clear_fit(found))}
    off = {item: peak for item, peak in alone.items() if ALONE.is_off(peak)}
    shared = TOGETHER.clear_fit([fit for found in fits.values() for fit in found])
    if shared and TOGETHER.is_off(shared):
        others = [
            i for i, p in alone.items() if math.dist(p[:2], shared[:2]) >= ALONE.smallest_shift
        ]
        if len(others) <= len(alone) / 2:
            alike = [item for item in fits if item not in others]
            but = f", in all but {len(others):,} of {len(fits):,} images measured" if others else ""
            shift = _described(shared, [item.source for item in alike])
            summary = f"the labels are shifted from the image's edges by {shift}{but}. {ADVICE}"
            yield Diagnostic("shifted labels", summary, cases=list(map(str, alike)))
            off = {item: peak for item, peak in off.items() if item in others}
    if off:
        yield Diagnostic(
            "shifted labels",
            f"the labels of {count(len(off), 'image')}, of {len(fits):,} measured, are "
            f"shifted from the image's edges. {ADVICE}",
            cases=[f"{item} by {_described(peak, [item.source])}" for item, peak in off.items()],
        )


def _key(tile: Tile) -> str:
    return content_key(EDGE_FIT_VERSION, tile.image_hash, tile.label_hash)


def _chosen(items: Sequence[Item]) -> dict[Item, list[Tile]]:
    """A fixed number of tiles, chosen by their content and spread over the images."""
    ranked = []
    for index, item in enumerate(items):
        mixed = [tile for tile in item.tiles if np.count_nonzero(tile.class_pixels) > 1]
        for rank, tile in enumerate(sorted(mixed, key=lambda tile: tile.image_hash)):
            ranked.append((rank, tile.image_hash, index, tile))
    first, chosen = sorted(ranked)[:MOST_TILES], defaultdict(list)
    # From the top down, because a PNG can be read in no other way.
    for *_, index, tile in sorted(first, key=lambda entry: (entry[2], entry[3].box)):
        chosen[items[index]].append(tile)
    return chosen


def _measured(
    chosen: dict[Item, list[Tile]], known: dict[str, EdgeFit], spool: Spool
) -> dict[Item, list[EdgeFit]]:
    """Of the images that have outlines enough. `known` is left with just these tiles' fits."""

    def measure(item: Item) -> dict[str, EdgeFit]:
        new = [tile for tile in chosen[item] if _key(tile) not in known]
        found = {_key(tile): _edge_fit(kept) for tile in new if (kept := spool.read(tile))}
        if rest := [tile for tile in new if _key(tile) not in found]:
            with item.sample.open() as reader:
                found |= {_key(tile): _edge_fit(combine(reader.read(tile.box))) for tile in rest}
        return found

    for measured in map_on_cores(measure, list(chosen), "compare labels with edges"):
        known |= measured
    for key in known.keys() - {_key(tile) for tiles in chosen.values() for tile in tiles}:
        del known[key]
    fits = {item: [known[_key(tile)] for tile in tiles] for item, tiles in chosen.items()}
    return {item: found for item, found in fits.items() if any(fit.length for fit in found)}


def _described(peak: Peak, sources: Sequence[SampleRecord]) -> str:
    """Metres and a bearing are given only if they hold for all of these images."""
    steps = [(peak.right, "right", "left"), (peak.down, "down", "up")]
    way = " and ".join(f"{abs(n)} px {ahead if n > 0 else back}" for n, ahead, back in steps if n)
    if peak.right and peak.down:
        way = f"{math.hypot(peak.down, peak.right):.1f} px, {way}"
    lengths, bearings = zip(*(_on_ground(peak, source) for source in sources), strict=True)
    ground = []
    if not np.isnan(lengths).any() and max(lengths) <= 1.1 * min(lengths):
        ground.append(f"{float(f'{np.median(lengths):.3g}'):,g} m")
    if len(set(bearings)) == 1 and bearings[0]:
        ground.append(bearings[0])
    return f"{way} ({' '.join(ground)})" if ground else way


def _on_ground(peak: Peak, source: SampleRecord) -> tuple[float, str]:
    """The shift's length in metres, or NaN, and its bearing from true north, if known."""
    size, bearing = source.pixel_size(), ""
    if size and source.place and (degrees := to_degrees(source.place.crs)):
        row, col = (side / 2 for side in source.shape)
        cols, rows = np.array([col, col + peak.right]), np.array([row, row + peak.down])
        lon, lat = degrees.transform(*affine_map(source.place.transform, cols, rows))
        azimuth, *_ = Geod(ellps="WGS84").inv(lon[0], lat[0], lon[1], lat[1])
        bearing = COMPASS[round(azimuth / 45) % 8] if math.isfinite(azimuth) else ""
    metres = math.hypot(peak.down * size.height, peak.right * size.width) if size else math.nan
    return metres, bearing


def _edge_fit(pixels: Pixels) -> EdgeFit:
    """Of the 512 px of a larger tile that have most outline."""
    height, width = pixels.labels.shape
    boxes = tiling.abutting(height, width, tiling.TILE_SIDE)
    box = max(boxes, key=lambda box: _outline_length(pixels.labels[box.slices]))
    labels = pixels.labels[box.slices]
    length = _outline_length(labels)
    if length < SHORTEST_OUTLINE or min(labels.shape) < 2 * SURROUNDINGS:
        return EdgeFit()
    bands = pixels.image[:: -(-len(pixels.image) // MOST_BANDS), *box.slices]
    size = [next_fast_len(max(side + REACH, SIDE), real=True) for side in labels.shape]
    spectrum = sum(
        rfft2(edges, size) * rfft2(_outline(labels, axis).astype(np.float32), size).conj()
        for axis, edges in enumerate(_edges(bands, labels != NO_DATA))
    )
    moves = np.arange(-REACH, REACH + 1)
    scores = irfft2(spectrum, size)[np.ix_(moves, moves)] / length
    return EdgeFit(length=length, scores=base64.b64encode(scores.astype("<f2").tobytes()).decode())


def _best_fit(fits: Sequence[EdgeFit]) -> Peak | None:
    """Of these tiles together. None if they have too little outline, or no edges."""
    fits = [fit for fit in fits if fit.length]
    if not fits:
        return None
    scores = np.average(
        [np.frombuffer(base64.b64decode(fit.scores), "<f2").astype(float) for fit in fits],
        axis=0,
        weights=[min(fit.length, LONGEST_OUTLINE) for fit in fits],
    ).reshape(SIDE, SIDE)
    scores -= np.median(scores)
    if (best := scores.max()) <= 0:
        return None
    row, col = divmod(int(scores.argmax()), SIDE)
    rows, cols = np.ogrid[:SIDE, :SIDE]
    rival = scores[np.hypot(rows - row, cols - col) > PEAK_RADIUS].max()
    in_place = scores[REACH, REACH]
    return Peak(REACH - row, REACH - col, best / scores.std(), in_place / best, rival / best)


def _neighbours(values: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    return (values[:-1], values[1:]) if axis == 0 else (values[:, :-1], values[:, 1:])


def _outline(labels: np.ndarray, axis: int) -> np.ndarray:
    first, second = _neighbours(labels, axis)
    return (first != second) & (first < NO_DATA) & (second < NO_DATA)


def _outline_length(labels: np.ndarray) -> int:
    return sum(int(np.count_nonzero(_outline(labels, axis))) for axis in (0, 1))


def _edges(image: np.ndarray, valid: np.ndarray) -> list[np.ndarray]:
    """Down and across: how far the step between two pixels stands out from those around it, in
    standard deviations. It is 0 where either has no data."""
    found, bands = [], image.astype(np.float32)
    # So that no square overflows.
    bands /= np.maximum(np.abs(bands).max(axis=(1, 2), keepdims=True), 1e-30)
    for axis in (0, 1):
        known = np.logical_and(*_neighbours(valid, axis))
        if not known.any():
            found.append(np.zeros(known.shape))
            continue
        is_whole, squares = known.all(), np.zeros(known.shape, np.float32)
        within = ... if is_whole else known
        for band in bands:
            # Steps first, so that the border of the data is not smoothed into an edge.
            steps = np.diff(band, axis=axis)
            steps = _smoothed(steps if is_whole else steps * known)
            squares += np.square(steps) / (steps[within].var() or np.inf)
        strength = np.sqrt(squares) * known
        near = _surroundings(strength)
        if not is_whole:
            near /= np.maximum(_surroundings(known.astype(np.float32)), 1e-6)
        # Rough ground has strong edges everywhere, and would draw every outline to it.
        strength /= near + (0.2 * strength[within].mean() or 1)
        strength = (strength - strength[within].mean()) / (strength[within].std() or np.inf)
        found.append(strength * known)
    return found


def _smoothed(values: np.ndarray) -> np.ndarray:
    """Over a deviation of one pixel, and not to scale. `gaussian_filter` takes much longer."""
    values = np.pad(values, 2, "symmetric")
    for _ in range(2):
        near, far = values[1:-3] + values[3:-1], values[:-4] + values[4:]
        values = (values[2:-2] + math.exp(-0.5) * near + math.exp(-2) * far).T
    return values


def _surroundings(values: np.ndarray) -> np.ndarray:
    """The mean round each pixel. It varies slowly, and so is worked out for blocks."""
    height, width = values.shape
    blocks = np.asarray(Image.fromarray(values).reduce(BLOCK))
    near = gaussian_filter(blocks, SURROUNDINGS / BLOCK)
    return near.repeat(BLOCK, axis=1).repeat(BLOCK, axis=0)[:height, :width]
