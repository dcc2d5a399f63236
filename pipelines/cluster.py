"""Apply the `cluster:` block to the pipeline's tasks."""

import posixpath
from pathlib import PurePosixPath

from kfp import dsl, kubernetes

from cryobench.config import ClusterSettings, Settings
from cryobench.errors import SettingsError
from cryobench.store import in_bucket
from cryobench.study import Study
from cryobench.versioning.pins import Pin


def on_cpu(task: dsl.PipelineTask, cluster: ClusterSettings) -> dsl.PipelineTask:
    task.set_container_image(cluster.image)
    # KFP's cache cannot see that data has changed. The store's keys decide what is skipped.
    task.set_caching_options(False)
    if cluster.volume:
        kubernetes.mount_pvc(task, cluster.volume.claim, cluster.volume.mount_path)
    return task


def on_gpu(task: dsl.PipelineTask, cluster: ClusterSettings) -> dsl.PipelineTask:
    on_cpu(task, cluster)
    if cluster.gpu_count:
        task.set_accelerator_type(cluster.gpu_type).set_accelerator_limit(cluster.gpu_count)
    for label, value in cluster.node_selector.items():
        kubernetes.add_node_selector(task, label, value)
    return task


def cluster_warnings(settings: Settings) -> list[str]:
    warnings = []
    if "@sha256:" not in settings.cluster.image:
        warnings.append(
            f"cluster.image is the tag {settings.cluster.image}, so pods of one run may get "
            "different code. Pin it as name@sha256:..."
        )
    if settings.cluster.volume is None and not in_bucket(settings.store):
        warnings.append(
            "the store is a folder and cluster.volume is not set, so pods can share it only on "
            "this machine. Use an s3:// store, or a volume"
        )
    elif settings.cluster.volume is None and settings.pin is None:
        warnings.append(
            "there is no data.dvc with a remote, so pods cannot pull the data. Set a DVC remote "
            "and run `cryobench data add`"
        )
    return warnings


def for_pods(study: Study) -> tuple[Settings, str]:
    """The settings as a pod needs them, and the folder at which its relative paths start."""
    settings, volume = study.settings, study.settings.cluster.volume
    if volume:
        paths = [folder for dataset in study.datasets.values() for folder in dataset.folders]
        for path in paths if in_bucket(settings.store) else [settings.store, *paths]:
            resolved = PurePosixPath(posixpath.normpath(posixpath.join(volume.mount_path, path)))
            if path.startswith("~") or not resolved.is_relative_to(volume.mount_path):
                raise SettingsError(f"{path} lies outside the volume, so pods cannot share it")
        return settings, volume.mount_path
    if not in_bucket(settings.store):
        return settings, str(study.root)

    for dataset in study.datasets.values():
        if not dataset.under_data:
            raise SettingsError(f"{dataset.name} lies outside data/, so pods cannot pull it")
    pin = Pin.of_project(study.root)
    if settings.pin is None and pin and pin.remote:
        settings = settings.model_copy(update={"pin": pin.as_settings()})
    return settings, "."
