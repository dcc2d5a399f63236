"""What the results say, in plain sentences."""

import statistics
from collections.abc import Iterator, Sequence

from cryobench.render.words import listed, ordinal
from cryobench.report.analysis import Analysis
from cryobench.report.cautions import cautions
from cryobench.report.comparisons import LOCAL, WITHHELD, Contest
from cryobench.report.rankings import search_gains

MOST_NAMED = 6
LIMITS = {
    WITHHELD: "The verdict is withheld, since the audit found a leak into a test.",
    LOCAL: "That holds for these places only: a test has too few to speak for others.",
}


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
