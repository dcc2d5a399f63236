"""Jobs: the grid's trainings, each bound to the content of its data and weights."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from operator import attrgetter
from pathlib import PurePosixPath
from typing import Literal

import numpy as np

from cryobench.config import Settings
from cryobench.config.heads import HEAD_KINDS, ModelSettings
from cryobench.config.protocols import Fitting
from cryobench.config.recipes import Decision
from cryobench.config.training import (
    SMALLEST_CROP,
    WEIGHTINGS,
    AugmentSpec,
    InferenceSettings,
    TrainSettings,
)
from cryobench.core.bands import canonical, may_flip
from cryobench.core.hashing import content_key
from cryobench.core.tiling import fixed_corners
from cryobench.datasets.manifest import Tile
from cryobench.experiment.data import IngestedDataset
from cryobench.experiment.decisions import Facts, applied, decide
from cryobench.experiment.evaluations import EVALUATION_METHOD
from cryobench.experiment.grid import Training
from cryobench.experiment.setups import RESOLUTION, Setup, encoder_width
from cryobench.experiment.study import Study
from cryobench.models.encoders.declaration import Encoder
from cryobench.models.spec import (
    TRAINING_METHOD,
    AdapterSpec,
    DataSpec,
    EncoderSpec,
    HeadSpec,
    ModelSpec,
    OptimisationSpec,
    TrainingSpec,
)
from cryobench.models.weights import Ancestor, StoredWeights
from cryobench.storage import Store
from cryobench.training.records import Counts, RungRecord, TrainingRecord

# The input size of most encoders.
EQUAL_CROP = 224

Status = Literal["done", "diverged", "failed", "pending", "paused", "pruned"]


@dataclass(frozen=True)
class Job:
    """A training bound to the content of its data and weights, which gives it a key.

    `stored_record` is what the store has under that key: None until it is done or has diverged.
    `decisions` are those of its recipe's rules. In a race, `rungs` are its scores so far, and
    `pause` is the step beyond which it may not go yet, or at all if it `is_pruned`.
    """

    training: Training
    encoder: Encoder
    data: IngestedDataset
    tiles: list[Tile]
    weights: StoredWeights | None
    spec: TrainingSpec
    inference: InferenceSettings
    stored_record: TrainingRecord | None = None
    decisions: tuple[Decision, ...] = ()
    rungs: Mapping[int, Counts | None] = field(default_factory=dict)
    pause: int | None = None
    is_pruned: bool = False

    @cached_property
    def key(self) -> str:
        return self.spec.key

    @property
    def folder(self) -> str:
        return f"trainings/{self.key}"

    @property
    def steps(self) -> int:
        return self.spec.optimisation.stop_after or self.spec.scheduled_steps(len(self.tiles))

    @property
    def steps_left(self) -> int:
        """Since its last rung."""
        return 0 if self.stored_record else self.steps - max(self.rungs, default=0)

    @property
    def record_file(self) -> str:
        return f"{self.folder}/training.json"

    @property
    def rungs_file(self) -> str:
        return f"{self.folder}/rungs.json"

    @property
    def status(self) -> Status:
        """A pending one can be run. Only the ledger knows whether it has failed before."""
        if self.stored_record:
            return self.stored_record.status
        if self.is_pruned:
            return "pruned"
        return "paused" if self.pause in self.rungs else "pending"

    @property
    def is_done(self) -> bool:
        return self.status == "done"

    @property
    def record(self) -> TrainingRecord:
        """That of a job which is known to have ended."""
        if self.stored_record is None:
            raise LookupError(f"{self.training} has not ended")
        return self.stored_record

    @property
    def formula(self) -> str:
        """That of a threshold which has been fitted. Empty for any other."""
        manifest, cuts = self.data.manifest, self.stored_record and self.stored_record.cuts
        return cuts.formula(manifest.bands, manifest.classes) if cuts else ""

    @property
    def evaluation_key(self) -> str:
        # The model's own hash, because a GPU may give another model for the same training.
        parts = EVALUATION_METHOD, self.record.model_file, self.data.test_key
        how = self.inference.model_dump(exclude_defaults=True)
        return content_key(*parts, how) if how else content_key(*parts)

    def profile_file(self, device: str) -> str:
        parts = self.spec.model.as_mapped.architecture_key, self.spec.optimisation.precision, device
        return f"profiles/{content_key(*parts)}.json"


def make_job(
    study: Study,
    training: Training,
    data: IngestedDataset,
    weights: StoredWeights | None,
    decisions: tuple[Decision, ...] = (),
) -> Job:
    """`decisions` are another job's, to be taken over."""
    setup = study.setups[training.dataset, training.encoder]
    data = data.seen_as(training.part)
    tiles, train_key = data.training_tiles(training.fraction, training.seed)
    decisions = decisions or _decisions(study, training, data, tiles)
    fitting = training.fitting
    settings = _as_fitted(applied(study.settings, decisions), fitting)
    head = fitting.head(setup.head_under(settings))
    train = settings.train
    equal_pixels = settings.rules_in_force.equal_pixels and not fitting.on_pixels
    crop = train.crop or (EQUAL_CROP if equal_pixels else None)
    model = ModelSpec(
        encoder=_encoder_spec(setup, settings.model, data, weights),
        head=HeadSpec(
            kind=head.kind,
            width=head.width(settings.model),
            classes=len(data.manifest.classes),
        ),
        trained=training.trained,
        window=window(setup.encoder, crop, data.tile_shape),
        adapters=AdapterSpec(**dict(settings.lora)) if training.trained == "adapters" else None,
    )
    if head.keeps_features:
        # It has no crops, and a model is tried on one when it is built.
        windows = {"window": (SMALLEST_CROP,) * 2, "larger_window": _in_strides(model.window)}
        model = model.model_copy(update=windows)
    if settings.model.window:
        model = _with_larger_window(model, setup.encoder, settings.model.window, data.tile_shape)
    if weights and weights.ancestor:
        model = _inheriting(model, weights.ancestor, data.manifest.classes)
    bands = data.manifest.meanings
    spec = TrainingSpec(
        method=TRAINING_METHOD,
        data=DataSpec(
            train=train_key,
            val=data.val_key,
            statistics=data.statistics_key,
            rare_crops=train.rare_crops,
            labelled_crops=train.labelled_crops,
            augment=AugmentSpec.of(train.augment, bands),
            is_chosen=data.whole.has_chosen_labels
            and (fitting.on_pixels or settings.recipe_in_force.adapts),
            pieces=content_key([(tile.group, tile.corrections) for tile in tiles])
            if fitting.cross_validates or any(tile.corrections for tile in tiles)
            else "",
        ),
        model=model,
        optimisation=optimisation_spec(
            train,
            training.seed,
            training.lr,
            class_weights(train.class_weights, data.manifest.classes, tiles),
            has_own_rate=training.trained != "head" and weights is not None,
        ),
    )
    if fitting.on_pixels:
        spec = spec.changed(data={"epoch_steps": 1})
    elif fitting.fixed_windows:
        spec = _with_fixed_windows(spec, tiles, train.steps)
    else:
        if equal_pixels and crop:
            spec = _with_equal_pixels(spec, len(tiles), crop, data.tile_shape)
        if train.steps:
            spec = _with_steps(spec, len(tiles), train.steps)
    flips = settings.inference.flips and may_flip(bands)
    inference = settings.inference.model_copy(update={"flips": flips})
    return Job(training, setup.encoder, data, tiles, weights, spec, inference, decisions=decisions)


def as_stored(store: Store, job: Job, with_rungs: bool) -> Job:
    """With what the store has under its key."""
    rungs = store.read(job.rungs_file, RungRecord) if with_rungs else None
    return replace(
        job, stored_record=stored_record(store, job), rungs=rungs.counts if rungs else {}
    )


def stored_record(store: Store, job: Job) -> TrainingRecord | None:
    """None unless the training diverged, or its model is there and whole."""
    record = store.read(job.record_file, TrainingRecord)
    if record and (
        record.status == "diverged" or store.size(record.model_file) == record.model_size
    ):
        return record
    return None


def _decisions(
    study: Study, training: Training, data: IngestedDataset, tiles: list[Tile]
) -> tuple[Decision, ...]:
    if not study.settings.recipe_in_force.adapts or training.fitting.on_pixels:
        return ()
    setup = study.setups[training.dataset, training.encoder]
    facts = Facts(
        study.settings, study.hardware.name, data.manifest, tiles, setup, training.trained
    )
    return obeyed(decide(facts), training.fitting)


def obeyed(decisions: Iterable[Decision], fitting: Fitting) -> tuple[Decision, ...]:
    """Those that a way of fitting takes."""
    settings = [f"train.{name}" for name in fitting.obeys]
    return tuple(own for own in decisions if not fitting.steps or own.setting in settings)


def _as_fitted(settings: Settings, fitting: Fitting) -> Settings:
    """With the schedule of a way of fitting that has its own."""
    if fitting.on_pixels:
        train = TrainSettings(epochs=1, batch_size=1, eval_interval=0, weight_decay=0)
        if HEAD_KINDS[fitting.heads[0]].keeps_features:
            train = train.model_copy(update={"precision": "auto"})
        model = ModelSettings()
    elif fitting.steps:
        taken = {name: getattr(settings.train, name) for name in fitting.obeys}
        steps = attrgetter(fitting.steps)(settings)
        train = TrainSettings(steps=steps, decay=fitting.decay, **taken)
        model = settings.model.model_copy(update={"window": None})
    else:
        return settings
    inference = InferenceSettings(overlap=fitting.overlap)
    return settings.model_copy(update={"train": train, "model": model, "inference": inference})


def _encoder_spec(
    setup: Setup, model: ModelSettings, data: IngestedDataset, weights: StoredWeights | None
) -> EncoderSpec:
    encoder = setup.encoder
    own = data.manifest.unpublished_bands if setup.normalisation == "published" else ()
    options = dict(encoder.options)
    if setup.awaits_resolution and data.pixel_metres:
        options[RESOLUTION] = data.pixel_metres
    return EncoderSpec(
        name=encoder.name,
        version=encoder.version,
        variant=encoder.variant,
        options=options,
        weights_sha256=weights.source_sha256 if weights else None,
        tensors_sha256=PurePosixPath(weights.file).stem if weights else None,
        channels=tuple(
            c.model_copy(update={"mean": None, "std": None}) if c.index in own else c
            for c in setup.channels
        ),
        taps=encoder.taps,
        width=encoder_width(encoder, model),
        architecture=encoder.architecture,
        is_widened=setup.is_widened,
    )


def _inheriting(model: ModelSpec, ancestor: Ancestor, classes: tuple[str, ...]) -> ModelSpec:
    """An exported head is taken over only if it is the same, for the same bands and classes."""

    def role(spec: ModelSpec) -> object:
        bands = [(canonical(c.name), canonical(c.source or "")) for c in spec.encoder.channels]
        return spec.head, spec.encoder.taps, bands

    fits = role(model) == role(ancestor.model) and classes == ancestor.classes
    return model.model_copy(update={"inherits": "encoder and head" if fits else "encoder"})


def window(encoder: Encoder, crop: int | None, tile: tuple[int, int]) -> tuple[int, int]:
    """The size of training crops and of inference windows."""
    if encoder.fixed_size and encoder.input_size:
        return encoder.input_size, encoder.input_size
    # A window larger than the tiles would hold nothing but more padding.
    side = crop or encoder.input_size or max(tile)
    height, width = (max(min(side, length), SMALLEST_CROP) for length in tile)
    return height, width


def _with_larger_window(
    model: ModelSpec, encoder: Encoder, most: int, tile: tuple[int, int]
) -> ModelSpec:
    """No larger than a tile needs, in whole strides of the deepest map."""
    if window(encoder, most, tile) == model.window:
        return model
    sides = (min(most, side) for side in _in_strides(tile))
    return model.model_copy(update={"larger_window": tuple(sides)})


def _in_strides(sides: Iterable[int]) -> tuple[int, ...]:
    return tuple(SMALLEST_CROP * math.ceil(side / SMALLEST_CROP) for side in sides)


def class_weights(
    wanted: str | Mapping[str, float], classes: Sequence[str], tiles: Sequence[Tile]
) -> tuple[float, ...]:
    """Empty if all classes weigh the same. Shares are those of the tiles that are trained on."""
    if wanted == "none":
        return ()
    if isinstance(wanted, str):
        pixels = np.sum([tile.class_pixels for tile in tiles], axis=0)
        found = np.where(pixels, pixels, pixels.max()) / pixels.max()
        # Rounded, as they enter the key.
        weights = [float(f"{share ** -WEIGHTINGS[wanted]:.4g}") for share in found]
    else:
        weights = [wanted.get(name, 1.0) for name in classes]
    return tuple(weights) if len(set(weights)) > 1 else ()


def optimisation_spec(
    train: TrainSettings, seed: int, lr: float, weights: tuple[float, ...], has_own_rate: bool
) -> OptimisationSpec:
    """`has_own_rate` says that the encoder is pretrained, and is trained further."""
    same = OptimisationSpec.model_fields.keys() - {"lr", "steps", "class_weights"}
    of_encoder = {"encoder_lr_factor", "frozen_layers"}
    fields = train.model_dump(include=same if has_own_rate else same - of_encoder)
    return OptimisationSpec(seed=seed, lr=lr, class_weights=weights, **fields)


def _with_equal_pixels(
    spec: TrainingSpec, tiles: int, crop: int, tile: tuple[int, int]
) -> TrainingSpec:
    """An epoch with as many labelled pixels as crops of side `crop` would give: the fewest steps
    that hold them, with labels on just enough of each window."""
    usual, own = spec.steps_per_epoch(tiles), spec.model.window
    wanted, seen = (math.prod(map(min, sides, tile)) for sides in ((crop, crop), own))
    steps = math.ceil(Fraction(usual * wanted, seen))
    share = usual * wanted / (steps * seen)
    epoch = {"epoch_steps": None if steps == usual else steps, "label_share": share}
    return spec.changed(data=epoch)


def _with_steps(spec: TrainingSpec, tiles: int, steps: int) -> TrainingSpec:
    """As long as `steps` of an ordinary epoch: equal pixels may need more steps, or fewer.

    A whole number of epochs has the same key as if it had been given as `epochs`.
    """
    usual, own = max(1, tiles // spec.optimisation.batch_size), spec.steps_per_epoch(tiles)
    total = math.ceil(Fraction(steps * own, usual))
    length = {"epochs": math.ceil(total / own), "steps": total if total % own else None}
    return spec.changed(optimisation=length)


def _with_fixed_windows(
    spec: TrainingSpec, tiles: Sequence[Tile], steps: int | None
) -> TrainingSpec:
    """An epoch is one pass over the fixed windows, and only the last is validated."""
    windows = sum(len(fixed_corners(tile.box, spec.model.window)) for tile in tiles)
    per_epoch = math.ceil(windows / spec.optimisation.batch_size)
    epochs = math.ceil(steps / per_epoch) if steps else spec.optimisation.epochs
    length = {"steps": steps, "epochs": epochs, "eval_interval": epochs}
    return spec.changed(data={"fixed_windows": True, "epoch_steps": per_epoch}, optimisation=length)
