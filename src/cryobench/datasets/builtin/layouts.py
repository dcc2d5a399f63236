"""What the built-in datasets share: finding a layout, and pairing its files."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cryobench.core import tiling
from cryobench.core.errors import DataError
from cryobench.core.labels import Legend
from cryobench.datasets import patterns
from cryobench.datasets.declaration import SPLITS, Download, Listing, Sample, Split

# An archive may or may not wrap its content in folders of its own.
DEEPEST_WRAPPING = 3
# As the benchmark's authors converted most of the datasets, and that in an error's words.
FOLDERS = "{split}/images", "{split}/masks"
CONVERTED = "<split>/images and <split>/masks"
RADAR_VARIANTS = dict.fromkeys(("croma", "terramind", "s12_mae"), "sar")


def authors_archive(name: str, sha256: str, revision: str = "main") -> Download:
    url = f"https://huggingface.co/datasets/Sk-21/Cryo-Bench/resolve/{revision}/data/{name}.tar.gz"
    return Download(f"{name}.tar.gz", url, f"sha256:{sha256}")


def locate(root: Path, name: str, marker: str) -> Path | None:
    """The folder at or below data/<name> that holds the folder `marker`."""
    level = [root / "data" / name]
    for _ in range(DEEPEST_WRAPPING + 1):
        found = [folder for folder in level if (folder / marker).is_dir()]
        if len(found) > 1:
            raise DataError(f"both {found[0]} and {found[1]} hold {name}; keep one")
        if found:
            return found[0]
        level = [x for folder in level for x in sorted(folder.glob("[!._]*")) if x.is_dir()]
    return None


def not_found(root: Path, name: str, *layouts: str) -> DataError:
    if not (root / "data" / name).exists():
        return DataError(
            f"{root / 'data' / name} is absent. Get it with `cryobench data add {name}`"
        )
    return DataError(f"these files are not {name}, whose layout is {' or '.join(layouts)}")


def paired(
    images: Path,
    masks: Path,
    listing: Listing,
    mask_ending: str = "",
    skip_unlabelled: bool = False,
) -> Iterator[tuple[str, Path, Path]]:
    """By name; or, as the authors do, by sorted position if the names have nothing in common.

    `skip_unlabelled` is for a dataset that is published with images that have no mask.
    """
    pictures = {match.path.stem: match.path for match in patterns.find("*", images)}
    labels = {m.path.stem.removesuffix(mask_ending): m.path for m in patterns.find("*", masks)}
    if not pictures:
        listing.problems.append(f"{images} holds no image. Get the dataset again")
    if len(pictures) == len(labels) and not pictures.keys() & labels.keys():
        numbers = [[re.findall(r"\d+", name) for name in names] for names in (pictures, labels)]
        if numbers[0] != numbers[1]:
            listing.warn(f"{images} and {masks} are paired by position, not by name")
        labels = dict(zip(pictures, labels.values(), strict=True))
    if orphans := sorted(labels.keys() - pictures.keys()):
        listing.warn(f"{len(orphans):,} masks have no image, such as {labels[orphans[0]]}")
    for name, image in pictures.items():
        if name in labels:
            yield name, image, labels[name]
        elif skip_unlabelled and labels:
            listing.warn(f"{image} has no mask, and is left out as its makers do")
        else:
            listing.problems.append(f"{image} has no mask in {masks}. Get the dataset again")


def sample(
    name: str,
    split: Split,
    image: Path,
    mask: Path,
    bands: int,
    legend: Legend,
    frame: int | None = None,
) -> Sample:
    return Sample(name, split, (image, mask), partial(_open, image, mask, bands, legend, frame))


def _open(*arguments: Any) -> Any:
    # Imported late, so that listing datasets loads no GDAL.
    from cryobench.datasets.pairs import open_published

    return open_published(*arguments)


def in_split_folders(
    root: Path,
    name: str,
    folders: tuple[str, str],
    bands: int,
    legend: Legend,
    describe: Callable[[Sample], Sample] = lambda plain: plain,
    mask_ending: str = "",
) -> Listing | None:
    """`folders` are the images' and the masks', with `{split}` in them. None if they are absent."""
    if not (base := locate(root, name, folders[0].format(split="train"))):
        return None
    listing = Listing()
    for split in SPLITS:
        images, masks = (base / folder.format(split=split) for folder in folders)
        for stem, image, mask in paired(images, masks, listing, mask_ending):
            listing.samples.append(describe(sample(stem, split, image, mask, bands, legend)))
    return listing


def as_scene(whole: Sample, side: int) -> Sample:
    """Trained on whole, and scored on the paper's grid of tiles."""
    grid = tiling.whole if whole.split == "train" else partial(tiling.flush_grid, side=side)
    return replace(whole, tiling=grid)


def tenth_for_validation(names: Sequence[str], seed: int) -> set[str]:
    """What scikit-learn's `train_test_split` holds out of the sorted names."""
    order = np.random.RandomState(seed).permutation(len(names))
    ranked = sorted(names)
    return {ranked[index] for index in order[: math.ceil(len(names) / 10)]}
