"""The patch store: decoded tiles, packed end to end in arrays that can be memory-mapped."""

import math
import mmap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

import numpy as np

from cryobench.core.errors import DataError
from cryobench.core.labels import IGNORED, NO_DATA
from cryobench.core.parallel import allow_open_files
from cryobench.core.pixels import Pixels, combine
from cryobench.datasets.declaration import SPLITS, Sample, Split
from cryobench.datasets.manifest import Manifest, Tile, pixel_hashes, tiles_key
from cryobench.datasets.statistics import Moments, Normalisation
from cryobench.storage import Record, Store

# Small enough to share among cores and to redo after one edit; large enough for object storage.
PACK_VALUES = 2**25


class PackRecord(Record):
    sizes: dict[str, int]
    moments: Moments


@dataclass(frozen=True)
class Pack:
    """Consecutive tiles of one split, keyed by their content."""

    tiles: tuple[Tile, ...]

    @cached_property
    def folder(self) -> str:
        return f"patches/{tiles_key(self.tiles)}"

    def record(self, store: Store) -> PackRecord | None:
        """None unless the pack is there and whole."""
        record = store.read(f"{self.folder}/pack.json", PackRecord)
        if record and all(store.size(f"{self.folder}/{f}") == n for f, n in record.sizes.items()):
            return record
        return None


def packs(manifest: Manifest, splits: Iterable[Split] = SPLITS) -> list[Pack]:
    """A pack's tiles have the same roles, so every fold's splits are made of whole packs."""
    alike: dict[object, dict[int, Tile]] = defaultdict(dict)
    for split in splits:
        for tile in manifest.split(split):
            alike[tile.split, tile.roles][id(tile)] = tile
    result = []
    for own in alike.values():
        tiles: list[Tile] = []
        values = 0
        for tile in own.values():
            if values >= PACK_VALUES:
                result.append(Pack(tuple(tiles)))
                tiles, values = [], 0
            tiles.append(tile)
            values += _area(tile) * len(manifest.bands)
        result.append(Pack(tuple(tiles)))
    return result


def write_pack(
    store: Store, pack: Pack, bands: int, samples: Mapping[tuple[Split, str], Sample]
) -> None:
    dtype = np.result_type(*{tile.dtype for tile in pack.tiles})
    if dtype.itemsize > 2:
        dtype = np.dtype(np.float32)
    area = sum(map(_area, pack.tiles))
    moments = []
    with (
        store.writing(f"{pack.folder}/images.npy") as images_path,
        store.writing(f"{pack.folder}/labels.npy") as labels_path,
        images_path.open("wb") as images,
        labels_path.open("wb") as labels,
    ):
        _write_header(images, dtype, area * bands)
        _write_header(labels, np.dtype(np.uint8), area)
        for pixels in _decode(pack.tiles, samples):
            stored = Pixels(np.ascontiguousarray(pixels.image, dtype), pixels.labels)
            images.write(stored.image.data)
            labels.write(stored.labels.tobytes())
            moments.append(Moments.of(stored))
        sizes = {"images.npy": images.tell(), "labels.npy": labels.tell()}
    store.write(
        f"{pack.folder}/pack.json", PackRecord(sizes=sizes, moments=Moments.pooled(moments))
    )


def _write_header(file: BinaryIO, dtype: np.dtype, length: int) -> None:
    # Plain writes, because a full disk kills a process that writes through a memory map.
    header = {"descr": dtype.str, "fortran_order": False, "shape": (length,)}
    np.lib.format.write_array_header_1_0(file, header)


def _decode(tiles: Sequence[Tile], samples: Mapping[tuple[Split, str], Sample]) -> Iterator[Pixels]:
    for identity, run in groupby(tiles, lambda tile: (tile.found_in, tile.sample)):
        changed = DataError(
            f"{'/'.join(identity)} has changed or gone since ingest. Run `cryobench ingest` again"
        )
        if identity not in samples:
            raise changed
        with samples[identity].open() as reader:
            for tile in run:
                pixels = combine(reader.read(tile.box))
                if pixel_hashes(pixels) != (tile.image_hash, tile.label_hash):
                    raise changed
                yield pixels


def _area(tile: Tile) -> int:
    return tile.box.height * tile.box.width


def training_normalisation(store: Store, manifest: Manifest) -> Normalisation:
    """From the whole training split and nothing else, also for few-shot training."""
    records = [pack.record(store) for pack in packs(manifest, ["train"])]
    if not all(records):
        raise DataError("the training patches are incomplete. Run `cryobench patch`")
    return Moments.pooled(record.moments for record in records if record).normalisation()


class Patches:
    """The tiles of one split. Opening a split touches no file of another."""

    def __init__(self, store: Store, manifest: Manifest, split: Split) -> None:
        allow_open_files()
        self.tiles = manifest.split(split)
        # Once for each file, because a bucket is asked whether its copy is current.
        self._array = cache(lambda name: _Array(store.local_path(name)))
        self._bands = len(manifest.bands)
        self._withheld = cache(manifest.withheld)
        self._places: dict[tuple[Split, str], tuple[str, int]] = {}
        for pack in packs(manifest, [split]):
            start = 0
            for tile in pack.tiles:
                self._places[tile.found_in, tile.name] = (pack.folder, start)
                start += _area(tile)

    def read(self, tile: Tile) -> Pixels:
        """Only the pixels that are used get read."""
        folder, start = self._places[tile.found_in, tile.name]
        shape = tile.box.height, tile.box.width
        image = self._array(f"{folder}/images.npy").part(start * self._bands, (self._bands, *shape))
        labels = self._array(f"{folder}/labels.npy").part(start, shape)
        for box in self._withheld(tile):
            near = labels[box.slices]
            near[near != NO_DATA] = IGNORED
        return Pixels(image, labels)


class _Array:
    """A flat .npy file. Each part has a memory map of its own, which goes with its last view, so
    what has been read does not pile up in the process."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            np.lib.format.read_magic(file)
            self._dtype = np.lib.format.read_array_header_1_0(file)[2]
            self._path, self._header = path, file.tell()

    def part(self, start: int, shape: tuple[int, ...]) -> np.ndarray:
        begin, size = self._header + start * self._dtype.itemsize, math.prod(shape)
        lead = begin % mmap.ALLOCATIONGRANULARITY
        with self._path.open("rb", buffering=0) as file:
            length = lead + size * self._dtype.itemsize
            # Copy-on-write, for torch takes no read-only array, and a gap withholds labels.
            mapped = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_COPY, offset=begin - lead)
        return np.frombuffer(mapped, self._dtype, size, lead).reshape(shape)
