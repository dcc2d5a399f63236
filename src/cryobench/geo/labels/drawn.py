"""What LabelMe and COCO have in common: named shapes in an image's own pixels."""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import numpy as np
import shapely
from affine import Affine
from numpy.typing import ArrayLike
from rasterio.features import shapes as traced

from cryobench.core.errors import DataError
from cryobench.core.labels import IGNORED, Legend
from cryobench.geo.labels.classes import STRAY, UNCOVERED, labels_of, refuse_strays
from cryobench.geo.reading.layers import Layer
from cryobench.geo.vectors.globe import polygons_in
from cryobench.geo.vectors.placing import Placed

# LabelMe's own names, which its COCO exports keep.
RESERVED = {"_background_": UNCOVERED, "__ignore__": IGNORED}
# What JSON of the wrong form raises on the way to a shape.
MALFORMED = (ValueError, TypeError, KeyError, IndexError, OSError)


def labels_by_name(path: Path, what: str, names: Sequence[object], legend: Legend) -> np.ndarray:
    labels = labels_of(names, legend)
    for index in np.flatnonzero(labels == STRAY).tolist():
        labels[index] = RESERVED.get(str(names[index]), STRAY)
    refuse_strays(path, what, compress(names, labels == STRAY), legend)
    return labels.astype(np.uint8)


def refuse_another_size(path: Path, height: object, width: object, image: Layer) -> None:
    """Whether the image was since resized or cropped cannot be told, so neither is guessed."""
    stated = [str(side).removesuffix(".0") for side in (height, width)]
    if None not in (height, width) and stated != [str(side) for side in image.shape]:
        raise DataError(
            f"{path} was drawn on an image of {width} x {height} px, but {image.path} is "
            f"{image.shape[1]} x {image.shape[0]}. Use the image that it was drawn on, or scale "
            "its points and its stated size to this one"
        )


def points_of(numbers: ArrayLike) -> np.ndarray:
    """From pairs of x and y, or a flat list of them."""
    points = np.array(numbers, float)
    if points.shape[1:] not in ((), (2,)) or points.size % 2:
        raise ValueError("its points are not pairs of x and y")
    if not np.isfinite(points).all():
        raise ValueError("a coordinate is not a number")
    return points.reshape(-1, 2)


def polygon_of(points: np.ndarray) -> shapely.Polygon:
    """Empty if it has no inside, as after a stray click."""
    return shapely.Polygon(points if shapely.MultiPoint(points).convex_hull.area else None)


def fault_in(case: str, error: Exception) -> str:
    return f"{case}: {f'{error} is missing' if isinstance(error, KeyError) else error}"


def outline_of(bitmap: np.ndarray, left: int, top: int) -> shapely.Geometry:
    """A shape that covers exactly the centres of a bitmap's true pixels."""
    pieces = traced(bitmap.astype(np.uint8), bitmap, transform=Affine.translation(left, top))
    return shapely.MultiPolygon([shapely.geometry.shape(piece) for piece, _ in pieces])


def in_pixels(shapes: Sequence[shapely.Geometry | None]) -> Placed:
    return Placed(*polygons_in(np.array(shapes, object)), Affine.identity())
