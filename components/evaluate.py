from kfp import dsl

from ._container import stage_container


@dsl.container_component
def evaluate(settings: str, root: str, shard: str) -> dsl.ContainerSpec:
    """Test the chosen models of one shard."""
    return stage_container("evaluate", settings, root, "--shard", shard)
