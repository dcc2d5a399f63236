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
    own: str | None
    pinned: str | None


def _name(dataset: Dataset, *scope: str) -> str:
    return f"manifests/{content_key(dataset.name, dataset.reading, *scope)}.json"


def _names(study: Study, dataset: Dataset) -> _Names:
    if study.settings.pin:
        return _Names(None, _name(dataset, "pin", study.settings.pin.md5))
    if in_bucket(study.settings.store) and (md5 := pinned_md5(study.root)):
        own = _name(dataset, md5, platform.node(), str(study.root))
        return _Names(own, _name(dataset, "pin", md5))
    return _Names(_name(dataset, study.store.relative(study.root)), None)


def read_ingested(study: Study, dataset: Dataset, store: Store) -> Ingested:
    for name in filter(None, _names(study, dataset)):
        if found := store.read(name, Ingested):
            return found
    return Ingested()


def write_ingested(study: Study, dataset: Dataset, ingested: Ingested) -> None:
    own, pinned = _names(study, dataset)
    if pinned and (ingested.pin or not own):
        study.store.write(pinned, ingested)
        if ingested.pin:
            study.store.write(_name(dataset, "files", ingested.pin), ingested)
        if own:
            study.store.delete(own)
    elif own:
        study.store.write(own, ingested)


def ingested_from(study: Study, dataset: Dataset, version: str | None) -> Ingested:
    """What these very files gave before, also under a pin that differs in other datasets."""
    found = study.store.read(_name(dataset, "files", version or ""), Ingested)
    return found if found and found.reader_version == READER_VERSION else Ingested()
