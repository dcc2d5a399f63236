"""A recipe is a named set of rules. It also picks the bands and taps that datasets and encoders
declare under its name."""

from cryobench.config.values import Section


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
    """What is unset is the recipe's."""

    equal_pixels: bool | None = None
    true_resolution: bool | None = None
    separate_scenes: bool | None = None
    whole_scenes: bool | None = None
    skip_absent_classes: bool | None = None


RECIPES = {"paper": Rules(), "fair": Rules(**dict.fromkeys(Rules.model_fields, True))}
