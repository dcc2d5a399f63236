"""Masks made by another tool, stored and scored like those of a model."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cryobench.core.errors import DataError, bullets
from cryobench.core.hashing import content_key
from cryobench.core.labels import UndeclaredValuesError
from cryobench.datasets.manifest import Tile
from cryobench.datasets.patches import Patches
from cryobench.experiment.data import Data
from cryobench.storage import Record, Store

SUFFIXES = (".png", ".tif", ".tiff")


class ExternalRecord(Record):
    """The name under which `score` entered some masks, and where their evaluation is."""

    name: str
    dataset: str
    test_key: str
    folder: str


def record_name(dataset: str, name: str, test_key: str) -> str:
    return f"external/{content_key(dataset, name, test_key)}.json"


def external_records(store: Store) -> list[ExternalRecord]:
    names = [name for name in store.sizes("external") if name.endswith(".json")]
    records = filter(None, (store.read(name, ExternalRecord) for name in names))
    return sorted(records, key=lambda record: record.name)


def read_predictions(
    store: Store, data: Data, folder: Path
) -> Iterator[tuple[Tile, np.ndarray, np.ndarray]]:
    """Each test tile with its labels and its mask. Raises at the end if any file was unusable."""
    from cryobench.datasets.predictions import open_prediction

    patches, sources = Patches(store, data.manifest, "test"), data.manifest.sources_of("test")
    tiles: dict[str, list[Tile]] = {}
    for tile in patches.tiles:
        tiles.setdefault(tile.sample, []).append(tile)
    files, problems = _find_files(folder, list(tiles))
    classes = len(data.dataset.classes)
    for sample, path in files.items():
        try:
            with open_prediction(path, sources[sample], data.dataset.legend) as prediction:
                for tile in tiles[sample]:
                    labels, mask = patches.read(tile).labels, prediction.read(tile.box)
                    if gaps := np.count_nonzero((mask >= classes) & (labels < classes)):
                        raise DataError(
                            f"{path} gives no class to {gaps:,} labelled pixels. Leaving them out "
                            "would flatter its score: give each a class, and check its nodata tag"
                        )
                    yield tile, labels, mask
        except UndeclaredValuesError as error:
            problems.append(f"{error.fact}. Save the mask with those values")
        except DataError as error:
            problems.append(str(error))
    if problems:
        raise DataError(bullets(f"the masks in {folder} cannot be scored", problems))


def _find_files(folder: Path, stems: list[str]) -> tuple[dict[str, Path], list[str]]:
    if not folder.is_dir():
        raise DataError(f"--predictions: {folder} is not a folder")
    found: dict[str, list[Path]] = {}
    for path in sorted(folder.rglob("*")):
        if path.suffix.lower() in SUFFIXES:
            found.setdefault(path.relative_to(folder).with_suffix("").as_posix(), []).append(path)
    problems = [
        f"{stem} has two masks, {' and '.join(path.name for path in found[stem])}; keep one"
        if stem in found
        else f"{stem}.png or {stem}.tif is absent. Every test image needs a mask"
        for stem in stems
        if len(found.get(stem, ())) != 1
    ]
    return {stem: found[stem][0] for stem in stems if stem in found}, problems
