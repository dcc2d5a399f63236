"""Write a cell's model as a folder that needs neither the store nor the network."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from cryobench.core.errors import DamagedError, DataError, StoreError
from cryobench.core.progress import log
from cryobench.datasets.familiar import FamiliarPixels, judged_bands, sample_pixels
from cryobench.datasets.packs import IMAGES, packs
from cryobench.datasets.patches import DamagedPackError
from cryobench.experiment.changes import change_in
from cryobench.experiment.exports import (
    CARD,
    CODE,
    RECORD,
    TENSORS,
    Ground,
    ModelRecord,
    joined,
    open_export,
)
from cryobench.experiment.fitness import unfit_reasons
from cryobench.experiment.grid import dataset_names
from cryobench.experiment.jobs import Job
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study
from cryobench.mapping.calibrating import calibrate
from cryobench.mapping.card import model_card
from cryobench.mapping.held_out import HeldOut
from cryobench.mapping.picking import Pick, pick, refitted
from cryobench.mapping.trained_ground import outlines_of
from cryobench.models.encoders import user_code
from cryobench.models.encoders.weights import given_sha256
from cryobench.models.heads.catalogue import HEAD_KINDS
from cryobench.storage import Store
from cryobench.storage.folder import FolderStore
from cryobench.storage.guard import NOT_NOTED, Guard, Written, checksum
from cryobench.storage.records import with_checksum


def export(
    study: Study,
    dataset: str,
    folder: Path,
    encoder: str | None = None,
    protocol: str | None = None,
    seed: int | None = None,
    ensemble: bool = False,
    refit: bool = False,
    by: str = "miou",
    force: bool = False,
) -> ModelRecord:
    """The best on validation among the cells that match."""
    from cryobench.experiment.evaluating import trained_model
    from cryobench.mapping.scene_pass import UNFIT
    from cryobench.storage.tensors import save_tensors, tensors_sha256

    guard = _ModelGuard(folder, force)
    guard.check([RECORD, TENSORS, CARD])
    ledger = Ledger(study)
    wanted: dict[str, object] = {"encoder": encoder, "protocol": protocol, "seed": seed}
    change = _change(ledger, dataset, force)
    picked = pick(ledger, dataset, wanted, ensemble, refit, by)
    code = {f"{CODE}/{name}": text for name, text in picked.jobs[0].encoder.source_files.items()}
    guard.expect(code)
    cell = picked.results[0].cell
    if (unfit := unfit_reasons(picked.results)) and not force:
        # No other is offered in its place, since the test would then have chosen.
        raise DataError(
            f"{cell.shard} under {cell.protocol.name} is not fit for use: {'; '.join(unfit)}. "
            "Train longer or on more labels. --force exports it all the same, and its card and "
            "maps then say so"
        )
    picked = refitted(ledger, picked) if refit else picked
    _require_whole_patches(study.store, picked)
    tensors = joined(trained_model(study.store, job).state_dict() for job in picked.jobs)
    record = _record(ledger, picked, tensors_sha256(tensors), change)
    card, replaced = model_card(ledger.study, picked, record, folder), guard.earlier
    try:
        # The record first, since it marks the folder as ours.
        with guard.replacing(first=RECORD) as (_, made):
            staged = FolderStore(made)
            staged.write_bytes(RECORD, with_checksum(record, for_people=True))
            save_tensors(staged, TENSORS, tensors)
            for name, source in code.items():
                staged.write_bytes(name, source)
            staged.write_bytes(CARD, card.encode())
    except (OSError, StoreError) as error:
        cause = error.__cause__ or error
        kept = ". The model that was there is unchanged" * bool(replaced)
        raise StoreError(
            f"cannot write in {folder}: {getattr(cause, 'strerror', None) or cause}{kept}"
        ) from error
    if replaced and replaced.tensors_sha256 != record.tensors_sha256:
        log.warning("this replaces the model of %(encoder)s for %(dataset)s", replaced.provenance)
    for warning in (*map(UNFIT.format, record.unfit), *record.warnings):
        log.warning("%s: %s", cell.shard, warning)
    return record


def _require_whole_patches(store: Store, picked: Pick) -> None:
    """Deleted ones only cost the calibration, but damaged ones must not pass for deleted."""
    for pack in packs(picked.jobs[0].data.whole.manifest):
        if store.size(f"{pack.folder}/{IMAGES}") is not None and not pack.record(store):
            raise DamagedPackError(store.address(pack.folder))


class _ModelGuard(Guard):
    """Exporting again is how a damaged model is mended. An edit to its record or its tensors cannot
    be told from damage, so those go to kept/ and stop nothing."""

    def __init__(self, folder: Path, force: bool) -> None:
        super().__init__(folder, "model", force, unrecorded=self._of_release)
        self.earlier: ModelRecord | None = None
        self._code: list[str] = []
        with suppress(DamagedError):
            self.earlier = self._files.read(RECORD, ModelRecord)

    def expect(self, code: Iterable[str]) -> None:
        """Check the files of code that are to be written."""
        self._code = list(code)
        self.check(self._code)

    @property
    def written(self) -> Written:
        noted = super().written.checksums
        damaged = [
            n for n in (RECORD, TENSORS) if noted.get(n) not in (None, checksum(self._files, n))
        ]
        return Written(checksums=noted | dict.fromkeys(damaged, NOT_NOTED))

    def _of_release(self) -> Written | None:
        """Version 0.1 noted no checksum of its card or its code."""
        content = self._files.read_bytes(RECORD) or b""
        if not re.search(rb'"(tensors_sha256|spec|provenance)":', content):
            return None
        has_code = f'"{user_code.PREFIX}'.encode() in content
        checksums = dict.fromkeys([RECORD, TENSORS, CARD, *self._code * has_code], NOT_NOTED)
        if self._is_sound:
            checksums |= {n: checksum(self._files, n) or NOT_NOTED for n in (RECORD, TENSORS)}
        return Written(checksums=checksums)

    @cached_property
    def _is_sound(self) -> bool:
        from cryobench.storage.tensors import sound_tensors

        return bool(
            self.earlier and sound_tensors(self.folder / TENSORS, self.earlier.tensors_sha256)
        )


def _change(ledger: Ledger, dataset: str, force: bool) -> str:
    """What to say of data that has changed since it was scored. Empty if it has not."""
    [name] = dataset_names(ledger.study, dataset)
    if not ((data := ledger.data(name)) and (where := change_in(ledger.study, data))):
        return ""
    change = f"its data has changed since it was ingested ({where})"
    if not force:
        raise DataError(
            f"{name}: {change}, so its models and scores are those of the earlier data. Run "
            "`cryobench run` again. --force exports the earlier model, without scores"
        )
    return f"{change}, so it has no scores and no area bias. Run `cryobench run`, and export again"


def _record(ledger: Ledger, picked: Pick, sha256: str, change: str) -> ModelRecord:
    cell, settings, job = picked.results[0].cell, ledger.study.settings, picked.jobs[0]
    dataset, manifest, whole = job.data.dataset, job.data.manifest, job.data.whole
    sides = list(filter(None, job.data.pixel_sides))

    def of_each(fact: Callable[[Job], object]) -> object:
        facts = list(dict.fromkeys(map(fact, picked.jobs)))
        return facts[0] if len(facts) == 1 else ", ".join(map(str, facts))

    weights = job.encoder.licence or "not known" if job.weights else "none: trained from scratch"
    card, held_out = dataset.card, None if change else HeldOut(ledger.study, picked)
    return ModelRecord(
        spec=job.spec,
        tensors_sha256=sha256,
        bands=manifest.bands,
        classes=manifest.classes,
        values=dataset.values,
        normalisation=job.record.normalisation,
        other_members=tuple(other.record.normalisation for other in picked.jobs[1:]),
        band_ranges=manifest.band_ranges,
        pixel_metres=(min(sides), max(sides)) if sides else None,
        front=dataset.front,
        package=job.encoder.package,
        origin=manifest.origin,
        familiar=_familiar(ledger.store, job),
        inference=job.inference,
        calibration=calibrate(ledger.study, picked, tests=not change),
        unfit=_unfit(picked, has_scores=not change),
        trained_on=None if change else _trained_on(picked),
        scores=held_out.scores if held_out else {},
        area_bias=held_out.area_bias if held_out else None,
        provenance={
            "dataset": cell.dataset,
            "encoder": cell.encoder,
            "head": HEAD_KINDS[job.spec.model.head.kind].name,
            "protocol": cell.protocol.name,
            "chosen by": f"{picked.by.words} on validation" if picked.by else None,
            "share of labels": cell.fraction if cell.fraction < 1 else None,
            "seed": of_each(lambda own: own.training.seed),
            "fold": of_each(_fold),
            "refit": "trained on all labels" if picked.is_refit else None,
            "started from": job.weights.source if job.weights and job.weights.ancestor else None,
            "recipe": settings.recipe,
            "precision": job.spec.optimisation.precision,
            "rate": of_each(lambda own: own.training.lr),
            "epoch": None
            if picked.is_refit
            else of_each(lambda own: own.record.history.best.epoch),
            "steps": of_each(lambda own: own.steps) if picked.is_refit else None,
            "training tiles": of_each(lambda own: len(own.tiles)),
            # That of a fold or a refit is its own, since it has met other labels.
            "data version": job.data.version if len(picked.jobs) == 1 else whole.version,
            "data pin": job.data.pin,
            "weights SHA-256": job.spec.model.encoder.weights_sha256,
            "training": of_each(lambda own: own.folder),
            "device": job.record.machine.device,
            **job.record.machine.versions,
        },
        licence={
            "Pretrained weights": weights,
            "Encoder": job.encoder.citation or job.encoder.summary,
            "Data": f"{card.licence}. {card.credit}" if card else "as its owner says",
        },
        warnings=[change] * bool(change) + _warnings(picked),
    )


def _fold(job: Job) -> int | None:
    return job.training.part + 1 if isinstance(job.training.part, int) else None


def _unfit(picked: Pick, has_scores: bool) -> tuple[str, ...]:
    """A refit or an ensemble takes the verdict on the models that it stands for."""
    reasons = unfit_reasons(picked.results)
    return tuple(reasons if has_scores else (own.partition(" (")[0] for own in reasons))


def _trained_on(picked: Pick) -> tuple[Ground, ...] | None:
    """With the ground of the model that it started from, if it did."""
    views = ((job.data.manifest, job.tiles) for job in picked.jobs)
    own = outlines_of((view, [*tiles, *view.split("val")]) for view, tiles in views)
    stored, given = picked.jobs[0].weights, picked.jobs[0].encoder.weights
    if not (own and given and stored and stored.ancestor):
        return own
    is_here = given_sha256(Path(given.path)) == given.sha256
    inherited = open_export(given.path)[1].trained_on if is_here else None
    return inherited and (*own, *inherited)


def _warnings(picked: Pick) -> list[str]:
    whole, several = picked.jobs[0].data.whole, len(picked.results) > 1
    found = [
        f"with seed {result.cell.seed}, {warning}" if several else warning
        for result in picked.results
        for warning in result.warnings
        if warning != result.failing
    ]
    if len(picked.jobs) == 1 and (fold := _fold(picked.jobs[0])):
        found.append(
            f"this is the model of fold {fold} alone. `export --ensemble` averages all folds, and "
            "`export --refit` trains on all labels"
        )
    return list(filter(None, (*found, *whole.caveats, whole.manifest.thin_validation)))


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
