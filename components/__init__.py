"""The stages as Kubeflow container components. Each only calls a command of `cryobench`.

`settings` is the study as JSON, and `root` the folder at which its relative paths start.
"""

from kfp import dsl

from cryobench.config import ClusterSettings


def _container(command: str, settings: str, root: str, *arguments: str) -> dsl.ContainerSpec:
    return dsl.ContainerSpec(
        # The pipeline replaces it with the study's.
        image=ClusterSettings().image,
        command=["cryobench", command],
        args=["--settings-json", settings, "--root", root, *arguments],
    )


def _stage(name: str, settings: str, root: str, *arguments: str) -> dsl.ContainerSpec:
    # A failed pod would block aggregate, so a stage records its failures and exits 0.
    return _container(name, settings, root, *arguments, "--keep-going")


@dsl.container_component
def ingest(settings: str, root: str, dataset: str) -> dsl.ContainerSpec:
    """Check one dataset's files, split it and write its manifest."""
    return _stage("ingest", settings, root, "--dataset", dataset)


@dsl.container_component
def patch(settings: str, root: str, dataset: str) -> dsl.ContainerSpec:
    """Decode one dataset into the patch store."""
    return _stage("patch", settings, root, "--dataset", dataset)


@dsl.container_component
def train(settings: str, root: str, shard: str) -> dsl.ContainerSpec:
    """Run or resume the trainings of one shard."""
    return _stage("train", settings, root, "--shard", shard)


@dsl.container_component
def evaluate(settings: str, root: str, shard: str) -> dsl.ContainerSpec:
    """Test the chosen models of one shard."""
    return _stage("evaluate", settings, root, "--shard", shard)


@dsl.container_component
def aggregate(
    settings: str, root: str, report: dsl.Output[dsl.HTML], metrics: dsl.Output[dsl.Metrics]
) -> dsl.ContainerSpec:
    """Write the report, and fail the run if any cell has no score."""
    outputs = report.path, metrics.path, dsl.PIPELINE_TASK_EXECUTOR_INPUT_PLACEHOLDER
    return _stage("aggregate", settings, root, "--kfp-outputs", *outputs)


@dsl.container_component
def report_anyway(settings: str, root: str) -> dsl.ContainerSpec:
    """Write the report also if a lost pod has blocked aggregate."""
    return _stage("aggregate", settings, root, "--allow-gaps")


@dsl.container_component
def doctor(settings: str, root: str, findings: str, kind: str) -> dsl.ContainerSpec:
    """Check a pod from inside. `findings` is the file of the store in which they are left."""
    return _container("doctor", settings, root, "--in-pod", kind, findings)
