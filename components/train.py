from kfp import dsl

from ._container import stage_container


@dsl.container_component
def train(settings: str, root: str, shard: str) -> dsl.ContainerSpec:
    """Run or resume the trainings of one shard."""
    return stage_container("train", settings, root, "--shard", shard)
