"""Before a GPU is spent: is the bucket usable, the data pushed, and what is left to do?"""

from dataclasses import replace

from cryobench.config.cluster import image_fault
from cryobench.core.errors import CryobenchError, DataError, SettingsError, StoreError, bullets
from cryobench.evaluation.results import result_of
from cryobench.experiment.grid import cells, shards
from cryobench.experiment.ledger import Ledger, forget_own, ingested_from, write_ingested
from cryobench.experiment.study import Study
from cryobench.experiment.weights import provide_weights
from cryobench.integrations.versioning.supply import Supply, refuse_unpinned_changes
from cryobench.models.weights import weights_key
from cryobench.runtime.cleaning import claim, work_used
from cryobench.runtime.doctor import probe
from cryobench.storage import in_bucket

from .pods import with_pin

NOT_SUBMITTED = "nothing was submitted"


def check_study(study: Study, offline: bool = False) -> None:
    """What needs neither the store nor the cluster."""
    if fault := image_fault(study.settings.cluster.image):
        raise SettingsError(fault)
    refuse_unpinned_changes(study, offline)


def check_bucket(study: Study) -> None:
    if not in_bucket(study.settings.store) or study.settings.cluster.volume:
        raise SettingsError(
            "submit needs `store: s3://bucket/prefix` and no cluster.volume. For a volume, upload "
            "the file that `cryobench compile` writes"
        )
    probe(study.store)


def as_pods_see(study: Study) -> Study:
    """The study of the pinned data."""
    pinned = replace(study, settings=with_pin(study))
    if pinned.settings.pin is None or not in_bucket(pinned.settings.pin.remote):
        raise SettingsError(
            "pods pull the data by data.dvc from DVC's default remote, which must be a bucket. Run "
            "`dvc remote add -d team s3://bucket/dvc`, and `cryobench data add` for each dataset"
        )
    return pinned


def pushed_version(pinned: Study, name: str) -> str | None:
    """Raises unless a pod can pull that dataset."""
    supply = Supply.of(pinned, pinned.datasets[name])
    supply.check_pushed()
    return supply.version


def ready_shards(study: Study) -> list[str]:
    """The unfinished shards, once all that they need is in the bucket. Weights are fetched."""
    pinned, problems, known = as_pods_see(study), [], {}
    for name, dataset in study.datasets.items():
        try:
            known[name] = ingested_from(study, dataset, pushed_version(pinned, name))
        except DataError as error:
            problems.append(str(error))
    if problems:
        raise CryobenchError(bullets(NOT_SUBMITTED, problems))
    for name, dataset in study.datasets.items():
        forget_own(study, dataset)
        # The run may have no pod for this dataset, and aggregate still needs its manifest.
        if known[name].manifest:
            write_ingested(pinned, dataset, known[name])
    # A manifest that an older reader made is not among these, so its cells are left.
    ledger = Ledger(pinned, known)
    left = [cell for cell in cells(study) if not result_of(ledger, cell).settled]
    claim(study, work_used(ledger, cells(study)))
    encoders = (study.encoder_of(cell.dataset, cell.encoder) for cell in left)
    for encoder in {weights_key(e): e for e in encoders if e.weights}.values():
        try:
            provide_weights(study.store, encoder)
        except StoreError:
            raise
        except CryobenchError as error:
            problems.append(str(error))
    if problems:
        raise CryobenchError(bullets(NOT_SUBMITTED, problems))
    return shards(left)
