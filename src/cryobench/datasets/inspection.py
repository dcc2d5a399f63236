"""Decode samples into tiles, and remember the outcome for files that have not changed."""

import time
from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel, Field

from cryobench.datasets import tiling
from cryobench.datasets.declaration import Dataset, Sample
from cryobench.datasets.labels import class_pixels
from cryobench.datasets.manifest import Tile, pixel_hashes
from cryobench.hashing import content_key
from cryobench.store import Record

# Raise this when the same files would now give other tiles.
READER_VERSION = 1
# A file written within its file system's clock tick could change again without a new timestamp.
SETTLED_AFTER_NS = 2 * 10**9
# GDAL reads these if they exist, so one that appears later changes what a file means.
SIDECARS = (".aux.xml", ".msk")


class Inspection(BaseModel):
    files: list[str]
    stamp: str
    tiles: list[Tile]


class InspectionCache(Record):
    """Saves decoding and nothing else: deleting it changes no result."""

    entries: dict[str, Inspection] = Field(default_factory=dict)


def cache_name(dataset: Dataset) -> str:
    return f"cache/ingest-{content_key(dataset.name)}.json"


def inspect(
    dataset: Dataset, sample: Sample, as_blocks: bool, cache: InspectionCache
) -> tuple[str, Inspection]:
    """The sample's tiles, with their key in the cache."""
    files = [str(path) for path in sample.files]
    key = content_key(READER_VERSION, dataset.reading, sample.name, files, as_blocks)
    known = cache.entries.get(key)
    if known and known.stamp and known.stamp == _stamp(known.files):
        return key, known

    with sample.open() as reader:
        files = sorted({*files, *map(str, reader.files)})
        stamp = _stamp(files)
        boxes = (tiling.blocks if as_blocks else tiling.tiles)(*reader.shape)
        tiles = []
        for box in boxes:
            pixels = reader.read(box)
            name = sample.name if len(boxes) == 1 else f"{sample.name}@{box.row}_{box.col}"
            image_hash, label_hash = pixel_hashes(pixels)
            tiles.append(
                Tile(
                    name=name,
                    split=sample.split,
                    scene=name if as_blocks else sample.name,
                    group=name if as_blocks else sample.group,
                    sample=sample.name,
                    found_in=sample.split,
                    box=box,
                    dtype=pixels.image.dtype.name,
                    image_hash=image_hash,
                    label_hash=label_hash,
                    class_pixels=tuple(class_pixels(pixels.labels, len(dataset.classes))),
                )
            )
    return key, Inspection(files=files, stamp=stamp, tiles=tiles)


def _stamp(files: Iterable[str]) -> str:
    """Changes whenever a file does; empty while that cannot be promised."""
    facts = []
    for name in files:
        for path in (Path(name + suffix) for suffix in ("", *SIDECARS)):
            if path.exists():
                stat = path.stat()
                if time.time_ns() - stat.st_ctime_ns < SETTLED_AFTER_NS:
                    return ""
                facts.append((str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return content_key(facts)
