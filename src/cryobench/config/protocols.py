"""A protocol says what of a model is trained, on how many labels, at which rates, and by which
way of fitting."""

from dataclasses import dataclass
from typing import Literal

from cryobench.config.heads import (
    DAMPED_LINEAR,
    FOREST,
    HEAD_KINDS,
    LIGHT,
    LOGISTIC,
    THRESHOLD,
    Head,
)
from cryobench.config.training import Decay

# The head alone, the head and adapters inside the encoder, or every weight.
Trained = Literal["head", "adapters", "all"]


@dataclass(frozen=True)
class Fitting:
    """A way of fitting a model to labels. At its defaults, it is as `train:` and `model:` say.

    Attributes:
        noun: What a paper's methods call its trainings.
        fitter: `module:function` that puts a job's trainer together.
        tag: The word that sets its trainings apart from the usual ones, in logs and tables.
        steps: The setting that gives its length, if it has a schedule of its own. It then falls by
            `decay`, takes only `obeys` from `train:`, and nothing from `inference:`.
        heads: The kinds of head that it allows, if not all. The first stands in for any other.
        fixed_windows: It learns from windows that never move, and so encodes each only once.
        needs_pretraining: Why it leaves out an encoder with no pretrained weights, if it does.
        description: What it does, where the protocol's `trained` does not say it.
        gloss: The same for a reader who has not yet met encoders and heads.
        warning: What a reader of its leaderboards must know.
        on_pixels: It is no network, and is fitted to a sample of pixels in one go, on a CPU. It
            then takes nothing from `train:`, `model:` or a recipe.
        overlap: That of its windows, if it takes nothing from `inference:`.
        cross_validates: It is quick enough to score itself on each place in turn, and so can learn
            from all of a few labels.
    """

    noun: str
    fitter: str
    tag: str = ""
    steps: str = ""
    decay: Decay = "stepped"
    obeys: tuple[str, ...] = ()
    heads: tuple[str, ...] = ()
    fixed_windows: bool = False
    needs_pretraining: str = ""
    description: str = ""
    gloss: str = ""
    warning: str = ""
    on_pixels: bool = False
    overlap: float = 0
    cross_validates: bool = False

    def head(self, wanted: Head) -> Head:
        """The one that it uses where the settings name this."""
        is_allowed = not self.heads or wanted.kind in self.heads
        return wanted if is_allowed else HEAD_KINDS[self.heads[0]]


ON_CROPS = Fitting("training", "cryobench.experiment.fitting:on_crops")
ON_FEATURES = Fitting(
    "probes",
    "cryobench.experiment.fitting:on_features",
    tag="probe",
    steps="probe.steps",
    decay="cosine",
    # The rest would vary the windows, or belongs to a long training.
    obeys=("batch_size", "crop", "precision", "weight_decay", "dice", "class_weights"),
    # Small, or the head and not the encoder would be what is ranked.
    heads=(DAMPED_LINEAR.kind, LIGHT.kind),
    fixed_windows=True,
    needs_pretraining="it has no pretrained features to probe",
    description="a small head is fitted to the fixed encoder's features",
    gloss="fits one small layer, for a quick screening",
    # benchmarks/agreement.py measures this.
    warning=(
        "A probe is for screening. In our trial of five encoders on three real sets, it put 27 of "
        "30 pairs in the same order as frozen, and its scores were up to 11 points off."
    ),
)
GROWING_TREES = Fitting(
    "forest",
    "cryobench.experiment.fitting:forest",
    heads=(FOREST.kind,),
    on_pixels=True,
    # The local statistics are cut short at a window's edge.
    overlap=0.125,
    description="trees are grown on the bands and their local means and deviations",
)
CUTTING = Fitting(
    "threshold",
    "cryobench.experiment.fitting:threshold",
    heads=(THRESHOLD.kind,),
    on_pixels=True,
    description="one band or normalised difference is cut where that gives the best mIoU",
)
REGRESSING = Fitting(
    "logistic regression",
    "cryobench.experiment.fitting:logistic",
    heads=(LOGISTIC.kind,),
    on_pixels=True,
    overlap=0.125,
    cross_validates=True,
    description="a linear classifier is fitted to a frozen ConvNeXt's features and the bands' "
    "local means and deviations",
)


@dataclass(frozen=True)
class Protocol:
    """One way of training a model. Each gets a leaderboard of its own.

    `rates` names the setting with the rates that validation chooses among, and `fractions` that
    with the shares of the tiles; without them it has `train.lr` and every tile. `few_labels` and
    `searches_rate` say that this is its very point, and `plain` is then the same protocol without
    it, against which the report measures it. Where `trained` is None, nothing is trained here.
    """

    name: str
    trained: Trained | None
    fitting: Fitting = ON_CROPS
    rates: str = ""
    fractions: str = ""
    few_labels: bool = False
    searches_rate: bool = False
    plain: "Protocol | None" = None

    def __str__(self) -> str:
        return self.name

    def names_share(self, fraction: float) -> bool:
        """Whether a leaderboard's name must say how much of the labels it had."""
        return self.few_labels or fraction < 1


FROZEN = Protocol("frozen", "head")
FEW_SHOT = Protocol(
    "few_shot", "head", fractions="few_shot.fractions", few_labels=True, plain=FROZEN
)
FINETUNE = Protocol("finetune", "all")
LR_SEARCH = Protocol(
    "lr_search", "all", rates="lr_search.rates", searches_rate=True, plain=FINETUNE
)
LORA = Protocol("lora", "adapters")
PROBE = Protocol("probe", "head", ON_FEATURES, rates="probe.rates", fractions="probe.fractions")
# That of the masks which `score` enters. A grid cannot name it.
EXTERNAL = Protocol("external", None)

PROTOCOLS = {
    protocol.name: protocol for protocol in (FROZEN, FEW_SHOT, FINETUNE, LR_SEARCH, LORA, PROBE)
}
