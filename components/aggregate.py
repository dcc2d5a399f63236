from kfp import dsl

from ._container import stage_container


@dsl.container_component
def aggregate(settings: str, root: str) -> dsl.ContainerSpec:
    """Write the report, and fail the run if any cell has no score."""
    return stage_container("aggregate", settings, root)
