"""Labels from drawing tools, LabelMe and COCO: named shapes in an image's own pixels."""

import base64
import io
import math
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress, takewhile
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any

import numpy as np
import PIL.Image
import shapely
from affine import Affine
from numpy.typing import ArrayLike
from rasterio.features import shapes as traced

from cryobench.core.diagnostics import Diagnostic, counted
from cryobench.core.documents import parse_json
from cryobench.core.errors import DataError
from cryobench.core.labels import IGNORED, Legend
from cryobench.core.text import original_stem
from cryobench.geo.images import LabelRules
from cryobench.geo.labels.classes import STRAY, UNCOVERED, ShapeMask, labels_of, refuse_strays
from cryobench.geo.labels.outlines import nested
from cryobench.geo.rasters import Layer
from cryobench.geo.vectors.features import NO_AREA, UNREADABLE
from cryobench.geo.vectors.globe import polygons_in
from cryobench.geo.vectors.placing import Placed
from cryobench.geo.vectors.validation import refuse_broken

# LabelMe's own names, which its COCO exports keep.
RESERVED = {"_background_": UNCOVERED, "__ignore__": IGNORED}
# What JSON of the wrong form raises on the way to a shape.
MALFORMED = (ValueError, TypeError, KeyError, IndexError, OSError)

WITHOUT_AREA = ("point", "points", "line", "linestrip")
# A circle of 1,000 px is then true to a fiftieth of a pixel.
SIDES_A_QUARTER = 128


def read_drawn(path: Path, keys: set[str], rules: LabelRules) -> "LabelMe | Coco":
    """`keys` are those at the top of the file, which is JSON."""
    if not keys & {"shapes", "annotations", "images"}:
        raise DataError(
            f"{path} is not GeoJSON, LabelMe or COCO: it has no `features`, `shapes` or "
            "`annotations`. Export the labels as one of those"
        )
    name, reader = ("LabelMe", LabelMe) if "shapes" in keys else ("COCO", Coco)
    for key, value in {"where": rules.where, "field": rules.field, "layer": rules.layer}.items():
        if value is not None:
            raise DataError(
                f"{path} is {name}, whose shapes have a class's name and no attributes or layers. "
                f"Remove `{key}`"
            )
    try:
        return reader(path, parse_json(path.read_bytes(), path), rules)
    except (KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{path} is not whole {name} ({_fault(error)}). Export it again") from error


class LabelMe:
    """A later shape wins an overlap, as in LabelMe's own export."""

    def __init__(self, path: Path, document: dict[str, Any], rules: LabelRules) -> None:
        self._path, self._rules = path, rules
        self._size = document.get("imageHeight"), document.get("imageWidth")
        self._drawn_on = PureWindowsPath(str(document.get("imagePath") or "")).stem
        shapes, names, cases, flat, empty, broken = [], [], [], [], [], []
        for number, shape in enumerate(document["shapes"], 1):
            entry = shape if isinstance(shape, dict) else {}
            case = f"shape {number} ({entry.get('label')})"
            if (kind := str(entry.get("shape_type") or "polygon").strip().lower()) in WITHOUT_AREA:
                flat.append(case)
                continue
            try:
                geometry = _geometry(kind, entry)
            except MALFORMED as error:
                broken.append(f"{case}: {_fault(error)}")
                continue
            if geometry.is_empty:
                empty.append(case)
                continue
            shapes.append(geometry)
            names.append(entry.get("label"))
            cases.append(case)
        refuse_broken(path, broken, "shape")
        self._labels = _labels_by_name(path, "shapes have labels", names, rules.legend)
        self._placed = _in_pixels(shapes)
        self._diagnostics = [
            *counted(path, "unreadable labels", "shape", UNREADABLE, empty),
            *counted(path, "labels left out", "shape", NO_AREA, flat),
            *self._hidden(cases),
        ]

    def on(self, image: Layer) -> ShapeMask:
        _refuse_another_size(self._path, *self._size, image)
        # A renamed pair keeps its old imagePath, so either name will do.
        is_its_own = any(name in str(image.path) for name in (self._drawn_on, self._path.stem))
        cases = [] if is_its_own else [f"{image.path.name} (drawn on {self._drawn_on})"]
        fact = "labelled with shapes that were drawn on another. Check `masks`"
        told = self._diagnostics + counted(self._path, "files", "image", fact, cases)
        labels = self._labels
        return ShapeMask([self._path], self._placed, labels, self._rules, 0 in labels, told)

    def _hidden(self, cases: list[str]) -> list[Diagnostic]:
        inner, outer = (self._placed.owners[index] for index in nested(self._placed.shapes))
        hidden = np.unique(inner[(inner < outer) & (self._labels[inner] != self._labels[outer])])
        fact = "hidden inside a later one of another class. Move them down LabelMe's list"
        return counted(self._path, "nested labels", "shape", fact, [cases[i] for i in hidden])


def _geometry(kind: str, shape: dict[str, Any]) -> shapely.Geometry:
    points = _points_of(shape["points"])
    match kind:
        case "polygon" | "oriented_rectangle":
            return _polygon_of(points)
        case "rectangle":
            corners = shapely.box(*points.min(axis=0), *points.max(axis=0))
            return _polygon_of(shapely.get_coordinates(corners))
        case "circle":
            centre, rim = points
            circle = shapely.Point(centre).buffer(math.dist(centre, rim), SIDES_A_QUARTER)
            return _polygon_of(shapely.get_coordinates(circle))
        case "mask":
            with PIL.Image.open(io.BytesIO(base64.b64decode(shape["mask"]))) as picture:
                bitmap = np.array(picture if picture.mode == "P" else picture.convert("L")) > 0
            return _outline_of(bitmap, *points.min(axis=0).astype(int))
        case other:
            raise ValueError(f"{other} is not a type of shape")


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
        self._by_stem, self._renamed = defaultdict(list), defaultdict(list)
        for image in images:
            name = _plain(image["file_name"])
            self._by_stem[name.stem].append((name, image))
            # Roboflow may keep an image's own name here.
            own = _plain((image.get("extra") or {}).get("name") or "")
            self._renamed[own.stem or original_stem(name.stem)].append(
                (own if own.stem else name, image)
            )

        categories = {str(found["id"]): found["name"] for found in document["categories"]}
        kinds = [str(annotation["category_id"]) for annotation in annotations]
        names = [categories.get(kind, f"unlisted category {kind}") for kind in kinds]
        labels = _labels_by_name(path, "annotations have categories", names, rules.legend)
        self._has_first_class = 0 in labels
        self._of_image = defaultdict(list)
        for index in np.argsort(labels, kind="stable"):
            annotation = annotations[index]
            self._of_image[str(annotation["image_id"])].append((labels[index], annotation))
        lost = [f"annotation {x.get('id')}" for x in annotations if str(x["image_id"]) not in ids]
        fact = "left out, with an `image_id` that the file does not list"
        self._diagnostics = counted(path, "unreadable labels", "annotation", fact, lost)

    def on(self, image: Layer) -> ShapeMask:
        entry = self._entry(image.path)
        _refuse_another_size(self._path, entry.get("height"), entry.get("width"), image)
        shapes, labels, empty, broken = [], [], [], []
        for label, annotation in self._of_image.get(str(entry["id"]), ()):
            case = f"annotation {annotation.get('id')} of {entry['file_name']}"
            try:
                parts = self._parts(annotation.get("segmentation") or [], image)
            except MALFORMED as error:
                broken.append(f"{case}: {_fault(error)}")
                continue
            lost = [f"part {n} of {case}" for n, part in enumerate(parts, 1) if part.is_empty]
            empty += [case] if len(lost) == len(parts) else lost
            parts = _with_holes(parts)
            shapes += parts
            labels += [label] * len(parts)
        refuse_broken(self._path, broken, "shape")
        return ShapeMask(
            [self._path],
            _in_pixels(shapes),
            np.array(labels, np.uint8),
            self._rules,
            self._has_first_class,
            self._diagnostics
            + counted(self._path, "unreadable labels", "shape", UNREADABLE, empty),
            entry=f"'{entry['file_name']}' in {self._path}",
        )

    def _entry(self, image: Path) -> dict[str, Any]:
        """Labels are often drawn on a PNG of the image, so the extension only breaks ties."""
        own = _plain(str(image.absolute()))

        def likeness(name: PurePath) -> tuple[int, bool]:
            folders = zip(name.parent.parts[::-1], own.parent.parts[::-1], strict=False)
            return len(list(takewhile(lambda x: x[0] == x[1], folders))), name.name == own.name

        listed = self._by_stem.get(own.stem) or self._renamed.get(own.stem)
        listed = listed or self._by_stem.get(original_stem(own.stem))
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
            _refuse_another_size(self._path, height, width, image)
            counts = segmentation["counts"]
            runs = _unpacked(counts) if isinstance(counts, str) else counts
            return [_from_runs(runs, image.shape)]
        is_flat = segmentation and not any(isinstance(ring, list) for ring in segmentation)
        rings = [segmentation] if is_flat else segmentation
        return [_polygon_of(_points_of(ring)) for ring in rings]


def _with_holes(rings: list[shapely.Geometry]) -> list[shapely.Geometry]:
    """COCO has no way to write a hole, and tools write it as a ring inside another of the same
    annotation, where it would otherwise add nothing. A ring inside a hole is an island again."""
    if len(rings) < 2:
        return rings
    valid = shapely.make_valid(rings)
    inner, outer = shapely.STRtree(valid).query(valid, "covered_by")
    is_nested = shapely.area(valid[inner]) < shapely.area(valid[outer])
    inner, outer = inner[is_nested], outer[is_nested]
    depths = np.bincount(inner, minlength=len(rings))
    holes = (valid[inner[(outer == n) & (depths[inner] == d + 1)]] for n, d in enumerate(depths))
    return [
        shapely.make_valid(ring) - shapely.union_all(own) if len(own) else ring
        for ring, own, depth in zip(rings, holes, depths, strict=True)
        if depth % 2 == 0
    ]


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
    return _outline_of(np.ascontiguousarray(bitmap), left, 0)


def _labels_by_name(path: Path, what: str, names: Sequence[object], legend: Legend) -> np.ndarray:
    labels = labels_of(names, legend)
    for index in np.flatnonzero(labels == STRAY).tolist():
        labels[index] = RESERVED.get(str(names[index]), STRAY)
    refuse_strays(path, what, compress(names, labels == STRAY), legend)
    return labels.astype(np.uint8)


def _refuse_another_size(path: Path, height: object, width: object, image: Layer) -> None:
    """Whether the image was since resized or cropped cannot be told, so neither is guessed."""
    stated = [str(side).removesuffix(".0") for side in (height, width)]
    if None not in (height, width) and stated != [str(side) for side in image.shape]:
        raise DataError(
            f"{path} was drawn on an image of {width} x {height} px, but {image.path} is "
            f"{image.shape[1]} x {image.shape[0]}. Use the image that it was drawn on, or scale "
            "its points and its stated size to this one"
        )


def _points_of(numbers: ArrayLike) -> np.ndarray:
    """From pairs of x and y, or a flat list of them."""
    points = np.array(numbers, float)
    if points.shape[1:] not in ((), (2,)) or points.size % 2:
        raise ValueError("its points are not pairs of x and y")
    if not np.isfinite(points).all():
        raise ValueError("a coordinate is not a number")
    return points.reshape(-1, 2)


def _polygon_of(points: np.ndarray) -> shapely.Polygon:
    """Empty if it has no inside, as after a stray click."""
    return shapely.Polygon(points if shapely.MultiPoint(points).convex_hull.area else None)


def _fault(error: Exception) -> str:
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)


def _outline_of(bitmap: np.ndarray, left: int, top: int) -> shapely.Geometry:
    """A shape that covers exactly the centres of a bitmap's true pixels."""
    pieces = traced(bitmap.astype(np.uint8), bitmap, transform=Affine.translation(left, top))
    return shapely.MultiPolygon([shapely.geometry.shape(piece) for piece, _ in pieces])


def _in_pixels(shapes: Sequence[shapely.Geometry | None]) -> Placed:
    return Placed(*polygons_in(np.array(shapes, object)), Affine.identity())
