"""Decode samples into tiles, and remember the outcome for files that have not changed."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial, reduce
from pathlib import Path

from pydantic import BaseModel, Field

from cryobench.config.training import SMALLEST_CROP
from cryobench.core import tiling
from cryobench.core.diagnostics import Diagnostic
from cryobench.core.hashing import content_key
from cryobench.core.labels import UndeclaredValuesError, class_edges, class_pixels, combine
from cryobench.core.parallel import cores, map_on_cores
from cryobench.core.progress import task
from cryobench.core.tiling import Box
from cryobench.datasets.declaration import Dataset, Reader, Sample
from cryobench.datasets.manifest import READER_VERSION, Source, Tile, pixel_hashes
from cryobench.datasets.measures import EdgeFit, Gatherer, Measures
from cryobench.storage import Record

# A file written within its file system's clock tick could change again without a new timestamp.
SETTLED_AFTER_NS = 2 * 10**9
# GDAL reads these if they exist, so one that appears later changes what a file means.
SIDECARS = (".aux.xml", ".msk")
WORLD_FILES = (".wld", ".tfw", ".pgw", ".jgw", ".j2w")
# Raise this when an inspection learns more: older ones are then made again, and no key moves.
INSPECTION_VERSION = 4


class Inspection(BaseModel):
    files: list[str]
    stamp: str
    source: Source
    tiles: list[Tile]
    measures: Measures
    version: int = 0
    diagnostics: list[Diagnostic] = []
    # The part of a label file that is this sample's alone, such as its image in a COCO file.
    label_entry: str = ""

    @property
    def is_current(self) -> bool:
        is_complete = self.version == INSPECTION_VERSION
        return is_complete and bool(self.stamp) and self.stamp == stamp(self.files)


class InspectionCache(Record):
    """Saves decoding and hashing and nothing else: deleting it changes no result."""

    entries: dict[str, Inspection] = Field(default_factory=dict)
    edge_fits: dict[str, EdgeFit] = Field(default_factory=dict)
    md5_by_stamp: dict[str, str] = Field(default_factory=dict)


def cache_name(dataset: Dataset) -> str:
    return f"cache/ingest-{content_key(dataset.name)}.json"


def cache_key(dataset: Dataset, sample: Sample, as_blocks: bool) -> str:
    identity = sample.name, sample.split, sample.group, [str(path) for path in sample.files]
    return content_key(READER_VERSION, dataset.reading, identity, as_blocks)


class Inspector:
    """`spread` shares one sample among the cores, for when there are too few to go round."""

    def __init__(self, dataset: Dataset, root: Path, spread: bool) -> None:
        self._dataset, self._root, self._spread = dataset, root, spread

    def inspect(self, sample: Sample, as_blocks: bool) -> Inspection:
        files = [str(path) for path in sample.files]
        with sample.open() as reader:
            files += [str(path) for path in reader.files]
            files += [name + suffix for name in set(files) for suffix in SIDECARS]
            files += [
                str(path.with_suffix(suffix)) for path in sample.files for suffix in WORLD_FILES
            ]
            files = sorted(set(files))
            before = stamp(files)
            if as_blocks:
                tiles, measures = self._as_blocks(sample, reader)
            else:
                boxes = (sample.tiling or tiling.tiles)(*reader.shape)
                tiles, measures = self._decode(sample, reader, boxes)
            first = sample.files[0]
            source = Source(
                name=sample.name,
                found_in=sample.split,
                file=from_study(first, self._root),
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
            # Only labels that are shapes have these.
            diagnostics=list(getattr(reader, "diagnostics", getattr(reader, "label_notes", ()))),
            label_entry=getattr(reader, "label_entry", ""),
        )

    def _as_blocks(self, sample: Sample, reader: Reader) -> tuple[list[Tile], Measures]:
        """Finer, if nodata or unlabelled ground leaves too few blocks."""
        a_side = tiling.FEWEST_BLOCKS_A_SIDE
        while True:
            tiles, measures = self._decode(sample, reader, tiling.blocks(*reader.shape, a_side))
            labelled = sum(any(tile.class_pixels) for tile in tiles)
            a_side = max(a_side, round(len(tiles) ** 0.5)) * 3 // 2
            too_small = min(reader.shape) // a_side < SMALLEST_CROP
            if not 0 < labelled < tiling.FEWEST_BLOCKS_A_SIDE**2 or too_small:
                return [
                    t.model_copy(update={"scene": t.name, "group": t.name}) for t in tiles
                ], measures

    def _decode(
        self, sample: Sample, reader: Reader, boxes: list[Box]
    ) -> tuple[list[Tile], Measures]:
        work = list(zip(boxes, tiling.without_overlaps(boxes), strict=True))
        faults: list[UndeclaredValuesError] = []

        def run(
            opened: Reader, part: list[tuple[Box, Box]], advance: Callable[[int], None]
        ) -> tuple[list[Tile], Gatherer]:
            gatherer = Gatherer(reader.shape, len(self._dataset.bands), len(self._dataset.classes))
            tiles = []
            for box, fresh in part:
                advance(1)
                try:
                    decoded = opened.read(box)
                except UndeclaredValuesError as fault:
                    faults.append(fault.with_traceback(None))
                    continue
                pixels = combine(decoded)
                gatherer.add(box, fresh, decoded, pixels)
                image_hash, label_hash = pixel_hashes(pixels)
                tiles.append(
                    Tile(
                        name=sample.name
                        if len(boxes) == 1
                        else f"{sample.name}@{box.row}_{box.col}",
                        split=sample.split,
                        scene=sample.scene or sample.name,
                        group=sample.group or sample.scene or sample.name,
                        sample=sample.name,
                        found_in=sample.split,
                        box=box,
                        dtype=pixels.image.dtype.name,
                        image_hash=image_hash,
                        label_hash=label_hash,
                        class_pixels=class_pixels(pixels.labels, len(self._dataset.classes)),
                        class_edges=class_edges(pixels.labels, len(self._dataset.classes)),
                    )
                )
            return tiles, gatherer

        def run_alone(
            advance: Callable[[int], None], part: list[tuple[Box, Box]]
        ) -> tuple[list[Tile], Gatherer]:
            with sample.open() as own:
                return run(own, part, advance)

        if self._spread and len(work) > cores():
            # One run of neighbours for each core, because a PNG can only be read from its top.
            size = -(-len(work) // cores())
            parts = [work[start : start + size] for start in range(0, len(work), size)]
            with task(f"ingest {sample.name}", len(work)) as advance:
                outcomes = map_on_cores(partial(run_alone, advance), parts)
        else:
            outcomes = [run(reader, work, lambda _: None)]
        if faults:
            found: Counter[float] = sum((fault.found for fault in faults), Counter())
            raise UndeclaredValuesError(faults[0].path, found, faults[0].legend)
        gathered = reduce(Gatherer.merge, (gatherer for _, gatherer in outcomes))
        return [tile for tiles, _ in outcomes for tile in tiles], gathered.measures()


def from_study(path: Path, root: Path) -> str:
    """As the settings name it: from the study's folder, if it lies there."""
    return str(path.relative_to(root) if path.is_relative_to(root) else path)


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
