"""Ingest: check every file, pair images with labels, split, and write the manifest."""

from cryobench.datasets.declaration import SPLITS
from cryobench.datasets.inspection import InspectionCache, cache_name
from cryobench.datasets.manifest import Ingested, Manifest, ingested_name
from cryobench.datasets.survey import survey
from cryobench.errors import reason_for
from cryobench.grid import dataset_names
from cryobench.progress import count, log
from cryobench.stages.guards import stop_unless
from cryobench.study import Study


def ingest(study: Study, dataset: str | None = None, keep_going: bool = False) -> None:
    problems = []
    for name in dataset_names(study, dataset):
        declared = study.datasets[name]
        cache = study.store.read(cache_name(declared), InspectionCache) or InspectionCache()
        try:
            ingested = Ingested(manifest=survey(declared, study.root, cache))
        except Exception as error:
            ingested = Ingested(failure=reason_for(error))
            problems.append(reason_for(error))
        study.store.write(ingested_name(declared), ingested)
        study.store.write(cache_name(declared), cache)
        if ingested.manifest:
            _announce(name, ingested.manifest)
    stop_unless(keep_going, problems)


def _announce(name: str, manifest: Manifest) -> None:
    sizes = ", ".join(f"{len(manifest.split(split)):,} {split}" for split in SPLITS)
    scenes = count(len({tile.scene for tile in manifest.split("test")}), "test scene")
    log.info("ingest %s: tiles %s; %s", name, sizes, scenes)
    for warning in manifest.warnings:
        log.warning("%s: %s", name, warning)
