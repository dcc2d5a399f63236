"""The user's own dataset: folders of images and masks, paired by name."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path

from cryobench.config import FolderSettings
from cryobench.datasets import patterns
from cryobench.datasets.declaration import Dataset, Listing, Sample, Split
from cryobench.datasets.labels import Legend
from cryobench.datasets.patterns import Match
from cryobench.errors import DataError
from cryobench.progress import count

SPLIT_NAMES: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


def folder_dataset(name: str, settings: FolderSettings) -> Dataset:
    return Dataset(
        name=name,
        bands=settings.bands,
        classes=tuple(settings.classes),
        find=partial(_find, settings),
        reading=settings.model_dump_json(
            exclude={"band_map", "wavelengths"}, exclude_defaults=True
        ),
        split=settings.split,
        band_map=settings.band_map,
        wavelengths=settings.wavelengths,
    )


def _find(settings: FolderSettings, root: Path) -> Listing:
    from cryobench.datasets.rasters import open_pair

    listing = Listing()
    legend = Legend(settings.classes, settings.ignore)
    seen: dict[tuple[Split, str], Path] = {}
    for image, masks in _pairs(settings, root, listing):
        try:
            split, mask = _split_of(image), _only_mask(image, masks, settings.masks)
            twin = seen.setdefault((split, image.stem), image.path)
            if twin != image.path:
                raise DataError(f"{twin} and {image.path} have one name in {split}; keep one")
            opener = partial(open_pair, image.path, mask, settings.bands, legend)
            group = _group_of(image, settings.group)
            listing.samples.append(Sample(image.stem, split, group, (image.path, mask), opener))
        except DataError as error:
            listing.problems.append(str(error))
    return listing


def _pairs(
    settings: FolderSettings, root: Path, listing: Listing
) -> list[tuple[Match, list[Path]]]:
    images = patterns.find(settings.images, root)
    masks = patterns.find(settings.masks, root)
    for key, found in (("images", images), ("masks", masks)):
        if not found:
            listing.problems.append(
                f"no file matches {key}: {getattr(settings, key)} (relative paths start at {root})"
            )
    if listing.problems:
        return []

    by_name = defaultdict(list)
    for mask in masks:
        by_name[mask.split, mask.stem].append(mask.path)
    masks_are_split = "{split}" in settings.masks
    pairs = [
        (image, by_name.get((image.split if masks_are_split else None, image.stem), []))
        for image in images
    ]
    # Where both share a folder, `*.png` also matches the masks.
    in_use = {path for image, paths in pairs for path in paths if path != image.path}
    pairs = [(image, paths) for image, paths in pairs if image.path not in in_use]
    in_use.update(image.path for image in images)
    if unused := [mask.path for mask in masks if mask.path not in in_use]:
        listing.warnings.append(f"{count(len(unused), 'mask')} without an image: {unused[0]}, ...")
    return pairs


def _only_mask(image: Match, masks: list[Path], pattern: str) -> Path:
    if not masks:
        expected = re.sub(r"\*|\{stem\}", lambda _: image.stem, pattern)
        expected = expected.replace("{split}", image.split or "")
        raise DataError(f"{image.path} has no mask at {expected}. Add it, or move the image away")
    if len(masks) > 1:
        raise DataError(f"{image.path} has two masks, {masks[0]} and {masks[1]}; keep one")
    if masks[0] == image.path:
        raise DataError(f"{image.path} is its own mask: `images` and `masks` must differ")
    return masks[0]


def _split_of(image: Match) -> Split:
    name = (image.split or "train").lower()
    if name not in SPLIT_NAMES:
        raise DataError(
            f"{image.path}: '{image.split}' is not a split. Rename it to train, val or test, "
            "or move it away"
        )
    return SPLIT_NAMES[name]


def _group_of(image: Match, expression: str | None) -> str:
    if expression is None:
        return image.stem
    match = re.search(expression, image.stem)
    group = "_".join(filter(None, match.groups() or [match.group()])) if match else ""
    if not group:
        raise DataError(
            f"{image.path}: the group expression '{expression}' finds nothing in '{image.stem}'. "
            "Rename the file or change `group`"
        )
    return group
