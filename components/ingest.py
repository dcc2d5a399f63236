from kfp import dsl

from ._container import stage_container


@dsl.container_component
def ingest(settings: str, root: str, dataset: str) -> dsl.ContainerSpec:
    """Check one dataset's files, split it and write its manifest."""
    return stage_container("ingest", settings, root, "--dataset", dataset)
