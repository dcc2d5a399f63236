"""What an encoder tells the stages."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import Tensor, nn

Decoder = Literal["upernet", "unet"]


@dataclass(frozen=True)
class Weights:
    """A checkpoint on the Hugging Face Hub: the first of `files` that the repository has."""

    repository: str
    files: tuple[str, ...]


@dataclass(frozen=True)
class EncoderConfig:
    """What a builder is given. `width` is the decoder's, which a U-Net's encoder mirrors."""

    name: str
    bands: tuple[str, ...]
    taps: tuple[int, ...]
    width: int


@dataclass(frozen=True)
class Encoder:
    """`build` returns a module from (N, bands, H, W) to a list of NCHW maps, shallow to deep.

    `convert` turns a published checkpoint into that module's state dict. `bands=None` takes
    the dataset's own, and `input_size=None` takes whole tiles.
    """

    name: str
    summary: str
    build: Callable[[EncoderConfig], "nn.Module"]
    bands: tuple[str, ...] | None
    input_size: int | None
    fixed_size: bool = True
    taps: tuple[int, ...] = ()
    decoder: Decoder = "upernet"
    weights: Weights | None = None
    convert: Callable[[Any, EncoderConfig], dict[str, "Tensor"]] | None = None
    licence: str = ""


def lazy(path: str) -> Callable[..., Any]:
    """The function `module:name` in encoders/models, imported (with torch) at its first call."""
    return lambda *args: pkgutil.resolve_name(f"cryobench.encoders.models.{path}")(*args)
