"""A protocol says what of a model is trained, on how many labels, and at which rates."""

from dataclasses import dataclass
from typing import Literal

# The head alone, the head and adapters inside the encoder, or every weight.
Trained = Literal["head", "adapters", "all"]


@dataclass(frozen=True)
class Protocol:
    """One way of training a model. Each gets a leaderboard of its own.

    With `few_labels` it trains on each of `few_shot.fractions` of the tiles. With `searches_rate`
    it tries each of `lr_search.rates`. `plain` is the same protocol without those, against which
    the report measures it. One that `probes` fits a small head on features that are computed once,
    as the `probe:` block says. Where `trained` is None, no model is trained here at all.
    """

    name: str
    trained: Trained | None
    few_labels: bool = False
    searches_rate: bool = False
    plain: "Protocol | None" = None
    probes: bool = False

    def __str__(self) -> str:
        return self.name

    def names_share(self, fraction: float) -> bool:
        """Whether a leaderboard's name must say how much of the labels it had."""
        return self.few_labels or fraction < 1


FROZEN = Protocol("frozen", "head")
FEW_SHOT = Protocol("few_shot", "head", few_labels=True, plain=FROZEN)
FINETUNE = Protocol("finetune", "all")
LR_SEARCH = Protocol("lr_search", "all", searches_rate=True, plain=FINETUNE)
LORA = Protocol("lora", "adapters")
PROBE = Protocol("probe", "head", probes=True)
# That of the masks which `score` enters. A grid cannot name it.
EXTERNAL = Protocol("external", None)

PROTOCOLS = {
    protocol.name: protocol for protocol in (FROZEN, FEW_SHOT, FINETUNE, LR_SEARCH, LORA, PROBE)
}
