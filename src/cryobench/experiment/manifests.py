"""Which stored manifest is a study's.

Pods and laptops share a bucket, and may hold different data under one declaration. So there a
manifest is filed under the pin whose files it was made from, or else under the machine's folder.
"""

import platform
from typing import NamedTuple

from cryobench.core.hashing import content_key
from cryobench.datasets.declaration import Dataset
from cryobench.datasets.manifest import READER_VERSION, Ingested
from cryobench.datasets.pin import pinned_md5
from cryobench.experiment.study import Study
from cryobench.storage import Store, in_bucket


class _Names(NamedTuple):
    """In the order in which they are read. `latest` serves a folder that has ingested nothing."""

    own: str | None
    pinned: str | None = None
    latest: str | None = None


def _name(dataset: Dataset, *scope: str) -> str:
    return f"manifests/{content_key(dataset.name, dataset.reading, *scope)}.json"


def _names(study: Study, dataset: Dataset) -> _Names:
    if study.settings.pin:
        return _Names(None, _name(dataset, "pin", study.settings.pin.md5))
    if in_bucket(study.settings.store) and (md5 := pinned_md5(study.root)):
        own = _name(dataset, md5, platform.node(), str(study.root))
        return _Names(own, _name(dataset, "pin", md5))
    usual = _name(dataset, study.store.relative(study.root))
    if in_bucket(study.settings.store):
        return _Names(_name(dataset, "folder", str(study.root)), latest=usual)
    return _Names(usual)


def read_ingested(study: Study, dataset: Dataset, store: Store) -> Ingested:
    for name in filter(None, _names(study, dataset)):
        if found := store.read(name, Ingested):
            return found
    return Ingested()


def write_ingested(study: Study, dataset: Dataset, ingested: Ingested) -> None:
    own, pinned, latest = _names(study, dataset)
    if pinned and (ingested.pin or not own):
        study.store.write(pinned, ingested)
        if ingested.pin:
            study.store.write(_name(dataset, "files", ingested.pin), ingested)
        forget_own(study, dataset)
    else:
        for name in filter(None, (own, latest)):
            study.store.write(name, ingested)


def forget_own(study: Study, dataset: Dataset) -> None:
    """Once this machine's files are the pinned ones, its earlier edits must not hide the pin."""
    own, pinned, _ = _names(study, dataset)
    if own and pinned:
        study.store.delete(own)


def pinned_ingested(study: Study) -> dict[str, Ingested]:
    """By dataset: what pods see, where that may differ from what this machine does."""
    names = {name: _names(study, dataset).pinned for name, dataset in study.datasets.items()}
    found = {name: file and study.store.read(file, Ingested) for name, file in names.items()}
    return {name: ingested for name, ingested in found.items() if ingested and ingested.manifest}


def ingested_from(study: Study, dataset: Dataset, version: str | None) -> Ingested:
    """What these very files gave before, also under a pin that differs in other datasets."""
    found = study.store.read(_name(dataset, "files", version or ""), Ingested)
    return found if found and found.reader_version == READER_VERSION else Ingested()
