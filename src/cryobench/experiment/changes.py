"""Notice that a dataset's files are no longer those which its scores came from."""

from collections.abc import Iterable
from contextlib import suppress

from cryobench.core.errors import DataError, StoreError
from cryobench.core.hashing import content_key
from cryobench.core.progress import few, log
from cryobench.datasets.inspection import InspectionCache, cache_name
from cryobench.datasets.manifest import Manifest
from cryobench.datasets.survey import survey
from cryobench.experiment.data import Data
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.measures import measures_key
from cryobench.experiment.study import Study
from cryobench.storage.cache import cache_folder
from cryobench.storage.folder import FolderStore


def note_changes(ledger: Ledger, datasets: Iterable[str]) -> None:
    """Warn of each dataset that has changed since its ingest, and add that to its caveats."""
    for name in datasets:
        if (data := ledger.data(name)) and (change := change_in(ledger.study, data)):
            caveat = (
                f"its data has changed since it was ingested ({change}), and these scores are for "
                "the earlier data. Run `cryobench run`"
            )
            log.warning("%s: %s", name, caveat)
            data.caveats.append(caveat)


def change_in(study: Study, data: Data) -> str:
    """Where it has changed since its ingest. Empty also if the files are not on this machine.

    Only files that were touched are read.
    """
    # With a pin in the settings, the scores are the pin's whatever lies here.
    if study.is_just_ingested or study.settings.pin:
        return ""
    dataset, before = data.dataset, data.manifest
    if not any((study.root / source.file).exists() for source in before.sources):
        return ""
    # The store's cache may be another machine's, and the store may be one that can only be read.
    own = FolderStore(cache_folder() / "inspections")
    name = content_key(str(study.root), dataset.name)
    cache = (
        study.store.read_unless_damaged(cache_name(dataset), InspectionCache) or InspectionCache()
    )
    if seen := own.read_unless_damaged(name, InspectionCache):
        cache.entries |= {key: entry for key, entry in seen.entries.items() if entry.is_current}
    known = dict(cache.entries)
    try:
        now = survey(dataset, study.root, cache, audits=False)
    except DataError:
        return "it can no longer be read; `cryobench ingest` says why"
    finally:
        if cache.entries != known:
            with suppress(StoreError):
                own.write(name, cache)
    if now.version != data.version:
        differing = sorted({sample for sample, *_ in _contents(before) ^ _contents(now)})
        return f"in {few(differing, 3)}" if differing else "its splits differ"
    return "" if measures_key(dataset, now) == data.measures_key else "in a place or a front"


def _contents(manifest: Manifest) -> set[tuple[str, ...]]:
    return {(t.sample, t.found_in, t.image_hash, t.label_hash) for t in manifest.tiles}
