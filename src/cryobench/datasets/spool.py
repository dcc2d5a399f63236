"""Tiles as ingest decoded them, kept until they are patched, so that no file is decoded twice."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from cryobench.core.hashing import content_key
from cryobench.core.labels import Pixels
from cryobench.datasets.declaration import Dataset
from cryobench.datasets.manifest import Tile, pixel_hashes
from cryobench.storage import Store
from cryobench.storage.folder import FolderStore, free_bytes

SPOOLS = "cache/decoded"
LEAST_FREE_BYTES = 5 * 10**9


@dataclass(frozen=True)
class Spool:
    """Any tile may be lost, and is then decoded again. With no `folder` it keeps none."""

    folder: Path | None = None

    @classmethod
    def of(cls, store: Store, dataset: Dataset) -> Self:
        # A bucket's stages may run on different machines.
        if not isinstance(store, FolderStore):
            return cls()
        return cls(store.folder / SPOOLS / content_key(dataset.name))

    def add(self, tile: Tile, pixels: Pixels) -> None:
        with suppress(OSError):
            if self.folder and free_bytes(self.folder) > LEAST_FREE_BYTES:
                self.folder.mkdir(parents=True, exist_ok=True)
                with (self.folder / _name(tile)).open("wb") as file:
                    file.writelines(np.ascontiguousarray(part).data for part in pixels)

    def has(self, tile: Tile) -> bool:
        return bool(self.folder and (self.folder / _name(tile)).exists())

    def read(self, tile: Tile) -> Pixels | None:
        """None unless it is there and whole."""
        with suppress(OSError, ValueError):
            if self.folder:
                content, shape = np.fromfile(self.folder / _name(tile), np.uint8), tile.box[2:]
                image, labels = content[: -tile.box.area], content[-tile.box.area :]
                found = Pixels(image.view(tile.dtype).reshape(-1, *shape), labels.reshape(shape))
                return found if pixel_hashes(found) == (tile.image_hash, tile.label_hash) else None
        return None

    def remove(self, tiles: Iterable[Tile]) -> None:
        for tile in tiles:
            if self.folder:
                (self.folder / _name(tile)).unlink(missing_ok=True)

    def keep_only(self, tiles: Iterable[Tile]) -> None:
        wanted = set(map(_name, tiles))
        for path in self.folder.glob("*") if self.folder else ():
            if path.name not in wanted:
                path.unlink(missing_ok=True)

    def clear(self) -> None:
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)


NO_SPOOL = Spool()


def _name(tile: Tile) -> str:
    # Copies have a file each, since each pack removes its own.
    return content_key(tile.found_in, tile.name, tile.image_hash, tile.label_hash, tile.dtype)
