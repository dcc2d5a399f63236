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
    operator: Literal["Equal", "Exists"] | None = None
    value: Label | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None


class Resources(Section):
    cpu: Cores = "4"
    memory: Bytes = "16Gi"
    disk: Bytes | None = None


class GpuPod(Resources):
    memory: Bytes = "32Gi"
    gpu_type: Text = "nvidia.com/gpu"
    gpu_count: Annotated[Integer, Field(ge=0)] = 1
    node_selector: dict[Text, Label] = Field(default_factory=dict)
    tolerations: tuple[Toleration, ...] = ()
    shm: Bytes = "8Gi"


class GpuClass(GpuPod):
    """What it leaves unset is the cluster block's."""

    encoders: Several[Text]


class VolumeSettings(Section):
    """A ReadWriteMany claim that holds the study's folder, for every pod."""

    claim: ObjectName
    mount_path: Annotated[str, Field(pattern="^/")] = "/study"


class ClusterSettings(GpuPod):
    """Secrets are given by name, so no credential is ever a setting."""

    image: Text = "cryobench:latest"
    backend: Annotated[str, AfterValidator(_supported)] | None = None
    pull_secret: ObjectName | None = None
    service_account: ObjectName | None = None
    s3_secret: ObjectName | None = None
    wandb_secret: ObjectName | None = None
    s3_endpoint: Address | None = None
    gpu_classes: dict[Annotated[str, Field(pattern=r"^[a-z0-9_]+$")], GpuClass] = Field(
        default_factory=dict
    )
    cpu_pods: Resources = Field(default_factory=Resources)
    storage_class: ObjectName | None = None
    max_parallel: Count = 8
    retries: Annotated[Integer, Field(ge=0)] = 2
    retry_always: bool = False
    env: dict[Annotated[str, AfterValidator(_not_secret)], Label] = Field(default_factory=dict)
    volume: VolumeSettings | None = None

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
