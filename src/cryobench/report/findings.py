"""What the results say, in plain sentences."""

import statistics
from collections.abc import Iterator, Sequence

from cryobench.core.progress import count
from cryobench.experiment.external import external_records
from cryobench.metrics.confusion import predicts_one_class
from cryobench.metrics.intervals import Interval
from cryobench.report.analysis import Analysis
from cryobench.report.comparisons import Contest
from cryobench.report.rankings import search_gains

MOST_NAMED = 6


def findings(analysis: Analysis) -> dict[str, list[str]]:
    """Under the title of the leaderboard that they concern, and then the cautions."""
    found = {
        contest.board.title: [
            *_leader(contest),
            *_entered(contest),
            *_against_unet(analysis, contest),
            *_dependence(contest),
            *_retention(analysis, contest),
            *_search(analysis, contest),
            *_unranked(contest),
        ]
        for contest in analysis.contests
    } | {"Cautions": list(_cautions(analysis))}
    return {title: sentences for title, sentences in found.items() if sentences}


def _listed(names: Sequence[str], joint: str = "and") -> str:
    if len(names) > MOST_NAMED:
        names = [*names[: MOST_NAMED - 1], f"{len(names) - MOST_NAMED + 1} more"]
    return f"{', '.join(names[:-1])} {joint} {names[-1]}" if len(names) > 1 else names[0]


def _span(found: Interval) -> str:
    return "" if found.low is None else f" (95 % interval {found.low:+.2f} to {found.high:+.2f})"


def _unranked(contest: Contest) -> Iterator[str]:
    if names := [name for name in contest.board.rows if name not in contest.board.averages]:
        yield f"Not ranked, for lack of a score: {_listed(names)}."


def _entered(contest: Contest) -> Iterator[str]:
    best = next(iter(contest.board.averages), "")
    for name, guest in contest.guests.items():
        if not guest.protocol.trained and (found := contest.between(name, best)):
            gap = found.difference
            yield f"The masks entered as {name} score {gap.value:+.2f} against {best}{_span(gap)}."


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
    lead = rivals[0].difference
    if lead.value:
        yield f"{best} has the highest {score}, {average:.2f}."
        yield f"It leads {rivals[0].b} by {lead.value:.2f}{_span(lead)}."
    else:
        yield f"{best} and {rivals[0].b} tie for the highest {score}, {average:.2f}."
        return
    close = [rival.b for rival in rivals if not rival.told_apart]
    if lead.low is None:
        yield "There are too few test scenes to say whether that is chance."
    elif len(rivals) == 1:
        yield "That could be chance." if close else "The two can be told apart."
    elif close:
        yield f"It cannot be told apart from {_listed(close, 'or')}."
    else:
        yield "It can be told apart from every other ranked model."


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


def _cautions(analysis: Analysis) -> Iterator[str]:
    results = analysis.results
    if missing := sum(result.status != "done" for result in results):
        yield f"No score for {count(missing, 'cell')} of {len(results):,}: see the list below."
    yield from (f"{exclusion}." for exclusion in analysis.study.exclusions)
    if len(analysis.study.settings.grid.seeds) == 1:
        yield (
            "With one seed, intervals cover only the choice of test scenes. Another seed can move "
            "a score by several points: add seeds before you trust a small gap."
        )
    for name, data in analysis.data.items():
        if doubts := analysis.cautions(name):
            yield f"{name}: {'; '.join(doubts)}."
        if (
            analysis.study.settings.rules_in_force.separate_scenes
            and not data.manifest.scenes_known
        ):
            yield f"{name}: its tiles do not name their scenes, so its splits may share some."
    if constant := [
        str(r.cell) for r in results if r.evaluation and predicts_one_class(r.evaluation.counts)
    ]:
        yield f"One class is predicted for every pixel in {count(len(constant), 'cell')}."
    if weak := [
        r for r in results if r.scores and r.scores.miou <= analysis.baselines[r.cell.dataset]
    ]:
        names = _listed(list(dict.fromkeys(result.cell.shard for result in weak)))
        yield f"No better than the commonest class in {count(len(weak), 'cell')} ({names})."
    current = {(r.cell.dataset, r.cell.encoder) for r in results}
    for record in external_records(analysis.ledger.store):
        if record.dataset in analysis.data and (record.dataset, record.name) not in current:
            yield (
                f"{record.name} is left out of {record.dataset}: its masks were entered for other "
                "test data. Run `cryobench score` again."
            )
