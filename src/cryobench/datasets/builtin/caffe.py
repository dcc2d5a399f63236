"""CaFFe: glacier zones at calving fronts, in 681 radar scenes of seven glaciers at 6 to 20 m.

The images are 8-bit amplitude from seven sensors, with no georeferencing. As in the paper, the
class 'no information' is scored. The test split is two glaciers.
"""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from cryobench.core.bands import RGB
from cryobench.core.errors import DataError
from cryobench.core.labels import FrontClasses, Legend
from cryobench.core.tiling import Box
from cryobench.datasets.builtin import layouts
from cryobench.datasets.declaration import (
    Card,
    Dataset,
    Download,
    Front,
    Listing,
    Sample,
    Split,
    View,
)

CLASSES = ("no information", "rock", "glacier", "ocean and melange")
PUBLISHER = Legend({name: [grey] for name, grey in zip(CLASSES, (0, 64, 127, 254), strict=True)})
AUTHORS = Legend({name: [index] for index, name in enumerate(CLASSES)})
TILE = 1024
BAND_MAP = dict.fromkeys((*RGB, "VV"), "SAR")
ARCHIVE = "https://download.pangaea.de/dataset/940950/files/data_raw.zip"
NAME = re.compile(r"(?P<glacier>[^_]+)_\d{4}-\d\d-\d\d_(?P<sensor>[^_]+)_(?P<metres>\d+)_")


def _describe(scene: Sample) -> Sample:
    if found := NAME.match(scene.name):
        tags = {"glacier": found["glacier"], "sensor": found["sensor"]}
        scene = replace(scene, group=found["glacier"], tags=tags, pixel_metres=int(found["metres"]))
    return layouts.as_scene(scene, TILE)


def _front(front: Path, box: Path) -> Front:
    from cryobench.geo.images import open_layer

    with open_layer(front, None, [1]) as layer:
        rows, cols = np.nonzero(layer.read([0], Box(0, 0, *layer.shape))[0][0])
    try:
        corners = np.loadtxt(box, delimiter=",", skiprows=1).reshape(4, 2)
    except (OSError, ValueError) as error:
        raise DataError(f"{box} is not a header and four x,y corners. Get it again") from error
    (left, bottom), (_, top), (right, _), _ = corners.tolist()
    limits = front_box((left, top, right, bottom), *layer.shape)
    return Front(rows=rows.tolist(), cols=cols.tolist(), box=limits)


def front_box(edges: tuple[float, ...], height: int, width: int) -> Box:
    """CaFFe's own clamping, which loses the last row or column of a box that sticks out."""
    left, top, right, bottom = map(round, edges)
    bottom = bottom if bottom <= height else height - 1
    right = right if right <= width else width - 1
    top, left = max(top, 0), max(left, 0)
    return Box(top, left, bottom - top, right - left)


def _find(root: Path) -> Listing:
    converted = "images/{split}", "labels/{split}"
    if found := layouts.in_split_folders(root, "caffe", converted, 1, AUTHORS, _describe, "_zones"):
        return found
    if not (base := layouts.locate(root, "caffe", "sar_images/train")):
        published = "sar_images/<split> and zones/<split>"
        raise layouts.not_found(root, "caffe", published, "images/<split> and labels/<split>")
    listing = Listing(not_comparable="the paper's val split is not known: ours is CaFFe's own")
    folders: tuple[Split, ...] = ("train", "test")
    for folder in folders:
        images, masks = base / "sar_images" / folder, base / "zones" / folder
        pairs = list(layouts.paired(images, masks, listing, "_zones"))
        held_out = layouts.tenth_for_validation([image.name for _, image, _ in pairs], seed=1)
        for name, image, zones in pairs:
            split: Split = "val" if folder == "train" and image.name in held_out else folder
            scene = layouts.sample(name, split, image, zones, 1, PUBLISHER)
            front = base / "fronts" / folder / f"{name}_front.png"
            box = base / "bounding_boxes" / f"{name}_front_extent_coord.txt"
            if front.exists() and box.exists():
                files = image, zones, front, box
                scene = replace(scene, files=files, front=partial(_front, front, box))
            listing.samples.append(_describe(scene))
    if lacking := [s.name for s in listing.samples if s.split == "test" and s.front is None]:
        listing.warn(f"{len(lacking)} test scenes lack a front or its box, such as {lacking[0]}")
    return listing


DATASET = Dataset(
    name="caffe",
    bands=("SAR",),
    legend=Legend({n: [*PUBLISHER.classes[n], *AUTHORS.classes[n]] for n in CLASSES}),
    front=FrontClasses(ice="glacier", water="ocean and melange"),
    find=_find,
    published_samples=681,
    folders=("data/caffe",),
    tile_side=TILE,
    view=View(band_map=BAND_MAP, variants=layouts.RADAR_VARIANTS),
    recipes={
        "paper": View(
            band_map=BAND_MAP,
            own_bands={"": RGB, "dofa": ("VV",)},
            variants=layouts.RADAR_VARIANTS,
            mean=(73.7227,),
            std=(80.7074,),
        )
    },
    card=Card(
        summary="Calving-front zones in radar",
        source="https://doi.pangaea.de/10.1594/PANGAEA.940950",
        licence="CC BY 4.0",
        credit="Labelled by Gourmelon, Seehaus, Braun, Maier and Christlein (2022), ESSD 14, 4287",
        grouping="a file is a scene, and a glacier is a group",
        downloads=(Download("data_raw.zip", ARCHIVE),),
        gigabytes=2.9,
    ),
)
