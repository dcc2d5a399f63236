"""Tell which kind of labels a file holds, and read it once for all the images that it serves."""

import re
import threading
from pathlib import Path

from cryobench.core.documents import parse_json
from cryobench.core.errors import DataError
from cryobench.geo.images import LabelRules
from cryobench.geo.labels.classes import ShapeMask
from cryobench.geo.labels.drawn import Coco, LabelMe
from cryobench.geo.labels.outlines import Outlines
from cryobench.geo.rasters import Layer
from cryobench.geo.vectors.sources import files_of

FILES_KEPT = 4
# A large GeoJSON file would take Python's parser many times its size in memory.
_GEOGRAPHIC = re.compile(rb'"(features|coordinates|arcs)"\s*:')
_DRAWN = re.compile(rb'"(shapes|annotations)"\s*:\s*\[')

_loading = threading.Lock()
_loaded: dict[object, Outlines | LabelMe | Coco | DataError] = {}


def shape_mask(path: Path, image: Layer, rules: LabelRules) -> ShapeMask:
    """An image's labels from a file of polygons, LabelMe or COCO."""
    stamps = tuple(file.stat().st_ctime_ns for file in files_of(path) if file.exists())
    key = path, repr(rules), stamps
    with _loading:
        # A refusal is kept too, or each of a thousand images would read the file to get it.
        try:
            found = _loaded.pop(key, None) or _load(path, rules)
        except DataError as error:
            found = error.with_traceback(None)
        _loaded[key] = found
        if len(_loaded) > FILES_KEPT:
            del _loaded[next(iter(_loaded))]
    if isinstance(found, DataError):
        raise DataError(str(found))
    return found.on(image)


def _load(path: Path, rules: LabelRules) -> Outlines | LabelMe | Coco:
    if path.suffix.lower() != ".json":
        return Outlines(path, rules)
    content = path.read_bytes()
    if _GEOGRAPHIC.search(content) and not _DRAWN.search(content):
        return Outlines(path, rules)
    document = parse_json(content, path)
    keys = set(document) if isinstance(document, dict) else set()
    if keys & {"features", "coordinates", "geometry"}:
        return Outlines(path, rules)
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
        return reader(path, document, rules)
    except (KeyError, TypeError, AttributeError) as error:
        fault = f"{error} is missing" if isinstance(error, KeyError) else error
        raise DataError(f"{path} is not whole {name} ({fault}). Export it again") from error
