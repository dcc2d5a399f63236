"""The benchmark as a Kubeflow pipeline."""

from .benchmark import benchmark_pipeline, compile_pipeline

__all__ = ["benchmark_pipeline", "compile_pipeline"]
