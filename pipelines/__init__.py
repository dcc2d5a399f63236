"""The benchmark as a Kubeflow pipeline."""

from .benchmark import compile_pipeline
from .submission import Submission, connect, submit

__all__ = ["Submission", "compile_pipeline", "connect", "submit"]
