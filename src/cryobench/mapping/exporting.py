"""Write a cell's model as a folder that needs neither the store nor the network."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from cryobench import __version__
from cryobench.core.bands import describe_in_words
from cryobench.core.clouds import flags_in_force
from cryobench.core.errors import SettingsError, unknown
from cryobench.core.progress import count, log
from cryobench.datasets.familiar import FamiliarPixels, judged_bands, sample_pixels
from cryobench.experiment.exports import CARD, CODE, RECORD, TENSORS, ModelRecord
from cryobench.experiment.grid import cells
from cryobench.experiment.jobs import Job
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.results import Result, result_of
from cryobench.experiment.selection import choose
from cryobench.experiment.study import Study
from cryobench.models.encoders import user_code
from cryobench.models.heads.catalogue import HEAD_KINDS
from cryobench.render.tables import markdown
from cryobench.storage import Store
from cryobench.storage.folder import FolderStore


def export(
    study: Study,
    dataset: str,
    folder: Path,
    encoder: str | None = None,
    protocol: str | None = None,
    seed: int | None = None,
) -> Result:
    """The best on validation among the cells that match. Returns its result."""
    from cryobench.experiment.evaluating import trained_model
    from cryobench.storage.tensors import save_tensors, tensors_sha256

    files = FolderStore(folder, if_damaged="If it is not from an export, name another folder")
    replaced = _earlier_export(files)
    ledger = Ledger(study)
    result, chosen = _best(
        ledger, dataset, {"encoder": encoder, "protocol": protocol, "seed": seed}
    )
    tensors = trained_model(study.store, chosen).state_dict()
    record = _record(ledger, result, chosen, tensors_sha256(tensors))
    # The record first: it marks the folder as ours, and its hash refuses tensors that are not its.
    files.write_bytes(RECORD, record.model_dump_json(indent=2).encode())
    save_tensors(files, TENSORS, tensors)
    for name, source in chosen.encoder.source_files.items():
        files.write_bytes(f"{CODE}/{name}", source)
    files.write_bytes(CARD, _card(record).encode())
    if replaced and replaced.tensors_sha256 != record.tensors_sha256:
        log.warning("this replaces the model of %(encoder)s for %(dataset)s", replaced.provenance)
    for warning in record.warnings:
        log.warning("%s: %s", result.cell, warning)
    return result


def _earlier_export(files: FolderStore) -> ModelRecord | None:
    record = files.read(RECORD, ModelRecord)
    if record is None and (taken := [n for n in (TENSORS, CARD) if files.size(n) is not None]):
        raise SettingsError(f"{files.address(taken[0])} is not from an export. Name another folder")
    return record


def _best(ledger: Ledger, dataset: str, wanted: dict[str, object]) -> tuple[Result, Job]:
    among = cells(ledger.study, dataset)
    for key, value in wanted.items():
        valid = dict.fromkeys(str(getattr(cell, key)) for cell in among)
        # An encoder with random weights is known by a longer label.
        named = [name for name in valid if str(value) in (name, name.partition(" (random")[0])]
        if value is not None and not named:
            left_out = "".join(f". {exclusion}" for exclusion in ledger.study.exclusions)
            raise SettingsError(f"--{key}: {unknown(key, value, valid)}{left_out}")
        among = [cell for cell in among if value is None or str(getattr(cell, key)) in named]
    results = [result_of(ledger, cell) for cell in among]
    trained = [result.chosen for result in results if result.chosen]
    if not trained:
        raise SettingsError(
            f"{results[0].cell} has no model: {results[0].reason}. Run `cryobench run` first"
        )
    if lacking := len(results) - len(trained):
        log.warning("%s had no model to choose", count(lacking, "cell"))
    chosen = choose(trained)
    return next(result for result in results if result.chosen is chosen), chosen


def _record(ledger: Ledger, result: Result, job: Job, sha256: str) -> ModelRecord:
    cell, settings = result.cell, ledger.study.settings
    dataset, manifest = job.data.dataset, job.data.manifest
    sides = list(filter(None, job.data.pixel_sides))
    found: dict[str, object] = {
        "val_miou": ledger.study.scores(job.record.history.best.counts).miou
    }
    if result.scores and result.evaluation:
        iou = zip(manifest.classes, result.scores.iou.tolist(), result.scores.counted, strict=True)
        found |= {
            "test_miou": result.scores.miou,
            "test_iou": {name: value for name, value, is_counted in iou if is_counted},
            "test_scenes": len(result.evaluation.scenes),
        }
    weights = job.encoder.licence or "not known" if job.weights else "none: trained from scratch"
    card = dataset.card
    return ModelRecord(
        spec=job.spec,
        tensors_sha256=sha256,
        bands=manifest.bands,
        classes=manifest.classes,
        values=dataset.values,
        normalisation=job.record.normalisation,
        band_ranges=manifest.band_ranges,
        pixel_metres=(min(sides), max(sides)) if sides else None,
        front=dataset.front,
        package=job.encoder.package,
        origin=manifest.origin,
        familiar=_familiar(ledger.store, job),
        inference=job.inference,
        scores=found,
        provenance={
            "dataset": cell.dataset,
            "encoder": cell.encoder,
            "head": HEAD_KINDS[job.spec.model.head.kind].name,
            "protocol": cell.protocol.name,
            "seed": cell.seed,
            "started from": job.weights.source if job.weights and job.weights.ancestor else None,
            "recipe": settings.recipe,
            "precision": job.spec.optimisation.precision,
            "rate": job.spec.optimisation.lr,
            "epoch": job.record.history.best.epoch,
            "training tiles": len(job.tiles),
            "data version": job.data.version,
            "data pin": job.data.pin,
            "weights SHA-256": job.spec.model.encoder.weights_sha256,
            "training": job.folder,
            "device": job.record.machine.device,
            **job.record.machine.versions,
        },
        licence={
            "Pretrained weights": weights,
            "Encoder": job.encoder.citation or job.encoder.summary,
            "Data": f"{card.licence}. {card.credit}" if card else "as its owner says",
        },
        warnings=[*result.warnings, *job.data.caveats],
    )


def _familiar(store: Store, job: Job) -> FamiliarPixels | None:
    manifest, channels = job.data.manifest, job.spec.model.encoder.channels
    bands = judged_bands(manifest.bands, (c.index for c in channels if c.index is not None))
    if (sample := sample_pixels(store, manifest, job.tiles)) is None:
        log.warning(
            "the training patches are gone, so this model cannot tell which pixels are unlike "
            "them. For that, run `cryobench patch` and export again"
        )
        return None
    return FamiliarPixels.of(sample, bands, job.record.normalisation.std) if bands else None


def _card(record: ModelRecord) -> str:
    environment = Environment(
        loader=PackageLoader("cryobench"),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
        finalize=lambda value: markdown(str(value)),
    )
    return environment.get_template("model_card.md").render(
        model=record,
        seen=describe_in_words(record.spec.model.encoder.channels, record.band_labels),
        flags=flags_in_force(record.origin.clouds if record.origin else None, has_own_mask=False),
        has_code=record.spec.model.encoder.name.startswith(user_code.PREFIX),
        version=__version__,
    )
