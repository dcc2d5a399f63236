"""What is stored of the glaciological scores, and what they depend on."""

import math
from typing import Literal

from pydantic import BaseModel, Field

from cryobench.core.hashing import content_key
from cryobench.datasets.declaration import Dataset, Split
from cryobench.datasets.manifest import Manifest
from cryobench.storage import Record

# Raise by hand when a change to the code alters one of these scores.
MEASURING_METHOD = 1


class MeasuresByScene(BaseModel):
    """What each scene adds to the totals, as one flat row. Intervals are made from these."""

    names: list[str]
    boundaries: list[list[int]]
    lakes: list[list[int]] | None = None


class MeasuresRecord(Record):
    """Totals over a split, and None for what does not apply.

    `boundaries` and `lakes` are as their modules count them. `areas` are each class's labelled
    and predicted km2. `fronts` has each scene's summed metres, distances, labelled fronts and
    missed ones. `scenes` is None in a record of the first release. `class_areas` is kept for
    validation, which stores no counts by scene: it has the classes of interest, as area bias counts
    them.
    """

    boundaries: list[list[int]]
    areas: list[list[float]] | None = None
    lakes: list[list[int]] | None = None
    lake_unit: Literal["km2", "px"]
    fronts: dict[str, tuple[float, float, float, float]]
    scenes: MeasuresByScene | None = None
    class_areas: dict[str, tuple[float, float]] = Field(default_factory=dict)

    def contradiction(self) -> str:
        totals = [sum(column) for column in zip(*(self.areas or [[0, 0]]), strict=True)]
        return "" if math.isclose(*totals) else "its predicted and labelled areas differ in all"


def measures_key(dataset: Dataset, manifest: Manifest, split: Split = "test") -> str:
    """A corrected pixel size or front line is measured again from the stored masks."""
    places = [
        source.model_dump(mode="json", include={"name", "place", "pixel_metres", "front"})
        for source in manifest.sources_of(split).values()
    ]
    return content_key(MEASURING_METHOD, dataset.lakes, dataset.front, places)
