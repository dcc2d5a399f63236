"""Patches: decoded tiles, written end to end in packs that can be memory-mapped.

A pack is checked in full before it is first read.
"""

import math
import mmap
import threading
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, groupby
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np
from pydantic import BaseModel, Field

from cryobench.core.errors import DataError, StoreError
from cryobench.core.hashing import file_checksum
from cryobench.core.labels import IGNORED, NO_DATA, Pixels, combine
from cryobench.core.parallel import allow_open_files
from cryobench.datasets.declaration import SPLITS, Sample, Split
from cryobench.datasets.manifest import Manifest, Tile, pixel_hashes, tiles_key
from cryobench.datasets.spool import Spool
from cryobench.inference.records import Normalisation
from cryobench.storage import Record, Store

# Small enough to share among cores and to redo after one edit; large enough for object storage.
PACK_VALUES = 2**25
IMAGES, LABELS = "images.npy", "labels.npy"


class Moments(BaseModel, frozen=True):
    """For each band, over the pixels that have data. `squares` are deviations from the mean."""

    pixels: int
    mean: tuple[float, ...]
    squares: tuple[float, ...]

    @classmethod
    def of(cls, pixels: Pixels) -> Self:
        valid = pixels.labels != NO_DATA
        means, squares, is_whole = [], [], valid.all()
        for band in pixels.image:
            values = (band.ravel() if is_whole else band[valid]).astype(np.float64)
            means.append(values.mean())
            values -= means[-1]
            squares.append(np.square(values, out=values).sum())
        return cls(pixels=len(values), mean=tuple(means), squares=tuple(squares))

    @classmethod
    def pooled(cls, parts: Iterable[Self]) -> Self:
        columns = zip(*((part.pixels, part.mean, part.squares) for part in parts), strict=True)
        weights, means, squares = map(np.array, columns)
        mean = np.average(means, axis=0, weights=weights)
        between = (weights[:, None] * np.square(means - mean)).sum(axis=0)
        total = squares.sum(axis=0) + between
        return cls(pixels=int(weights.sum()), mean=tuple(mean), squares=tuple(total))

    def normalisation(self) -> Normalisation:
        std = np.sqrt(np.array(self.squares) / self.pixels)
        # A constant band becomes zeros, not amplified rounding error.
        std[std <= 1e-9 * np.abs(self.mean)] = 1.0
        return Normalisation(mean=self.mean, std=tuple(std))


class PackRecord(Record):
    """`checksums` are by file, like `sizes`. A pack may have been written without them."""

    sizes: dict[str, int]
    moments: Moments
    checksums: dict[str, str] = Field(default_factory=dict)


@dataclass(frozen=True)
class Pack:
    """Consecutive tiles of one split, keyed by their content."""

    tiles: tuple[Tile, ...]

    @cached_property
    def folder(self) -> str:
        return f"patches/{tiles_key(self.tiles)}"

    @property
    def area(self) -> int:
        return sum(tile.box.area for tile in self.tiles)

    def starts(self) -> Iterator[tuple[Tile, int]]:
        """Each tile, with the number of pixels that lie before it."""
        return zip(
            self.tiles, accumulate((t.box.area for t in self.tiles), initial=0), strict=False
        )

    @property
    def record_file(self) -> str:
        return f"{self.folder}/pack.json"

    def record(self, store: Store) -> PackRecord | None:
        """None unless the pack is there and whole."""
        record = store.read_unless_damaged(self.record_file, PackRecord)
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
            values += tile.box.area * len(manifest.bands)
        result.append(Pack(tuple(tiles)))
    return result


def is_patched(store: Store, manifest: Manifest, splits: Iterable[Split] = SPLITS) -> bool:
    """Whether every pack of these splits is there and whole."""
    return all(pack.record(store) for pack in packs(manifest, splits))


def unpatched(store: Store, manifest: Manifest) -> list[Pack]:
    return [pack for pack in packs(manifest) if not pack.record(store)]


class _LostTileError(Exception):
    """Ends the writing of a pack, whose files must be decoded after all."""


def write_spooled(store: Store, pack: Pack, bands: int, spool: Spool) -> None:
    """Writes nothing unless the spool has all of it."""

    def read(tile: Tile) -> Pixels:
        if pixels := spool.read(tile):
            return pixels
        raise _LostTileError

    with suppress(_LostTileError):
        _write_pack(store, pack, bands, map(read, pack.tiles))
    spool.remove(pack.tiles)


def write_decoded(
    store: Store, pack: Pack, bands: int, samples: Mapping[tuple[Split, str], Sample]
) -> None:
    with closing(_decode(pack.tiles, samples)) as tiles:
        _write_pack(store, pack, bands, tiles)


def _write_pack(store: Store, pack: Pack, bands: int, tiles: Iterable[Pixels]) -> None:
    dtype = np.result_type(*{tile.dtype for tile in pack.tiles})
    if dtype.itemsize > 2:
        dtype = np.dtype(np.float32)
    moments = []
    with (
        store.writing(f"{pack.folder}/{IMAGES}") as images_path,
        store.writing(f"{pack.folder}/{LABELS}") as labels_path,
        images_path.open("wb") as images,
        labels_path.open("wb") as labels,
    ):
        _write_header(images, dtype, pack.area * bands)
        _write_header(labels, np.dtype(np.uint8), pack.area)
        for pixels in tiles:
            stored = Pixels(np.ascontiguousarray(pixels.image, dtype), pixels.labels)
            images.write(stored.image.data)
            labels.write(stored.labels.tobytes())
            moments.append(Moments.of(stored))
        sizes = {IMAGES: images.tell(), LABELS: labels.tell()}
        images.flush()
        labels.flush()
        checksums = {IMAGES: file_checksum(images_path), LABELS: file_checksum(labels_path)}
    record = PackRecord(sizes=sizes, moments=Moments.pooled(moments), checksums=checksums)
    store.write(pack.record_file, record)


def _write_header(file: BinaryIO, dtype: np.dtype, length: int) -> None:
    # Plain writes, because a full disk kills a process that writes through a memory map.
    header = {"descr": dtype.str, "fortran_order": False, "shape": (length,)}
    np.lib.format.write_array_header_1_0(file, header)


def _decode(
    tiles: Sequence[Tile], samples: Mapping[tuple[Split, str], Sample]
) -> Generator[Pixels, None, None]:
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


def training_normalisation(store: Store, manifest: Manifest) -> Normalisation:
    """From the whole training split and nothing else, also for few-shot training."""
    records = [pack.record(store) for pack in packs(manifest, ["train"])]
    if not all(records):
        raise DataError("the training patches are incomplete. Run `cryobench patch`")
    return Moments.pooled(record.moments for record in records if record).normalisation()


class DamagedPackError(DataError):
    """A pack's file has changed. Its record is gone by now, so `patch` will write it anew."""

    def __init__(self, file: str) -> None:
        super().__init__(file)
        self.file = file

    def __str__(self) -> str:
        return f"{self.file} is damaged. `cryobench patch` makes it again"


class Patches:
    """The tiles of one split. Opening a split touches no file of another."""

    def __init__(self, store: Store, manifest: Manifest, split: Split) -> None:
        allow_open_files()
        self.manifest = manifest
        self.tiles, self._packs = manifest.split(split), packs(manifest, [split])
        # Once for each, because a bucket is asked whether its copy is current.
        self._opened = cache(lambda at: open_pack(store, self._packs[at], len(manifest.bands)))
        self._opening = [threading.Lock() for _ in self._packs]
        self._withheld = cache(manifest.withheld)
        self._places = {
            (tile.found_in, tile.name): (number, start)
            for number, pack in enumerate(self._packs)
            for tile, start in pack.starts()
        }

    def read(self, tile: Tile) -> Pixels:
        """Only the pixels that are used get read."""
        number, start = self._places[tile.found_in, tile.name]
        with self._opening[number]:
            opened = self._opened(number)
        pixels = opened.read(tile, start)
        for box in self._withheld(tile):
            near = pixels.labels[box.slices]
            near[near != NO_DATA] = IGNORED
        return pixels


class OpenPack:
    """The two arrays of a pack, on this machine. Each tile has a memory map of its own, which goes
    with its last view, so what has been read does not pile up in the process."""

    def __init__(self, paths: dict[str, Path], bands: int) -> None:
        arrays = {file: np.load(path, mmap_mode="r") for file, path in paths.items()}
        self._layouts = {file: (paths[file], a.dtype, a.offset) for file, a in arrays.items()}
        self._bands = bands

    def read(self, tile: Tile, start: int) -> Pixels:
        shape = tile.box.height, tile.box.width
        image = self._mapped(IMAGES, start * self._bands, (self._bands, *shape))
        return Pixels(image, self._mapped(LABELS, start, shape))

    def _mapped(self, file: str, start: int, shape: tuple[int, ...]) -> np.ndarray:
        path, dtype, header = self._layouts[file]
        begin, size = header + start * dtype.itemsize, math.prod(shape)
        lead = begin % mmap.ALLOCATIONGRANULARITY
        # np.memmap takes twice as long. Copy-on-write, for torch takes no read-only array, and a
        # gap withholds labels.
        with path.open("rb", buffering=0) as opened:
            length, offset = lead + size * dtype.itemsize, begin - lead
            mapped = mmap.mmap(opened.fileno(), length, access=mmap.ACCESS_COPY, offset=offset)
        return np.frombuffer(mapped, dtype, size, lead).reshape(shape)


def open_pack(store: Store, pack: Pack, bands: int) -> OpenPack:
    """Raises DamagedPackError unless it holds just what was written."""
    if (record := store.read_unless_damaged(pack.record_file, PackRecord)) is None:
        raise DamagedPackError(store.address(pack.record_file))
    names = {file: f"{pack.folder}/{file}" for file in (IMAGES, LABELS)}

    def look() -> tuple[dict[str, Path], str]:
        paths = {file: store.local_path(name) for file, name in names.items()}
        if not record.checksums:
            return paths, _unlike_manifest(pack, record, paths, bands)
        changed = (f for f, path in paths.items() if _checksum(path) != record.checksums[f])
        return paths, next(changed, "")

    paths, damaged = look()
    if damaged and sum(map(store.drop_copy, names.values())):
        paths, damaged = look()
    # A store that can only be read stays as it is.
    with suppress(StoreError):
        if damaged:
            store.delete(pack.record_file)
        elif not record.checksums:
            checksums = {file: _checksum(path) for file, path in paths.items()}
            store.write(pack.record_file, record.model_copy(update={"checksums": checksums}))
    if damaged:
        raise DamagedPackError(store.address(f"{pack.folder}/{damaged}"))
    return OpenPack(paths, bands)


def _checksum(path: Path) -> str:
    """Once in a process, for as long as the file stays as it is."""
    stat = path.stat()
    return _checksum_of(path, stat.st_ino, stat.st_size, stat.st_ctime_ns)


@cache
def _checksum_of(path: Path, *stamp: int) -> str:
    return file_checksum(path)


def _unlike_manifest(pack: Pack, record: PackRecord, paths: dict[str, Path], bands: int) -> str:
    """The damaged file of a pack that has no checksums, found the slow way. Empty if none is."""
    for file, path in paths.items():
        # A damaged header raises whatever its parser trips over.
        try:
            shape = np.load(path, mmap_mode="r").shape
        except Exception:
            return file
        expected = pack.area * (bands if file == IMAGES else 1)
        if shape != (expected,):
            return file
    opened, moments = OpenPack(paths, bands), []
    for tile, start in pack.starts():
        pixels = opened.read(tile, start)
        image_hash, label_hash = pixel_hashes(pixels)
        if (image_hash, label_hash) != (tile.image_hash, tile.label_hash):
            return IMAGES if label_hash == tile.label_hash else LABELS
        moments.append(Moments.of(pixels))
    pooled = Moments.pooled(moments)
    ours, theirs = ([m.pixels, *m.mean, *m.squares] for m in (pooled, record.moments))
    is_same = len(ours) == len(theirs) and np.allclose(ours, theirs, rtol=1e-9, atol=1e-12)
    return "" if is_same else "pack.json"
