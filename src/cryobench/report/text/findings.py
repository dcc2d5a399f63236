"""What the results say, and every reason to distrust a score, each said once."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from cryobench.core.progress import count
from cryobench.evaluation.results import external_records
from cryobench.experiment.grid import Cell
from cryobench.render.words import distinct, listed, ordinal
from cryobench.report.stats.analysis import Analysis
from cryobench.report.stats.comparisons import LOCAL, WITHHELD, Contest
from cryobench.report.text.rankings import search_gains

OF_A_SCORE, OF_A_DATASET = "†", "‡"
SYNTHETIC = "The scenes are synthetic, so these scores say nothing about real imagery"
MOST_NAMED = 6
# A caption must leave room on its page for the table.
MOST_IN_A_CAPTION, LONGEST_CAPTION = 3, 1100
LIMITS = {
    WITHHELD: "The verdict is withheld, since the audit found a leak into a test.",
    LOCAL: "That holds for these places only: a test has too few to speak for others.",
}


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


def findings(analysis: Analysis) -> dict[str, list[str]]:
    """Under the title of the leaderboard that they concern, and then the cautions."""
    found = {
        contest.board.title: [
            *_leader(contest),
            *_entered(analysis, contest),
            *_against_unet(analysis, contest),
            *_dependence(contest),
            *_retention(analysis, contest),
            *_search(analysis, contest),
            *_unranked(contest),
        ]
        for contest in analysis.contests
    } | {"Cautions": [caution.in_words() for caution in cautions(analysis)]}
    return {title: sentences for title, sentences in found.items() if sentences}


def _listed(names: Sequence[str]) -> str:
    return listed(names, most=MOST_NAMED)


def _unranked(contest: Contest) -> Iterator[str]:
    if names := [name for name, row in contest.board.rows.items() if row.rank is None]:
        yield f"Not ranked, for lack of a score: {_listed(names)}."


def _entered(analysis: Analysis, contest: Contest) -> Iterator[str]:
    board = contest.board
    if not board.protocol.trained:
        for name, row in board.rows.items():
            for dataset, entry in row.entries.items():
                scores = [own.entry.mean for own in analysis.contenders.get(dataset, ())]
                if entry.mean is not None:
                    place = 1 + sum(score > entry.mean for score in scores if score)
                    yield (
                        f"On {dataset}, the masks entered as {name} score {entry.mean:.2f}, and "
                        f"come {ordinal(place)} of {len(scores) - scores.count(None)}."
                    )
    best = next(iter(board.averages), "")
    for name, guest in contest.guests.items():
        if not guest.protocol.trained and (found := contest.between(name, best)):
            yield f"Against {best}, the masks entered as {name} score {found.in_words(2)}."


def _leader(contest: Contest) -> Iterator[str]:
    board = contest.board
    if not board.averages:
        return
    (best, average), *_ = board.averages.items()
    score = "mIoU" if len(board.datasets) == 1 else "average mIoU"
    rivals = [found for name in board.averages if (found := contest.between(best, name))]
    if not rivals:
        yield f"{best} has an {score} of {average:.2f}."
        return
    if not rivals[0].difference.value:
        yield f"{best} and {rivals[0].b} tie for the highest {score}, {average:.2f}."
        return
    yield f"{best} has the highest {score}, {average:.2f}."
    yield f"It leads {rivals[0].b} by {rivals[0].in_words(2)}."
    close = [rival for rival in rivals if not rival.told_apart]
    if contest.limit:
        yield LIMITS[contest.limit]
    elif len(rivals) == 1:
        yield "That could be chance." if close else "The two can be told apart."
    elif not close:
        yield "It can be told apart from every other ranked model."
    else:
        if close[0] is not rivals[0]:
            yield f"It leads {close[0].b} by {close[0].in_words(2)}."
        yield f"It cannot be told apart from {listed([c.b for c in close], 'or', MOST_NAMED)}."


def _against_unet(analysis: Analysis, contest: Contest) -> Iterator[str]:
    references = analysis.references(contest)
    for reference, called in references.items():
        # With two models, the lead has said it all.
        if len(contest.board.rows) == 2 and reference not in contest.guests:
            continue
        pretrained = (name for name in contest.board.rows if name in analysis.pretrained)
        compared = [found for name in pretrained if (found := contest.between(name, reference))]
        above = [found for found in compared if found.difference.value > 0]
        if compared and not above:
            yield f"No ranked pretrained model scores above {called}."
        elif above:
            clear = [found.a for found in above if found.told_apart]
            among = f" for {_listed(clear)}" if 0 < len(clear) < len(above) else ""
            verdict = f"is clear{among}" if clear else "could be chance"
            if contest.limit:
                verdict = f"holds {LOCAL}" if contest.limit == LOCAL else "may be due to the leak"
            names, verb = (
                _listed([found.a for found in above]),
                "scores" if len(above) == 1 else "score",
            )
            if len(compared) == 1:
                yield f"{names} scores above {called}, and the gap {verdict}."
            else:
                share = f"{len(above)} of {len(compared)} pretrained models"
                yield f"{share} {verb} above {called}: {names}. The gap {verdict}."
    if contest.board.protocol.searches_rate and len(references) == 1:
        yield "The paper compares with a fixed-rate U-Net, which this grid lacks."


def _dependence(contest: Contest) -> Iterator[str]:
    board = contest.board
    if len(board.datasets) < 2 or len(board.averages) < 2:
        return
    best = next(iter(board.averages))
    leaders = {dataset: next(iter(board.averages_without(dataset))) for dataset in board.datasets}
    changes = [f"Without {d}, {name} comes first." for d, name in leaders.items() if name != best]
    yield from changes or [f"Whichever dataset is left out, {best} comes first."]


def _retention(analysis: Analysis, contest: Contest) -> Iterator[str]:
    if not contest.board.protocol.few_labels:
        return
    groups = {"the pretrained models keep": analysis.pretrained}
    if len(analysis.pretrained) == 1:
        groups = {f"{analysis.pretrained[0]} keeps": analysis.pretrained}
    groups["U-Net keeps"] = [analysis.unet] if analysis.unet else []
    kept = {who: analysis.retention(contest.board, names) for who, names in groups.items()}
    if parts := [f"{who} {share:.1f} %" for who, share in kept.items() if share is not None]:
        yield f"Of the score with all labels, {_listed(parts)}."


def _search(analysis: Analysis, contest: Contest) -> Iterator[str]:
    if not (protocol := contest.board.protocol).searches_rate:
        return
    gains = {name: row[-1] for name, row in search_gains(analysis).items() if row[-1] is not None}
    if not analysis.board(protocol.plain):
        yield f"Add the {protocol.plain} protocol to see what the search gains over a fixed rate."
    elif gains:
        name, gain = max(gains.items(), key=lambda pair: pair[1])
        most = f"; {name} gains most, {gain:+.2f}" if len(gains) > 1 and gain > 0 else ""
        mean = statistics.fmean(gains.values())
        yield f"Searching the rate changes a model's score by {mean:+.2f} on average{most}."
