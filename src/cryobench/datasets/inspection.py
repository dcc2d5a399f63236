"""Decode a sample into tiles and measure it, and remember that for files that have not changed."""

import hashlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field

from cryobench.config.training import SMALLEST_CROP
from cryobench.core import tiling
from cryobench.core.diagnostics import Diagnostic
from cryobench.core.hashing import KEY_LENGTH, content_key
from cryobench.core.labels import (
    IGNORED,
    NO_DATA,
    Decoded,
    Pixels,
    UndeclaredValuesError,
    class_edges,
    class_pixels,
    combine,
    piece_pixels,
)
from cryobench.core.parallel import cores, map_on_cores
from cryobench.core.progress import progress_bar
from cryobench.core.tiling import Box
from cryobench.datasets.declaration import SPLITS, Dataset, LabelFile, Reader, Sample
from cryobench.datasets.manifest import READER_VERSION, SampleRecord, Tile, is_sparse
from cryobench.datasets.spool import Spool
from cryobench.geo.ground import Place
from cryobench.storage import Record, Store

# A file written within its file system's clock tick could change again without a new timestamp.
SETTLED_AFTER_NS = 2 * 10**9
# GDAL reads these if they exist, so one that appears later changes what a file means.
SIDECARS = (".aux.xml", ".msk")
WORLD_FILES = (".wld", ".tfw", ".pgw", ".jgw", ".j2w")
# Raise this when an inspection learns more: older ones are then made again, and no key moves.
INSPECTION_VERSION = 6
SKETCH_SIDE = 16
PIXELS_SAMPLED, FEWEST_FOR_A_CONTRAST = 2**14, 20
MOST_CORRECTIONS = 1000
# Spots are cut finer for this many blocks only while a block still shows their surroundings.
ENOUGH_SPARSE_BLOCKS, SMALLEST_SPARSE_BLOCK = 5, 128

# Aligned blocks follow the map's grid, so that those of several scenes show the same ground.
Blocks = bool | Literal["aligned"]


class Measures(BaseModel, frozen=True):
    """`ranges` are by band, and empty with no data. `lost` are each class's labelled pixels where
    the image has none. `turned` is a hash that survives flips and quarter turns, and `upright`
    one that does not. `sketch` is a coarse copy of the labels, in hex. `darkest` is about each
    band's first percentile. `contrasts` are by class and band: how many deviations its mean lies
    from that of the other classes, or None unless it has both. `drawn` is a hash of the labels."""

    ranges: list[tuple[float, float]]
    lost: list[int]
    upright: str
    turned: str
    sketch: str
    darkest: list[float] = []
    contrasts: list[list[float] | None] = []
    drawn: str = ""


class EdgeFit(BaseModel, frozen=True):
    """`scores` is the mean strength of the image's edges under the outlines, for each move of
    them within reach, as half floats in base 64. `length` is the outlines', in pixels."""

    length: int = 0
    scores: str = ""


class Inspection(BaseModel):
    """Of one sample. `stamp` is of its `files`, and `diagnostics` are its label file's."""

    files: list[str]
    stamp: str
    source: SampleRecord
    tiles: list[Tile]
    measures: Measures
    version: int = 0
    diagnostics: list[Diagnostic] = []
    # The part of a label file that is this sample's alone, such as its image in a COCO file.
    label_entry: str = ""
    label_files: list[LabelFile] = []

    @property
    def is_current(self) -> bool:
        is_complete = self.version == INSPECTION_VERSION
        return is_complete and bool(self.stamp) and self.stamp == stamp(self.files)


class InspectionCache(Record):
    """Saves decoding and hashing and nothing else: deleting it changes no result."""

    entries: dict[str, Inspection] = Field(default_factory=dict)
    edge_fits: dict[str, EdgeFit] = Field(default_factory=dict)
    # Of the last polygons that did not look incomplete.
    complete: str = ""
    md5_by_stamp: dict[str, str] = Field(default_factory=dict)

    def vouches_for(self, sources: Iterable[SampleRecord]) -> bool:
        """Their files are as they were when they were inspected."""
        current = {own.source.file for own in self.entries.values() if own.is_current}
        return current.issuperset(source.file for source in sources)


def cache_name(dataset: Dataset) -> str:
    return f"cache/ingest-{content_key(dataset.name)}.json"


def read_cache(store: Store, dataset: Dataset) -> InspectionCache:
    return store.read_unless_damaged(cache_name(dataset), InspectionCache) or InspectionCache()


def cache_key(dataset: Dataset, sample: Sample, as_blocks: Blocks) -> str:
    identity = sample.name, sample.split, sample.group, [str(path) for path in sample.files]
    return content_key(READER_VERSION, dataset.reading, identity, as_blocks)


def inspect(
    dataset: Dataset, root: Path, sample: Sample, as_blocks: Blocks, spread: bool, spool: Spool
) -> Inspection:
    """`spread` shares the sample among the cores, for when there are too few to go round."""
    with sample.open() as reader:
        read = {str(path) for path in (*sample.files, *reader.files)}
        sidecars = {name + suffix for name in read for suffix in SIDECARS}
        bare = (str(path).removesuffix(path.suffix) for path in sample.files)
        sidecars |= {name + suffix for name in bare for suffix in WORLD_FILES}
        before = stamp(files := sorted(read | sidecars))
        decode = partial(_decode, dataset, sample, reader, spread, spool)
        if as_blocks:
            place = reader.place if as_blocks == "aligned" else None
            tiles, measures = _as_blocks(decode, reader.shape, dataset.split.folds or 0, place)
        else:
            tiles, measures = decode((sample.tiling or tiling.tiles)(*reader.shape))
        first = sample.files[0]
        source = SampleRecord(
            name=sample.name,
            found_in=sample.split,
            file=str(first.relative_to(root) if first.is_relative_to(root) else first),
            shape=reader.shape,
            place=reader.place,
            pixel_metres=sample.pixel_metres,
            tags=dict(sample.tags),
            front=sample.front() if sample.front else None,
        )
    return Inspection(
        files=files,
        stamp=before,
        source=source,
        tiles=tiles,
        measures=measures,
        version=INSPECTION_VERSION,
        # Only a user's own dataset has these.
        diagnostics=list(getattr(reader, "diagnostics", ())),
        label_entry=getattr(reader, "label_entry", ""),
        label_files=getattr(reader, "label_files", []),
    )


def stamp(files: Iterable[str]) -> str:
    """Changes whenever a file does, appears or goes; empty while that cannot be promised."""
    facts = []
    for name in files:
        # Plainly, because most sidecars are absent and a dataset has tens of thousands of files.
        try:
            stat = os.stat(name)  # noqa: PTH116
        except FileNotFoundError:
            continue
        if time.time_ns() - stat.st_ctime_ns < SETTLED_AFTER_NS:
            return ""
        facts.append((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return content_key(facts)


def _as_blocks(
    decode: Callable[[list[Box]], tuple[list[Tile], Measures]],
    shape: tuple[int, int],
    folds: int,
    place: Place | None,
) -> tuple[list[Tile], Measures]:
    """Each block stands for a scene. They are finer if too few of them have labels."""
    a_side = tiling.FEWEST_BLOCKS_A_SIDE
    while True:
        tiles, measures = decode(_aligned(shape, a_side, place) or tiling.blocks(*shape, a_side))
        wanted, used = tiling.FEWEST_BLOCKS_A_SIDE**2, [t for t in tiles if any(t.class_pixels)]
        a_side = max(a_side, round(len(tiles) ** 0.5)) * 3 // 2
        too_small = min(shape) // a_side < SMALLEST_CROP
        if is_sparse(tiles):
            is_roomy = min(shape) // a_side >= SMALLEST_SPARSE_BLOCK
            wanted = max(ENOUGH_SPARSE_BLOCKS if is_roomy else len(SPLITS), folds and max(folds, 4))
            wanted = min(wanted, sum(sum(tile.class_pixels) for tile in used))
        else:
            used = [tile for tile in used if not tile.is_extra] or used
        if not 0 < len(used) < wanted or too_small:
            blocks = [t.model_copy(update={"scene": t.name, "group": t.name}) for t in tiles]
            return blocks, measures


def _aligned(shape: tuple[int, int], a_side: int, place: Place | None) -> list[Box]:
    """Squares of a power of two in the map's units, so that finer ones nest in coarser ones.
    There are none unless the image lies square on a map."""
    if place is None or place.transform[1] or place.transform[3]:
        return []
    across, _, west, _, down, north = place.transform
    most = min(tiling.TILE_SIDE, max(min(shape) / a_side, 1))
    side = 2 ** math.floor(math.log2(most * min(abs(across), abs(down))))

    def spans(start: float, step: float, length: int) -> Iterable[tuple[int, int]]:
        squares = (start + (np.arange(length) + 0.5) * step) // side
        return pairwise([0, *(np.flatnonzero(np.diff(squares)) + 1).tolist(), length])

    found = product(spans(north, down, shape[0]), spans(west, across, shape[1]))
    return [Box(top, left, bottom - top, right - left) for (top, bottom), (left, right) in found]


def _decode(
    dataset: Dataset, sample: Sample, reader: Reader, spread: bool, spool: Spool, boxes: list[Box]
) -> tuple[list[Tile], Measures]:
    gatherer = _Gatherer(reader.shape, len(dataset.bands), len(dataset.classes))
    fresh = dict(zip(boxes, tiling.without_overlaps(boxes), strict=True))

    def tile_at(opened: Reader, box: Box) -> Tile | UndeclaredValuesError:
        try:
            decoded = opened.read(box)
        except UndeclaredValuesError as fault:
            return fault.with_traceback(None)
        gatherer.add(box, fresh[box], decoded, pixels := combine(decoded))
        name = sample.name if len(boxes) == 1 else f"{sample.name}@{box.row}_{box.col}"
        tile = Tile.of(sample, name, box, pixels, len(dataset.classes))
        if not any(tile.class_pixels):
            return tile
        spool.add(tile, pixels)
        # Only a user's own dataset has these.
        if origins := getattr(opened, "origins", lambda _: None)(box):
            later, first = origins
            corrections = piece_pixels(np.where(later, pixels.labels, IGNORED), MOST_CORRECTIONS)
            rest, classes = np.where(later, IGNORED, pixels.labels), len(dataset.classes)
            update = {
                "corrections": corrections,
                "uncorrected": (class_pixels(rest, classes), class_edges(rest, classes)),
                "is_extra": not (pixels.labels[first] < NO_DATA).any(),
            }
            return tile.model_copy(update=update)
        return tile

    def tiles_in(run: list[Box]) -> list[Tile | UndeclaredValuesError]:
        found = []
        with sample.open() as own:
            for box in run:
                found.append(tile_at(own, box))
                advance(1)
        return found

    if spread and len(boxes) > cores():
        # One run of neighbours for each core, because a PNG can only be read from its top.
        size = -(-len(boxes) // cores())
        runs = [boxes[start : start + size] for start in range(0, len(boxes), size)]
        with progress_bar(f"ingest {sample.name}", len(boxes)) as advance:
            outcomes = [outcome for run in map_on_cores(tiles_in, runs) for outcome in run]
    else:
        outcomes = [tile_at(reader, box) for box in boxes]
    if faults := [fault for fault in outcomes if isinstance(fault, UndeclaredValuesError)]:
        raise UndeclaredValuesError.added_up(faults[0].path, faults)
    tiles = [tile for tile in outcomes if isinstance(tile, Tile)]
    known = getattr(reader, "coverage", None)
    labelled = sum(sum(t.uncorrected[0] if t.uncorrected else t.class_pixels) for t in tiles)
    share = min(labelled / max(gatherer.with_data, 1), 1)
    for n, tile in enumerate(tiles):
        coverage = share if known is None or (known and tile.is_extra) else float(known)
        is_extra = tile.is_extra or known == 0
        tiles[n] = tile.model_copy(update={"coverage": coverage, "is_extra": is_extra})
    return tiles, gatherer.measures()


class _Gatherer:
    """Takes a sample's measures a tile at a time, in any order and from any thread."""

    def __init__(self, shape: tuple[int, int], bands: int, classes: int) -> None:
        # Sums along rows and columns add up over tiles, and a flip or turn only reorders them.
        self._sums = [np.zeros(length, np.uint64) for length in shape]
        self._low, self._high = np.full(bands, np.inf), np.full(bands, -np.inf)
        self._lost = np.zeros(classes, np.int64)
        self._sketch = np.zeros((SKETCH_SIDE, SKETCH_SIDE), np.uint8)
        self._sketched = [(2 * np.arange(SKETCH_SIDE) + 1) * n // (2 * SKETCH_SIDE) for n in shape]
        self._step = max(round((shape[0] * shape[1] / PIXELS_SAMPLED) ** 0.5), 1)
        self._sampled: dict[Box, tuple[np.ndarray, np.ndarray]] = {}
        self._drawn: dict[Box, bytes] = {}
        self._adding = threading.Lock()
        self.with_data = 0

    def add(self, box: Box, fresh: Box, decoded: Decoded, pixels: Pixels) -> None:
        """`fresh` is the part of `box` that no other tile has brought."""
        inner = slice(fresh.row - box.row, None), slice(fresh.col - box.col, None)
        image, labels = pixels.image[:, *inner], pixels.labels[inner]
        absent = labels == NO_DATA
        lost = class_pixels(decoded.labels[inner][absent], len(self._lost))
        values = image[:, ~absent] if absent.any() else image.reshape(len(image), -1)
        extremes = (values.min(axis=1), values.max(axis=1)) if values.size else (np.inf, -np.inf)
        mixed = np.zeros(labels.shape, np.uint32)
        for band in image:
            mixed ^= band.astype(np.float32).view(np.uint32)
            mixed ^= mixed >> 15
            mixed *= np.uint32(2654435761)
        every = np.s_[-fresh.row % self._step :: self._step, -fresh.col % self._step :: self._step]
        seen = np.flatnonzero(~absent[every])
        sampled = image[:, *every].reshape(len(image), -1).take(seen, axis=1).astype(np.float32)
        self._drawn[box] = hashlib.sha256(np.ascontiguousarray(decoded.labels).data).digest()
        with self._adding:
            self._sampled[box] = sampled, labels[every].take(seen)
            self._lost += lost
            self.with_data += values.shape[1]
            self._low = np.minimum(self._low, extremes[0])
            self._high = np.maximum(self._high, extremes[1])
            for axis, span in enumerate(fresh.slices):
                self._sums[axis][span] += mixed.sum(axis=1 - axis, dtype=np.uint64)

        rows, cols = (
            (places >= span.start) & (places < span.stop)
            for places, span in zip(self._sketched, fresh.slices, strict=True)
        )
        within = np.ix_(self._sketched[0][rows] - fresh.row, self._sketched[1][cols] - fresh.col)
        self._sketch[np.ix_(rows, cols)] = labels[within]

    def measures(self) -> Measures:
        def digest(parts: list[bytes]) -> str:
            return hashlib.sha256(b"|".join(parts)).hexdigest()[:KEY_LENGTH]

        has_data = bool(np.isfinite(self._low).all())
        pieces = (self._sampled[box] for box in sorted(self._sampled))
        values, labels = (np.concatenate(own, axis=-1) for own in zip(*pieces, strict=True))
        rank = labels.size // 100
        return Measures(
            darkest=np.partition(values, rank)[:, rank].tolist() if labels.size else [],
            contrasts=_contrasts(values, labels, len(self._lost)),
            drawn=digest([self._drawn[box] for box in sorted(self._drawn)]),
            ranges=list(zip(self._low, self._high, strict=True)) if has_data else [],
            lost=self._lost.tolist(),
            upright=digest([sums.tobytes() for sums in self._sums]),
            turned=digest(sorted(min(sums.tobytes(), sums[::-1].tobytes()) for sums in self._sums)),
            sketch=self._sketch.tobytes().hex(),
        )


def _contrasts(values: np.ndarray, labels: np.ndarray, classes: int) -> list[list[float] | None]:
    # From one of the values, so that large ones do not cancel in the variance.
    origin = values[:, :1].astype(float)
    moments = np.zeros((classes, 3, len(values)))
    for index in range(classes):
        own = values.compress(labels == index, axis=1) - origin
        moments[index, 0] = own.shape[1]
        moments[index, 1:] = own.sum(axis=1), np.einsum("ij,ij->i", own, own)

    def contrast(inside: np.ndarray) -> list[float] | None:
        pixels, sums, squares = np.stack([inside, moments.sum(axis=0) - inside], axis=1)
        if pixels.min() < FEWEST_FOR_A_CONTRAST:
            return None
        means = sums / pixels
        spread = np.sqrt(np.maximum(squares / pixels - means**2, 0).sum(axis=0) / 2)
        least = 1e-9 * np.abs(means[0] + origin[:, 0]) + 1e-30
        return np.round((means[0] - means[1]) / np.maximum(spread, least), 3).tolist()

    return list(map(contrast, moments))
