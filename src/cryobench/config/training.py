"""The `train:` and `inference:` blocks. At their defaults they are the paper's protocol."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter

from cryobench.config.values import Count, Integer, Number, Rate, Section, Text, as_list, one_of
from cryobench.core.bands import SENSED, band_kind, may_flip, may_scale

Precision = Literal["fp32", "tf32", "bf16"]
# `auto` is bf16 on a device where that is fast, and otherwise fp32.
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
    scale: Annotated[Share, Augmentation("scaling by up to {} %", may_scale)] = 0
    # Lets `scale` change bands that it does not suit. It enters a key only through that.
    scale_terrain: bool = False
    gain: Annotated[Share, Augmentation("a gain of up to {} %", changes="sensors")] = 0
    offset: Annotated[
        Number, Field(ge=0, le=3), Augmentation("offsets of up to {} deviations", changes="sensors")
    ] = 0
    speckle: Annotated[Share, Augmentation("speckle of up to {} %", changes="radar")] = 0
    dropout: Annotated[
        Share, Augmentation("each further sensor hidden in {} % of crops", changes="extras")
    ] = 0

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
    steps: Count | None = None
    batch_size: Count = 8
    lr: Rate = 1e-4
    weight_decay: Annotated[Number, Field(ge=0)] = 0.05
    eval_interval: Annotated[Integer, Field(ge=0)] = 5
    crop: Side | None = None
    precision: WantedPrecision = "fp32"
    augment: AugmentSettings = Field(default_factory=AugmentSettings)
    rare_crops: Share = 0
    labelled_crops: bool = False
    dice: Annotated[Number, Field(ge=0)] = 0
    class_weights: Annotated[str | dict[Text, Rate], BeforeValidator(_weighting)] = "none"
    warmup: Annotated[Number, Field(ge=0, lt=1)] = 0
    decay: Decay = "stepped"
    encoder_lr_factor: Rate = 1
    frozen_layers: Annotated[tuple[LayerKind, ...], BeforeValidator(as_list)] = ()
    average: Share = 0
    patience: Annotated[Integer, Field(ge=0)] = 0


class InferenceSettings(Section):
    """How a trained model is run on the test split and on new scenes. No training depends on it."""

    flips: bool = False
    overlap: Annotated[Number, Field(ge=0, le=MOST_OVERLAP)] = 0
