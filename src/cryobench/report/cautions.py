"""Every reason to distrust a score, each said once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from cryobench.core.progress import count
from cryobench.experiment.external import external_records
from cryobench.experiment.grid import Cell
from cryobench.render.words import distinct, listed
from cryobench.report.analysis import Analysis

OF_A_SCORE, OF_A_DATASET = "†", "‡"
SYNTHETIC = "The scenes are synthetic, so these scores say nothing about real imagery"
MOST_NAMED = 6
# A caption must leave room on its page for the table.
MOST_IN_A_CAPTION, LONGEST_CAPTION = 3, 1100


@dataclass(frozen=True)
class Caution:
    """It concerns some `cells`, or else some `datasets`, or else the whole study. `mark` is the
    sign that they carry in the tables."""

    text: str
    mark: str = ""
    datasets: tuple[str, ...] = ()
    cells: tuple[Cell, ...] = ()

    @property
    def subjects(self) -> list[str]:
        """A model's seeds are named together."""
        seeds: dict[str, list[str]] = {}
        for cell in self.cells:
            own = seeds.setdefault(f"{cell.shard} {cell.board}", [])
            own += [str(cell.seed)] * bool(cell.protocol.trained)
        return list(self.datasets) or [
            f"{name}, seed{'s' * (len(own) > 1)} {', '.join(own)}" if own else name
            for name, own in seeds.items()
        ]

    def within(self, dataset: str | None = None, board: str | None = None) -> "Caution | None":
        """As far as it concerns that dataset and leaderboard."""
        cells = [c for c in self.cells if dataset in (None, c.dataset) and board in (None, c.board)]
        datasets = [name for name in self.datasets if dataset in (None, name)]
        if (self.cells or self.datasets) and not (cells or datasets):
            return None
        return replace(self, datasets=tuple(datasets), cells=tuple(cells))

    def in_words(self, most: int = MOST_NAMED) -> str:
        names, more = self.subjects[:most], len(self.subjects) - most
        whom = ("; " if self.cells else ", ").join(names + [f"and {more:,} more"] * (more > 0))
        return f"{self.mark} {whom}{': ' * bool(whom)}{self.text}.".strip()


def cautions(analysis: Analysis) -> list[Caution]:
    """The gravest first."""
    by_cell: dict[str, list[Cell]] = {}
    for result in analysis.results:
        for text in result.cautions:
            by_cell.setdefault(text, []).append(result.cell)
    by_dataset: dict[tuple[str, str], list[str]] = {}
    for name in analysis.data:
        for found in _of_dataset(analysis, name):
            by_dataset.setdefault(found, []).append(name)
    of_data = [Caution(text, mark, tuple(names)) for (text, mark), names in by_dataset.items()]
    return [
        *(caution for caution in of_data if caution.mark),
        *(Caution(text, OF_A_SCORE, cells=tuple(cells)) for text, cells in by_cell.items()),
        *(caution for caution in of_data if not caution.mark),
        *map(Caution, _of_study(analysis)),
    ]


def for_caption(
    analysis: Analysis, found: Sequence[Caution], dataset: str | None, board: str | None
) -> list[str]:
    """Those that must go with a table of this dataset or leaderboard."""
    own = filter(None, (caution.within(dataset, board) for caution in found))
    sentences = distinct(caution.in_words(MOST_IN_A_CAPTION) for caution in own)
    kept = [f"{SYNTHETIC}."] * analysis.study.settings.report.synthetic
    while sentences and len(" ".join([*kept, sentences[0]])) <= LONGEST_CAPTION:
        kept.append(sentences.pop(0))
    rest = f"The report lists {count(len(sentences), 'more caution')}, which † and ‡ also mark."
    return [*kept, rest] if sentences else kept


def _of_dataset(analysis: Analysis, name: str) -> Iterator[tuple[str, str]]:
    data = analysis.data[name]
    yield from ((caveat, OF_A_DATASET) for caveat in data.caveats)
    doubts = [*analysis.interval_doubts(name), data.manifest.thin_validation]
    if analysis.study.settings.rules_in_force.separate_scenes and not data.manifest.scenes_known:
        doubts.append("its tiles do not name their scenes, so its splits may share some")
    yield from ((doubt, "") for doubt in doubts if doubt)


def _of_study(analysis: Analysis) -> Iterator[str]:
    results = analysis.results
    if missing := [result for result in results if result.status != "done"]:
        boards = listed(distinct(result.cell.board for result in missing))
        yield f"No score for {count(len(missing), 'cell')} of {len(results):,}, under {boards}"
    yield from analysis.study.exclusions
    if len(analysis.study.settings.grid.seeds) == 1:
        yield (
            "With one seed, intervals cover only the choice of test places. Another seed can move "
            "a score by several points"
        )
    current = {(result.cell.dataset, result.cell.encoder) for result in results}
    yield from distinct(
        f"{record.name} is left out of {record.dataset}: its masks were entered for other test "
        "data. Run `cryobench score` again"
        for record in external_records(analysis.ledger.store)
        if record.dataset in analysis.data and (record.dataset, record.name) not in current
    )
