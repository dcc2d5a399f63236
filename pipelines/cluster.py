"""Apply the `cluster:` block to the pipeline's tasks."""

from kfp import dsl, kubernetes

from cryobench.config import ClusterSettings, Settings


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
    if settings.cluster.volume is None:
        warnings.append(
            "cluster.volume is not set, so the pods share neither data nor the store unless "
            "they all see this machine's folders"
        )
    return warnings
