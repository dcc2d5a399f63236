"""Labels that lie beside the image's edges instead of on them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cryobench.core.hashing import content_key
from cryobench.core.parallel import map_on_cores
from cryobench.core.pixels import combine
from cryobench.core.progress import count
from cryobench.datasets.audit.scenes import Item
from cryobench.datasets.edges import EdgeFit, Peak, best_fit, edge_fit
from cryobench.datasets.inspection import INSPECTION_VERSION
from cryobench.datasets.manifest import Finding, Source, Tile
from cryobench.geo.ground import affine_map, to_degrees

MOST_TILES = 256
MOST_IN_PLACE = 0.8
COMPASS = ("north", "north-east", "east", "south-east", "south", "south-west", "west", "north-west")
ADVICE = "Check the georeferencing and dates of both, and view one over the other"


class _Proof(NamedTuple):
    """What it takes to believe a shift: see `Peak`. The shift is in pixels."""

    least_height: float
    most_rival: float
    smallest_shift: float

    def clear_fit(self, fits: Sequence[EdgeFit]) -> Peak | None:
        peak = best_fit(fits)
        is_clear = peak and peak.height >= self.least_height and peak.rival <= self.most_rival
        return peak if is_clear else None

    def is_off(self, peak: Peak) -> bool:
        is_far = math.hypot(peak.down, peak.right) >= self.smallest_shift
        return is_far and peak.in_place < MOST_IN_PLACE


# A single pixel may be rounding, or the habit of a drawing tool.
TOGETHER = _Proof(6, 0.7, 2)
# Each image is another chance of a false alarm, so one alone must be clearer.
ALONE = _Proof(7, 0.55, 3)


def shifted_labels(items: Sequence[Item], cache: dict[str, EdgeFit]) -> Iterator[Finding]:
    """`cache` is brought up to date."""
    fits = _measured(items, cache)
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
            yield Finding(kind="shifted labels", summary=summary, cases=list(map(str, alike)))
            off = {item: peak for item, peak in off.items() if item in others}
    if off:
        yield Finding(
            kind="shifted labels",
            summary=f"the labels of {count(len(off), 'image')}, of {len(fits):,} measured, are "
            f"shifted from the image's edges. {ADVICE}",
            cases=[f"{item} by {_described(peak, [item.source])}" for item, peak in off.items()],
        )


def _key(tile: Tile) -> str:
    return content_key(INSPECTION_VERSION, tile.image_hash, tile.label_hash)


def _measured(items: Sequence[Item], cache: dict[str, EdgeFit]) -> dict[Item, list[EdgeFit]]:
    """A fixed number of tiles, chosen by their content and spread over the images."""
    ranked = [
        (rank, tile.image_hash, index, tile)
        for index, item in enumerate(items)
        for rank, tile in enumerate(
            sorted(
                (tile for tile in item.tiles if np.count_nonzero(tile.class_pixels) > 1),
                key=lambda tile: tile.image_hash,
            )
        )
    ]
    chosen: dict[Item, list[Tile]] = {}
    first = sorted(ranked, key=lambda entry: entry[:3])[:MOST_TILES]
    # From the top down, because a PNG can be read in no other way.
    for *_, index, tile in sorted(first, key=lambda entry: (entry[2], entry[3].box)):
        chosen.setdefault(items[index], []).append(tile)

    def measure(item: Item) -> dict[str, EdgeFit]:
        with item.sample.open() as reader:
            new = [tile for tile in chosen[item] if _key(tile) not in cache]
            return {_key(tile): edge_fit(combine(reader.read(tile.box))) for tile in new}

    known = {
        _key(t): cache[_key(t)] for tiles in chosen.values() for t in tiles if _key(t) in cache
    }
    if waiting := [i for i, tiles in chosen.items() if any(_key(t) not in cache for t in tiles)]:
        for found in map_on_cores(measure, waiting, "compare labels with edges"):
            known |= found
    cache.clear()
    cache.update(known)
    fits = {item: [known[_key(tile)] for tile in tiles] for item, tiles in chosen.items()}
    return {item: found for item, found in fits.items() if any(fit.length for fit in found)}


def _described(peak: Peak, sources: Sequence[Source]) -> str:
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


def _on_ground(peak: Peak, source: Source) -> tuple[float, str]:
    """The shift's length in metres, or NaN, and its bearing from true north, if known."""
    from pyproj import Geod

    size, bearing = source.pixel_size(), ""
    if size and source.place and (degrees := to_degrees(source.place.crs)):
        row, col = (side / 2 for side in source.shape)
        cols, rows = np.array([col, col + peak.right]), np.array([row, row + peak.down])
        lon, lat = degrees.transform(*affine_map(source.place.transform, cols, rows))
        azimuth, *_ = Geod(ellps="WGS84").inv(lon[0], lat[0], lon[1], lat[1])
        bearing = COMPASS[round(azimuth / 45) % 8] if math.isfinite(azimuth) else ""
    metres = math.hypot(peak.down * size.height, peak.right * size.width) if size else math.nan
    return metres, bearing
