"""A recipe is a named set of rules and settings. It also picks the bands and taps that datasets
and encoders declare under its name."""

from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from pydantic import BaseModel

from cryobench.config.values import Section

SET_BY_USER = "you set it"


class Rules(Section):
    """Each removes one bias of the published protocol. docs/protocol.md explains them."""

    equal_pixels: bool = False
    true_resolution: bool = False
    separate_scenes: bool = False
    whole_scenes: bool = False
    skip_absent_classes: bool = False

    @property
    def names(self) -> list[str]:
        return [name for name, holds in self if holds]


class RuleSettings(Section):
    equal_pixels: bool | None = None
    """Every model trains on as many labelled pixels."""
    true_resolution: bool | None = None
    """An encoder that takes a resolution is told the real one."""
    separate_scenes: bool | None = None
    """No scene is both trained and tested on."""
    whole_scenes: bool | None = None
    """Each test pixel counts once."""
    skip_absent_classes: bool | None = None
    """A class that a split lacks is left out of its mIoU."""


class Decision(NamedTuple):
    """A value that a recipe gives to a setting, which is a dotted key such as `train.crop`."""

    setting: str
    value: Any
    reason: str

    def unless_given(self, settings: BaseModel) -> "Decision":
        """The user's own value, if she has set another."""
        *blocks, key = self.setting.split(".")
        block = reduce(getattr, blocks, settings)
        if key in block.model_fields_set and getattr(block, key) != self.value:
            return Decision(self.setting, getattr(block, key), SET_BY_USER)
        return self

    def filled_into(self, typed: Any) -> Any:
        """A copy of what a user typed, with this value wherever she left the setting out."""
        key, _, rest = self.setting.partition(".")
        typed = {} if typed is None else typed
        if not isinstance(typed, dict):
            return typed
        if not rest:
            return {key: self.value} | typed
        return typed | {key: self._replace(setting=rest).filled_into(typed.get(key))}


@dataclass(frozen=True)
class Recipe:
    """`rules` remove biases of the published protocol, and `presets` replace its defaults.

    `data_rules` is `module:name` of the functions that decide more settings for each training; see
    experiment/decisions.py. One that `widens` shows an RGB encoder every band, unless it is told
    which to show.

    `shortlist` is `module:name` of the function that picks the encoders where a grid names none.
    `suited` is that of one which may pick others for a dataset, once it is ingested.
    `head` and `protocol` stand in likewise. Where validation is thin, its default model has a
    `head_start` of that many points.
    """

    rules: Rules
    presets: tuple[Decision, ...] = ()
    data_rules: str = ""
    widens: bool = False
    shortlist: str = ""
    suited: str = ""
    head: str = ""
    protocol: str = ""
    head_start: float = 0

    @property
    def adapts(self) -> bool:
        """What the user leaves unset is decided later, and so differs from a default."""
        return bool(self.data_rules)


_FAIR = Rules(**dict.fromkeys(Rules.model_fields, True))
_STRONG = (
    Decision("train.lr", 6e-3, "a short training needs a high rate"),
    Decision("train.warmup", 0.1, "a new head would otherwise upset the pretrained weights"),
    Decision("train.decay", "cosine", "it ends near zero, so the last weights are settled"),
    Decision("train.dice", 1.0, "each class counts alike, as it does in mIoU"),
    Decision("lr_search.halving", True, "it halves the cost of a search for the rate"),
)

RECIPES = {
    "paper": Recipe(Rules()),
    "fair": Recipe(_FAIR),
    "best": Recipe(
        # Equal pixels would withhold labels from the models with a large window.
        _FAIR.model_copy(update={"equal_pixels": False}),
        _STRONG,
        data_rules="cryobench.experiment.best:RULES",
        widens=True,
        shortlist="cryobench.experiment.best:shortlist",
        suited="cryobench.experiment.best:suited",
        head="lean",
        protocol="finetune",
        head_start=10,
    ),
}
