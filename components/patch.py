from kfp import dsl

from ._container import stage_container


@dsl.container_component
def patch(settings: str, root: str, dataset: str) -> dsl.ContainerSpec:
    """Decode one dataset into the patch store."""
    return stage_container("patch", settings, root, "--dataset", dataset)
