"""What an encoder tells the stages."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from cryobench.core.errors import WeightsError

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class Weights:
    """Where the checkpoint `file` is: in a Hugging Face repository (`hub`), at a direct `url`,
    or on a `page` from which it can only be got by hand.

    `revision` is a branch, tag or commit of the repository. `path` and `sha256` are set by a
    study's `encoders.<name>.weights`: where `file` lies on this machine, and what it holds.
    """

    file: str
    hub: str = ""
    url: str = ""
    page: str = ""
    fallback_file: str = ""
    revision: str = ""
    path: str = ""
    sha256: str = ""

    @property
    def source(self) -> str:
        return self.path or self.page or self.url or f"https://huggingface.co/{self.hub}"


@dataclass(frozen=True)
class Statistics:
    """What the model's inputs were standardised with in pre-training, for each of its bands."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    units: str


@dataclass(frozen=True)
class Variant:
    """A model for one kind of input. What it leaves unset is the encoder's."""

    name: str
    bands: tuple[str, ...]
    weights: Weights | None = None
    statistics: Statistics | None = None
    taps: tuple[int, ...] = ()
    depth: int = 0


@dataclass(frozen=True)
class Departure:
    """Where a recipe uses a model otherwise than its makers do."""

    taps: tuple[int, ...] = ()
    band_map: Mapping[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True)
class EncoderConfig:
    """What a builder and a converter are given.

    `wavelengths` are in micrometres, for an encoder that declares `by_wavelength`. `width` is
    `model.unet_width` for half a U-Net, and otherwise `model.decoder_channels`. `architecture` is
    the encoder's own.
    """

    name: str
    variant: str = ""
    bands: tuple[str, ...] = ()
    taps: tuple[int, ...] = ()
    options: Mapping[str, float] = field(default_factory=dict)
    wavelengths: tuple[float, ...] = ()
    width: int = 0
    architecture: str = ""


class VariantAbsentError(WeightsError):
    """Raised by a converter: the file may be sound, but it is not for this variant."""


@dataclass(frozen=True)
class Encoder:
    """What cryobench needs to know of an encoder. docs/add-an-encoder.md explains each field.

    `build` returns a module from (N, bands, H, W) to a list of NCHW maps, shallow to deep.

    `convert` turns a loaded checkpoint into that module's state dict; without one, the
    checkpoint must be that state dict already. `bands=None` takes the dataset's own bands, and
    `input_size=None` whole tiles. `depth` is the number of blocks that `taps` may name.
    """

    name: str
    build: Callable[[EncoderConfig], "nn.Module"]
    bands: tuple[str, ...] | None = None
    input_size: int | None = None
    fixed_size: bool = True
    taps: tuple[int, ...] = ()
    depth: int = 0
    weights: Weights | None = None
    convert: Callable[[Any, EncoderConfig], Mapping[str, "Tensor"]] | None = None
    statistics: Statistics | None = None
    variants: tuple[Variant, ...] = ()
    by_wavelength: bool = False
    options: Mapping[str, float] = field(default_factory=dict)
    recipes: Mapping[str, Departure] = field(default_factory=dict)
    # "unet" declares the first half of a U-Net. Which head a model gets is the study's choice.
    decoder: Literal["upernet", "unet"] = "upernet"
    summary: str = ""
    licence: str = ""
    citation: str = ""
    version: str = ""
    variant: str = ""
    groups: tuple[tuple[str, ...], ...] = ()
    choices: Mapping[str, range] = field(default_factory=dict)
    needs_resolution: bool = False
    # The rest are cryobench's own, and no part of the public interface.
    is_baseline: bool = False
    architecture: str = ""
    package: str = ""
    trial: EncoderConfig | None = None
    source_files: Mapping[str, bytes] = field(default_factory=dict)

    @property
    def is_half_a_unet(self) -> bool:
        return self.decoder == "unet"

    def forms(self) -> list[Self]:
        """One declaration for each variant, or just this one if there are none."""
        return [
            replace(
                self,
                variants=(),
                variant=variant.name,
                bands=variant.bands,
                weights=variant.weights or self.weights,
                statistics=variant.statistics,
                taps=variant.taps or self.taps,
                depth=variant.depth or self.depth,
            )
            for variant in self.variants
        ] or [self]

    @property
    def title(self) -> str:
        return f"{self.name} ({self.variant})" if self.variant else self.name

    def trial_config(self) -> EncoderConfig:
        """For building without a dataset: red, green and blue stand in for a dataset's bands.
        Weights that a study names are for that study's model, which is then the `trial`."""
        if self.trial:
            return self.trial
        # Here, so that `import cryobench` stays free of pydantic.
        from cryobench.core.bands import RGB, WAVELENGTHS

        wavelengths = tuple(WAVELENGTHS[band] for band in RGB) if self.by_wavelength else ()
        return EncoderConfig(
            self.name,
            self.variant,
            self.bands or RGB,
            self.taps,
            self.options,
            wavelengths,
            width=8,
            architecture=self.architecture,
        )


def lazy(path: str) -> Callable[..., Any]:
    """The function `module:name` in families/, imported (with torch) at its first call."""
    return lambda *args: pkgutil.resolve_name(f"cryobench.models.encoders.families.{path}")(*args)


def usual_taps(depth: int) -> tuple[int, ...]:
    """The blocks at the paper's depths in a plain transformer: 1/3, 1/2, 2/3 and all of it."""
    return tuple(sorted({max(depth * sixths // 6 - 1, 0) for sixths in (2, 3, 4, 6)}))
