"""Benchmark segmentation models on cryosphere imagery.

The names exported here are the public Python interface. Every other module is internal.
"""

from typing import Any

from cryobench.encoders.declaration import Encoder, EncoderConfig, Statistics, Variant, Weights
from cryobench.errors import CryobenchError

__version__ = "0.1.0"
__all__ = [
    "CryobenchError",
    "Encoder",
    "EncoderConfig",
    "Statistics",
    "Variant",
    "Weights",
    "__version__",
    "submit",
]


def __getattr__(name: str) -> Any:
    # On first use, because it needs kfp, which takes a second to import.
    if name == "submit":
        from cryobench.pipelines import submit

        return submit
    raise AttributeError(f"module 'cryobench' has no attribute '{name}'")
