"""Labels from a LabelMe file: the shapes that were drawn on one image."""

import base64
import io
import math
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import PIL.Image
import shapely

from cryobench.geo.labels import drawn
from cryobench.geo.labels.classes import ShapeMask
from cryobench.geo.labels.nesting import nested
from cryobench.geo.notes import NO_AREA, UNREADABLE, FileNote, noted
from cryobench.geo.reading.layers import Layer
from cryobench.geo.reading.masks import LabelRules
from cryobench.geo.vectors.validation import refuse_broken

WITHOUT_AREA = ("point", "points", "line", "linestrip")
# A circle of 1,000 px is then true to a fiftieth of a pixel.
SIDES_A_QUARTER = 128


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
            except drawn.MALFORMED as error:
                broken.append(drawn.fault_in(case, error))
                continue
            if geometry.is_empty:
                empty.append(case)
                continue
            shapes.append(geometry)
            names.append(entry.get("label"))
            cases.append(case)
        refuse_broken(path, broken, "shape")
        self._labels = drawn.labels_by_name(path, "shapes have labels", names, rules.legend)
        self._placed = drawn.in_pixels(shapes)
        self._notes = [
            *noted(path, "unreadable labels", "shape", UNREADABLE, empty),
            *noted(path, "labels left out", "shape", NO_AREA, flat),
            *self._hidden(cases),
        ]

    def on(self, image: Layer) -> ShapeMask:
        drawn.refuse_another_size(self._path, *self._size, image)
        # A renamed pair keeps its old imagePath, so either name will do.
        is_its_own = any(name in str(image.path) for name in (self._drawn_on, self._path.stem))
        cases = [] if is_its_own else [f"{image.path.name} (drawn on {self._drawn_on})"]
        fact = "labelled with shapes that were drawn on another. Check `masks`"
        notes = [*self._notes, *noted(self._path, "files", "image", fact, cases)]
        return ShapeMask(
            [self._path], self._placed, self._labels, self._rules, 0 in self._labels, notes
        )

    def _hidden(self, cases: list[str]) -> list[FileNote]:
        inner, outer = (self._placed.owners[index] for index in nested(self._placed.shapes))
        hidden = np.unique(inner[(inner < outer) & (self._labels[inner] != self._labels[outer])])
        fact = "hidden inside a later one of another class. Move them down LabelMe's list"
        return noted(self._path, "nested labels", "shape", fact, [cases[i] for i in hidden])


def _geometry(kind: str, shape: dict[str, Any]) -> shapely.Geometry:
    points = drawn.points_of(shape["points"])
    match kind:
        case "polygon" | "oriented_rectangle":
            return drawn.polygon_of(points)
        case "rectangle":
            corners = shapely.box(*points.min(axis=0), *points.max(axis=0))
            return drawn.polygon_of(shapely.get_coordinates(corners))
        case "circle":
            centre, rim = points
            circle = shapely.Point(centre).buffer(math.dist(centre, rim), SIDES_A_QUARTER)
            return drawn.polygon_of(shapely.get_coordinates(circle))
        case "mask":
            with PIL.Image.open(io.BytesIO(base64.b64decode(shape["mask"]))) as picture:
                bitmap = np.array(picture if picture.mode == "P" else picture.convert("L")) > 0
            return drawn.outline_of(bitmap, *points.min(axis=0).astype(int))
        case other:
            raise ValueError(f"{other} is not a type of shape")
