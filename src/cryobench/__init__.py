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
    from cryobench.mapping.accuracy.assessing import Assessment, assess
    from cryobench.mapping.accuracy.reference import Reference
    from cryobench.mapping.accuracy.sampling import sample
    from cryobench.mapping.loading import load_model
    from cryobench.mapping.model import Model
    from cryobench.mapping.series.building import Series, series
    from cryobench.mapping.zones import read_zones
    from cryobench.pipelines import submit

__version__ = "0.2.0"
__all__ = [
    "Assessment",
    "CryobenchError",
    "Encoder",
    "EncoderConfig",
    "Model",
    "Reference",
    "Results",
    "Series",
    "Statistics",
    "Variant",
    "Weights",
    "__version__",
    "assess",
    "export",
    "load_model",
    "read_results",
    "read_zones",
    "run",
    "sample",
    "series",
    "submit",
]

# Imported on first use, because torch and kfp take seconds.
_MODULES = {
    "submit": "pipelines",
    "Model": "mapping.model",
    "load_model": "mapping.loading",
    "read_zones": "mapping.zones",
    "sample": "mapping.accuracy.sampling",
    "Reference": "mapping.accuracy.reference",
    **dict.fromkeys(("assess", "Assessment"), "mapping.accuracy.assessing"),
    **dict.fromkeys(("series", "Series"), "mapping.series.building"),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'cryobench' has no attribute '{name}'")
    return getattr(import_module(f"cryobench.{_MODULES.get(name, 'api')}"), name)
