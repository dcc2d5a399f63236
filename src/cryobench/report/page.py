"""index.html, one file that opens offline, with its tables and figures as files too."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from cryobench import __version__
from cryobench.config.departures import changed_settings, changes_in_words
from cryobench.core.hashing import content_key
from cryobench.datasets.declaration import Dataset
from cryobench.datasets.manifest import Manifest
from cryobench.render.colours import class_colours
from cryobench.render.figures import in_page_colours, inline_svg, side_by_side
from cryobench.render.methods import Methods, pixel_size_in_words
from cryobench.render.pictures import shown_bands
from cryobench.render.tables import Table, markdown, shown
from cryobench.render.training_words import protocol_gloss, protocol_in_words
from cryobench.report import examples, figures, rankings
from cryobench.report.analysis import Analysis, gaps_by_reason
from cryobench.report.answers import Answer
from cryobench.report.cautions import SYNTHETIC, Caution, cautions, for_caption
from cryobench.report.comparisons import Contest
from cryobench.report.descriptions import class_table, inputs_table, provenance_table, split_table
from cryobench.report.efficiency import Cost, cost_table, mean_per_megapixel
from cryobench.report.field_tables import field_tables
from cryobench.report.figures import Drawn
from cryobench.report.findings import findings
from cryobench.report.glaciology import Glaciology
from cryobench.report.pairs import pair_data
from cryobench.report.published import beside_published
from cryobench.report.searches import halving_table
from cryobench.report.standings import standings_table

Exhibit = Table | Drawn


@dataclass(frozen=True)
class BoardSection:
    """A leaderboard. `protocol` says in words how its models were trained."""

    title: str
    protocol: str
    main: list[Exhibit]
    further: list[Exhibit]


@dataclass(frozen=True)
class DatasetSection:
    """All that the page shows of one dataset. `confusions` are by model."""

    dataset: Dataset
    manifest: Manifest
    pixel_size: str
    colours: list[str]
    picture_bands: list[str]
    cautions: list[Caution]
    examples: list[examples.Example]
    main: list[Exhibit]
    tables: list[Exhibit]
    confusions: dict[str, np.ndarray]


class Page:
    """`files` gives the page and all that it links to, by their names in the report's folder."""

    def __init__(
        self,
        analysis: Analysis,
        glaciology: Glaciology,
        costs: list[Cost],
        answers: Sequence[Answer],
    ) -> None:
        self._analysis, self._glaciology, self._costs = analysis, glaciology, costs
        self._answers, self._cautions = answers, cautions(analysis)
        self._files: dict[str, str] = {}

    def files(self) -> dict[str, str]:
        analysis, settings, scored = self._analysis, self._analysis.study.settings, self._scored
        published, unlike_published = beside_published(analysis)
        methods = Methods(analysis.study, analysis.results)
        paragraph, unchecked = methods.of_study(), methods.cited.unchecked_note()
        self._files |= {
            "methods.md": "\n\n".join(map(markdown, filter(None, [paragraph, unchecked]))) + "\n",
            "references.bib": methods.cited.bibtex(),
        }
        template = _environment().get_template("report.html")
        self._files["index.html"] = template.render(
            study=analysis.study,
            settings=settings,
            changes=changed_settings(settings),
            synthetic=SYNTHETIC if settings.report.synthetic else "",
            version=__version__,
            results=analysis.results,
            answers={answer.dataset: answer for answer in self._answers},
            cautions=self._cautions,
            findings=findings(analysis),
            gaps=gaps_by_reason(analysis.results),
            boards=list(map(self._board, analysis.contests)),
            labels=scored(figures.label_curves(analysis), rankings.retention_table(analysis)),
            rates=scored(
                figures.rate_curves(analysis),
                halving_table(analysis),
                rankings.gain_table(analysis),
            ),
            costs=self._filed(cost_table(self._costs)),
            published=[
                *scored(*(table for table in published if table.name == "beside-published")),
                *self._filed(*(table for table in published if table.name != "beside-published")),
            ],
            unlike_published=unlike_published,
            sections={name: self._dataset(name) for name in analysis.data},
            pairs=pair_data(analysis),
            provenance=scored(provenance_table(analysis)),
            inks={
                "right": examples.RIGHT,
                "labelled": examples.LABELLED_FRONT,
                "predicted": examples.PREDICTED_FRONT,
            },
        )
        return self._files

    def _filed(self, *exhibits: Exhibit | None) -> list[Exhibit]:
        found = [own for own in exhibits if own and (isinstance(own, Drawn) or own.rows)]
        for exhibit in found:
            if isinstance(exhibit, Table):
                self._files |= exhibit.files()
            else:
                notes = [exhibit.caption, *exhibit.cautions]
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
        notes += for_caption(self._analysis, self._cautions, dataset, board)
        for_figures = notes[bool(changes) :]
        return self._filed(
            *(
                replace(own, cautions=notes if isinstance(own, Table) else for_figures)
                for own in exhibits
                if own
            )
        )

    def _board(self, contest: Contest) -> BoardSection:
        analysis, board = self._analysis, contest.board
        further = (
            *figures.forests(analysis, contest),
            rankings.against_unet_table(analysis, contest),
            rankings.left_out_table(board),
            figures.heat_map(contest),
            figures.against_cost(contest, mean_per_megapixel(self._costs, board.protocol)),
        )
        return BoardSection(
            board.title,
            protocol_in_words(board.protocol, board.fraction),
            self._scored(rankings.leaderboard_table(analysis, contest), board=board.title),
            self._scored(*further, board=board.title),
        )

    def _dataset(self, name: str) -> DatasetSection:
        analysis, glaciology, data = self._analysis, self._glaciology, self._analysis.data[name]
        manifest, scored = data.manifest, [c for c in analysis.contenders[name] if c.entry.values]
        standings = standings_table(analysis, glaciology, self._costs, name)
        tables = *field_tables(analysis, glaciology, name), class_table(analysis, name)
        return DatasetSection(
            dataset=analysis.study.datasets[name],
            manifest=manifest,
            pixel_size=pixel_size_in_words(data),
            colours=class_colours(len(manifest.classes)),
            picture_bands=[manifest.band_labels[index] for index in shown_bands(manifest.meanings)],
            cautions=[own for own in self._cautions if name in own.datasets],
            examples=examples.examples(analysis, name),
            main=self._scored(standings, figures.training(analysis, name), dataset=name),
            tables=[
                *self._scored(*tables, dataset=name),
                *self._filed(split_table(name, manifest), inputs_table(analysis, name)),
            ],
            confusions={
                own.name: np.sum(
                    [r.evaluation.counts for r in own.entry.results if r.evaluation], 0
                )
                for own in scored
            },
        )


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("cryobench"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        shown=shown, gloss=protocol_gloss, with_code=_with_code, inline=_inline
    )
    environment.tests["table"] = lambda exhibit: isinstance(exhibit, Table)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def _with_code(text: str) -> Markup:
    """Messages put settings and commands in backticks."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _inline(figure: Drawn) -> Markup:
    # A dataset's name may have brackets or spaces, which an id in `url()` may not.
    name = content_key(figure.name)[:6]
    panels = enumerate(map(in_page_colours, figure.panels))
    return Markup().join(inline_svg(panel, f"f{name}-{number}") for number, panel in panels)
