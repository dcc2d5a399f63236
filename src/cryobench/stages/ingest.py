"""Ingest: get the files, check every one, split, audit, and write the manifest."""

from cryobench.core.errors import DataError, StoreError, reason_for
from cryobench.core.hashing import content_key
from cryobench.core.progress import busy, log
from cryobench.core.text import count
from cryobench.datasets.declaration import SPLITS, Dataset, Split
from cryobench.datasets.inspection import cache_name, read_cache
from cryobench.datasets.manifest import Ingested, Manifest, is_sparse
from cryobench.datasets.patches import is_patched, unpatched
from cryobench.datasets.snapshot import Snapshot
from cryobench.datasets.spool import Spool
from cryobench.datasets.survey import survey
from cryobench.experiment.grid import cells, dataset_names
from cryobench.experiment.ledger import ingested_from, write_ingested
from cryobench.experiment.study import Study
from cryobench.integrations.versioning.supply import Supply
from cryobench.runtime.failures import stop_unless
from cryobench.runtime.heartbeat import Heartbeat


def ingest(study: Study, dataset: str | None = None, keep_going: bool = False) -> None:
    problems = []
    for name in dataset_names(study, dataset):
        declared = study.datasets[name]
        with Heartbeat(study, "ingest", cells(study, name)), busy(f"ingest {name}"):
            try:
                ingested = _ingest(study, declared)
            except StoreError:
                raise
            except Exception as error:
                ingested = Ingested(failure=reason_for(error))
                problems.append(reason_for(error))
            write_ingested(study, declared, ingested)
        if ingested.manifest:
            _announce(name, ingested.manifest)
    stop_unless(keep_going, problems)


def _ingest(study: Study, dataset: Dataset) -> Ingested:
    from cryobench.datasets.completeness import UndrawnError

    supply = Supply.of(study, dataset)
    if supply.binding:
        # A pod need not pull what the store has in full from these very files.
        known = ingested_from(study, dataset, supply.version)
        if known.manifest and is_patched(study.store, known.manifest):
            return known
    supply.pull_if_absent()
    cache, spool, to_patch = read_cache(study.store, dataset), Spool.of(study.store, dataset), []
    before = Snapshot.of(dataset, study.root)
    try:
        manifest = survey(dataset, study.root, cache, spool=spool)
        before.keep(study.store, dataset.name, manifest, cache.entries.values())
        to_patch = unpatched(study.store, manifest)
        return Ingested(manifest=manifest, pin=supply.verified_version(cache))
    except UndrawnError as error:
        name = f"cache/undrawn-{content_key(dataset.name)}.png"
        study.store.write_bytes(name, error.picture)
        raise DataError(
            f"{error}\n{study.store.address(name)} shows the polygons in blue, and the similar "
            "ground in orange"
        ) from error
    finally:
        spool.keep_only(tile for pack in to_patch for tile in pack.tiles)
        study.store.write(cache_name(dataset), cache)


def _announce(name: str, manifest: Manifest) -> None:
    log.info("ingest %s:", name)
    if is_sparse(manifest.tiles):
        pixels = map(sum, zip(*(tile.class_pixels for tile in manifest.tiles), strict=True))
        counts = (f"{label} {n:,}" for label, n in zip(manifest.classes, pixels, strict=True))
        where = manifest.in_words(len({tile.scene for tile in manifest.tiles}))
        log.info("    chosen labels in %s; labelled pixels: %s", where, ", ".join(counts))
    elif manifest.folds:
        gap = f", with no label used within {manifest.gap} px of a test block" * bool(manifest.gap)
        tested = _contents(manifest, "test")
        log.info("    %s, each tested once in %d folds%s", tested, manifest.folds, gap)
        for fold, view in enumerate(manifest.views, 1):
            sizes = (f"{split} {len({t.scene for t in view.split(split)}):,}" for split in SPLITS)
            log.info("    scenes of fold %d: %s", fold, ", ".join(sizes))
    else:
        for split in SPLITS:
            log.info("    %-5s %s", split, _contents(manifest, split))
    for found in manifest.diagnostics:
        log.warning("%s: %s", name, found)


def _contents(manifest: Manifest, split: Split) -> str:
    tiles = manifest.split(split)
    sizes = f"{count(len(tiles), 'tile')} in {count(len({t.scene for t in tiles}), 'scene')}"
    origin = "" if manifest.folds or tiles[0].found_in == split else ", cut from train"
    shares = zip(manifest.classes, manifest.class_shares(split), strict=True)
    balance = ", ".join(f"{label} {share:.1f} %" for label, share in shares)
    scored = sum(sum(t.class_pixels) for t in tiles) / sum(t.box.area for t in tiles)
    return f"{sizes}{origin}; {100 * scored:.0f} % labelled: {balance}"
