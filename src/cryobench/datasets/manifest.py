"""The manifest: every tile of a dataset, its split, and hashes of its decoded pixels."""

import hashlib
import statistics
from collections.abc import Iterable

import numpy as np
from pydantic import BaseModel

from cryobench.core.bands import band_labels
from cryobench.core.boxes import Box
from cryobench.core.hashing import KEY_LENGTH, content_key
from cryobench.core.labels import NO_DATA
from cryobench.core.pixels import Pixels
from cryobench.datasets.declaration import Front, Split
from cryobench.geo.ground import PixelSize, Place, size_at
from cryobench.geo.values import Origin
from cryobench.storage import Record

CASES_SHOWN = 5
# Raise this when the same files would now give other tiles.
READER_VERSION = 2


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


class Source(BaseModel, frozen=True):
    """The sample that some tiles were cut from. `file` is its first, from the study's folder."""

    name: str
    found_in: Split
    file: str
    shape: tuple[int, int]
    place: Place | None
    pixel_metres: float | None
    tags: dict[str, str]
    front: Front | None

    def pixel_size(self, box: Box | None = None) -> PixelSize | None:
        """A declared size wins over the georeferencing. With neither, it is not guessed."""
        if metres := self.pixel_metres:
            return PixelSize(metres, metres, metres**2)
        return size_at(self.place, box or Box(0, 0, *self.shape))


class Finding(BaseModel, frozen=True):
    """What the audit saw. `cases` name the files; `taints_scores` flags the dataset's scores."""

    kind: str
    summary: str
    cases: list[str] = []
    taints_scores: bool = False

    def __str__(self) -> str:
        more = len(self.cases) - CASES_SHOWN
        cases = [*self.cases[:CASES_SHOWN], *([f"and {more:,} more"] if more > 0 else [])]
        return f"{self.summary}: {'; '.join(cases)}" if cases else self.summary


class Manifest(Record):
    bands: tuple[str, ...]
    classes: tuple[str, ...]
    tiles: list[Tile]
    sources: list[Source]
    band_ranges: list[tuple[float, float]]
    tile_side: int | None
    scenes_known: bool
    not_comparable: str
    unpublished_bands: tuple[int, ...]
    findings: list[Finding]
    # None if it was made before origins were recorded.
    origin: Origin | None = None

    @property
    def meanings(self) -> tuple[str, ...]:
        """The bands, with common names in place of Landsat's numbers."""
        return (self.origin and self.origin.meanings) or self.bands

    @property
    def band_labels(self) -> list[str]:
        return band_labels(self.bands, self.meanings, self.origin.own_names if self.origin else ())

    @property
    def caveats(self) -> list[str]:
        """What a reader of any score on this data should know."""
        found = [finding.summary for finding in self.findings if finding.taints_scores]
        note = f"not directly comparable with the paper: {self.not_comparable}"
        return [*found, note] if self.not_comparable else found

    def class_shares(self, split: Split) -> list[float]:
        """In per cent."""
        pixels = np.sum([tile.class_pixels for tile in self.split(split)], axis=0)
        return (100 * pixels / pixels.sum()).tolist()

    def split(self, name: Split) -> list[Tile]:
        return [tile for tile in self.tiles if tile.split == name]

    def sources_of(self, split: Split) -> dict[str, Source]:
        """By sample."""
        wanted = {(tile.found_in, tile.sample) for tile in self.split(split)}
        return {s.name: s for s in self.sources if (s.found_in, s.name) in wanted}

    @property
    def version(self) -> str:
        """Names the data that a result came from: pixels, labels, names and splits."""
        tiles = [(t.name, t.split, t.scene, t.image_hash, t.label_hash) for t in self.tiles]
        return content_key(self.bands, self.classes, tiles)

    @property
    def tile_shape(self) -> tuple[int, int]:
        """The size of a typical training tile."""
        if self.tile_side:
            return self.tile_side, self.tile_side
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
    # The hash of its files' entries in data.dvc, if they were exactly the pinned ones.
    pin: str | None = None
    reader_version: int = READER_VERSION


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
