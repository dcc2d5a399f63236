"""The `train:` and `inference:` blocks. At their defaults they are the paper's protocol."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter

from cryobench.config.values import Count, Integer, Number, Rate, Section, Text, one_of

Precision = Literal["fp32", "tf32", "bf16"]
Decay = Literal["stepped", "cosine"]
Share = Annotated[Number, Field(ge=0, le=1)]

# A backbone with a stride of 32 has no feature left below this.
SMALLEST_CROP = 32
MOST_OVERLAP = 0.75
# A class weighs the inverse of its share, to this power.
WEIGHTINGS = {"none": 0.0, "sqrt": 0.5, "balanced": 1.0}


class AugmentSettings(Section):
    """How training crops are varied. Each number is the most that a crop is changed by."""

    flips: bool = False
    scale: Share = 0
    gain: Share = 0
    offset: Annotated[Number, Field(ge=0, le=3)] = 0
    speckle: Share = 0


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
    eval_interval: Count = 5
    crop: Annotated[Integer, Field(ge=SMALLEST_CROP)] | None = None
    precision: Precision = "fp32"
    augment: AugmentSettings = Field(default_factory=AugmentSettings)
    rare_crops: Share = 0
    dice: Annotated[Number, Field(ge=0)] = 0
    class_weights: Annotated[str | dict[Text, Rate], BeforeValidator(_weighting)] = "none"
    warmup: Annotated[Number, Field(ge=0, lt=1)] = 0
    decay: Decay = "stepped"
    encoder_lr_factor: Rate = 1
    average: Share = 0
    patience: Annotated[Integer, Field(ge=0)] = 0


class InferenceSettings(Section):
    """How a trained model is run on the test split and on new scenes. No training depends on it."""

    flips: bool = False
    overlap: Annotated[Number, Field(ge=0, le=MOST_OVERLAP)] = 0
