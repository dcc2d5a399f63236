"""Tell that a dataset's files are just as they were ingested, without surveying them again."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from cryobench.core import __version__
from cryobench.core.hashing import content_key
from cryobench.datasets import patterns
from cryobench.datasets.declaration import Dataset
from cryobench.datasets.inspection import INSPECTION_VERSION, Inspection, stamp
from cryobench.datasets.manifest import READER_VERSION, Manifest
from cryobench.storage import Store


class Snapshot(NamedTuple):
    """Of every file in the `folders` in which its patterns match, and of the rules for reading
    them. `key` is empty if that would not show every change."""

    folders: frozenset[str] = frozenset()
    key: str = ""

    @classmethod
    def of(cls, dataset: Dataset, root: Path) -> Self:
        with suppress(OSError):
            found = [m.path for own in dataset.patterns for m in patterns.find(own, root, True)]
            folders = frozenset(os.path.dirname(path) for path in found)  # noqa: PTH120
            files = {e.path for folder in folders for e in os.scandir(folder) if e.is_file()}
            # A folder that matches may hold anything.
            if found and files.issuperset(map(str, found)) and (state := stamp(sorted(files))):
                rules = __version__, READER_VERSION, INSPECTION_VERSION, dataset.reading
                return cls(folders, content_key(rules, state))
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
