"""The user's own dataset: images and labels, paired by name."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from cryobench.config import FolderSettings
from cryobench.config.datasets import has_stem, mask_code
from cryobench.core.errors import DataError
from cryobench.core.labels import Legend
from cryobench.core.progress import count
from cryobench.datasets import patterns
from cryobench.datasets.declaration import Dataset, FrontClasses, Listing, Sample, Split, View
from cryobench.datasets.patterns import PLACEHOLDER, Match
from cryobench.geo.values import ValueRules

SPLIT_NAMES: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
IMAGE_SUFFIXES = (".tif", ".tiff", ".vrt", ".jp2", ".png", ".jpg", ".jpeg", ".npy")


def folder_dataset(name: str, settings: FolderSettings) -> Dataset:
    return Dataset(
        name=name,
        bands=settings.bands,
        legend=_legend(settings),
        find=partial(_find, settings),
        folders=_folders([*settings.image_patterns, settings.masks]),
        reading=settings.model_dump_json(
            exclude={"band_map", "wavelengths", "lakes", "front"}, exclude_defaults=True
        ),
        split=settings.split,
        ranges=settings.ranges,
        values=_values(settings),
        view=View(band_map=settings.band_map, wavelengths=settings.wavelengths),
        lakes=settings.lakes or _class_called(settings, "lakes?|ponds?"),
        front=_front(settings),
        cut_from_scenes=bool(settings.scene),
    )


def _values(settings: FolderSettings) -> ValueRules:
    return ValueRules(nodata=settings.nodata, scale=settings.scale, offset=settings.offset)


def _legend(settings: FolderSettings) -> Legend:
    values = [value for values in settings.classes.values() for value in values]
    in_colours = any(isinstance(value, str) for value in values)
    return Legend(
        {name: [mask_code(value) for value in values] for name, values in settings.classes.items()},
        [mask_code(value) for value in settings.ignore],
        settings.palette or ("colour" if in_colours else None),
    )


def _class_called(settings: FolderSettings, expression: str) -> str | None:
    return next((n for n in settings.classes if re.fullmatch(expression, n, re.IGNORECASE)), None)


def _front(settings: FolderSettings) -> FrontClasses | None:
    if settings.front:
        return FrontClasses(settings.front.ice, settings.front.water)
    ice, water = _class_called(settings, "glacier"), _class_called(settings, "ocean")
    return FrontClasses(ice, water) if ice and water else None


def _folders(all_patterns: list[str]) -> tuple[str, ...]:
    """`data/<folder>` for a pattern under it, so that sidecar files are included."""
    folders = []
    for pattern in all_patterns:
        fixed = posixpath.normpath(posixpath.dirname(PLACEHOLDER.split(pattern)[0]))
        folders.append("/".join(fixed.split("/")[:2]) if fixed.startswith("data/") else fixed)
    return ("data",) if "data" in folders else tuple(dict.fromkeys(folders))


class _Partners:
    """The files of one pattern, to be looked up for each image."""

    def __init__(self, pattern: str, found: list[Match], noun: str) -> None:
        self.pattern, self.noun = pattern, noun
        self._by_name: dict[tuple[str | None, str | None], list[Path]] = defaultdict(list)
        for match in found:
            self._by_name[match.split, match.stem].append(match.path)

    def candidates(self, image: Match) -> list[Path]:
        split = image.split if "{split}" in self.pattern else None
        return self._by_name.get((split, _name(image) if has_stem(self.pattern) else None), [])

    def of(self, image: Match) -> Path:
        found = self.candidates(image)
        if not found:
            expected = re.sub(r"\*|\{stem\}", lambda _: _name(image), self.pattern)
            expected = expected.replace("{split}", image.split or "")
            raise DataError(
                f"{image.path} has no {self.noun} at {expected}. Add it, or move the image away"
            )
        if len(found) > 1:
            raise DataError(
                f"{image.path} has two {self.noun}s, {found[0]} and {found[1]}; keep one"
            )
        if found[0] == image.path:
            raise DataError(f"{image.path} is its own {self.noun}: the patterns must differ")
        return found[0]


def _find(settings: FolderSettings, root: Path) -> Listing:
    first, *further = settings.image_patterns
    found = {pattern: patterns.find(pattern, root) for pattern in (first, *further, settings.masks)}
    listing = Listing(
        problems=[
            f"no file matches {'masks' if pattern == settings.masks else 'images'}: {pattern} "
            f"(relative paths start at {root})"
            for pattern, matches in found.items()
            if not matches
        ]
    )
    if listing.problems:
        return listing
    partners = [_Partners(pattern, found[pattern], "band file") for pattern in further]
    partners.append(_Partners(settings.masks, found[settings.masks], "mask"))

    # Where they share a folder, `*.png` also matches the masks.
    in_use = {p for m in found[first] for x in partners for p in x.candidates(m) if p != m.path}
    images = [match for match in found[first] if match.path not in in_use]
    users: dict[object, Path] = {}
    for image in images:
        try:
            *files, mask = image.path, *(partner.of(image) for partner in partners)
            split = _split_of(image)
            if (twin := users.setdefault((split, _name(image)), image.path)) != image.path:
                raise DataError(f"{twin} and {image.path} have one name in {split}; keep one")
            if (
                has_stem(settings.masks)
                and (twin := users.setdefault(mask, image.path)) != image.path
            ):
                raise DataError(
                    f"{twin} and {image.path} would share the mask {mask}. Add {{split}} to `masks`"
                )
            listing.samples += _samples(settings, image, split, files, mask)
        except DataError as error:
            listing.problems.append(str(error))

    known = in_use | {match.path for match in images}
    if unused := [match.path for match in found[settings.masks] if match.path not in known]:
        listing.warnings.append(
            f"{count(len(unused), 'mask')} without an image, such as {unused[0]}"
        )
    _look_for_skipped(first, root, images, known, listing)
    return listing


def _look_for_skipped(
    pattern: str, root: Path, images: list[Match], known: set[Path], listing: Listing
) -> None:
    # Otherwise a test folder in another format would be replaced by a cut of train.
    filled = {image.split for image in images}
    listing.problems += [
        f"{folder.path} holds no file that matches {pattern}. "
        "Correct the pattern, or remove the folder"
        for folder in patterns.split_folders(pattern, root)
        if (folder.split or "").lower() in SPLIT_NAMES and folder.split not in filled
    ]
    names = {(image.split, image.stem) for image in images}
    others = [
        match.path
        for suffix in (IMAGE_SUFFIXES if Path(pattern).suffix and has_stem(pattern) else ())
        for match in patterns.find(str(Path(pattern).with_suffix(suffix)), root)
        if match.path not in known and (match.split, match.stem) not in names
    ]
    if others:
        listing.warnings.append(
            f"left out {count(len(set(others)), 'image')} in another format, such as {others[0]}. "
            "A pattern that ends in * takes every format"
        )


def _samples(
    settings: FolderSettings, image: Match, split: Split, files: list[Path], mask: Path
) -> Iterator[Sample]:
    from cryobench.datasets.pairs import PairRules, open_pair
    from cryobench.geo.reading.masks import LabelRules

    rules = PairRules(
        settings.bands,
        _values(settings),
        LabelRules(
            _legend(settings), settings.layer, settings.field, settings.outside, settings.where
        ),
    )
    for frame in _frames(image.path, mask):
        name = _name(image) if frame is None else f"{_name(image)}_{frame:04d}"
        opener = partial(open_pair, files, mask, rules, frame)
        yield Sample(
            name,
            split,
            (*files, mask),
            opener,
            scene=_part_of(image.path, name, "scene", settings.scene) if settings.scene else "",
            group=_part_of(image.path, name, "group", settings.group) if settings.group else "",
            tags={k: _part_of(image.path, name, f"tags.{k}", e) for k, e in settings.tags.items()},
            pixel_metres=settings.pixel_size,
        )


def _frames(image: Path, mask: Path) -> list[int | None]:
    """Two .npy files are stacks of scenes if the mask's is three-dimensional and not RGB."""
    from cryobench.geo.reading.layers import load_array

    if {image.suffix.lower(), mask.suffix.lower()} != {".npy"}:
        return [None]
    images, masks = load_array(image).shape, load_array(mask).shape
    is_stack = len(masks) == 3 and masks[0] == images[0] > 1 and masks[2] > 4
    return list(range(masks[0])) if is_stack else [None]


def _name(image: Match) -> str:
    return image.stem or image.path.stem


def _split_of(image: Match) -> Split:
    name = (image.split or "train").lower()
    if name not in SPLIT_NAMES:
        raise DataError(
            f"{image.path}: '{image.split}' is not a split. Rename it to train, val or test, "
            "or move it away"
        )
    return SPLIT_NAMES[name]


def _part_of(path: Path, name: str, key: str, expression: str) -> str:
    match = re.search(expression, name)
    part = "_".join(filter(None, match.groups() or [match.group()])) if match else ""
    if not part:
        raise DataError(
            f"{path}: the {key} expression '{expression}' finds nothing in '{name}'. "
            f"Rename the file or change `{key}`"
        )
    return part
