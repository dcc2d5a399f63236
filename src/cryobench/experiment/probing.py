"""How a probe differs from any other training. docs/probe.md gives the reasons."""

import math
from collections.abc import Sequence

from cryobench.config import Settings
from cryobench.config.training import InferenceSettings, TrainSettings
from cryobench.datasets.manifest import Tile
from cryobench.training.fixed_windows import fixed_corners
from cryobench.training.spec import TrainingSpec

# The rest of `train:` would vary the windows, or belongs to a long training.
KEPT = ("batch_size", "crop", "precision", "weight_decay", "dice", "class_weights")


def probe_settings(settings: Settings) -> Settings:
    train = TrainSettings(decay="cosine", **{name: getattr(settings.train, name) for name in KEPT})
    return settings.model_copy(update={"train": train, "inference": InferenceSettings()})


def as_probe(spec: TrainingSpec, tiles: Sequence[Tile], steps: int) -> TrainingSpec:
    """An epoch is one pass over the fixed windows, and only the last is validated."""
    windows = sum(len(fixed_corners(tile.box, spec.model.window)) for tile in tiles)
    per_epoch = math.ceil(windows / spec.optimisation.batch_size)
    epochs = math.ceil(steps / per_epoch)
    length = {"steps": steps, "epochs": epochs, "eval_interval": epochs}
    return spec.model_copy(
        update={
            "data": spec.data.model_copy(update={"fixed_windows": True, "epoch_steps": per_epoch}),
            "optimisation": spec.optimisation.model_copy(update=length),
        }
    )
