"""Patch: decode each tile once into arrays that can be memory-mapped, and repair damaged ones."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

from cryobench.core.errors import StoreError, reason_for
from cryobench.core.parallel import map_on_cores
from cryobench.core.progress import log
from cryobench.core.text import count
from cryobench.datasets.declaration import Split
from cryobench.datasets.inspection import read_cache
from cryobench.datasets.manifest import Manifest
from cryobench.datasets.patches import (
    IMAGES,
    DamagedPackError,
    Pack,
    open_pack,
    packs,
    unpatched,
    write_decoded,
    write_spooled,
)
from cryobench.datasets.spool import Spool
from cryobench.experiment.grid import cells, dataset_names
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study
from cryobench.integrations.versioning.supply import Supply
from cryobench.runtime.cleaning import claim, patches_used
from cryobench.runtime.failures import not_ingested, stop_unless
from cryobench.runtime.heartbeat import Heartbeat
from cryobench.storage.store import clear_failure, record_failure

T = TypeVar("T")


def patch(study: Study, dataset: str | None = None, keep_going: bool = False) -> None:
    ledger, problems = Ledger(study), []
    for name in dataset_names(study, dataset):
        data = ledger.data(name)
        if data is None:
            problems.append(not_ingested(ledger, name))
            continue
        claim(study, patches_used(ledger, [name]))
        clear_failure(study.store, "patch", data.version)
        with Heartbeat(study, "patch", cells(ledger.study, name)):
            try:
                _patch(study, name, data.manifest)
            except StoreError:
                raise
            except Exception as error:
                record_failure(study.store, "patch", data.version, error)
                problems.append(f"patch {name}: {reason_for(error)}")
    stop_unless(keep_going, problems)


def _patch(study: Study, name: str, manifest: Manifest) -> None:
    store, bands, dataset = study.store, len(manifest.bands), study.datasets[name]
    missing, spool = unpatched(store, manifest), Spool.of(store, dataset)
    kept = [pack for pack in missing if all(map(spool.has, pack.tiles))]
    # A file that was edited since ingest must be noticed.
    if kept and read_cache(store, dataset).vouches_for(manifest.sources):
        map_on_cores(lambda pack: write_spooled(store, pack, bands, spool), kept, f"patch {name}")
    spool.clear()
    if rest := [pack for pack in missing if not pack.record(store)]:
        _decode(study, name, rest, bands)
    tiles = sum(len(pack.tiles) for pack in missing)
    log.info("patch %s: %s", name, f"packed {count(tiles, 'tile')}" if tiles else "up to date")


def _decode(study: Study, name: str, missing: list[Pack], bands: int) -> None:
    Supply.of(study, study.datasets[name]).pull_if_absent()
    samples = {(s.split, s.name): s for s in study.datasets[name].find(study.root).samples}
    # Each pack travels with just its own samples, since it may go to another process.
    work = [
        (
            pack,
            {key: samples[key] for t in pack.tiles if (key := (t.found_in, t.sample)) in samples},
        )
        for pack in missing
    ]
    store, files = study.store, sum(len(own) for _, own in work)
    map_on_cores(
        lambda job: write_decoded(store, job[0], bands, job[1]), work, f"patch {name}", files
    )


def with_patches(
    ledger: Ledger, datasets: Iterable[str], splits: Sequence[Split], keep_going: bool
) -> set[str]:
    """Those of the datasets whose patches are ready and sound."""
    ready, problems, study = set(), [], ledger.study
    for name in dict.fromkeys(datasets):
        if (data := ledger.data(name)) is None:
            problems.append(not_ingested(ledger, name))
            continue
        needed = packs(data.manifest, splits)
        # A pack that has lost only its record was found damaged, here or by another pod.
        if not all(ledger.store.size(f"{pack.folder}/{IMAGES}") for pack in needed):
            problems.append(f"{name} is not patched yet. Run `cryobench patch`, or `cryobench run`")
            continue
        look = partial(_is_sound, study, len(data.manifest.bands))
        if not all(map_on_cores(look, needed, f"check the patches of {name}")):
            patch(study, name, keep_going)
            if not all(pack.record(study.store) for pack in needed):
                continue
        ready.add(name)
    stop_unless(keep_going, problems)
    return ready


def _is_sound(study: Study, bands: int, pack: Pack) -> bool:
    try:
        return bool(pack.record(study.store) and open_pack(study.store, pack, bands))
    except DamagedPackError as error:
        _tell(error)
        return False


def repairing(study: Study, work: Callable[[], T]) -> T:
    """For work that reads a few packs only, and is done again if one of them proves damaged."""
    met = set()
    while True:
        try:
            return work()
        except DamagedPackError as error:
            if error.file in met:
                raise
            met.add(error.file)
            _tell(error)
            patch(study, keep_going=True)


def _tell(error: DamagedPackError) -> None:
    log.warning("%s is damaged, and is made again", error.file)
