"""index.html, one file that opens offline, with its tables and figures as files too."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from cryobench import __version__
from cryobench.datasets.declaration import Dataset
from cryobench.datasets.manifest import Manifest
from cryobench.render.colours import NOT_SCORED, class_colours
from cryobench.render.figures import inline_svg
from cryobench.render.pictures import shown_bands
from cryobench.render.tables import Table, shown
from cryobench.report import figures, rankings
from cryobench.report.analysis import Analysis, gaps_by_reason
from cryobench.report.descriptions import class_table, inputs_table, provenance_table, split_table
from cryobench.report.efficiency import cost_table, mean_per_megapixel, model_costs
from cryobench.report.figures import Drawn
from cryobench.report.findings import findings
from cryobench.report.glaciology import Glaciology
from cryobench.report.published import beside_published, changed_settings
from cryobench.report.scenes import Example, best_and_worst
from cryobench.report.searches import halving_table

Exhibit = Table | Drawn


@dataclass(frozen=True)
class DatasetSection:
    """`confusions` and `strips` are by leaderboard, and the matrices then by encoder."""

    dataset: Dataset
    manifest: Manifest
    colours: list[str]
    picture_bands: list[str]
    splits: Table
    tables: list[Table]
    confusions: dict[str, dict[str, np.ndarray]]
    strips: dict[str, list[Example]]


def page_files(analysis: Analysis, glaciology: Glaciology) -> dict[str, str]:
    files: dict[str, str] = {}

    def filed(*exhibits: Exhibit | None) -> list[Exhibit]:
        found = [exhibit for exhibit in exhibits if exhibit]
        for exhibit in found:
            if isinstance(exhibit, Table):
                files.update(exhibit.files())
            else:
                files[f"figures/{exhibit.name}.svg"] = exhibit.svg
        return found

    costs = model_costs(analysis)
    boards = {
        contest.board.title: (
            filed(
                rankings.leaderboard_table(analysis, contest), *figures.forests(analysis, contest)
            ),
            filed(
                figures.heat_map(contest.board),
                rankings.against_unet_table(analysis, contest),
                rankings.left_out_table(contest.board),
                figures.against_cost(
                    contest.board, mean_per_megapixel(costs, contest.board.protocol)
                ),
            ),
        )
        for contest in analysis.contests
    }
    published, unlike_published = beside_published(analysis)
    sections = [_section(analysis, glaciology, name) for name in analysis.data]
    filed(*(table for section in sections for table in (section.splits, *section.tables)))
    page = _environment().get_template("report.html")
    files["index.html"] = page.render(
        settings=analysis.study.settings,
        changes=changed_settings(analysis.study.settings),
        version=__version__,
        results=analysis.results,
        findings=findings(analysis),
        gaps=gaps_by_reason(analysis.results),
        boards=boards,
        labels=filed(figures.label_curves(analysis), rankings.retention_table(analysis)),
        rates=filed(
            figures.rate_curves(analysis), halving_table(analysis), rankings.gain_table(analysis)
        ),
        costs=filed(cost_table(costs)),
        published=filed(*published),
        unlike_published=unlike_published,
        sections=sections,
        provenance=filed(provenance_table(analysis)),
        not_scored=NOT_SCORED,
    )
    return files


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("cryobench"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"shown": shown, "inline": _inline}
    environment.tests["table"] = lambda exhibit: isinstance(exhibit, Table)
    return environment


def _inline(figure: Drawn) -> Markup:
    return inline_svg(figure.svg, figure.name)


def _section(analysis: Analysis, glaciology: Glaciology, name: str) -> DatasetSection:
    manifest, store = analysis.data[name].manifest, analysis.ledger.store
    entries = {
        board.title: done
        for board in analysis.boards
        if (
            done := {
                e: row.entries[name] for e, row in board.rows.items() if row.entries[name].values
            }
        )
    }
    tables: Iterable[Table] = (
        *glaciology.tables(name),
        class_table(analysis, name),
        inputs_table(analysis, name),
    )
    return DatasetSection(
        dataset=analysis.study.datasets[name],
        manifest=manifest,
        colours=class_colours(len(manifest.classes)),
        picture_bands=[manifest.band_labels[index] for index in shown_bands(manifest.meanings)],
        splits=split_table(name, manifest),
        tables=[table for table in tables if table.rows],
        confusions={
            title: {
                encoder: np.sum(
                    [r.evaluation.counts for r in entry.results if r.evaluation], axis=0
                )
                for encoder, entry in own.items()
            }
            for title, own in entries.items()
        },
        strips={
            title: best_and_worst(store, manifest, [entry.results[0] for entry in own.values()])
            for title, own in entries.items()
        },
    )
