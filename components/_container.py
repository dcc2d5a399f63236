from kfp import dsl

from cryobench.config import ClusterSettings


def stage_container(stage: str, settings: str, root: str, *arguments: str) -> dsl.ContainerSpec:
    """`settings` is the study as JSON, and `root` the folder at which its relative paths start.

    A failed pod would block aggregate, so a stage records its failures and exits 0.
    """
    return dsl.ContainerSpec(
        # The pipeline replaces it with the study's.
        image=ClusterSettings().image,
        command=["cryobench", stage],
        args=["--settings-json", settings, "--root", root, *arguments, "--keep-going"],
    )
