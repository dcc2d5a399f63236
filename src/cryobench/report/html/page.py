"""index.html, one file that opens offline, with its tables and figures beside it."""

import base64
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import combinations
from typing import Any

import numpy as np
from jinja2 import Environment

from cryobench.config.schema import changed_settings, changes_in_words
from cryobench.core import __version__
from cryobench.exporting import methods
from cryobench.metrics.confusion import mious
from cryobench.render.charts import side_by_side
from cryobench.render.pages import page_templates
from cryobench.render.pictures import class_colours, picture_in_words
from cryobench.render.tables import Table, markdown, shown
from cryobench.report.html import examples, figures
from cryobench.report.html.figures import Drawn
from cryobench.report.stats.analysis import Analysis
from cryobench.report.stats.comparisons import (
    AVERAGE,
    LOCAL,
    OVER_SCENES,
    WITHHELD,
    Comparison,
    Contest,
    signed,
)
from cryobench.report.stats.leaderboard import Entry
from cryobench.report.text import descriptions, findings, rankings
from cryobench.report.text.answers import Answer
from cryobench.report.text.field_scores import field_tables
from cryobench.report.text.points import PointAnswer
from cryobench.report.text.published import beside_published

Exhibit = Table | Drawn


class Page:
    """`files` gives the page and all that it links to, by their names in the report's folder."""

    def __init__(
        self, analysis: Analysis, answers: Sequence[Answer], at_points: Sequence[PointAnswer] = ()
    ) -> None:
        self._analysis, self._answers, self._at_points = analysis, answers, at_points
        self._files: dict[str, str] = {}

    def files(self) -> dict[str, str]:
        analysis, settings, scored = self._analysis, self._analysis.study.settings, self._scored
        published, unlike_published = beside_published(analysis)
        account = methods.Methods(analysis.study, analysis.every_result)
        text, unchecked = account.of_study(), account.cited.unchecked_note()
        self._files |= {
            "methods.md": text + f"\n{markdown(unchecked)}\n" * bool(unchecked),
            "references.bib": account.cited.bibtex(),
        }
        template = _environment().get_template("report.html")
        self._files["index.html"] = template.render(
            study=analysis.study,
            settings=settings,
            changes=changed_settings(settings),
            synthetic=findings.SYNTHETIC if settings.report.synthetic else "",
            version=__version__,
            results=analysis.every_result,
            has_miou=bool(analysis.results),
            at_points=[
                (own, self._filed(figures.learning_curve(own.result))) for own in self._at_points
            ],
            answers={answer.dataset: answer for answer in self._answers},
            cautions=findings.cautions(analysis),
            findings=findings.findings(analysis),
            gaps=analysis.gaps,
            twins=scored(rankings.twins_table(analysis)),
            twins_title=findings.TWINS,
            boards=list(map(self._board, analysis.contests)),
            labels=scored(figures.label_curves(analysis), rankings.retention_table(analysis)),
            rates=scored(
                figures.rate_curves(analysis),
                descriptions.halving_table(analysis),
                rankings.gain_table(analysis),
            ),
            costs=self._filed(descriptions.cost_table(analysis)),
            published=[
                *scored(*(table for table in published if table.name == "beside-published")),
                *self._filed(*(table for table in published if table.name != "beside-published")),
            ],
            unlike_published=unlike_published,
            sections={name: self._dataset(name) for name in analysis.data},
            pairs=_pair_data(analysis),
            provenance=scored(descriptions.provenance_table(analysis)),
            inks=examples,
        )
        return self._files

    def _filed(self, *exhibits: Exhibit | None) -> list[Exhibit]:
        found = [own for own in exhibits if own and (isinstance(own, Drawn) or own.rows)]
        for exhibit in found:
            if isinstance(exhibit, Table):
                self._files |= exhibit.files()
            else:
                notes = [exhibit.caption, *exhibit.footnotes]
                self._files[f"figures/{exhibit.name}.svg"] = side_by_side(
                    exhibit.panels, notes=notes
                )
        return found

    def _scored(
        self, *exhibits: Exhibit | None, dataset: str | None = None, board: str | None = None
    ) -> list[Exhibit]:
        """A table or figure of scores is filed with what its reader must be told."""
        settings = self._analysis.study.settings
        changes = changes_in_words(settings)
        notes = [f"The {settings.recipe} recipe was changed by {changes}."] * bool(changes)
        notes += findings.for_caption(self._analysis, dataset, board)
        for_figures = notes[bool(changes) :]
        return self._filed(
            *(
                replace(own, footnotes=notes if isinstance(own, Table) else for_figures)
                for own in exhibits
                if own
            )
        )

    def _board(self, contest: Contest) -> dict[str, Any]:
        analysis, board = self._analysis, contest.board
        further = (
            *figures.forests(analysis, contest),
            rankings.against_unet_table(analysis, contest),
            rankings.left_out_table(board),
            figures.heat_map(contest),
            figures.against_cost(
                contest, descriptions.mean_per_megapixel(analysis, board.protocol)
            ),
        )
        return {
            "title": board.title,
            "protocol": methods.protocol_in_words(
                board.protocol,
                board.fraction,
                [job for r in analysis.results if r.cell.board == board.title for job in r.jobs],
            ),
            "main": self._scored(rankings.leaderboard_table(analysis, contest), board=board.title),
            "further": self._scored(*further, board=board.title),
        }

    def _dataset(self, name: str) -> dict[str, Any]:
        analysis, data = self._analysis, self._analysis.data[name]
        manifest, scored = data.manifest, [c for c in analysis.contenders[name] if c.entry.values]
        main = rankings.standings_table(analysis, name), figures.training(analysis, name)
        scores = *field_tables(analysis, name), descriptions.class_table(analysis, name)
        facts = descriptions.split_table(name, manifest), descriptions.inputs_table(analysis, name)
        return {
            "dataset": analysis.study.datasets[name],
            "manifest": manifest,
            "pixel_size": methods.pixel_size_in_words(data),
            "colours": class_colours(manifest.classes),
            "picture": picture_in_words(manifest.meanings, manifest.band_labels),
            "is_flagged": bool(data.diagnostics),
            "has_cautions": any(own.subject == name for own in analysis.diagnostics),
            "against_unet": _against_unet(analysis, name),
            "examples": examples.examples(analysis, name),
            "main": self._scored(*main, dataset=name),
            "tables": [*self._scored(*scores, dataset=name), *self._filed(*facts)],
            "confusions": {
                own.name: sum(analysis.resampled.counts(r).sum(axis=0) for r in own.entry.results)
                for own in scored
            },
        }


@cache
def _environment() -> Environment:
    environment = page_templates()
    environment.filters.update(
        shown=shown, gloss=methods.protocol_gloss, mark=findings.mark, in_words=findings.in_words
    )
    environment.tests["table"] = lambda exhibit: isinstance(exhibit, Table)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def _against_unet(analysis: Analysis, dataset: str) -> str:
    """The chosen model's gap to the U-Net that is best on validation. Empty if it is that one."""
    trained = [own for own in analysis.contenders[dataset] if own.best.jobs]
    unet = next((own for own in trained if own.best.cell.encoder == analysis.unet), None)
    if not unet or unet is trained[0] or not (gap := analysis.gap_on_test(trained[0], unet)):
        return ""
    seeds = ", over all seeds," * (len(unet.entry.results) > 1)
    limits = {WITHHELD: "which a leak leaves in doubt", LOCAL: LOCAL}
    verdict = limits.get(gap.limit, "beyond chance" if gap.told_apart else "which could be chance")
    return f"Its test mIoU minus that of {unet.name}{seeds} is {gap.in_words(1)}, {verdict}."


def _pair_data(analysis: Analysis) -> dict[str, Any] | None:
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
    # One model may stand on several leaderboards, whose intervals allow for different rivals.
    names = [
        name + f" (in {contest.board.title})" * (name in names[:place])
        for place, (name, (contest, _)) in enumerate(zip(names, placed, strict=True))
    ]
    datasets = list(analysis.resampled.scenes)
    sampled = [analysis.resampled.of(row, own.board.averaged) for own, row in placed]

    def gap(a: int, b: int, dataset: str) -> Comparison | None:
        """On one leaderboard it is that board's, and else one of a model against all others."""
        if (contest := placed[a][0]) is placed[b][0]:
            return contest.between(rows[a].encoder, rows[b].encoder, dataset)
        if dataset not in sampled[a] or dataset not in sampled[b]:
            return None
        limit = analysis.resampled.limit(dataset)
        return Comparison(sampled[a][dataset], sampled[b][dataset], len(rows) - 1, limit)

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


def _rounded(gap: Comparison | None) -> list[list[float]] | None:
    """The difference with its ends, and then the same over scenes if that is shown."""
    intervals = filter(None, (gap.difference, gap.beside)) if gap else ()
    return [list(map(float, signed(found, 2))) for found in intervals] or None


def _model(analysis: Analysis, entry: Entry) -> dict[str, Any] | None:
    if entry.mean is None:
        return None
    cell = entry.results[0].cell
    [own] = (c for c in analysis.contenders[cell.dataset] if c.stands_for(cell))
    counts = np.array(list(map(analysis.resampled.counts, entry.results)))
    by_scene = mious(counts, skip_absent=True).mean(axis=0)
    curves = figures.training_curves(analysis.study, own.best)
    return {
        "miou": round(entry.mean, 2),
        "flagged": entry.flagged,
        # Hundredths in two bytes each: a large grid has a million of them.
        "scenes": base64.b64encode(np.rint(100 * by_scene).astype("<u2").tobytes()).decode(),
        "pictured": own.name,
        "curves": curves and [list(curve.items()) for curve in curves],
    }
