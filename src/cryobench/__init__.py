"""Benchmark segmentation models on cryosphere imagery.

The names exported here are the public Python interface. Every other module is internal.
"""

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
]
