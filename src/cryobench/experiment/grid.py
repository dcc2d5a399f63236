"""Cells, the trainings that they need, and the shards that pods run. Settings alone decide them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from cryobench.core.errors import SettingsError, unknown
from cryobench.experiment.study import Study

# The protocol of masks that another tool made.
EXTERNAL = "external"


@dataclass(frozen=True)
class Cell:
    """One row of the results. `fraction` is the share of training tiles; below 1 in few_shot."""

    dataset: str
    encoder: str
    protocol: str
    seed: int
    fraction: float = 1.0

    @property
    def shard(self) -> str:
        return f"{self.dataset}/{self.encoder}"

    @property
    def board(self) -> str:
        """The leaderboard that it appears in."""
        few = self.protocol == "few_shot"
        return f"{self.protocol} ({100 * self.fraction:g} %)" if few else self.protocol

    def __str__(self) -> str:
        seed = "" if self.protocol == EXTERNAL else f", seed {self.seed}"
        return f"{self.shard} {self.board}{seed}"


@dataclass(frozen=True)
class Training:
    """Cells that need equal trainings share one."""

    dataset: str
    encoder: str
    seed: int
    lr: float
    frozen: bool
    fraction: float

    def __str__(self) -> str:
        frozen = " frozen" if self.frozen else ""
        few = f", {100 * self.fraction:g} % of tiles" if self.fraction < 1 else ""
        return f"{self.dataset}/{self.encoder}{frozen}{few}, lr {self.lr:g}, seed {self.seed}"


def cells(study: Study, dataset: str | None = None, shard: str | None = None) -> list[Cell]:
    """The grid's cells, or those of one dataset, or of some shards with commas between them."""
    grid, fractions = study.settings.grid, study.settings.few_shot.fractions
    result = [
        Cell(name, encoder, protocol, seed, fraction)
        for name, encoder, protocol, seed in product(
            dataset_names(study, dataset), study.encoders, grid.protocols, grid.seeds
        )
        for fraction in (fractions if protocol == "few_shot" else [1.0])
    ]
    if shard is None:
        return result
    for name in shard.split(","):
        if name not in shards(result):
            raise SettingsError(f"--shard: {unknown('shard', name, shards(result))}")
    return [cell for cell in result if cell.shard in shard.split(",")]


def dataset_names(study: Study, only: str | None = None) -> list[str]:
    if only is not None and only not in study.datasets:
        raise SettingsError(f"--dataset: {unknown('dataset', only, study.datasets)}")
    return [name for name in study.datasets if only in (None, name)]


def shards(among: Sequence[Cell]) -> list[str]:
    return list(dict.fromkeys(cell.shard for cell in among))


def candidates(study: Study, cell: Cell) -> list[Training]:
    """The trainings from which validation picks the cell's model."""
    settings = study.settings
    # A model with no pretrained weights has nothing worth freezing, and always trains in full.
    pretrained = study.setups[cell.dataset, cell.encoder].freezable
    frozen = pretrained and cell.protocol in ("frozen", "few_shot")
    rates = settings.lr_search.rates if cell.protocol == "lr_search" else [settings.train.lr]
    return [
        Training(cell.dataset, cell.encoder, cell.seed, lr, frozen, cell.fraction) for lr in rates
    ]


def trainings(study: Study, among: Sequence[Cell]) -> list[Training]:
    return list(dict.fromkeys(t for cell in among for t in candidates(study, cell)))
