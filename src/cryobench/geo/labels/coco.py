"""Labels from a COCO file: polygons and run lengths for many images, matched by file name."""

import unicodedata
from collections import defaultdict
from itertools import takewhile
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any

import numpy as np
import shapely

from cryobench.core.errors import DataError
from cryobench.geo.labels import drawn
from cryobench.geo.labels.classes import ShapeMask
from cryobench.geo.notes import UNREADABLE, noted
from cryobench.geo.reading.layers import Layer
from cryobench.geo.reading.masks import LabelRules
from cryobench.geo.vectors.validation import refuse_broken


class Coco:
    """COCO gives its annotations no order, so a later class wins an overlap."""

    def __init__(self, path: Path, document: dict[str, Any], rules: LabelRules) -> None:
        self._path, self._rules = path, rules
        images, annotations = document["images"], document["annotations"]
        ids = {str(image["id"]) for image in images}
        if len(ids) < len(images):
            raise DataError(f"{path} gives two images the same id. Export it again")
        if annotations and not any(found.get("segmentation") for found in annotations):
            raise DataError(f"{path} has boxes but no `segmentation`. Export it with the outlines")
        self._by_stem = defaultdict(list)
        for image in images:
            # Roboflow renames the images, and keeps their own names here.
            name = (image.get("extra") or {}).get("name") or image["file_name"]
            self._by_stem[_plain(name).stem].append((_plain(name), image))

        categories = {str(found["id"]): found["name"] for found in document["categories"]}
        kinds = [str(annotation["category_id"]) for annotation in annotations]
        names = [categories.get(kind, f"unlisted category {kind}") for kind in kinds]
        labels = drawn.labels_by_name(path, "annotations have categories", names, rules.legend)
        self._has_first_class = 0 in labels
        self._of_image = defaultdict(list)
        for index in np.argsort(labels, kind="stable"):
            annotation = annotations[index]
            self._of_image[str(annotation["image_id"])].append((labels[index], annotation))
        lost = [f"annotation {x.get('id')}" for x in annotations if str(x["image_id"]) not in ids]
        fact = "left out, with an `image_id` that the file does not list"
        self._notes = noted(path, "unreadable labels", "annotation", fact, lost)

    def on(self, image: Layer) -> ShapeMask:
        entry = self._entry(image.path)
        drawn.refuse_another_size(self._path, entry.get("height"), entry.get("width"), image)
        shapes, labels, empty, broken = [], [], [], []
        for label, annotation in self._of_image.get(str(entry["id"]), ()):
            case = f"annotation {annotation.get('id')} of {entry['file_name']}"
            try:
                parts = self._parts(annotation.get("segmentation") or [], image)
            except drawn.MALFORMED as error:
                broken.append(drawn.fault_in(case, error))
                continue
            lost = [f"part {n} of {case}" for n, part in enumerate(parts, 1) if part.is_empty]
            empty += [case] if len(lost) == len(parts) else lost
            shapes += parts
            labels += [label] * len(parts)
        refuse_broken(self._path, broken, "shape")
        return ShapeMask(
            [self._path],
            drawn.in_pixels(shapes),
            np.array(labels, np.uint8),
            self._rules,
            self._has_first_class,
            self._notes + noted(self._path, "unreadable labels", "shape", UNREADABLE, empty),
            entry=f"'{entry['file_name']}' in {self._path}",
        )

    def _entry(self, image: Path) -> dict[str, Any]:
        """Labels are often drawn on a PNG of the image, so the extension only breaks ties."""
        own = _plain(str(image.absolute()))

        def likeness(name: PurePath) -> tuple[int, bool]:
            folders = zip(name.parent.parts[::-1], own.parent.parts[::-1], strict=False)
            return len(list(takewhile(lambda x: x[0] == x[1], folders))), name.name == own.name

        listed = self._by_stem.get(own.stem)
        if not listed:
            example = next((f", such as {x[0][0]}" for x in self._by_stem.values()), "")
            raise DataError(
                f"{image} is not among the images of {self._path}{example}. List it there, with no "
                "annotations if it is all background, or move the image away"
            )
        best = max(likeness(name) for name, _ in listed)
        found = [entry for name, entry in listed if likeness(name) == best]
        if len(found) > 1:
            raise DataError(
                f"{image} could be '{found[0]['file_name']}' or '{found[1]['file_name']}' in "
                f"{self._path}. Give each image's folder in its `file_name`"
            )
        return found[0]

    def _parts(self, segmentation: Any, image: Layer) -> list[shapely.Geometry]:
        if isinstance(segmentation, dict):
            height, width = segmentation["size"]
            drawn.refuse_another_size(self._path, height, width, image)
            counts = segmentation["counts"]
            runs = _unpacked(counts) if isinstance(counts, str) else counts
            return [_from_runs(runs, image.shape)]
        is_flat = segmentation and not any(isinstance(ring, list) for ring in segmentation)
        rings = [segmentation] if is_flat else segmentation
        return [drawn.polygon_of(drawn.points_of(ring)) for ring in rings]


def _plain(name: str) -> PurePath:
    """A Windows path takes either slash."""
    return PureWindowsPath(unicodedata.normalize("NFC", name))


def _unpacked(text: str) -> list[int]:
    """Compressed run lengths. Each character gives five bits of a signed number, the lowest first,
    and a sixth bit that says whether more follow. From the fourth on, a number is the change from
    the run before last."""
    runs: list[int] = []
    number = bits = 0
    for character in text.encode("ascii"):
        more, digit = divmod(character - ord("0"), 32)
        if more not in (0, 1):
            raise ValueError("not a digit of a run length")
        number, bits = number + (digit << bits), bits + 5
        if not more:
            signed = number - (1 << bits) if digit >= 16 else number
            runs.append(signed + (runs[-2] if len(runs) > 2 else 0))
            number = bits = 0
    return runs


def _from_runs(runs: list[int], shape: tuple[int, int]) -> shapely.Geometry:
    """Runs go down the columns, and the first is of background."""
    height, width = shape
    if sum(runs) != height * width or min(runs) < 0:
        raise ValueError("the runs do not add up to the image")
    if len(runs) == 1:
        return shapely.MultiPolygon()
    # Whole columns of background at either end are not worth tracing.
    runs = list(runs)
    left, runs[0] = divmod(runs[0], height)
    if len(runs) % 2:
        runs[-1] %= height
    bitmap = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(-1, height).T
    return drawn.outline_of(np.ascontiguousarray(bitmap), left, 0)
