"""Melt ponds, sea ice and open water in helicopter-borne thermal infrared.

21 images of 480 x 480 px, labelled by the repository's authors and split by them into 11 for
training and 10 for test. Validation is our cut of the 11. There is no georeferencing.
"""

from pathlib import Path

from cryobench.core.bands import RGB
from cryobench.core.labels import Legend
from cryobench.datasets.builtin import layouts
from cryobench.datasets.declaration import Card, Dataset, Download, Listing, Split, View

REPOSITORY = "marlens123/tir_melt_pond_segmentation"
COMMIT = "a7c3725915201d7e87550da84b9a80bd051ae8af"
SHA256 = {
    "train_images.npy": "17a89f068402343094cf188b84b3e930747a7c599a280677bd6352ec98c47c8e",
    "train_masks.npy": "027601696f922fd33995d96a4d0f03a12544cf0c7e14f5340ecb209b2f3a4c98",
    "test_images.npy": "7bfb36c11adeed58d1d2f99fb1c4ce941b5827bd12dd352371c8881c0d0a973b",
    "test_masks.npy": "bfe4a5db794f02ec2ce8d033b54bfcb116c97172e19f7fb213d4de5e5f964b61",
}
LEGEND = Legend({"melt pond": [0], "sea ice": [1], "open water": [2]})


def _find(root: Path) -> Listing:
    from cryobench.geo.rasters import load_array

    folder = root / "data" / "melt_ponds"
    if not all((folder / file).exists() for file in SHA256):
        raise layouts.not_found(root, "melt_ponds", ", ".join(SHA256))
    listing = Listing()
    splits: tuple[Split, ...] = ("train", "test")
    for split in splits:
        images, masks = folder / f"{split}_images.npy", folder / f"{split}_masks.npy"
        # The first axis is the sample, not the band.
        for frame in range(len(load_array(images))):
            listing.samples.append(
                layouts.sample(f"{split}_{frame:02d}", split, images, masks, 1, LEGEND, frame)
            )
    return listing


DATASET = Dataset(
    name="melt_ponds",
    bands=("TIR",),
    legend=LEGEND,
    lakes="melt pond",
    find=_find,
    folders=("data/melt_ponds",),
    # Optical encoders get the one band as red, green and blue, as the paper does for CaFFe.
    view=View(band_map=dict.fromkeys(RGB, "TIR")),
    card=Card(
        summary="Melt ponds on sea ice in airborne thermal infrared",
        source=f"https://github.com/{REPOSITORY}/tree/{COMMIT}",
        licence="Apache-2.0 (the repository); imagery: doi:10.1594/PANGAEA.971908",
        credit=(
            "Labelled by the authors of 'Deep Learning for the Detection of Melt Ponds on Sea Ice "
            "from Airborne Infrared Images'"
        ),
        grouping="each image is a scene",
        gigabytes=0.01,
        downloads=tuple(
            Download(
                file,
                f"https://raw.githubusercontent.com/{REPOSITORY}/{COMMIT}/data/training/{file}",
                f"sha256:{sha256}",
            )
            for file, sha256 in SHA256.items()
        ),
    ),
)
