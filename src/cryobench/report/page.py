"""index.html: one file that opens offline."""

from collections.abc import Sequence
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from cryobench import __version__
from cryobench.bands import describe
from cryobench.config import Settings
from cryobench.datasets.declaration import SPLITS, Dataset
from cryobench.datasets.manifest import Manifest
from cryobench.encoders.setup import Setup
from cryobench.ledger import Ledger, Result
from cryobench.report.leaderboard import Leaderboard
from cryobench.report.pictures import NOT_SCORED, Strip, class_colours, shown_bands, strips


@dataclass(frozen=True)
class SplitFacts:
    name: str
    tiles: int
    scenes: int
    groups: list[str]
    shares: list[float]


@dataclass(frozen=True)
class DatasetSection:
    dataset: Dataset
    manifest: Manifest
    splits: list[SplitFacts]
    colours: list[str]
    picture_bands: list[str]
    setups: dict[str, Setup]
    results: dict[str, list[Result]]
    strips: dict[str, list[Strip]]


def render_page(ledger: Ledger, results: Sequence[Result], boards: Sequence[Leaderboard]) -> str:
    environment = Environment(
        loader=PackageLoader("cryobench"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    study = ledger.study
    sections = [
        _section(ledger, dataset, data.manifest, [r for r in results if r.cell.dataset == name])
        for name, dataset in study.datasets.items()
        if (data := ledger.data(name))
    ]
    return environment.get_template("report.html").render(
        settings=study.settings,
        version=__version__,
        results=results,
        gaps=gaps_by_reason(results),
        boards=boards,
        sections=sections,
        describe=describe,
        changes=changed_settings(study.settings),
        caveats={s.dataset.name: s.manifest.caveats for s in sections},
        not_scored=NOT_SCORED,
    )


def changed_settings(settings: Settings) -> dict[str, object]:
    """Where the study departs from its recipe."""
    blocks = {"train", "few_shot", "lr_search", "model", "encoders"}
    changed = settings.model_dump(mode="json", include=blocks, exclude_defaults=True)
    return {
        f"{block}.{key}": value for block, keys in changed.items() for key, value in keys.items()
    }


def gaps_by_reason(results: Sequence[Result]) -> dict[str, list[Result]]:
    gaps: dict[str, list[Result]] = {}
    for result in results:
        if result.status != "done":
            gaps.setdefault(result.reason, []).append(result)
    return gaps


def _section(
    ledger: Ledger, dataset: Dataset, manifest: Manifest, results: Sequence[Result]
) -> DatasetSection:
    study = ledger.study
    by_board: dict[str, list[Result]] = {}
    for result in results:
        if result.status == "done":
            by_board.setdefault(result.cell.board, []).append(result)
    seed = study.settings.grid.seeds[0]
    splits = []
    for split in SPLITS:
        tiles = manifest.split(split)
        scenes = len({tile.scene for tile in tiles})
        groups = sorted({tile.group for tile in tiles})
        splits.append(SplitFacts(split, len(tiles), scenes, groups, manifest.class_shares(split)))
    return DatasetSection(
        dataset=dataset,
        manifest=manifest,
        splits=splits,
        colours=class_colours(len(manifest.classes)),
        picture_bands=[manifest.bands[index] for index in shown_bands(manifest.bands)],
        setups={name: study.setups[dataset.name, name] for name in study.encoders},
        results=by_board,
        strips={
            board: strips(ledger.store, manifest, [r for r in found if r.cell.seed == seed])
            for board, found in by_board.items()
        },
    )
