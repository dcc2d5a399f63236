"""Patch: decode each tile once into arrays that can be memory-mapped, with band statistics."""

from cryobench.core.errors import StoreError, reason_for
from cryobench.core.parallel import map_on_cores
from cryobench.core.progress import count, log
from cryobench.datasets.manifest import Manifest
from cryobench.datasets.packs import packs, write_pack
from cryobench.experiment.claims import claim, patches_used
from cryobench.experiment.grid import cells, dataset_names
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study
from cryobench.integrations.versioning.supply import Supply
from cryobench.stages.guards import not_ingested, stop_unless
from cryobench.stages.pulse import Pulse
from cryobench.storage.failures import clear_failure, record_failure


def patch(study: Study, dataset: str | None = None, keep_going: bool = False) -> None:
    ledger, problems = Ledger(study), []
    for name in dataset_names(study, dataset):
        data = ledger.data(name)
        if data is None:
            problems.append(not_ingested(ledger, name))
            continue
        claim(study, patches_used(ledger, [name]))
        clear_failure(study.store, "patch", data.version)
        with Pulse(study, "patch", cells(study, name)):
            try:
                _patch(study, name, data.manifest)
            except StoreError:
                raise
            except Exception as error:
                record_failure(study.store, "patch", data.version, error)
                problems.append(f"patch {name}: {reason_for(error)}")
    stop_unless(keep_going, problems)


def _patch(study: Study, name: str, manifest: Manifest) -> None:
    missing = [pack for pack in packs(manifest) if not pack.record(study.store)]
    if not missing:
        log.info("patch %s: up to date", name)
        return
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
    store, bands = study.store, len(manifest.bands)
    files = sum(len(own) for _, own in work)
    map_on_cores(lambda job: write_pack(store, job[0], bands, job[1]), work, f"patch {name}", files)
    log.info("patch %s: decoded %s", name, count(sum(len(p.tiles) for p in missing), "tile"))
