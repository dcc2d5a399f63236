"""The manifest: every tile of a dataset, its split, and hashes of its decoded pixels."""

import hashlib
import statistics
from collections.abc import Iterable

import numpy as np
from pydantic import BaseModel

from cryobench.datasets.declaration import Box, Dataset, Pixels, Split
from cryobench.datasets.labels import NO_DATA
from cryobench.hashing import KEY_LENGTH, content_key
from cryobench.store import Record


class Tile(BaseModel, frozen=True):
    """`sample` and `found_in` lead back to the file. `name` is unique within a split."""

    name: str
    split: Split
    scene: str
    group: str
    sample: str
    found_in: Split
    box: Box
    dtype: str
    image_hash: str
    label_hash: str
    class_pixels: tuple[int, ...]


class Manifest(Record):
    bands: tuple[str, ...]
    classes: tuple[str, ...]
    tiles: list[Tile]
    warnings: list[str]

    def split(self, name: Split) -> list[Tile]:
        return [tile for tile in self.tiles if tile.split == name]

    @property
    def version(self) -> str:
        """Names the data that a result came from: pixels, labels, names and splits."""
        tiles = [(t.name, t.split, t.scene, t.image_hash, t.label_hash) for t in self.tiles]
        return content_key(self.bands, self.classes, tiles)

    @property
    def tile_shape(self) -> tuple[int, int]:
        """The size of a typical training tile."""
        boxes = [tile.box for tile in self.split("train")]
        return (
            statistics.median_high(box.height for box in boxes),
            statistics.median_high(box.width for box in boxes),
        )


class Ingested(Record):
    """What the last ingest of a declaration found. A failure replaces the manifest, so that
    scores for data that has since changed are never reported as current."""

    manifest: Manifest | None = None
    failure: str | None = None


def ingested_name(dataset: Dataset) -> str:
    return f"manifests/{content_key(dataset.name, dataset.reading)}.json"


def pixel_hashes(pixels: Pixels) -> tuple[str, str]:
    """Of values, not bytes on disk: saving a file in another format changes neither."""
    image = hashlib.sha256(repr(pixels.image.shape).encode())
    for band in pixels.image:
        image.update(np.ascontiguousarray(band, "<f4").data)
    image.update(np.packbits(pixels.labels == NO_DATA).data)
    labels = hashlib.sha256(np.ascontiguousarray(pixels.labels).data)
    return image.hexdigest()[:KEY_LENGTH], labels.hexdigest()[:KEY_LENGTH]


def tiles_key(tiles: Iterable[Tile]) -> str:
    return content_key([(tile.image_hash, tile.label_hash) for tile in tiles])
