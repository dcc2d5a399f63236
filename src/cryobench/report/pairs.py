"""What the page needs to compare any two models. It only looks numbers up, and computes no
interval of its own."""

import base64
from itertools import combinations
from typing import Any

import numpy as np

from cryobench.metrics.confusion import scene_scores
from cryobench.report.analysis import Analysis
from cryobench.report.comparisons import AVERAGE, OVER_SCENES, Gap, signed
from cryobench.report.curves import training_curves
from cryobench.report.leaderboard import Entry


def pair_data(analysis: Analysis) -> dict[str, Any] | None:
    """`gaps` has, for each pair of places in `models`, a difference for each of `datasets` and then
    for the average. None if there are not two models with a score."""
    placed = [
        (contest, row)
        for contest in analysis.contests
        for row in contest.board.rows.values()
        if any(entry.values for entry in row.entries.values())
    ]
    if len(rows := [row for _, row in placed]) < 2:
        return None
    names = [next(r for e in row.entries.values() for r in e.results).cell.model for row in rows]
    datasets = list(analysis.resampled.scenes)
    sampled = [analysis.resampled.of(row) for row in rows]

    def gap(a: int, b: int, dataset: str) -> Gap | None:
        """On one leaderboard it is that board's, and else one of a model against all others."""
        if (contest := placed[a][0]) is placed[b][0]:
            return contest.between(rows[a].encoder, rows[b].encoder, dataset)
        if dataset not in sampled[a] or dataset not in sampled[b]:
            return None
        limit = analysis.resampled.limit(dataset)
        return Gap(sampled[a][dataset], sampled[b][dataset], len(rows) - 1, limit)

    gaps = {
        f"{a} {b}": [_rounded(gap(a, b, name)) for name in (*datasets, AVERAGE)]
        for a, b in combinations(range(len(rows)), 2)
    }
    # The page starts with the first dataset's choice and the next best.
    leading = (own.name for found in analysis.contenders.values() for own in found)
    first = dict.fromkeys([*(name for name in leading if name in names), *names])
    return {
        "models": names,
        "first": [names.index(name) for name in first][:2],
        "gaps": gaps,
        "limits": list(map(analysis.resampled.limit, (*datasets, AVERAGE))),
        "overScenes": OVER_SCENES,
        "datasets": [
            {
                "name": name,
                "scenes": analysis.resampled.scenes[name],
                "models": [_model(analysis, row.entries[name]) for row in rows],
            }
            for name in datasets
        ],
    }


def _rounded(gap: Gap | None) -> list[list[float]] | None:
    """The difference with its ends, and then the same over scenes if that is shown."""
    intervals = filter(None, (gap.difference, gap.beside)) if gap else ()
    return [list(map(float, signed(found, 2))) for found in intervals] or None


def _model(analysis: Analysis, entry: Entry) -> dict[str, Any] | None:
    if entry.mean is None:
        return None
    cell = entry.results[0].cell
    [own] = (c for c in analysis.contenders[cell.dataset] if c.stands_for(cell))
    by_scene = np.mean([scene_scores(analysis.resampled.counts(r)) for r in entry.results], axis=0)
    curves = training_curves(analysis.study, own.best)
    return {
        "miou": round(entry.mean, 2),
        "flagged": entry.flagged,
        # Hundredths in two bytes each: a large grid has a million of them.
        "scenes": base64.b64encode(np.rint(100 * by_scene).astype("<u2").tobytes()).decode(),
        "pictured": own.name,
        "curves": curves and [list(curve.items()) for curve in curves],
    }
