"""Benchmark segmentation models on cryosphere imagery.

The names exported here are the public Python interface. Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cryobench.core.errors import CryobenchError
from cryobench.models.encoders.declaration import (
    Encoder,
    EncoderConfig,
    Statistics,
    Variant,
    Weights,
)

if TYPE_CHECKING:
    from cryobench.api import Results, export, read_results, run
    from cryobench.mapping.loading import load_model
    from cryobench.mapping.model import Model
    from cryobench.pipelines import submit

__version__ = "0.1.0"
__all__ = [
    "CryobenchError",
    "Encoder",
    "EncoderConfig",
    "Model",
    "Results",
    "Statistics",
    "Variant",
    "Weights",
    "__version__",
    "export",
    "load_model",
    "read_results",
    "run",
    "submit",
]

# Imported on first use, because torch and kfp take seconds.
_MODULES = {"submit": "pipelines", "Model": "mapping.model", "load_model": "mapping.loading"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'cryobench' has no attribute '{name}'")
    return getattr(import_module(f"cryobench.{_MODULES.get(name, 'api')}"), name)
