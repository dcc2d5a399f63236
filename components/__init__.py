"""The five stages as Kubeflow container components. Each only calls `cryobench <stage>`."""

from .aggregate import aggregate
from .evaluate import evaluate
from .ingest import ingest
from .patch import patch
from .train import train

__all__ = ["aggregate", "evaluate", "ingest", "patch", "train"]
