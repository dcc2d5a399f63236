"""Cells, the trainings that they need, and the shards that pods run. Settings decide them, and
for chosen labels what ingest has found of those."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, product
from operator import attrgetter

from cryobench.config import Settings
from cryobench.config.protocols import Fitting, Protocol, Trained
from cryobench.core.errors import SettingsError, unknown
from cryobench.datasets.manifest import Part
from cryobench.experiment.names import how_trained
from cryobench.experiment.study import Study


@dataclass(frozen=True)
class Cell:
    """One row of the results. `fraction` is the share of the training tiles that it gets.

    `called` is what people call its encoder, and `how` is how that was trained, in their words.
    """

    dataset: str
    encoder: str
    protocol: Protocol
    seed: int
    fraction: float = 1.0
    called: str = field(default="", compare=False)
    how: str = field(default="", compare=False)

    @property
    def shard(self) -> str:
        return f"{self.dataset}/{self.encoder}"

    @property
    def board(self) -> str:
        """The leaderboard that it appears in."""
        share = f" ({100 * self.fraction:g} %)" if self.protocol.names_share(self.fraction) else ""
        return f"{self.protocol}{share}"

    @property
    def model(self) -> str:
        """What people call it. Cells share a name only if they share their trainings or differ
        by seed or dataset alone."""
        return f"{self.called}, {self.how}" if self.how else self.called

    def __str__(self) -> str:
        seed = f", seed {self.seed}" if self.protocol.trained else ""
        return f"{self.shard} {self.board}{seed}"


@dataclass(frozen=True)
class Training:
    """What a cell needs run, as far as the settings say. Cells that need equal ones share one."""

    dataset: str
    encoder: str
    seed: int
    lr: float
    trained: Trained
    fraction: float
    fitting: Fitting
    part: Part | None = None

    def __str__(self) -> str:
        how = {"head": " frozen", "adapters": " with adapters", "all": ""}[self.trained]
        how = f" {self.fitting.tag}" if self.fitting.tag else how
        few = f", {100 * self.fraction:g} % of tiles" if self.fraction < 1 else ""
        rate = f", lr {self.lr:g}" if self.lr else ""
        part = f", fold {self.fold}" if self.fold else ", on all labels" if self.part else ""
        return f"{self.dataset}/{self.encoder}{how}{few}{rate}, seed {self.seed}{part}"

    @property
    def encoding(self) -> "Training":
        """Equal for the trainings that share a frozen encoder's features."""
        return replace(self, seed=0, lr=0, fraction=1)

    def device(self, setting: str) -> str:
        """Where it is fitted and tested, given the study's `device`."""
        return "cpu" if self.fitting.on_pixels else setting

    @property
    def fold(self) -> int | None:
        """As people count them, from 1."""
        return self.part + 1 if isinstance(self.part, int) else None


def cells(study: Study, dataset: str | None = None, shard: str | None = None) -> list[Cell]:
    """The grid's cells, or those of one dataset, or of some shards with commas between them."""
    grid = study.settings.grid
    result = [
        Cell(name, encoder, protocol, seed, fraction, study.names[encoder], how)
        for name in dataset_names(study, dataset)
        for encoder, protocol, seed in product(study.encoders_of(name), study.protocols, grid.seeds)
        if not study.reason_to_leave_out(encoder, protocol)
        for fraction in _values(study.settings, protocol.fractions, 1.0)
        for how in [how_trained(protocol, fraction, study.setups[name, encoder])]
    ]
    if shard is None:
        return result
    wanted = shard.split(",")
    # A pipeline may be compiled before its labels are seen. The shortlist's first shard then takes
    # all that they ask for instead.
    replaced = {
        name: [f"{name}/{d.value}" for d in study.shortlist] for name in study.own_shortlists
    }
    for name in wanted:
        if name not in chain(shards(result), *replaced.values()):
            raise SettingsError(f"--shard: {unknown('shard', name, shards(result))}")
    whole = {name for name, (first, *_) in replaced.items() if first in wanted}
    return [cell for cell in result if cell.shard in wanted or cell.dataset in whole]


def dataset_names(study: Study, only: str | None = None) -> list[str]:
    if only is not None and only not in study.datasets:
        raise SettingsError(f"--dataset: {unknown('dataset', only, study.datasets)}")
    return [name for name in study.datasets if only in (None, name)]


def shards(among: Sequence[Cell]) -> list[str]:
    return list(dict.fromkeys(cell.shard for cell in among))


def candidates(study: Study, cell: Cell) -> list[Training]:
    """The trainings from which validation picks the cell's model, or that of each fold."""
    settings, protocol = study.settings, cell.protocol
    setup = study.setups[cell.dataset, cell.encoder]
    # A model with no pretrained weights has nothing worth freezing, and always trains in full.
    trained = protocol.trained if setup.freezable and protocol.trained else "all"
    fitting = setup.fitting(protocol)
    trained = "head" if fitting.on_pixels and setup.freezable else trained
    rates = [0] if fitting.on_pixels else _values(settings, protocol.rates, settings.train.lr)
    folds = study.datasets[cell.dataset].split.folds
    parts: Sequence[Part | None] = range(folds) if folds else [None]
    # With a rival, the choice between them would be made by labels that one has met.
    is_alone = len(study.encoders_of(cell.dataset)) == len(settings.grid.seeds) == 1
    is_alone &= not any(own.fractions for own in study.protocols)
    if fitting.cross_validates and is_alone and cell.dataset in study.uncut:
        parts = ["all"]
    return [
        Training(cell.dataset, cell.encoder, cell.seed, lr, trained, cell.fraction, fitting, part)
        for part in parts
        for lr in rates
    ]


def trainings(study: Study, among: Sequence[Cell]) -> list[Training]:
    return list(dict.fromkeys(t for cell in among for t in candidates(study, cell)))


def _values(settings: Settings, setting: str, otherwise: float) -> Sequence[float]:
    return attrgetter(setting)(settings) if setting else [otherwise]
