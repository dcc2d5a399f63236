"""A training of the grid, bound to the content of its data and weights."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

from cryobench.config.schema import SMALLEST_CROP
from cryobench.datasets.manifest import Manifest, Tile, tiles_key
from cryobench.encoders.declaration import Encoder
from cryobench.encoders.weights import StoredWeights
from cryobench.grid import Training
from cryobench.hashing import content_key
from cryobench.store import Store
from cryobench.study import Study
from cryobench.training.few_shot import few_shot_subset
from cryobench.training.records import (
    EVALUATION_METHOD,
    TRAINING_METHOD,
    TrainingRecord,
    TrainingSpec,
)


class Data:
    """A manifest with its keys, each worked out once for all the trainings on it."""

    def __init__(self, manifest: Manifest, pin: str | None) -> None:
        self.manifest, self.pin = manifest, pin
        self.version = manifest.version
        self.tile_shape = manifest.tile_shape
        self.val_key = tiles_key(manifest.split("val"))
        self.statistics_key = content_key([tile.image_hash for tile in manifest.split("train")])
        test = manifest.split("test")
        self.test_key = content_key(tiles_key(test), [(tile.name, tile.scene) for tile in test])
        self._subsets: dict[tuple[float, int], tuple[list[Tile], str]] = {}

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
        return self.spec.epochs * max(1, len(self.tiles) // self.spec.batch_size)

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
    spec = TrainingSpec(
        method=TRAINING_METHOD,
        train_data=train_key,
        val_data=data.val_key,
        statistics_data=data.statistics_key,
        classes=len(data.manifest.classes),
        encoder=encoder.name,
        encoder_version=encoder.version,
        variant=encoder.variant,
        options=dict(encoder.options),
        weights_sha256=weights.source_sha256 if weights else None,
        tensors_sha256=PurePosixPath(weights.file).stem if weights else None,
        channels=channels,
        taps=encoder.taps,
        window=window(encoder, settings.train.crop, data.tile_shape),
        decoder=encoder.decoder,
        width=widths[encoder.decoder],
        frozen=training.frozen,
        seed=training.seed,
        lr=training.lr,
        weight_decay=settings.train.weight_decay,
        epochs=settings.train.epochs,
        batch_size=settings.train.batch_size,
        eval_interval=settings.train.eval_interval,
    )
    return Job(training, encoder, data, tiles, weights, spec)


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
