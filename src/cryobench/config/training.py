"""The `train:` and `inference:` blocks. At their defaults they are the paper's protocol."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter

from cryobench.config.values import Count, Integer, Number, Rate, Section, Text, as_list, one_of
from cryobench.core.bands import SENSED, band_kind, may_flip, may_scale

Precision = Literal["fp32", "tf32", "bf16"]
WantedPrecision = Literal[Precision, "auto"]
LayerKind = Literal["batch_norm", "depthwise", "first_stage"]
Decay = Literal["stepped", "cosine"]
Share = Annotated[Number, Field(ge=0, le=1)]

# A backbone with a stride of 32 has no feature left below this.
SMALLEST_CROP = 32
Side = Annotated[Integer, Field(ge=SMALLEST_CROP)]
MOST_OVERLAP = 0.75
# A class weighs the inverse of its share, to this power.
WEIGHTINGS = {"none": 0.0, "sqrt": 0.5, "balanced": 1.0}


@dataclass(frozen=True)
class Augmentation:
    """What is known of a field of `AugmentSettings`. training/transforms.py carries it out.

    `words` are for a paper's methods, with its amount at {}, in per cent if they have a %. It is
    used only on bands that it `suits`. One that `changes` only some of them names the field of
    `AugmentSpec` that lists those.
    """

    words: str
    suits: Callable[[Sequence[str]], bool] = lambda _bands: True
    changes: Literal["sensors", "radar", "extras"] | None = None

    def as_shown(self, amount: float) -> float:
        return 100 * amount if "%" in self.words else amount


class AugmentSettings(Section):
    """How training crops are varied. Each number is the most that a crop is changed by.

    Zero, the default, turns one off: it is then in no key, and draws no random number.
    """

    flips: Annotated[bool, Augmentation("flips and quarter turns", may_flip)] = False
    """Flip and turn each crop."""
    scale: Annotated[Share, Augmentation("scaling by up to {} %", may_scale)] = 0
    """Zoom in or out by up to this share."""
    # It enters a key only through `scale`.
    scale_terrain: bool = False
    """Zoom also if a band is terrain or a direction."""
    gain: Annotated[Share, Augmentation("a gain of up to {} %", changes="sensors")] = 0
    """Change the contrast by up to this share."""
    offset: Annotated[
        Number, Field(ge=0, le=3), Augmentation("offsets of up to {} deviations", changes="sensors")
    ] = 0
    """Change the brightness by up to this many standard deviations."""
    speckle: Annotated[Share, Augmentation("speckle of up to {} %", changes="radar")] = 0
    """The relative deviation of the noise that radar bands get. 0.25 is that of 16 looks."""
    dropout: Annotated[
        Share, Augmentation("each further sensor hidden in {} % of crops", changes="extras")
    ] = 0
    """The share of crops in which each further kind of sensor is hidden, such as radar beside
    optical bands."""

    @classmethod
    @cache
    def declared(cls) -> dict[str, Augmentation]:
        """By the name of the setting."""
        fields = cls.model_fields.items()
        return {
            name: a for name, own in fields for a in own.metadata if isinstance(a, Augmentation)
        }


class AugmentSpec(AugmentSettings, extra="ignore"):
    """The augmentations of one training, and which of its dataset's bands they change.

    `sensors` has the indices of the optical bands, the thermal ones and the radar ones: each set
    gets one gain and one offset. Those in `radar` get speckle. `extras` is `sensors` without the
    first.
    """

    sensors: tuple[tuple[int, ...], ...] = ()
    radar: tuple[int, ...] = ()
    extras: tuple[tuple[int, ...], ...] = ()

    @classmethod
    def of(cls, wanted: AugmentSettings, bands: Sequence[str]) -> Self:
        """What would change none of these bands is left at its default, and so out of the key."""
        kinds = list(map(band_kind, bands))
        sensed = {kind: tuple(i for i, own in enumerate(kinds) if own == kind) for kind in SENSED}
        sensors = tuple(filter(None, sensed.values()))
        groups = {"sensors": sensors, "radar": sensed["radar"], "extras": sensors[1:]}
        fields: dict[str, Any] = {}
        for name, own in wanted.declared().items():
            suits = own.suits(bands) or (own.suits is may_scale and wanted.scale_terrain)
            is_idle = not suits or (own.changes and not groups[own.changes])
            if (amount := getattr(wanted, name)) and not is_idle:
                fields[name] = amount
                if own.changes:
                    fields[own.changes] = groups[own.changes]
        return cls(**fields)


def _weighting(value: Any) -> Any:
    if not isinstance(value, dict):
        return one_of("weighting", WEIGHTINGS)(str(value).strip().lower())
    try:
        return {str(name): TypeAdapter(Rate).validate_python(v) for name, v in value.items()}
    except ValueError:
        raise ValueError("give each class a number above 0, as in {lake: 5}") from None


class TrainSettings(Section):
    epochs: Count = 80
    """The length of a training. An epoch is one random crop of each training tile."""
    steps: Count | None = None
    """The length in steps, in place of `epochs`."""
    batch_size: Count = 8
    """The crops in a step, at least 2 with UPerNet. Lower it if memory runs out. It is also the
    number of windows in a batch at inference."""
    lr: Rate = 1e-4
    """The learning rate of every protocol but `lr_search` and `probe`."""
    weight_decay: Annotated[Number, Field(ge=0)] = 0.05
    """How strongly each step pulls the weights towards zero."""
    eval_interval: Annotated[Integer, Field(ge=0)] = 5
    """The epochs between validations. With 0, only the last weights are validated, and they are
    kept."""
    crop: Side | None = None
    """The side of crops and inference windows in pixels, at least 32. If unset, it depends on the
    encoder: see docs/protocol.md."""
    precision: WantedPrecision = "fp32"
    """Or `tf32` or `bf16`, which are faster on a GPU. `auto` is bf16 on a device that is fast at
    it, and otherwise fp32. On a GPU, `fp32` is torch's default, in which cuDNN's convolutions use
    TF32."""
    augment: AugmentSettings = Field(default_factory=AugmentSettings)
    """Random changes to each training crop. 0 turns one off."""
    rare_crops: Share = 0
    """The share of crops that are cut round a pixel of a rare class."""
    labelled_crops: bool = False
    """In a tile that is under 90 % labelled, cut each crop round a labelled pixel."""
    dice: Annotated[Number, Field(ge=0)] = 0
    """The weight of the Dice loss, which is added to cross-entropy."""
    class_weights: Annotated[str | dict[Text, Rate], BeforeValidator(_weighting)] = "none"
    """Makes rare classes count more. `balanced` weighs a class by the inverse of its share, and
    `sqrt` by the root of that. Or give weights, as in `{lake: 5}`."""
    warmup: Annotated[Number, Field(ge=0, lt=1)] = 0
    """The share of the steps over which the rate rises."""
    decay: Decay = "stepped"
    """How the rate falls. `stepped` drops it tenfold at 60 % and at 90 % of the steps, and `cosine`
    lowers it smoothly."""
    encoder_lr_factor: Rate = 1
    """A pretrained encoder, or its adapters, are trained at this multiple of the rate."""
    frozen_layers: Annotated[tuple[LayerKind, ...], BeforeValidator(as_list)] = ()
    """The layers of a pretrained encoder that fine-tuning leaves alone: any of `batch_norm`,
    `depthwise` and `first_stage`, which only `convnext_lite` has."""
    average: Share = 0
    """Validate and keep an exponential moving average of the weights, with a memory of this share
    of the steps."""
    patience: Annotated[Integer, Field(ge=0)] = 0
    """Stop after this many validations with no gain. 0 never stops."""


class InferenceSettings(Section):
    flips: bool = False
    """Average over each window's eight flips and turns."""
    overlap: Annotated[Number, Field(ge=0, le=MOST_OVERLAP)] = 0
    """The share by which windows overlap, up to 0.75."""
