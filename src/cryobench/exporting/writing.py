"""Write a cell's model as a folder that needs neither the store nor the network."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from rasterio.crs import CRS

from cryobench.config.heads import HEAD_KINDS
from cryobench.core.errors import DamagedError, DataError, StoreError
from cryobench.core.labels import IGNORED
from cryobench.core.progress import log
from cryobench.datasets.manifest import THIN_VALIDATION, Manifest, Tile
from cryobench.datasets.patches import IMAGES, DamagedPackError, Patches, packs
from cryobench.evaluation.results import Result
from cryobench.experiment.grid import dataset_names
from cryobench.experiment.jobs import Job
from cryobench.experiment.ledger import Ledger, change_in
from cryobench.experiment.study import Study
from cryobench.exporting.card import model_card
from cryobench.exporting.choosing import Pick, models_exported, pick, refitted
from cryobench.exporting.held_out import HeldOut, calibrate
from cryobench.exporting.labelled import MOST_PACKS, labelled_pixels, spread
from cryobench.geo.ground import Place, affine_map, to_degrees
from cryobench.inference.distribution import TrainingDistribution, judged_bands
from cryobench.inference.exports import (
    CARD,
    CODE,
    ONNX,
    RECORD,
    TENSORS,
    UNFIT,
    Ground,
    ModelRecord,
    joined,
    open_export,
)
from cryobench.inference.trained_ground import (
    PLACES_OF_DEGREES,
    PLACES_OF_METRES,
    packed,
    rectangle,
)
from cryobench.models.weights import given_sha256
from cryobench.render.words import title_of
from cryobench.storage import Store
from cryobench.storage.folder import FolderStore
from cryobench.storage.guard import OverwriteGuard, Written, checksum
from cryobench.storage.migrations import NOT_NOTED, Fields, unrecorded_model
from cryobench.storage.store import with_checksum

PIXELS_SAMPLED, MOST_TILES = 50_000, 256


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
    onnx: bool = False,
) -> ModelRecord:
    """The best on validation among the cells that match."""
    from cryobench.evaluation.running import trained_model
    from cryobench.storage.tensors import save_tensors, tensors_sha256

    guard = _ModelGuard(folder, force)
    guard.check([RECORD, TENSORS, CARD, *[ONNX] * onnx])
    ledger = Ledger(study)
    wanted: dict[str, object] = {"encoder": encoder, "protocol": protocol, "seed": seed}
    change = _change(ledger, dataset, force)
    picked = pick(ledger, dataset, wanted, ensemble, refit, by)
    code = {f"{CODE}/{name}": text for name, text in picked.jobs[0].encoder.source_files.items()}
    guard.expect(code)
    cell = picked.results[0].cell
    if (unfit := _unfit(picked, has_scores=True)) and not force:
        # No other is offered in its place, since the test would then have chosen.
        raise DataError(
            f"{cell.dataset}: the model ({cell.model}) is not fit for use: {'; '.join(unfit)}. "
            "Train longer or on more labels. --force exports it all the same, and its card and "
            "maps then say so"
        )
    is_of_folds = models_exported(study, picked.results[0]) < len(picked.jobs)
    if refit or (not ensemble and (is_of_folds or picked.lacks_labels)):
        picked = refitted(ledger, picked)
    _require_whole_patches(study.store, picked)
    tensors = joined(trained_model(study.store, job).state_dict() for job in picked.jobs)
    record = _record(ledger, picked, tensors_sha256(tensors), change)
    others = code | ({ONNX: _as_onnx(study.store, picked, record, tensors)} if onnx else {})
    card, replaced = model_card(ledger.study, picked, record, folder, onnx), guard.earlier
    try:
        # The record first, since it marks the folder as ours.
        with guard.replacing(first=RECORD) as (_, made):
            staged = FolderStore(made)
            staged.write_bytes(RECORD, with_checksum(record, for_people=True))
            save_tensors(staged, TENSORS, tensors)
            for name, content in others.items():
                staged.write_bytes(name, content)
            staged.write_bytes(CARD, card.encode())
    except StoreError as error:
        cause = error.__cause__ or error
        kept = ". The model that was there is unchanged" * bool(replaced)
        raise StoreError(
            f"cannot write in {folder}: {getattr(cause, 'strerror', None) or cause}{kept}"
        ) from error
    if replaced and replaced.tensors_sha256 != record.tensors_sha256:
        log.warning("this replaces the model %s", title_of(replaced))
    for warning in (*map(UNFIT.format, record.unfit), *record.warnings):
        log.warning("%s: %s", cell.dataset, warning)
    return record


def _as_onnx(store: Store, picked: Pick, record: ModelRecord, tensors: Mapping[str, Any]) -> bytes:
    from cryobench.evaluation.running import trained_model
    from cryobench.exporting.onnx_file import onnx_file, require_room
    from cryobench.inference.standalone import Standalone

    require_room(record, sum(tensor.nbytes for tensor in tensors.values()))
    networks = [trained_model(store, job) for job in picked.jobs]
    temperature = record.calibration.temperature if record.calibration else 1
    return onnx_file(Standalone(record, networks, record.inference.flips, temperature), record)


def _require_whole_patches(store: Store, picked: Pick) -> None:
    """Deleted ones only cost the calibration, but damaged ones must not pass for deleted."""
    for pack in packs(picked.jobs[0].data.whole.manifest):
        if store.size(f"{pack.folder}/{IMAGES}") is not None and not pack.record(store):
            raise DamagedPackError(store.address(pack.folder))


class _ModelGuard(OverwriteGuard):
    """Exporting again repairs a damaged model. An edit to its record or its tensors cannot be
    told from damage, so those go to kept/ and stop nothing."""

    def __init__(self, folder: Path, force: bool) -> None:
        super().__init__(folder, "model", force, unrecorded=self._without_record)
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
        return Written(checksums=noted | dict.fromkeys(self._damaged, NOT_NOTED))

    @cached_property
    def _damaged(self) -> list[str]:
        noted = super().written.checksums
        own = (name for name in (RECORD, TENSORS) if noted.get(name))
        return [name for name in own if noted[name] != checksum(self._files, name)]

    def _without_record(self) -> Fields | None:
        names = unrecorded_model(self._files.read_bytes(RECORD) or b"", self._code)
        return {"checksums": dict.fromkeys(names, NOT_NOTED) | self._sound} if names else None

    @cached_property
    def _sound(self) -> dict[str, str]:
        """The checksums of a model that vouches for itself, and so needs no keeping."""
        from cryobench.storage.tensors import sound_tensors

        if not (self.earlier and sound_tensors(self.folder / TENSORS, self.earlier.tensors_sha256)):
            return {}
        return {name: checksum(self._files, name) or NOT_NOTED for name in (RECORD, TENSORS)}


def _change(ledger: Ledger, dataset: str, force: bool) -> str:
    """What to say of data that has changed since it was scored. Empty if it has not."""
    [name] = dataset_names(ledger.study, dataset)
    if not ((data := ledger.data(name)) and (where := change_in(ledger, data))):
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
    sides, on_pixels = list(filter(None, job.data.pixel_sides)), job.training.fitting.on_pixels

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
        familiar=_distribution(ledger.store, job),
        inference=job.inference,
        # Chosen labels are easier or harder than the ground is.
        calibration=None
        if whole.has_chosen_labels
        else calibrate(ledger.study, picked, not change),
        feature_cache_gb=settings.speed.feature_cache_gb * job.spec.model.keeps_features,
        unfit=_unfit(picked, has_scores=not change),
        trained_on=None if change else _trained_on(picked),
        labelled=labelled_pixels(ledger.store, picked.jobs),
        scores=held_out.scores if held_out else {},
        area_bias=held_out.area_bias if held_out else None,
        provenance={
            "dataset": cell.dataset,
            "model": cell.model,
            "encoder": cell.encoder,
            "head": HEAD_KINDS[job.spec.model.head.kind].name,
            "protocol": cell.protocol.name,
            "formula": "; ".join(job.formula for job in picked.jobs if job.formula) or None,
            "chosen by": picked.chosen_by,
            "share of labels": cell.fraction if cell.fraction < 1 else None,
            "seed": of_each(lambda own: own.training.seed),
            "fold": of_each(lambda own: own.training.fold),
            "refit": "trained on all labels" if picked.is_refit else None,
            "started from": job.weights.source if job.weights and job.weights.ancestor else None,
            "recipe": settings.recipe,
            "precision": of_each(lambda own: own.record.precision),
            "rate": of_each(lambda own: own.training.lr or None),
            "epoch": None
            if picked.is_refit or on_pixels
            else of_each(lambda own: own.record.history.best.epoch),
            "steps": of_each(lambda own: own.steps) if picked.is_refit and not on_pixels else None,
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


def _unfit(picked: Pick, has_scores: bool) -> tuple[str, ...]:
    """Why it should not be used. A refit or an ensemble goes by the models that it stands for."""
    return tuple(
        f"{_of_seed(picked, result)}it {result.unfit}"
        + (
            f" (test mIoU {result.scores.miou:.1f}, against {result.baseline:.1f})"
            if result.scores and has_scores
            else ""
        )
        for result in picked.results
        if result.unfit
    )


def _of_seed(picked: Pick, result: Result) -> str:
    return f"with seed {result.cell.seed}, " * (len(picked.results) > 1)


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
    """The messages that go with its maps, but for why it is unfit."""
    whole = picked.jobs[0].data.whole
    found = [
        _of_seed(picked, result) + own.message
        for result in picked.results
        for own in result.diagnostics
        if own.message != result.unfit
    ]
    thin = (own for own in whole.manifest.diagnostics if own.code == THIN_VALIDATION)
    return found + [own.message for own in (*whole.diagnostics, *thin)]


def _distribution(store: Store, job: Job) -> TrainingDistribution | None:
    manifest, channels = job.data.manifest, job.spec.model.encoder.channels
    bands = judged_bands(manifest.bands, (c.index for c in channels if c.index is not None))
    if (sample := sample_pixels(store, manifest, job.tiles)) is None:
        log.warning(
            "the training patches are gone, so this model cannot tell which pixels are unlike "
            "them. For that, run `cryobench patch` and export again"
        )
        return None
    return TrainingDistribution.of(sample, bands, job.record.normalisation.std) if bands else None


def sample_pixels(store: Store, manifest: Manifest, tiles: Sequence[Tile]) -> np.ndarray | None:
    """Labelled pixels of these training tiles, as (pixels, bands). None if their patches are gone.

    Each class gives as many, so that a scene full of a rare one does not seem strange. Chosen
    labels are too few to show all kinds of ground, so what lies between them counts as a class.
    """
    names, is_chosen = {tile.name for tile in tiles}, manifest.has_chosen_labels
    used = [pack for pack in packs(manifest, ["train"]) if names & {t.name for t in pack.tiles}]
    chosen = spread(used, MOST_PACKS)
    if not all(pack.record(store) for pack in chosen):
        return None
    at_hand = [tile for pack in chosen for tile in pack.tiles if tile.name in names]
    patches, rng, found = Patches(store, manifest, "train"), np.random.default_rng(0), []
    kinds = {n: [t for t in at_hand if t.class_pixels[n]] for n in range(len(manifest.classes))}
    for label, own in (kinds | {IGNORED: at_hand} if is_chosen else kinds).items():
        for image, labels in map(patches.read, having := spread(own, MOST_TILES)):
            places = np.flatnonzero(labels == label)
            each = max(PIXELS_SAMPLED // len(kinds) // len(having), 1)
            places = rng.choice(places, min(each, len(places)) if is_chosen else each)
            found.append(image.reshape(len(image), -1)[:, places].T)
    return np.concatenate(found)


def outlines_of(used: Iterable[tuple[Manifest, Iterable[Tile]]]) -> tuple[Ground, ...] | None:
    """Of some tiles, each set with the fold that used it. None if one has no place on Earth."""
    by_place: dict[Place, list[shapely.Geometry]] = defaultdict(list)
    seen = set()
    for manifest, tiles in used:
        places = {(source.found_in, source.name): source.place for source in manifest.sources}
        for tile in tiles:
            if not (place := places[tile.found_in, tile.sample]) or not to_degrees(place.crs):
                return None
            gaps = tuple(rectangle(gap, tile.box) for gap in manifest.withheld(tile))
            if (place, tile.box, gaps) not in seen:
                seen.add((place, tile.box, gaps))
                whole = rectangle(tile.box)
                by_place[place].append(whole - shapely.union_all(gaps) if gaps else whole)
    by_crs = defaultdict(list)
    for place, shapes in by_place.items():
        to_map = partial(affine_map, place.transform)
        by_crs[place.crs].extend(shapely.transform(shapes, to_map, interleaved=False))
    return tuple(
        Ground(crs=crs, shapes=packed(shapes, 10.0**-places))
        for crs, shapes in by_crs.items()
        for is_degrees in [CRS.from_user_input(crs).is_geographic]
        for places in [PLACES_OF_DEGREES if is_degrees else PLACES_OF_METRES]
    )
