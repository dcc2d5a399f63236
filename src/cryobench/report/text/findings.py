"""What the results say, and every reason to distrust a score, each said once."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from cryobench.core.diagnostics import Diagnostic
from cryobench.core.text import count
from cryobench.experiment.grid import Cell
from cryobench.render.tables import OF_A_DATASET, OF_A_SCORE
from cryobench.render.words import distinct, listed, ordinal
from cryobench.report.stats.analysis import Analysis
from cryobench.report.stats.comparisons import LOCAL, WITHHELD, Contest
from cryobench.report.text.rankings import search_gains

MODELS, DATASETS = "models", "datasets"
# By a caution's severity and subject.
MARKS = {("misleading", MODELS): OF_A_SCORE, ("misleading", DATASETS): OF_A_DATASET}
SYNTHETIC = "The scenes are synthetic, so these scores say nothing about real imagery"
TWINS = "The same labels with other bands"
MOST_NAMED = 6
# A caption must leave room on its page for the table.
MOST_IN_A_CAPTION, LONGEST_CAPTION = 3, 1100
LIMITS = {
    WITHHELD: "The verdict is withheld, since the audit found a leak into a test.",
    LOCAL: "That holds for these places only: a test has too few to speak for others.",
}


def cautions(
    analysis: Analysis, dataset: str | None = None, is_shown: Callable[[Cell], bool] | None = None
) -> list[Diagnostic]:
    """The study's diagnostics, as far as they concern that dataset and the models that are shown.

    Those that say the same are joined. The subject is then MODELS or DATASETS, and the cases name
    them.
    """
    cells = {
        str(result.cell): result.cell for result in analysis.every_result if result.diagnostics
    }
    alike: dict[str, list[Diagnostic]] = {}
    for one in analysis.diagnostics:
        alike.setdefault(one.message, []).append(one)
    found = []
    for same in alike.values():
        subjects = list(dict.fromkeys(one.subject for one in same if one.subject))
        if subjects and subjects[0] in cells:
            there = (cells[name] for name in subjects if dataset in (None, cells[name].dataset))
            there = (cell for cell in there if not is_shown or is_shown(cell))
            subject, cases = MODELS, models_in_words(analysis, there)
        else:
            subject, cases = DATASETS, [name for name in subjects if dataset in (None, name)]
        if cases:
            found.append(replace(same[0], subject=subject, cases=cases))
        elif not subjects:
            found.append(same[0])
    return found


def models_in_words(analysis: Analysis, cells: Iterable[Cell]) -> list[str]:
    """A model's seeds are named together, if the study has several."""
    seeds: dict[str, list[str]] = {}
    has_seeds = len(analysis.study.settings.grid.seeds) > 1
    for cell in cells:
        own = seeds.setdefault(f"{cell.model}{',' * bool(cell.how)} on {cell.dataset}", [])
        own += [str(cell.seed)] * bool(has_seeds and cell.protocol.trained)
    return [
        f"{name}, seed{'s' * (len(own) > 1)} {', '.join(own)}" if own else name
        for name, own in zip(seeds, map(distinct, seeds.values()), strict=True)
    ]


def mark(caution: Diagnostic) -> str:
    return MARKS.get((caution.severity, caution.subject), "")


def in_words(caution: Diagnostic, most: int = MOST_NAMED) -> str:
    names, more = list(caution.cases[:most]), len(caution.cases) - most
    names += [f"and {more:,} more"] * (more > 0)
    whom = ("; " if caution.subject == MODELS else ", ").join(names)
    return f"{mark(caution)} {whom}{': ' * bool(whom)}{caution.message}.".strip()


def for_caption(analysis: Analysis, dataset: str | None, board: str | None) -> list[str]:
    """The cautions that must go with a table of this dataset or leaderboard."""
    found = cautions(analysis, dataset, lambda cell: board in (None, cell.board))
    sentences = [in_words(own, MOST_IN_A_CAPTION) for own in found]
    kept = [f"{SYNTHETIC}."] * analysis.study.settings.report.synthetic
    while sentences and len(" ".join([*kept, sentences[0]])) <= LONGEST_CAPTION:
        kept.append(sentences.pop(0))
    rest = f"The report lists {count(len(sentences), 'more caution')}, which † and ‡ also mark."
    return [*kept, rest] if sentences else kept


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
    } | {TWINS: list(twin_verdicts(analysis)), "Cautions": list(map(in_words, cautions(analysis)))}
    return {title: sentences for title, sentences in found.items() if sentences}


def twin_verdicts(analysis: Analysis) -> Iterator[str]:
    verdicts = {
        "ahead": "That is a clear gain.",
        "behind": "That is a clear loss.",
        "not apart": "That could be chance.",
    }
    models = {(r.cell.encoder, r.cell.board): r.cell.model for r in analysis.results}
    for board, gap in analysis.twin_comparisons[:MOST_NAMED]:
        what = f"For {models[gap.a, board]}, the mIoU on {gap.dataset} minus that on {gap.b}"
        yield f"{what} is {gap.in_words(2)}. {(verdicts | LIMITS)[gap.verdict]}"
    if len(analysis.twin_comparisons) > MOST_NAMED:
        yield "The table dataset-pairs has the rest."


def _listed(names: Sequence[str]) -> str:
    return listed(names, most=MOST_NAMED)


def _unranked(contest: Contest) -> Iterator[str]:
    if names := [row.name for row in contest.board.rows.values() if row.rank is None]:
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
            against = f"Against {analysis.names[best]}"
            yield f"{against}, the masks entered as {name} score {found.in_words(2)}."


def _leader(contest: Contest) -> Iterator[str]:
    board, names = contest.board, {n: row.name for n, row in contest.rows.items()}
    if not board.averages:
        return
    (best, average), *_ = board.averages.items()
    score = "mIoU" if len(board.averaged) == 1 else "average mIoU"
    score += f" on {board.averaged[0]}" * (len(board.averaged) == 1 < len(board.datasets))
    rivals = [found for name in board.averages if (found := contest.between(best, name))]
    if not rivals:
        yield f"{names[best]} has an {score} of {average:.2f}."
        return
    if not rivals[0].difference.value:
        yield f"{names[best]} and {names[rivals[0].b]} tie for the highest {score}, {average:.2f}."
        return
    yield f"{names[best]} has the highest {score}, {average:.2f}."
    yield f"It leads {names[rivals[0].b]} by {rivals[0].in_words(2)}."
    close = [rival for rival in rivals if not rival.told_apart]
    if contest.limit:
        yield LIMITS[contest.limit]
    elif len(rivals) == 1:
        yield "That could be chance." if close else "The two can be told apart."
    elif not close:
        yield "It can be told apart from every other ranked model."
    else:
        if close[0] is not rivals[0]:
            yield f"It leads {names[close[0].b]} by {close[0].in_words(2)}."
        others = listed([names[own.b] for own in close], "or", MOST_NAMED)
        yield f"It cannot be told apart from {others}."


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
            clear = [analysis.names[found.a] for found in above if found.told_apart]
            among = f" for {_listed(clear)}" if 0 < len(clear) < len(above) else ""
            verdict = f"is clear{among}" if clear else "could be chance"
            if contest.limit:
                verdict = f"holds {LOCAL}" if contest.limit == LOCAL else "may be due to the leak"
            names = _listed([analysis.names[one.a] for one in above])
            verb = "score" + "s" * (len(above) == 1)
            if len(compared) == 1:
                yield f"{names} scores above {called}, and the gap {verdict}."
            else:
                share = f"{len(above)} of {len(compared)} pretrained models"
                yield f"{share} {verb} above {called}: {names}. The gap {verdict}."
    if contest.board.protocol.searches_rate and len(references) == 1:
        yield "The paper compares with a fixed-rate U-Net, which this grid lacks."


def _dependence(contest: Contest) -> Iterator[str]:
    board = contest.board
    if len(board.averaged) < 2 or len(board.averages) < 2:
        return
    best = board.rows[next(iter(board.averages))].name
    leaders = {d: board.rows[next(iter(board.averages_without(d)))].name for d in board.averaged}
    changes = [f"Without {d}, {name} comes first." for d, name in leaders.items() if name != best]
    yield from changes or [f"Whichever dataset is left out, {best} comes first."]


def _retention(analysis: Analysis, contest: Contest) -> Iterator[str]:
    if not contest.board.protocol.few_labels:
        return
    groups = {"the pretrained models keep": analysis.pretrained}
    if len(analysis.pretrained) == 1:
        groups = {f"{analysis.study.names[analysis.pretrained[0]]} keeps": analysis.pretrained}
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
        most = (
            f"; {analysis.names[name]} gains most, {gain:+.2f}"
            if len(gains) > 1 and gain > 0
            else ""
        )
        mean = statistics.fmean(gains.values())
        yield f"Searching the rate changes a model's score by {mean:+.2f} on average{most}."
