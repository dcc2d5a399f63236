"""What the pods of a run are given, what they ask of the cluster, and what is amiss with either.

By default, only what every version of Kubeflow Pipelines accepts is used.
"""

import posixpath
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from kfp import dsl, kubernetes

from cryobench.config import ClusterSettings, Settings
from cryobench.config.cluster import NEEDS_GPU, RETRIES, GpuPod, Resources, image_fault
from cryobench.core.diagnostics import Diagnostic
from cryobench.core.errors import SettingsError
from cryobench.experiment.study import Study
from cryobench.integrations.versioning.pins import Pin
from cryobench.integrations.versioning.supply import Supply, refuse_unpinned_changes
from cryobench.models.encoders import hugging_face, plugins
from cryobench.storage import in_bucket

# The field `optional` of a Secret. 2.14 refuses a run that has it, even as false.
OPTIONAL_SECRETS = (2, 15)
RETRY_POLICIES = (2, 18)

# The image's working folder: pulled data and every cache.
SCRATCH = "/scratch"
# Counted from the first attempt. The default hour is over long before a shard is.
RETRY_WINDOW = "720h"
S3_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")


def check_study(study: Study, offline: bool = False) -> None:
    """Refuse a study whose pods would not start, or would not have the data that is here."""
    if fault := image_fault(study.settings.cluster.image):
        raise SettingsError(fault)
    refuse_unpinned_changes(study, offline)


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
        settings = with_pin(study).settings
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
    # The pods pick for themselves, once they have seen the labels.
    grid = settings.grid.model_copy(update={"encoders": ()}) if study.shortlist else settings.grid
    return {"encoders": blocks, "resolved": resolved, "grid": grid}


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


def with_pin(study: Study) -> Study:
    """With data.dvc and its remote in its settings, if there are both."""
    for dataset in study.datasets.values():
        if not dataset.under_data:
            raise SettingsError(f"{dataset.name} lies outside data/, so pods cannot pull it")
    pin = Pin.of_project(study.root)
    if study.settings.pin is None and pin and pin.remote:
        return replace(study, settings=study.settings.model_copy(update={"pin": pin.as_settings()}))
    return study


def as_pods_see(study: Study) -> Study:
    """The study of the pinned data."""
    pinned = with_pin(study)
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


def on_cpu(
    task: dsl.PipelineTask,
    cluster: ClusterSettings,
    pod: Resources | None = None,
    is_retried: bool = True,
) -> dsl.PipelineTask:
    """Give a task the image, resources, disks and Secrets of the `cluster:` block."""
    pod = pod or cluster.cpu_pods
    task.set_container_image(cluster.image)
    # KFP's cache cannot see that data has changed. The store's keys decide what is skipped.
    task.set_caching_options(False)
    task.set_cpu_request(pod.cpu).set_cpu_limit(pod.cpu)
    task.set_memory_request(pod.memory).set_memory_limit(pod.memory)
    if cluster.retries and is_retried:
        policy = {"policy": "Always"} if _retries_always(cluster) else {}
        task.set_retry(cluster.retries, backoff_max_duration=RETRY_WINDOW, **policy)
        task.set_env_variable(RETRIES, str(cluster.retries))
    for variable, value in cluster.env.items():
        task.set_env_variable(variable, value)
    if pod.disk and cluster.storage_class:
        kubernetes.add_ephemeral_volume(
            task, "scratch", SCRATCH, ["ReadWriteOnce"], pod.disk, cluster.storage_class
        )
    else:
        kubernetes.empty_dir_mount(task, "scratch", SCRATCH, size_limit=pod.disk)
    if cluster.volume:
        kubernetes.mount_pvc(task, cluster.volume.claim, cluster.volume.mount_path)
    if cluster.pull_secret:
        kubernetes.set_image_pull_secrets(task, [cluster.pull_secret])
    if cluster.s3_secret:
        _use_secret(task, cluster.s3_secret, S3_KEYS, is_optional=False)
    return task


def on_gpu(
    task: dsl.PipelineTask, cluster: ClusterSettings, pod: GpuPod, is_retried: bool = True
) -> dsl.PipelineTask:
    with_wandb(on_cpu(task, cluster, pod, is_retried), cluster)
    kubernetes.empty_dir_mount(task, "shm", "/dev/shm", medium="Memory", size_limit=pod.shm)
    for label, value in pod.node_selector.items():
        kubernetes.add_node_selector(task, label, value)
    for toleration in pod.tolerations:
        kubernetes.add_toleration(task, **toleration.model_dump())
    if pod.gpu_count:
        task.set_accelerator_type(pod.gpu_type).set_accelerator_limit(pod.gpu_count)
        if pod.model_fields_set & {"gpu_type", "gpu_count"}:
            task.set_env_variable(NEEDS_GPU, "1")
        else:
            # Only Kubernetes fills this in, so a local runner can still try a default pipeline.
            kubernetes.use_field_path_as_env(task, NEEDS_GPU, "metadata.name")
    return task


def with_wandb(task: dsl.PipelineTask, cluster: ClusterSettings) -> dsl.PipelineTask:
    if cluster.wandb_secret:
        # A pod whose Secret is absent never starts, unless that is optional.
        is_optional = cluster.is_at_least(OPTIONAL_SECRETS)
        _use_secret(task, cluster.wandb_secret, ["WANDB_API_KEY"], is_optional)
    return task


def _use_secret(task: dsl.PipelineTask, name: str, keys: Sequence[str], is_optional: bool) -> None:
    kubernetes.use_secret_as_env(task, name, {key: key for key in keys}, optional=is_optional)
    # The SDK writes the field even when it is false.
    for secret in task.platform_config["kubernetes"]["secretAsEnv"]:
        if not secret.get("optional"):
            secret.pop("optional", None)


def _retries_always(cluster: ClusterSettings) -> bool:
    # Whoever asks for a policy and names no backend vouches for theirs.
    return cluster.retry_always and (not cluster.backend or cluster.is_at_least(RETRY_POLICIES))


def cluster_diagnostics(settings: Settings) -> list[Diagnostic]:
    """Of the settings that pods are given."""
    cluster, found = settings.cluster, {}
    most_gpus = max(cluster.pod(name).gpu_count for name in ("", *cluster.gpu_classes))
    if "@sha256:" not in cluster.image:
        found["image tag"] = (
            f"cluster.image is the tag {cluster.image}, so pods of one run may get different code. "
            "Pin it as name@sha256:..."
        )
    if not cluster.volume and not in_bucket(settings.store):
        found["unshared store"] = (
            "the store is a folder and cluster.volume is not set, so pods can share it only on "
            "this machine. Use an s3:// store, or a volume"
        )
    elif not cluster.volume and not settings.pin:
        found["no pin"] = (
            "there is no data.dvc with a remote, so pods cannot pull the data. Set a DVC remote "
            "and run `cryobench data add`"
        )
    if isinstance(settings.workers, int) and settings.workers < most_gpus:
        found["few workers"] = (
            "a training uses one GPU, so with so few workers some that gpu_count asks for stay idle"
        )
    if most_gpus and settings.device == "cpu":
        found["idle GPUs"] = "device is cpu, so the GPUs stay idle. Set gpu_count: 0"
    if settings.speed.compile:
        found["no compiler"] = (
            "speed.compile needs a compiler, which the image has only if it was built with "
            "COMPILER=1"
        )
    if cluster.retry_always and not cluster.backend:
        found["retry policy"] = (
            "cluster.retry_always needs Kubeflow Pipelines 2.18, and some older ones refuse the "
            "run. Give your version as cluster.backend"
        )
    elif cluster.retry_always and not _retries_always(cluster):
        found["retry policy"] = (
            "cluster.retry_always is left out: it needs Kubeflow Pipelines 2.18, and this is for "
            f"{cluster.backend}"
        )
    if cluster.wandb_secret and not cluster.is_at_least(OPTIONAL_SECRETS):
        found["required Secret"] = (
            f"the Secret {cluster.wandb_secret} must exist, or pods will not start: only Kubeflow "
            "Pipelines 2.15 and later can do without one"
        )
    return [Diagnostic(code, message) for code, message in found.items()]
