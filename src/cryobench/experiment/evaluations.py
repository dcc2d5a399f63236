"""What is stored of a test: its masks, each scene's counts, and the glaciological measures."""

import io
import sys
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Annotated, Any, Literal, Self

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngImageFile
from pydantic import BaseModel, Field, PlainSerializer, PlainValidator

from cryobench.core.errors import DamagedError
from cryobench.core.hashing import content_key
from cryobench.core.labels import NO_DATA, NOT_PREDICTED
from cryobench.datasets.declaration import Dataset, Split
from cryobench.datasets.manifest import Manifest, Tile
from cryobench.inference.records import Machine
from cryobench.metrics.confusion import confusion
from cryobench.storage import Record
from cryobench.storage.store import Store

# Raise by hand when a change to the code alters what an evaluation gives, or what a tally counts.
EVALUATION_METHOD = 1
MEASURING_METHOD = 1
# Which of these a damaged archive raises depends on the header that the damage is in.
ZIP_ERRORS = zipfile.BadZipFile, KeyError, ValueError, RuntimeError, EOFError, OSError, zlib.error

# A tile with its labels and its mask.
TestedTile = tuple[Tile, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class SceneCounts:
    """The confusion matrix of each test scene.

    Stored as a list of scenes, but held as one array: a grid has millions of them.
    """

    names: tuple[str, ...]
    counts: np.ndarray

    def __len__(self) -> int:
        return len(self.names)

    def in_order(self, names: Sequence[str]) -> np.ndarray:
        """The counts of these scenes. Folds test them in another order than the manifest's."""
        if names == self.names:
            return self.counts
        places = {name: place for place, name in enumerate(self.names)}
        return self.counts[[places[name] for name in names]]

    @classmethod
    def of(cls, predictions: Iterable[TestedTile], classes: int) -> Self:
        counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((classes, classes), np.int64))
        for tile, labels, mask in predictions:
            counts[tile.scene] += confusion(labels, mask, classes)
        return cls(tuple(counts), np.stack(list(counts.values())))


def _from_list(scenes: Any) -> SceneCounts:
    if isinstance(scenes, SceneCounts):
        return scenes
    names = tuple(sys.intern(scene["scene"]) for scene in scenes)
    rows = chain.from_iterable(scene["counts"] for scene in scenes)
    counts, classes = np.fromiter(chain.from_iterable(rows), np.int64), len(scenes[0]["counts"])
    return SceneCounts(names, counts.reshape(len(names), classes, classes))


def _to_list(scenes: SceneCounts) -> list[dict[str, Any]]:
    pairs = zip(scenes.names, scenes.counts.tolist(), strict=True)
    return [{"scene": name, "counts": counts} for name, counts in pairs]


class EvaluationRecord(Record):
    """One model's counts on a test split, and where its masks are.

    `training` is its key, or those of its folds' models. It is empty for another tool's masks.
    """

    training: str
    data_version: str
    data_pin: str | None
    scenes: Annotated[SceneCounts, PlainValidator(_from_list), PlainSerializer(_to_list)]
    masks_file: str
    machine: Machine

    @cached_property
    def counts(self) -> np.ndarray:
        return self.scenes.counts.sum(axis=0)


def write_predictions(
    store: Store, name: str, predictions: Iterable[TestedTile], classes: int
) -> SceneCounts:
    """Store the masks in one archive, and return their counts."""

    def written(archive: zipfile.ZipFile) -> Iterator[TestedTile]:
        for tile, labels, mask in predictions:
            marked = np.where(labels == NO_DATA, np.uint8(NOT_PREDICTED), mask)
            # A bare ZipInfo has a fixed date, so that equal masks give equal bytes.
            archive.writestr(zipfile.ZipInfo(f"{tile.name}.png"), png(marked))
            yield tile, labels, mask

    with store.writing(name) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        return SceneCounts.of(written(archive), classes)


def png(values: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(values).save(buffer, "PNG")
    return buffer.getvalue()


@contextmanager
def reading_masks(store: Store, name: str) -> Iterator[Callable[[str], np.ndarray]]:
    """Yields a function of a tile's name."""

    @contextmanager
    def explained() -> Iterator[None]:
        try:
            yield
        except ZIP_ERRORS as error:
            raise DamagedError(
                f"{store.address(name)} is damaged. Delete it, and the next run makes it anew"
            ) from error

    def read(tile: str) -> np.ndarray:
        with explained():
            content = archive.read(f"{tile}.png")
        # Not Image.open, which takes a whole scene for a decompression bomb.
        return np.asarray(PngImageFile(io.BytesIO(content)))

    with store.reading(name) as path:
        with explained():
            archive = zipfile.ZipFile(path)
        with archive:
            yield read


class MeasuresByScene(BaseModel, extra="allow"):
    """What each scene adds to the totals, as one flat row. Intervals are made from these."""

    names: list[str]
    boundaries: list[list[int]]
    lakes: list[list[int]] | None = None

    @property
    def further(self) -> dict[str, Any]:
        """The rows of any other tally, by its name. None where it did not apply."""
        return self.model_extra or {}


class MeasuresRecord(Record):
    """The tallies of evaluation/metrics.py over a split, and None for what does not apply.

    `class_areas` is kept for validation, which stores no counts by scene.
    """

    boundaries: list[list[int]]
    areas: list[list[float]] | None = None
    lakes: list[list[int]] | None = None
    lake_unit: Literal["km2", "px"]
    fronts: dict[str, tuple[float, float, float, float]]
    scenes: MeasuresByScene
    class_areas: dict[str, tuple[float, float]] = Field(default_factory=dict)


def measures_key(dataset: Dataset, manifest: Manifest, split: Split = "test") -> str:
    """A corrected pixel size or front line is measured again from the stored masks."""
    places = [
        source.model_dump(mode="json", include={"name", "place", "pixel_metres", "front"})
        for source in manifest.sources_of(split).values()
    ]
    return content_key(MEASURING_METHOD, dataset.lakes, dataset.front, places)
