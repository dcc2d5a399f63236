"""Melt ponds, sea ice and open water in helicopter-borne thermal infrared.

21 images of 480 x 480 px, labelled by the repository's authors and split by them into 11 for
training and 10 for test. Validation is our cut of the 11. There is no georeferencing.
"""

from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np

from cryobench.bands import RGB
from cryobench.datasets.declaration import (
    Box,
    Card,
    Dataset,
    Download,
    Listing,
    Pixels,
    Sample,
    Split,
)
from cryobench.datasets.labels import Legend
from cryobench.errors import DataError

REPOSITORY = "marlens123/tir_melt_pond_segmentation"
COMMIT = "a7c3725915201d7e87550da84b9a80bd051ae8af"
SHA256 = {
    "train_images.npy": "17a89f068402343094cf188b84b3e930747a7c599a280677bd6352ec98c47c8e",
    "train_masks.npy": "027601696f922fd33995d96a4d0f03a12544cf0c7e14f5340ecb209b2f3a4c98",
    "test_images.npy": "7bfb36c11adeed58d1d2f99fb1c4ce941b5827bd12dd352371c8881c0d0a973b",
    "test_masks.npy": "bfe4a5db794f02ec2ce8d033b54bfcb116c97172e19f7fb213d4de5e5f964b61",
}
LEGEND = Legend({"melt pond": [0], "sea ice": [1], "open water": [2]})


class _Frame:
    """One entry of the stacks, whose first axis is the sample."""

    def __init__(self, images: Path, masks: Path, index: int) -> None:
        self.files = [images, masks]
        self.image, self.mask = _stack(images)[index], _stack(masks)[index]
        self.shape: tuple[int, int] = self.image.shape

    def read(self, box: Box) -> Pixels:
        mask = self.mask[box.slices]
        labels = LEGEND.decode(mask, np.zeros(mask.shape, bool), self.files[1])
        return Pixels(np.array(self.image[box.slices])[None], labels)


def _open(images: Path, masks: Path, index: int) -> nullcontext[_Frame]:
    return nullcontext(_Frame(images, masks, index))


def _stack(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise DataError(
            f"{path} is absent or damaged. Get it with `cryobench data add melt_ponds`"
        ) from error


def _find(root: Path) -> Listing:
    listing = Listing()
    splits: tuple[Split, ...] = ("train", "test")
    for split in splits:
        images, masks = (root / f"data/melt_ponds/{split}_{k}.npy" for k in ("images", "masks"))
        shape = _stack(images).shape
        if len(shape) != 3 or _stack(masks).shape != shape:
            raise DataError(
                f"{images} and {masks} are not two stacks of one shape. "
                "Get them again with `cryobench data add melt_ponds`"
            )
        for index in range(shape[0]):
            name = f"{split}_{index:02d}"
            opener = partial(_open, images, masks, index)
            listing.samples.append(Sample(name, split, name, (images, masks), opener))
    return listing


MELT_PONDS = Dataset(
    name="melt_ponds",
    bands=("TIR",),
    classes=tuple(LEGEND.classes),
    find=_find,
    # Optical encoders get the one band as red, green and blue, as the paper does for CaFFe.
    band_map=dict.fromkeys(RGB, "TIR"),
    card=Card(
        summary="Melt ponds on sea ice in airborne thermal infrared; 21 images, 10 MB",
        source=f"https://github.com/{REPOSITORY}/tree/{COMMIT}",
        licence="Apache-2.0 (the repository); imagery: doi:10.1594/PANGAEA.971908",
        credit=(
            "Labelled by the authors of 'Deep Learning for the Detection of Melt Ponds on Sea Ice "
            "from Airborne Infrared Images'"
        ),
        downloads=tuple(
            Download(
                file,
                f"https://raw.githubusercontent.com/{REPOSITORY}/{COMMIT}/data/training/{file}",
                sha256,
            )
            for file, sha256 in SHA256.items()
        ),
    ),
)
