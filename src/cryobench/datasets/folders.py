"""The user's own dataset: images and labels, paired by name."""

import posixpath
import re
from collections.abc import Iterator
from datetime import date
from functools import partial
from pathlib import Path
from typing import NamedTuple

from cryobench.config import FolderSettings
from cryobench.config.datasets import has_stem, mask_code
from cryobench.core.errors import DataError
from cryobench.core.labels import FrontClasses, Legend
from cryobench.core.text import count
from cryobench.datasets import patterns
from cryobench.datasets.declaration import Dataset, Listing, Sample, SceneFiles, Split, View
from cryobench.datasets.imagery import (
    ImageMatch,
    Origins,
    Partners,
    files_behind,
    find_images,
    meanings_at_a_glance,
    part_beside,
)
from cryobench.datasets.patterns import PLACEHOLDER
from cryobench.geo.assets import shown
from cryobench.geo.dates import overpass_dates, settled
from cryobench.geo.sensors import may_be_renumbered, product_part
from cryobench.geo.sensors.declaration import Product
from cryobench.geo.sources import PlainFile, SceneSource, UnopenedScene, Unreadable
from cryobench.geo.values import Request, ValueRules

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
FILL_ADVICE = "Set `nodata: {}`, or `nodata: []` if it is data"


def folder_dataset(name: str, settings: FolderSettings) -> Dataset:
    every_pattern = (*settings.image_patterns, *_label_patterns(settings))
    return Dataset(
        name=name,
        bands=settings.model_bands(),
        legend=_legend(settings),
        find=partial(_find, settings),
        folders=_folders(every_pattern),
        patterns=every_pattern,
        reading=settings.model_dump_json(
            exclude={"band_map", "wavelengths", "lakes", "front", "cite"}, exclude_defaults=True
        ),
        split=settings.split,
        ranges=settings.ranges,
        values=_values(settings),
        view=View(band_map=settings.band_map, wavelengths=settings.wavelengths),
        lakes=settings.lakes or _class_called(settings, "lakes?|ponds?"),
        front=_front(settings),
        cut_from_scenes=bool(settings.scene),
        glance=partial(meanings_at_a_glance, settings)
        if may_be_renumbered(settings.bands)
        else None,
        is_partly_labelled=bool(settings.labelled_pattern),
    )


def _label_patterns(settings: FolderSettings) -> list[str]:
    optional = filter(None, [settings.labelled_pattern, settings.cloud_masks])
    return [*settings.masks, *optional, *settings.layers.values()]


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


def _folders(all_patterns: tuple[str, ...]) -> tuple[str, ...]:
    """`data/<folder>` for a pattern under it, so that sidecar files are included."""
    folders = []
    for pattern in all_patterns:
        fixed = posixpath.normpath(posixpath.dirname(PLACEHOLDER.split(pattern)[0]))
        folders.append("/".join(fixed.split("/")[:2]) if fixed.startswith("data/") else fixed)
    return ("data",) if "data" in folders else tuple(dict.fromkeys(folders))


class _Files(NamedTuple):
    """Those of one scene."""

    images: list[Path]
    mask: Path
    cloud_mask: Path | None
    layers: dict[str, Path]
    later_masks: list[Path]
    labelled: Path | None


def _find(settings: FolderSettings, root: Path) -> Listing:
    first, *further = settings.image_patterns
    scenes = {pattern: find_images(pattern, root, settings.bands) for pattern in (first, *further)}
    labels = {pattern: patterns.find(pattern, root) for pattern in _label_patterns(settings)}
    keys = {settings.cloud_masks: "cloud_masks", settings.labelled_pattern: "labelled"}
    keys |= dict.fromkeys(settings.masks, "masks")
    keys |= {pattern: f"layers.{name}" for name, pattern in settings.layers.items()}
    listing = Listing(
        problems=[
            f"no file matches {keys.get(pattern, 'images')}: {pattern} "
            f"(relative paths start at {root})"
            for pattern, matches in (scenes | labels).items()
            if not matches
        ]
    )
    if listing.problems:
        return listing
    # Further files are further bands of each scene, and further products are further scenes.
    whole = [first, *(p for p in further if any(m.is_whole for m in scenes[p]))]
    bands = [Partners(p, scenes[p], "band file") for p in further if p not in whole]
    masks, *later = (Partners(p, labels[p], "mask") for p in settings.masks)
    regions = [Partners(p, labels[p], "area") for p in filter(None, [settings.labelled_pattern])]
    clouds = [Partners(p, labels[p], "cloud mask") for p in filter(None, [settings.cloud_masks])]

    layers = {n: Partners(p, labels[p], f"{n} layer") for n, p in settings.layers.items()}

    # Where they share a folder, `*.png` also matches the masks.
    found = [image for pattern in whole for image in scenes[pattern]]
    partners = [*bands, masks, *later, *regions, *clouds, *layers.values()]
    in_use = {p for m in found for x in partners for p in x.candidates(m) if p != m.path}
    images = [match for match in found if match.path not in in_use]
    users: dict[object, ImageMatch] = {}
    origins = Origins(settings)
    taken = settled([image.source.taken for image in images], [image.name for image in images])
    for image, day in zip(images, overpass_dates(taken), strict=True):
        try:
            if isinstance(image.source, Unreadable):
                raise DataError(image.source.problem)
            files = _Files(
                [image.path, *(partner.of(image) for partner in bands)],
                masks.of(image),
                next((partner.of(image) for partner in clouds), None),
                {name: partner.of(image) for name, partner in layers.items()},
                [partner.of(image) for partner in later if partner.candidates(image)],
                next((partner.of(image) for partner in regions if partner.candidates(image)), None),
            )
            split = _split_of(image)
            if (twin := users.setdefault((split, image.name), image)) is not image:
                raise DataError(f"{twin} and {image} have one name in {split}; keep one")
            for mask in (
                p for x in (masks, *later) if has_stem(x.pattern) for p in x.candidates(image)
            ):
                if (twin := users.setdefault(mask, image)).path != image.path:
                    raise DataError(
                        f"{twin} and {image} would share the mask {mask}. Add {{split}} to `masks`"
                    )
            listing.samples += _samples(settings, image, split, day, files, origins)
            listing.example = listing.example or _example(settings, root, image, files)
        except DataError as error:
            listing.problems.append(str(error))
    origins.report_to(listing)

    known = in_use | {match.path for match in images}
    if unused := [m.path for p in settings.masks for m in labels[p] if m.path not in known]:
        listing.warn(f"{count(len(unused), 'mask')} without an image, such as {unused[0]}")
    _look_for_skipped(first, root, images, known, listing)
    return listing


def _example(settings: FolderSettings, root: Path, image: ImageMatch, files: _Files) -> SceneFiles:
    def named(path: Path) -> str:
        # A URL may hold a token, and is given without it.
        if url := next((shown(p) for p in settings.images if Path(shown(p)) == path), None):
            return url
        return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()

    return SceneFiles(
        images=tuple(map(named, files.images)),
        cloud_mask=named(files.cloud_mask) if files.cloud_mask else None,
        is_product=isinstance(image.source, Product),
        layers={name: named(path) for name, path in files.layers.items()},
    )


def _look_for_skipped(
    pattern: str, root: Path, images: list[ImageMatch], known: set[Path], listing: Listing
) -> None:
    # Otherwise a test folder in another format would be replaced by a cut of train.
    filled = {image.split for image in images}
    listing.problems += [
        f"{folder.path} holds no file that matches {pattern}. "
        "Correct the pattern, or remove the folder"
        for folder in patterns.split_folders(pattern, root)
        if (folder.split or "").lower() in SPLIT_NAMES and folder.split not in filled
    ]
    names = {(image.split, name) for image in images for name in image.names}
    others = [
        match.path
        for suffix in (IMAGE_SUFFIXES if Path(pattern).suffix and has_stem(pattern) else ())
        if not patterns.is_same_format(suffix, Path(pattern).suffix)
        for match in patterns.find(str(Path(pattern).with_suffix(suffix)), root)
        if match.path not in known and (match.split, match.stem) not in names
        if not ((part := product_part(match.path.name)) and (match.split, part.product) in names)
    ]
    if others:
        listing.warn(
            f"left out {count(len(set(others)), 'image')} in another format, such as {others[0]}. "
            "A pattern that ends in * takes every format"
        )


def _samples(
    settings: FolderSettings,
    image: ImageMatch,
    split: Split,
    day: date | None,
    files: _Files,
    origins: Origins,
) -> Iterator[Sample]:
    from cryobench.datasets.pairs import Labels, open_pair
    from cryobench.geo.images import LabelRules

    parts = [image.source, *(part_beside(image, path) for path in files.images[1:])]
    if isinstance(parts[0], Product):
        parts[0] = parts[0].as_backscatter("power")
    meanings = origins.add(parts)
    request = Request(
        *(settings.bands, meanings, _values(settings), origins.flags, FILL_ADVICE),
        in_order=True,
        derivation=origins.derivation,
        pixel_size=settings.pixel_size,
    )
    rules = LabelRules(
        *(_legend(settings), settings.layer, settings.field, settings.outside, settings.where),
        role="first" if settings.masks[1:] else "only",
        is_complete=bool(settings.labelled),
    )
    regions = list(filter(None, [files.labelled])) if settings.labelled_pattern else None
    others = *files_behind(image), files.cloud_mask, *files.layers.values()
    others += (*files.later_masks, files.labelled)
    behind = [path for path in others if path and path not in files.images]
    for frame in _frames(image.path, files.mask):
        name = image.name if frame is None else f"{image.name}_{frame:04d}"
        scene = UnopenedScene(
            name,
            tuple(_at(frame, part) for part in parts),
            cloud_mask=PlainFile(files.cloud_mask, frame) if files.cloud_mask else None,
            layers=files.layers,
        )
        first, *later = (PlainFile(path, frame) for path in (files.mask, *files.later_masks))
        yield Sample(
            name,
            split,
            (*files.images, *behind, files.mask),
            partial(open_pair, scene, request, Labels(first, later, regions), rules),
            scene=_part_of(image.path, name, "scene", settings.scene) if settings.scene else "",
            group=_group_of(image.path, name, settings.group) if settings.group else "",
            tags={k: _part_of(image.path, name, f"tags.{k}", e) for k, e in settings.tags.items()},
            pixel_metres=settings.pixel_size,
            date=day,
        )


def _at(frame: int | None, part: SceneSource) -> SceneSource:
    return (
        PlainFile(part.path, frame) if frame is not None and isinstance(part, PlainFile) else part
    )


def _frames(image: Path, mask: Path) -> list[int | None]:
    """Two .npy files are stacks of scenes if the mask's is three-dimensional and not RGB."""
    from cryobench.geo.rasters import load_array

    if {image.suffix.lower(), mask.suffix.lower()} != {".npy"}:
        return [None]
    images, masks = load_array(image).shape, load_array(mask).shape
    is_stack = len(masks) == 3 and masks[0] == images[0] > 1 and masks[2] > 4
    return list(range(masks[0])) if is_stack else [None]


def _split_of(image: ImageMatch) -> Split:
    name = (image.split or "train").lower()
    if name not in SPLIT_NAMES:
        raise DataError(
            f"{image.path}: '{image.split}' is not a split. Rename it to train, val or test, "
            "or move it away"
        )
    return SPLIT_NAMES[name]


def _group_of(path: Path, name: str, given: str | dict[str, tuple[str, ...]]) -> str:
    if isinstance(given, str):
        return _part_of(path, name, "group", given)
    found = [group for group, own in given.items() if any(re.fullmatch(e, name) for e in own)]
    if len(found) != 1:
        under = " and ".join(found) or "no name"
        raise DataError(f"{path}: `group` lists '{name}' under {under}. List it under one")
    return found[0]


def _part_of(path: Path, name: str, key: str, expression: str) -> str:
    match = re.search(expression, name)
    part = "_".join(filter(None, match.groups() or [match.group()])) if match else ""
    if not part:
        raise DataError(
            f"{path}: the {key} expression '{expression}' finds nothing in '{name}'. "
            f"Rename the file or change `{key}`"
        )
    return part
