"""Benchmark segmentation models on cryosphere imagery.

The names exported here are the public Python interface. Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cryobench.core import __version__
from cryobench.core.errors import CryobenchError
from cryobench.models.encoders.declaration import (
    Encoder,
    EncoderConfig,
    Statistics,
    Variant,
    Weights,
)

if TYPE_CHECKING:
    from cryobench.analysis.assessment import Assessment, assess
    from cryobench.analysis.reference import Reference
    from cryobench.analysis.sampling import sample
    from cryobench.analysis.suggesting import suggest
    from cryobench.analysis.timeseries.building import series
    from cryobench.analysis.timeseries.tables import Series
    from cryobench.api import Results, export, read_results, run
    from cryobench.geo.search import search
    from cryobench.pipelines.submission import submit
    from cryobench.predict.model import Model, load_model
    from cryobench.predict.zonal import read_zones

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
    "search",
    "series",
    "submit",
    "suggest",
]

# Imported on first use, because torch and kfp take seconds.
_MODULES = {
    "submit": "pipelines.submission",
    "search": "geo.search",
    "read_zones": "predict.zonal",
    "sample": "analysis.sampling",
    "suggest": "analysis.suggesting",
    **dict.fromkeys(("load_model", "Model"), "predict.model"),
    **dict.fromkeys(("assess", "Assessment"), "analysis.assessment"),
    "Reference": "analysis.reference",
    "series": "analysis.timeseries.building",
    "Series": "analysis.timeseries.tables",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'cryobench' has no attribute '{name}'")
    return getattr(import_module(f"cryobench.{_MODULES.get(name, 'api')}"), name)
