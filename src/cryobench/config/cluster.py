"""The `cluster:` block: what the pods of a Kubeflow run ask for."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from cryobench.config.values import Address, Count, Integer, Label, Section, Several, Text

# Before it, retries and the limit on a loop's parallelism do not work.
OLDEST_BACKEND = (2, 5)
# Set in a pod that has asked for a GPU, where `device: auto` must then not settle for the CPU.
NEEDS_GPU = "CRYOBENCH_NEEDS_GPU"
# Set in every pod: a name that the pods of one run share, and how often each may be retried.
PIPELINE, RETRIES = "CRYOBENCH_PIPELINE", "CRYOBENCH_RETRIES"

Cores = Annotated[str, Field(pattern=r"^(\d+m|\d+(\.\d+)?)$")]
# With a unit, since Kubernetes reads a bare 32 as 32 bytes.
Bytes = Annotated[str, Field(pattern=r"^\d+[KMGT]i?$")]
ObjectName = Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$", max_length=253)]


def _not_secret(variable: str) -> str:
    if re.search("KEY|SECRET|TOKEN|PASSWORD", variable.upper()):
        raise ValueError("this would put a credential in the pipeline; use a Secret")
    return variable


def backend_version(text: str) -> tuple[int, int] | None:
    """The major and minor number in a tag such as 2.14.3 or v2.15.0-rc.1."""
    found = re.match(r"v?(\d+)\.(\d+)(?!\w)", text)
    return (int(found[1]), int(found[2])) if found else None


def image_fault(image: str) -> str:
    """Why no registry can have this image, if that is plain. Only pods need it, so the settings
    themselves accept a placeholder."""
    name, has_digest, digest = image.partition("@")
    is_name = re.fullmatch(r"\w[\w./:-]*", name, re.ASCII) and not re.search(r"\.\.|sha256:", name)
    found = re.fullmatch(r"sha256:([0-9a-f]{64})", digest)
    # No hash is a short pattern over and over, or has so few different digits.
    is_hash = (
        found
        and len(set(found[1])) >= 8
        and not any(found[1].startswith(found[1][period:]) for period in range(1, 33))
    )
    if is_name and (is_hash or not has_digest):
        return ""
    return (
        f"cluster.image is {image}, which is a placeholder or is mistyped. Expected NAME:TAG, or "
        "NAME@sha256: and the 64 hexadecimal digits that `docker push` printed"
    )


def _supported(text: str) -> str:
    if (backend_version(text) or (0, 0)) < OLDEST_BACKEND:
        raise ValueError(
            f'expected a version of Kubeflow Pipelines from 2.5 on, in quotes, such as "2.14"; '
            f"found {text}"
        )
    return text


class Toleration(Section):
    key: Text | None = None
    """The key of the taint that is tolerated."""
    operator: Literal["Equal", "Exists"] | None = None
    """`Equal` or `Exists`."""
    value: Label | None = None
    """The taint's value, for `Equal`."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """`NoSchedule`, `PreferNoSchedule` or `NoExecute`."""


class Resources(Section):
    cpu: Cores = "4"
    """A pod's cores, as its request and its limit."""
    memory: Bytes = "16Gi"
    """A pod's memory. Ingest and patch hold a whole dataset."""
    disk: Bytes | None = None
    """The size of `/scratch`, which holds a dataset's patches, the weights, a checkpoint and up to
    `speed.feature_cache_gb` of features. If unset, it has no limit."""


class GpuPod(Resources):
    memory: Bytes = "32Gi"
    """A pod's memory, as its request and its limit."""
    gpu_type: Text = "nvidia.com/gpu"
    """Kubernetes' name for the kind of GPU."""
    gpu_count: Annotated[Integer, Field(ge=0)] = 1
    """A pod's GPUs. With 0 it uses its CPUs. With several, its trainings spread over them."""
    node_selector: dict[Text, Label] = Field(default_factory=dict)
    """The labels that a pod's node must have."""
    tolerations: tuple[Toleration, ...] = ()
    """A list of Kubernetes tolerations."""
    shm: Bytes = "8Gi"
    """The size of the memory-backed `/dev/shm`, for code that shares tensors between processes."""


class GpuClass(GpuPod):
    """What it leaves unset is the cluster block's."""

    encoders: Several[Text]
    """The encoders whose pods are of this class."""


class VolumeSettings(Section):
    claim: ObjectName
    """The claim's name."""
    mount_path: Annotated[str, Field(pattern="^/")] = "/study"
    """Where pods mount it."""


class ClusterSettings(GpuPod):
    """Secrets are given by name, so no credential is ever a setting."""

    image: Text = "cryobench:latest"
    """The pods' image. Give its digest: a tag draws a warning, because its content can change
    during a run."""
    backend: Annotated[str, AfterValidator(_supported)] | None = None
    """The version of Kubeflow Pipelines to compile for, in quotes. If unset, `compile` takes
    `"2.5"`. `submit` asks the server, and takes the lower of the two."""
    pull_secret: ObjectName | None = None
    """The name of the Secret for the image's registry."""
    service_account: ObjectName | None = None
    """The pods' service account, if not Kubeflow's own. `submit` sets it, and it is no part of a
    compiled file."""
    s3_secret: ObjectName | None = None
    """The name of the Secret with `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`. Without one,
    pods use their role."""
    wandb_secret: ObjectName | None = None
    """The name of the Secret with `WANDB_API_KEY`."""
    s3_endpoint: Address | None = None
    """The address of the store and the DVC remote for pods, if it is not `s3.endpoint`."""
    gpu_classes: dict[Annotated[str, Field(pattern=r"^[a-z0-9_]+$")], GpuClass] = Field(
        default_factory=dict
    )
    """Other resources for some encoders, under a name of your choice."""
    cpu_pods: Resources = Field(default_factory=Resources)
    """The resources of the other stages, and of the forest and the threshold."""
    storage_class: ObjectName | None = None
    """Makes each `disk` a volume of its own, which the class must make writable for user 10001.
    Without it, `disk` caps the node's disk and reserves none."""
    max_parallel: Count = 8
    """The most pods at once, shared out among the GPU classes and the baselines. Each gets at least
    one."""
    retries: Annotated[Integer, Field(ge=0)] = 2
    """How often the backend starts a pod again. Which deaths it retries depends on its version."""
    retry_always: bool = False
    """Retry every kind of death. It needs Kubeflow Pipelines 2.18, and is left out, with a warning,
    for an older server."""
    env: dict[Annotated[str, AfterValidator(_not_secret)], Label] = Field(default_factory=dict)
    """Variables for every pod, such as `WANDB_BASE_URL`. Credentials are refused."""
    volume: VolumeSettings | None = None
    """In place of a bucket: a ReadWriteMany claim that holds the study's folder. For `compile`
    only."""

    @model_validator(mode="after")
    def _classes_fit(self) -> Self:
        named = [
            encoder for gpu_class in self.gpu_classes.values() for encoder in gpu_class.encoders
        ]
        if twice := [encoder for encoder in named if named.count(encoder) > 1]:
            raise ValueError(f"{twice[0]} is in two gpu_classes")
        if self.max_parallel <= len(self.gpu_classes):
            raise ValueError("max_parallel must allow one pod for each GPU class and the default")
        return self

    def is_at_least(self, version: tuple[int, int]) -> bool:
        """Whether the backend is known to be of that version or later."""
        return (backend_version(self.backend or "") or OLDEST_BACKEND) >= version

    def pod(self, gpu_class: str) -> GpuPod:
        """For the named class, or the default one for "". Only what the user gave counts as set."""
        blocks = [self, self.gpu_classes[gpu_class]] if gpu_class else [self]
        keys = set(GpuPod.model_fields)
        given = [block.model_dump(include=keys, exclude_unset=True) for block in blocks]
        return GpuPod.model_validate(given[0] | given[-1])
