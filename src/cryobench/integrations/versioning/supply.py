"""A dataset's files for the stages: pulled if they are absent, and compared with their pin."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from cryobench.core.errors import DataError, StoreError, bullets
from cryobench.core.hashing import content_key
from cryobench.core.parallel import map_on_cores
from cryobench.core.progress import log
from cryobench.core.text import few
from cryobench.datasets.declaration import Dataset
from cryobench.datasets.inspection import InspectionCache, stamp
from cryobench.datasets.manifest import PIN_FILE
from cryobench.datasets.survey import listed
from cryobench.experiment.study import Study
from cryobench.integrations.versioning.pins import Entries, Pin, file_md5, pinnable, under
from cryobench.storage import in_bucket
from cryobench.storage.folder import FolderStore, cache_folder


def pin_of(study: Study) -> Pin | None:
    given = study.settings.pin
    return Pin.of_settings(given) if given else Pin.of_project(study.root)


@dataclass(frozen=True)
class Supply:
    """Gets one dataset's files, and tells whether they are the pinned ones.

    `entries` are the dataset's in the pin; there are none if it is not pinned. The pin is `binding`
    when the settings carry it, as a pod's do.
    """

    root: Path
    dataset: Dataset
    pin: Pin | None = None
    entries: Entries = field(default_factory=dict)
    binding: bool = False

    @classmethod
    def of(cls, study: Study, dataset: Dataset) -> Self:
        given, root = study.settings.pin, study.root
        if given and not dataset.under_data:
            raise DataError(f"{dataset.name} lies outside data/, so it cannot be pinned")
        if not (dataset.under_data and (pin := pin_of(study))):
            return cls(root, dataset)
        try:
            entries = under(pin.entries(), dataset.folders)
        except DataError as error:
            if not given and all((root / folder).exists() for folder in dataset.folders):
                log.warning("%s could not be compared with %s: %s", dataset.name, PIN_FILE, error)
                return cls(root, dataset)
            raise DataError(
                f"{dataset.name} is not in {root / 'data'}, and cannot be pulled: {error}. "
                f"To get or pin it, run `cryobench data add {dataset.name}`"
            ) from error
        # `dvc pull` of a folder that is not pinned gets nothing, and calls that success.
        if given and not entries:
            raise DataError(
                f"the pin has no file in {', '.join(dataset.folders)}. "
                f"Run `cryobench data add {dataset.name}`, and compile again"
            )
        return cls(root, dataset, pin, entries, binding=bool(given))

    @property
    def version(self) -> str | None:
        """DVC gives a sub-folder no hash of its own, so this is one of its entries."""
        return content_key(self.entries) if self.entries else None

    @property
    def absent(self) -> Entries:
        """The entries whose whole folder is lacking here."""
        return {
            path: md5
            for path, md5 in self.entries.items()
            if not self.root.joinpath(*path.split("/")[:2]).exists()
        }

    def pull_if_absent(self) -> None:
        """Never over files that are there: they may be the user's edits."""
        if self.pin and (absent := self.absent):
            self.pin.fetch(absent, self.root)

    def check_pushed(self) -> None:
        """Raises unless another machine could pull every file."""
        if self.pin and (lacking := self.pin.absent_from_remote(self.entries)):
            raise DataError(f"the remote lacks {lacking[0]} of {self.dataset.name}. Run `dvc push`")

    def local_changes(self) -> list[str]:
        """How the folders that are here differ from the pin, in words."""
        root, dataset = self.root, self.dataset
        read = {path for sample in listed(dataset, root).samples for path in sample.files}
        here = pinnable(root, dataset.folders) | {path for path in read if path.is_file()}
        if not here:
            return []
        present = {root / path for path in self.entries.keys() - self.absent.keys()}
        own, name = FolderStore(cache_folder() / "md5"), content_key(str(root), dataset.name)
        cache = own.read_unless_damaged(name, InspectionCache) or InspectionCache()
        found = {
            "edited": self._differing({path for path in present if path.is_file()}, cache),
            "added": sorted(here - present),
            "removed": sorted(path for path in present if not path.is_file()),
        }
        with suppress(StoreError):
            own.write(name, cache)
        return [
            f"{dataset.name}: {change} {few([os.path.relpath(path, root) for path in paths], 3)}"
            for change, paths in found.items()
            if paths
        ]

    def _differing(self, among: Iterable[Path], cache: InspectionCache) -> list[Path]:
        paths = sorted(among)

        def hashed(path: Path) -> tuple[str, str | None]:
            key = stamp([str(path)])
            if not path.is_file():
                return "", None
            return key, cache.md5_by_stamp.get(key) or file_md5(path)

        found = map_on_cores(hashed, paths, f"compare {self.dataset.name} with its pin")
        cache.md5_by_stamp = {key: md5 for key, md5 in found if key and md5}
        pinned = {self.root / path: md5 for path, md5 in self.entries.items()}
        return [p for p, (_, md5) in zip(paths, found, strict=True) if pinned.get(p) != md5]

    def verified_version(self, cache: InspectionCache) -> str | None:
        """The version, if every file that the dataset was read from is the pinned one."""
        if not self.entries:
            return None
        used = {Path(name) for inspection in cache.entries.values() for name in inspection.files}
        paths = {path for path in used if path.exists()} | {self.root / p for p in self.entries}
        differing = self._differing(paths, cache)
        if not differing:
            return self.version
        message = (
            f"{differing[0]} is not as {PIN_FILE} pins it. To get the pinned data, run `dvc pull`. "
            f"If the change is yours, pin it with `cryobench data add {self.dataset.name}`"
        )
        if self.binding:
            raise DataError(message)
        log.warning("%s", message)
        return None


def refuse_unpinned_changes(study: Study, offline: bool = False) -> None:
    """A cluster would score the pinned data, and the user would take that for her own.

    Data that is absent here needs no comparing.
    """
    here = [d for d in study.datasets.values() if any((study.root / f).exists() for f in d.folders)]
    pin = pin_of(study) if here else None
    if pin and offline and not pin.has_cached({PIN_FILE: pin.md5}):
        log.warning(
            "the data here could not be compared with its pin, whose list of files is only in the "
            "remote. `cryobench ingest` fetches that"
        )
        return
    # Pods that share a folder read a dataset that was never pinned from there.
    is_pulled = in_bucket(study.settings.store) and not study.settings.cluster.volume
    changes = []
    for supply in (Supply.of(study, dataset) for dataset in here):
        if supply.entries or (supply.pin and is_pulled):
            changes += supply.local_changes()
    if changes:
        raise DataError(
            bullets(f"the data in {study.root} is not as {PIN_FILE} pins it", changes)
            + "\nTo use your changes, pin them with `cryobench data add NAME`. To use the pinned "
            "data, move your folder out of data/"
        )
