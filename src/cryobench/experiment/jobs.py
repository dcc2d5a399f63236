"""A training of the grid, bound to the content of its data and weights."""

import math
import statistics
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from pathlib import PurePosixPath

from cryobench.config.schema import SMALLEST_CROP
from cryobench.core.hashing import content_key
from cryobench.datasets.declaration import Dataset
from cryobench.datasets.few_shot import few_shot_subset
from cryobench.datasets.manifest import Manifest, Source, Tile, tiles_key
from cryobench.experiment.evaluations import EVALUATION_METHOD
from cryobench.experiment.grid import Training
from cryobench.experiment.measures import measures_key
from cryobench.experiment.study import Study
from cryobench.models.encoders.declaration import Encoder
from cryobench.models.encoders.weights import StoredWeights
from cryobench.models.setup import RESOLUTION
from cryobench.storage import Store
from cryobench.training.records import TRAINING_METHOD, TrainingRecord, TrainingSpec

# The input size of most encoders.
EQUAL_CROP = 224


class Data:
    """A manifest with its keys, each worked out once for all the trainings on it."""

    def __init__(self, dataset: Dataset, manifest: Manifest, pin: str | None) -> None:
        self.dataset, self.manifest, self.pin = dataset, manifest, pin
        self.version = manifest.version
        self.tile_shape = manifest.tile_shape
        self.val_key = tiles_key(manifest.split("val"))
        self.statistics_key = content_key([tile.image_hash for tile in manifest.split("train")])
        test = manifest.split("test")
        self.test_key = content_key(tiles_key(test), [(tile.name, tile.scene) for tile in test])
        self._subsets: dict[tuple[float, int], tuple[list[Tile], str]] = {}

    @cached_property
    def measures_key(self) -> str:
        return measures_key(self.dataset, self.manifest)

    @cached_property
    def caveats(self) -> list[str]:
        return self.manifest.caveats

    @cached_property
    def pixel_sides(self) -> list[float | None]:
        """Of each training file, in metres."""
        sizes = map(Source.pixel_size, self.manifest.sources_of("train").values())
        return [size.side if size else None for size in sizes]

    @cached_property
    def pixel_metres(self) -> float | None:
        """The median over the training files, if all have a size. Rounded, as it enters keys."""
        if None in self.pixel_sides:
            return None
        return float(f"{statistics.median(filter(None, self.pixel_sides)):.3g}")

    def training_tiles(self, fraction: float, seed: int) -> tuple[list[Tile], str]:
        """The tiles and their key."""
        choice = (fraction, seed if fraction < 1 else 0)
        if choice not in self._subsets:
            tiles = self.manifest.split("train")
            tiles = few_shot_subset(tiles, *choice) if fraction < 1 else tiles
            self._subsets[choice] = tiles, tiles_key(tiles)
        return self._subsets[choice]


@dataclass(frozen=True)
class Job:
    training: Training
    encoder: Encoder
    data: Data
    tiles: list[Tile]
    weights: StoredWeights | None
    spec: TrainingSpec

    @cached_property
    def key(self) -> str:
        return self.spec.key

    @property
    def folder(self) -> str:
        return f"trainings/{self.key}"

    @property
    def steps(self) -> int:
        return self.spec.epochs * self.spec.steps_per_epoch(len(self.tiles))

    def profile_name(self, device: str) -> str:
        return f"profiles/{content_key(self.spec.shape_key, self.spec.precision, device)}.json"

    def evaluation_key(self, record: TrainingRecord) -> str:
        # The model's own hash, because a GPU may give another model for the same training.
        return content_key(EVALUATION_METHOD, record.model_file, self.data.test_key)


def make_job(study: Study, training: Training, data: Data, weights: StoredWeights | None) -> Job:
    settings, setup = study.settings, study.setups[training.dataset, training.encoder]
    encoder = setup.encoder
    tiles, train_key = data.training_tiles(training.fraction, training.seed)
    widths = {"unet": settings.model.unet_width, "upernet": settings.model.decoder_channels}
    own = data.manifest.unpublished_bands if setup.normalisation == "published" else ()
    channels = tuple(
        c.model_copy(update={"mean": None, "std": None}) if c.index in own else c
        for c in setup.channels
    )
    options = dict(encoder.options)
    if setup.awaits_resolution and data.pixel_metres:
        options[RESOLUTION] = data.pixel_metres
    equal_pixels = settings.rules_in_force.equal_pixels
    crop = settings.train.crop or (EQUAL_CROP if equal_pixels else None)
    spec = TrainingSpec(
        method=TRAINING_METHOD,
        train_data=train_key,
        val_data=data.val_key,
        statistics_data=data.statistics_key,
        classes=len(data.manifest.classes),
        encoder=encoder.name,
        encoder_version=encoder.version,
        variant=encoder.variant,
        options=options,
        weights_sha256=weights.source_sha256 if weights else None,
        tensors_sha256=PurePosixPath(weights.file).stem if weights else None,
        channels=channels,
        taps=encoder.taps,
        window=window(encoder, crop, data.tile_shape),
        decoder=encoder.decoder,
        width=widths[encoder.decoder],
        frozen=training.frozen,
        seed=training.seed,
        lr=training.lr,
        weight_decay=settings.train.weight_decay,
        epochs=settings.train.epochs,
        batch_size=settings.train.batch_size,
        eval_interval=settings.train.eval_interval,
        precision=settings.train.precision,
    )
    if equal_pixels and crop:
        spec = _with_equal_pixels(spec, len(tiles), crop, data.tile_shape)
    return Job(training, encoder, data, tiles, weights, spec)


def _with_equal_pixels(
    spec: TrainingSpec, tiles: int, crop: int, tile: tuple[int, int]
) -> TrainingSpec:
    """An epoch with as many labelled pixels as crops of side `crop` would give: the fewest steps
    that hold them, with labels on just enough of each window."""
    usual = spec.steps_per_epoch(tiles)
    wanted, seen = (math.prod(map(min, sides, tile)) for sides in ((crop, crop), spec.window))
    steps = math.ceil(Fraction(usual * wanted, seen))
    share = usual * wanted / (steps * seen)
    return spec.model_copy(
        update={"epoch_steps": None if steps == usual else steps, "label_share": share}
    )


def window(encoder: Encoder, crop: int | None, tile: tuple[int, int]) -> tuple[int, int]:
    """The size of training crops and of inference windows."""
    if encoder.fixed_size and encoder.input_size:
        return encoder.input_size, encoder.input_size
    # A window larger than the tiles would hold nothing but more padding.
    side = crop or encoder.input_size or max(tile)
    height, width = (max(min(side, length), SMALLEST_CROP) for length in tile)
    return height, width


def finished_record(store: Store, job: Job) -> TrainingRecord | None:
    """None unless the training diverged, or its model is there and whole."""
    record = store.read(f"{job.folder}/training.json", TrainingRecord)
    if record and (
        record.status == "diverged" or store.size(record.model_file) == record.model_size
    ):
        return record
    return None
