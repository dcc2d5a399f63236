"""Tell that a dataset's files are just as they were ingested, without surveying them again."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from cryobench.core import __version__
from cryobench.core.errors import DataError
from cryobench.core.hashing import content_key
from cryobench.datasets import patterns
from cryobench.datasets.declaration import Dataset
from cryobench.datasets.inspection import INSPECTION_VERSION, Inspection, stamp
from cryobench.datasets.manifest import READER_VERSION, Manifest, pinned_md5
from cryobench.geo.sources import flag_folders
from cryobench.storage import Store


class Snapshot(NamedTuple):
    """The state of a dataset's files at one moment.

    `key` changes with any file in `folders`, with the pin, and with the rules for reading. It is
    empty if a change could escape it.
    """

    folders: frozenset[str] = frozenset()
    key: str = ""

    @classmethod
    def of(cls, dataset: Dataset, root: Path) -> Self:
        with suppress(OSError, DataError):
            found = [m.path for own in dataset.patterns for m in patterns.find(own, root, True)]
            parents = map(Path, {os.path.dirname(path) for path in found})  # noqa: PTH120
            folders = {str(own) for one in parents for own in flag_folders(one) if own.is_dir()}
            files = {e.path for folder in folders for e in os.scandir(folder) if e.is_file()}
            # A folder that matches may hold anything.
            if found and files.issuperset(map(str, found)) and (state := stamp(sorted(files))):
                splits = [
                    m.split for p in dataset.patterns for m in patterns.split_folders(p, root)
                ]
                rules = __version__, READER_VERSION, INSPECTION_VERSION, dataset.reading
                return cls(frozenset(folders), content_key(state, splits, pinned_md5(root), rules))
        return cls()

    def keep(self, store: Store, name: str, manifest: Manifest, read: Iterable[Inspection]) -> None:
        """If it was taken before the survey, and that read no file elsewhere, as a VRT may."""
        folders = {os.path.dirname(file) for own in read for file in own.files}  # noqa: PTH120
        if self.key and folders <= self.folders:
            store.write_bytes(_file(name), self._with(manifest))

    def is_kept(self, store: Store, name: str, manifest: Manifest) -> bool:
        return bool(self.key) and store.read_bytes(_file(name)) == self._with(manifest)

    def _with(self, manifest: Manifest) -> bytes:
        return content_key(self.key, manifest.model_dump_json()).encode()


def _file(dataset: str) -> str:
    return f"cache/snapshot-{content_key(dataset)}"
