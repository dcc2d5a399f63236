"""What an encoder tells the stages."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from cryobench.core.errors import WeightsError

if TYPE_CHECKING:
    from torch import Tensor, nn

    from cryobench.config.protocols import Fitting


@dataclass(frozen=True)
class Weights:
    """Where an encoder's pretrained checkpoint is published, so that cryobench can fetch it.

    Give `file` and one of `hub`, `url` and `page`. Nothing is downloaded until a study needs the
    weights, or `cryobench weights fetch` asks for them.

    Attributes:
        file: The checkpoint's name. With `hub`, its path within the repository.
        hub: The Hugging Face repository that holds it, as "owner/name".
        url: An address from which it can be downloaded directly.
        page: A web page from which it can only be got by hand. cryobench then tells the user to
            get it there, and to pass it to `cryobench weights fetch NAME --from FILE`.
        fallback_file: With `hub`, the file to take if the repository lacks `file`.
        revision: With `hub`, a branch, tag or commit. By default, the main branch.
        path: Where the file lies on this machine. Leave it unset: cryobench fills it in from a
            study's `encoders.<name>.weights`.
        sha256: The checksum of the file at `path`, filled in likewise. It is not a checksum for
            downloads.

    Example:
        >>> Weights("model.safetensors", hub="timm/resnet18.a1_in1k").source
        'https://huggingface.co/timm/resnet18.a1_in1k'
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
        """The path or address to show a user who asks where the checkpoint is from."""
        tree = f"/tree/{self.revision}" if self.revision else ""
        return self.path or self.page or self.url or f"https://huggingface.co/{self.hub}{tree}"


@dataclass(frozen=True)
class Statistics:
    """How an encoder's inputs were standardised in pre-training, so that a study can do the same.

    They are used only where a study sets `normalisation: pretraining` for the encoder. Data whose
    values are far from them is then refused, since it is probably in other units.

    Attributes:
        mean: The mean of each band, in the order of the encoder's `bands`.
        std: The standard deviation of each band, in the same order.
        units: The units of both, in words. The message that refuses data quotes them.

    Example:
        >>> imagenet = Statistics(
        ...     mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375), units="0 to 255"
        ... )
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    units: str


@dataclass(frozen=True)
class Variant:
    """One form of an encoder that has several, such as one for optical and one for radar input.

    Each dataset gets the variant that uses the most of its bands, and in a tie the one with the
    fewest channels of zeros. A study overrules that with `encoders.<name>.variant`.

    Attributes:
        name: What studies and results call it, such as "sar". The encoder's `build` and `convert`
            get it as `config.variant`.
        bands: The bands of its input channels, in order.
        weights: Its own checkpoint. If unset, the encoder's.
        statistics: The statistics of its pre-training. If unset, it has none: the encoder's are
            not used in their place.
        taps: The blocks whose outputs it returns, counted from 0. If unset, the encoder's.
        depth: The number of blocks that `taps` may name. If unset, the encoder's.

    Example:
        >>> variants = (Variant("optical", ("B4", "B3", "B2")), Variant("sar", ("VV", "VH")))
    """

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
    """What your `build` and `convert` functions are told about the encoder that is wanted.

    cryobench makes it from the encoder's declaration, the dataset and the study's settings. You
    need to make one yourself only to test those functions.

    Attributes:
        name: The encoder's name.
        variant: The name of the chosen `Variant`, or "" if the encoder has none.
        bands: The bands of the input channels, in order. They are the dataset's if the encoder
            declares none. A group of `Encoder.groups` that the data lacks is left out.
        taps: The blocks whose outputs the module is to return, counted from 0.
        options: The encoder's options: its defaults, and over them what the study sets.
        wavelengths: Each band's wavelength in micrometres, if the encoder declares
            `by_wavelength`. Otherwise empty.
        width: The study's `model.unet_width` for the first half of a U-Net, and otherwise its
            `model.decoder_channels`.
        architecture: For cryobench's own use: the configuration of an `hf:` encoder, as JSON.

    Example:
        >>> from torch import nn
        >>> def build(config):
        ...     return nn.Conv2d(len(config.bands), int(config.options["width"]), 4, stride=4)
        >>> build(EncoderConfig("mine", bands=("VV", "VH"), options={"width": 32}))
        Conv2d(2, 32, kernel_size=(4, 4), stride=(4, 4))
    """

    name: str
    variant: str = ""
    bands: tuple[str, ...] = ()
    taps: tuple[int, ...] = ()
    options: Mapping[str, float] = field(default_factory=dict)
    wavelengths: tuple[float, ...] = ()
    width: int = 0
    architecture: str = ""


class Anatomy(NamedTuple):
    """The kinds of layer in an encoder that decide how it is best trained."""

    has_attention: bool = False
    has_batch_norm: bool = False
    has_depthwise: bool = False
    has_first_stage: bool = False


class VariantAbsentError(WeightsError):
    """Raised by a converter: the file may be sound, but it is not for this variant."""


@dataclass(frozen=True)
class Encoder:
    """Declares an encoder: how to build it, what to feed it, and where its weights are.

    A plug-in makes one, and points an entry point of the group `cryobench.encoders` at it. Studies
    can then list its name in `grid.encoders`. Only `name` and `build` are required.
    docs/add-an-encoder.md walks through it, and `cryobench check-encoder NAME` tests the result.

    Attributes:
        name: What studies call it. It must be the entry point's name.
        build: Takes an `EncoderConfig` and returns the torch module, with random weights. It must
            download nothing. The module takes standardised images (N, bands, H, W), and returns a
            list of feature maps (N, C, h, w), from shallow to deep.
        bands: The bands of its input channels, in order. None takes the dataset's own.
        input_size: The side of its input, in pixels. None takes whole tiles, or `train.crop` if a
            study sets that.
        fixed_size: Whether it takes only `input_size`. If not, `train.crop` can replace that.
        taps: The blocks whose outputs it returns by default, counted from 0.
        depth: The number of blocks that `taps` may name. With 0, a study cannot change the taps.
        weights: Where its pretrained checkpoint is. Without one, it trains from scratch and is
            never frozen.
        convert: Takes the loaded checkpoint and the `EncoderConfig`, and returns the module's
            state dict. A tensor that is missing or left over is an error, so drop heads and
            decoders here. Without it, the checkpoint must be that state dict already.
        statistics: How its inputs were standardised in pre-training.
        variants: Its forms for different kinds of input, if it has several.
        by_wavelength: With `bands=None`, take only the bands whose wavelength is known, and get
            those wavelengths in the config.
        options: The numbers that a study may set in `encoders.<name>.options`, with their defaults.
        recipes: For cryobench's own use: where a recipe departs from its usual taps or bands.
        decoder: "unet" declares the first half of a U-Net, `config.width` wide, whose head mirrors
            it. Any other encoder gets the head that the study chooses.
        summary: A few words on what it is, for `cryobench list encoders`.
        licence: The licence of its weights, shown there too.
        citation: The work to cite, shown there too.
        version: Enters the key of its results, so raise it when they would change. If a plug-in
            has none, a hash of the modules that declare and build it is used.
        variant: Leave it unset: `forms` fills it in with a variant's name.
        groups: Its `bands` in groups. A group that the data lacks is left out of `config.bands`.
        choices: The `range` of each option that must be a whole number.
        needs_resolution: Fill the option "resolution" with the data's pixel size in metres, under
            every recipe.

    Example:
        >>> from torch import nn
        >>> class Small(nn.Module):
        ...     def __init__(self, config):
        ...         super().__init__()
        ...         self.layer = nn.Conv2d(len(config.bands), 32, 4, stride=4)
        ...
        ...     def forward(self, images):
        ...         return [self.layer(images)]
        >>> ENCODER = Encoder(name="small", build=Small, bands=("B8", "B4", "B3"))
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
    # Its own way of fitting, under every protocol.
    fitting: "Fitting | None" = None
    # Spares building it to find out.
    anatomy: Anatomy | None = None
    architecture: str = ""
    package: str = ""
    trial: EncoderConfig | None = None
    source_files: Mapping[str, bytes] = field(default_factory=dict)

    @property
    def is_half_a_unet(self) -> bool:
        """Whether it is the first half of a U-Net, whose usual head mirrors it."""
        return self.decoder == "unet"

    def forms(self) -> list[Self]:
        """Spell the variants out as encoders of their own.

        Returns:
            One declaration for each variant, with that variant's bands, weights, statistics, taps
            and depth. If there are no variants, just this one.
        """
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
        """Its name for messages, with the variant if it is one: "croma (sar)"."""
        return f"{self.name} ({self.variant})" if self.variant else self.name

    def trial_config(self) -> EncoderConfig:
        """Make a config for building the module without a dataset, as when checking its weights.

        Returns:
            The declared bands, taps and options. Red, green and blue stand in for a dataset's
            bands. Weights that a study names are for that study's model, so then it is that
            model's config, which is kept as `trial`.
        """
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


def is_users(encoder: Encoder) -> bool:
    """Its code is a user's own file, or a plug-in's."""
    return bool(encoder.source_files or encoder.package)
