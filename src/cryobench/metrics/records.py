"""What is stored of the glaciological scores, and what they depend on."""

from typing import Literal

from cryobench.datasets.declaration import Dataset
from cryobench.datasets.manifest import Manifest
from cryobench.hashing import content_key
from cryobench.store import Record

# Raise by hand when a change to the code alters one of these scores.
MEASURING_METHOD = 1


class MeasuresRecord(Record):
    """Each list has an entry for each scene, whose numbers can be summed over scenes. One is
    None where it does not apply.

    `boundaries` and `lakes` are as their modules count them. `areas` are each class's labelled
    and predicted km2. `fronts` are summed metres, distances, labelled fronts and missed ones.
    """

    scenes: list[str]
    boundaries: list[list[list[int]]]
    areas: list[list[list[float]]] | None
    lakes: list[list[list[int]]] | None
    lake_unit: Literal["km2", "px"]
    fronts: list[list[float]] | None


def measures_key(dataset: Dataset, manifest: Manifest) -> str:
    """A corrected pixel size or front line is measured again from the stored masks."""
    places = [
        source.model_dump(mode="json", include={"name", "place", "pixel_metres", "front"})
        for source in manifest.sources_of("test").values()
    ]
    return content_key(MEASURING_METHOD, dataset.lakes, dataset.front, places)
