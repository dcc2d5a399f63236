"""What each pod is given: its settings, and its share of the work."""

import math
import posixpath
from collections.abc import Sequence
from pathlib import PurePosixPath

from cryobench.config import Settings
from cryobench.core.errors import SettingsError
from cryobench.experiment.study import Study
from cryobench.integrations.versioning.pins import Pin
from cryobench.models.encoders import hugging_face, plugins
from cryobench.storage import in_bucket

# A run is one Argo object of at most 1 MiB, which holds about this many pods.
MOST_PODS = 500
# A loop's iteration is a driver, and each of its two tasks a driver and an executor.
PODS_AN_ITERATION = 5
# The root's driver, two each for aggregate and the exit handler, and a driver for each group.
OTHER_PODS = 12


def for_pods(study: Study) -> tuple[Settings, str]:
    """The settings as a pod needs them, and the folder at which its relative paths start."""
    settings, volume = study.settings, study.settings.cluster.volume
    root = "." if in_bucket(settings.store) else str(study.root)
    if volume:
        root = volume.mount_path
        paths = [folder for dataset in study.datasets.values() for folder in dataset.folders]
        for path in paths if in_bucket(settings.store) else [settings.store, *paths]:
            resolved = PurePosixPath(posixpath.normpath(posixpath.join(root, path)))
            if path.startswith("~") or not resolved.is_relative_to(root):
                raise SettingsError(f"{path} lies outside the volume, so pods cannot share it")
    elif in_bucket(settings.store):
        settings = with_pin(study)
    settings = settings.model_copy(update=_encoders_for_pods(study))
    if endpoint := settings.cluster.s3_endpoint:
        blocks = {"s3": settings.s3, "pin": settings.pin}
        moved = {
            key: block.model_copy(update={"endpoint": endpoint})
            for key, block in blocks.items()
            if block
        }
        settings = settings.model_copy(update=moved)
    return settings, root


def _encoders_for_pods(study: Study) -> dict[str, object]:
    """A pod may have neither the Hub nor the study's files, so names are resolved here. Blocks
    that the grid does not use are left out, since a pod would check them too."""
    settings, resolved = study.settings, dict(study.settings.resolved)
    blocks = {
        name: settings.encoders[name]
        for name in settings.grid.encoders
        if name in settings.encoders
    }
    for name in settings.grid.encoders:
        base = (name in blocks and blocks[name].base) or name
        if base.startswith(hugging_face.PREFIX) and base not in resolved:
            resolved[base] = hugging_face.describe_repository(base)
        if base.startswith(plugins.PREFIX):
            _refuse_absent_code(study, base)
    given = (setup.encoder.weights for setup in study.setups.values())
    resolved |= {weights.file: weights.sha256 for weights in given if weights and weights.sha256}
    return {"encoders": blocks, "resolved": resolved}


def _refuse_absent_code(study: Study, name: str) -> None:
    """An installed module, or an absolute path outside the study, may be in the image."""
    file, has_volume = plugins.file_in_study(name, study.root), study.settings.cluster.volume
    if file is None or not (has_volume or in_bucket(study.settings.store)):
        return
    is_absolute = name.removeprefix(plugins.PREFIX).startswith("/")
    is_inside = file.resolve().is_relative_to(study.root)
    if is_inside if is_absolute else not (is_inside and has_volume):
        raise SettingsError(
            f"pods will not have the file of {name}. Install it in the image as a package and name "
            "its module, or share the study's folder with cluster.volume and give a path within it"
        )


def with_pin(study: Study) -> Settings:
    """The settings with data.dvc and its remote in them, if there are both."""
    for dataset in study.datasets.values():
        if not dataset.under_data:
            raise SettingsError(f"{dataset.name} lies outside data/, so pods cannot pull it")
    pin = Pin.of_project(study.root)
    if study.settings.pin is None and pin and pin.remote:
        return study.settings.model_copy(update={"pin": pin.as_settings()})
    return study.settings


def shards_by_class(
    study: Study, datasets: Sequence[str], shards: Sequence[str]
) -> dict[str, list[str]]:
    """Each GPU class's loop items. Neighbours share a pod when there would be too many pods."""
    labels = dict(zip(study.settings.grid.encoders, study.encoders, strict=True))
    class_of = {
        labels[encoder]: name
        for name, gpu_class in study.settings.cluster.gpu_classes.items()
        for encoder in gpu_class.encoders
        if encoder in labels
    }
    loops: dict[str, list[str]] = {}
    for shard in shards:
        loops.setdefault(class_of.get(shard.partition("/")[2], ""), []).append(shard)
    room = (MOST_PODS - OTHER_PODS) // PODS_AN_ITERATION - len(datasets)
    if room < len(loops):
        raise SettingsError(
            f"{len(datasets)} datasets are too many for one run. Submit fewer at a time"
        )
    size = next(
        n
        for n in range(1, len(shards) + 1)
        if sum(math.ceil(len(s) / n) for s in loops.values()) <= room
    )
    return {
        name: [",".join(found[start : start + size]) for start in range(0, len(found), size)]
        for name, found in loops.items()
    }


def parallelism_by_class(loops: dict[str, list[str]], most: int) -> dict[str, int]:
    """KFP caps each loop alone, so the cap is shared out by their lengths."""
    shares = dict.fromkeys(loops, 1)
    for _ in range(most - len(loops)):
        shares[max(loops, key=lambda name: len(loops[name]) / shares[name])] += 1
    return shares
