"""GLID: Himalayan glacial lakes in 18,367 RGB tiles of 512 px, from four sensors at 2 to 30 m.

The tiles come from 36 scenes, but their names are bare numbers. The publisher has no test split.
"""

from pathlib import Path

from cryobench.core.bands import RGB
from cryobench.core.labels import Legend
from cryobench.datasets.builtin import layouts
from cryobench.datasets.declaration import Card, Dataset, Listing, Split, View

AUTHORS = Legend({"background": [0], "lake": [1, 255]})
PUBLISHER = Legend({"background": [0], "lake": [255]})
SHA256 = "6854bb969e51109f469ca0e659de7efb0e4363a42f67d8f699f02a29383e92a4"


def _find(root: Path) -> Listing:
    if found := layouts.in_split_folders(root, "glid", layouts.FOLDERS, 3, AUTHORS):
        return found
    if not (base := layouts.locate(root, "glid", "GLID/labels")):
        raise layouts.not_found(
            root, "glid", "GLID/ and val/ with images and labels", layouts.CONVERTED
        )
    listing = Listing(
        not_comparable="the paper's split is not known: our test is the publisher's val, and our "
        "val is a seeded tenth of the rest"
    )
    folders: dict[str, Split] = {"GLID": "train", "val": "test"}
    for folder, split in folders.items():
        images, masks = base / folder / "images", base / folder / "labels"
        for name, image, mask in layouts.paired(images, masks, listing):
            listing.samples.append(layouts.sample(name, split, image, mask, 3, PUBLISHER))
    return listing


DATASET = Dataset(
    name="glid",
    bands=RGB,
    legend=AUTHORS,
    lakes="lake",
    find=_find,
    published_samples=18_367,
    folders=("data/glid",),
    ranges=dict.fromkeys(RGB, (0, 255)),
    scenes_known=False,
    recipes={
        "paper": View(
            mean=(120.085587, 124.719679, 123.13973), std=(74.646044, 74.350027, 76.547071)
        )
    },
    card=Card(
        summary="Himalayan glacial lakes in RGB",
        source="https://zenodo.org/records/14838695",
        licence="CC BY 4.0",
        credit="Labelled by the authors of Zenodo record 14838695",
        grouping="none: the tiles' scenes are not known",
        downloads=(layouts.authors_archive("GLID", SHA256),),
        gigabytes=8.3,
    ),
)
