"""Shelf-Bench: Antarctic ice against ocean in 161 radar scenes, 1992 to 2021.

ERS and Envisat are VV at 30 m, and Sentinel-1 is HH at 40 m. The benchmark uses the makers' 256 px
patches, which we cut from whole scenes as they describe. Masks call no data ocean.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from cryobench.core.bands import RGB
from cryobench.core.labels import IGNORED, Decoded, FrontClasses, Legend
from cryobench.core.tiling import Box, abutting
from cryobench.datasets.builtin import layouts
from cryobench.datasets.declaration import Card, Dataset, Listing, Reader, Sample, Split, View

LEGEND = Legend({"ocean": [0], "ice": range(1, 256)})
PATCH = 256
MOST_EMPTY_SHARE = 0.8
TEST_FOLDERS = {"Sentinel-1": "test_s1", "ERS": "test_ERS", "Envisat": "test_envisat"}
SENSORS = {"S1A": "Sentinel-1", "S1B": "Sentinel-1", "ERS": "ERS", "ENV": "Envisat"}
METRES = {"Sentinel-1": 40, "ERS": 30, "Envisat": 30}


def stretch(power: np.ndarray) -> np.ndarray:
    """One patch in dB, from its 2nd to its 98th percentile as 0 to 255. No data stays 0."""
    grey, valid = np.zeros(power.shape, np.uint8), power > 0
    if valid.any():
        decibels = 10 * np.log10(power[valid].astype(np.float64))
        low, high = np.percentile(decibels, [2, 98])
        grey[valid] = (np.clip(decibels, low, high) - low) / ((high - low) or 1) * 255
    return grey


class _Patched:
    """A scene, padded right and bottom to whole patches."""

    def __init__(self, scene: Reader) -> None:
        self._scene, self.files, self.place = scene, scene.files, scene.place
        height, width = (PATCH * math.ceil(length / PATCH) for length in scene.shape)
        self.shape = height, width

    def read(self, box: Box) -> Decoded:
        height, width = np.minimum(np.subtract(self._scene.shape, box[:2]), PATCH).tolist()
        found = self._scene.read(Box(box.row, box.col, height, width))
        padding = (0, PATCH - height), (0, PATCH - width)
        grey, labels = stretch(np.pad(found.image[0], padding)), np.pad(found.labels, padding)
        if np.mean(grey == 0) > MOST_EMPTY_SHARE:
            labels[:] = IGNORED
        return Decoded(grey[None], labels, np.zeros(labels.shape, bool))


@contextmanager
def _patched(scene: Sample) -> Iterator[_Patched]:
    with scene.open() as reader:
        yield _Patched(reader)


def _in_patches(scene: Sample, sensor: str) -> Sample:
    cut = replace(scene, open=partial(_patched, scene), tiling=partial(abutting, side=PATCH))
    return replace(cut, tags={"sensor": sensor}, pixel_metres=METRES[sensor])


def _describe_patch(patch: Sample) -> Sample:
    """A name is <scene>__<padding and position>, and a scene's starts with its sensor."""
    scene, sensor = patch.name.partition("__")[0], SENSORS.get(patch.name[:3])
    tags = {"sensor": sensor} if sensor else {}
    return replace(patch, scene=scene, tags=tags, pixel_metres=METRES.get(sensor or ""))


def _find(root: Path) -> Listing:
    if found := layouts.in_split_folders(
        root, "shelf_bench", layouts.FOLDERS, 1, LEGEND, _describe_patch
    ):
        found.not_comparable = (
            "the makers' script draws its val scenes from an unsorted listing, so these need not "
            "be the paper's"
        )
        return found
    bases = {
        sensor: layouts.locate(root, "shelf_bench", f"{sensor}/scenes") for sensor in TEST_FOLDERS
    }
    if not any(bases.values()):
        published = "<sensor>/scenes and <sensor>/masks"
        raise layouts.not_found(root, "shelf_bench", published, layouts.CONVERTED)
    listing = Listing(
        not_comparable="the patches and the val scenes are our reading of the makers' description"
    )
    for sensor, base in bases.items():
        if base is None:
            listing.warn(f"it has no {sensor} scenes")
            continue
        scenes = base / sensor
        folders: dict[Split, Path] = {"train": scenes, "test": scenes / TEST_FOLDERS[sensor]}
        for part, folder in folders.items():
            pairs = list(
                layouts.paired(folder / "scenes", folder / "masks", listing, skip_unlabelled=True)
            )
            held_out = layouts.tenth_for_validation([name for name, _, _ in pairs], seed=42)
            for name, image, mask in pairs:
                split: Split = "val" if part == "train" and name in held_out else part
                listing.samples.append(
                    _in_patches(layouts.sample(name, split, image, mask, 1, LEGEND), sensor)
                )
    return listing


DATASET = Dataset(
    name="shelf_bench",
    bands=("SAR",),
    legend=LEGEND,
    # CaFFe's rule of one sea and one land mass does not hold in a patch, and no data is ocean.
    front=FrontClasses(ice="ice", water="ocean", scored=False),
    cut_from_scenes=True,
    find=_find,
    folders=("data/shelf_bench",),
    view=View(band_map=dict.fromkeys((*RGB, "VV"), "SAR"), variants=layouts.RADAR_VARIANTS),
    recipes={
        # The paper offers the image as blue alone, and as radar, with placeholder statistics.
        "paper": View(
            band_map={"B2": "SAR", "B3": None, "B4": None, "VV": "SAR"},
            own_bands={"": ("B2", "VV")},
            variants=layouts.RADAR_VARIANTS,
            mean=(127.5,),
            std=(127.5,),
        )
    },
    card=Card(
        summary="Antarctic ice shelves against ocean in radar",
        source="https://zenodo.org/records/20430768",
        licence="not known; see the source",
        credit="Labelled by the authors of doi:10.5194/essd-2025-758",
        grouping="a patch's scene is its name before '__'",
    ),
)
