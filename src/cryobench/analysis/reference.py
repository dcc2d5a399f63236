"""The true classes that `assess` holds a map against, read from polygons or a raster."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely

from cryobench.core.errors import DataError, SettingsError, unknown
from cryobench.core.labels import IGNORED, NOT_PREDICTED, Legend, UndeclaredValuesError
from cryobench.core.progress import log
from cryobench.core.text import few
from cryobench.core.tiling import Box
from cryobench.geo.images import (
    MASK_BAND_COUNTS,
    LabelRules,
    RasterMask,
    open_layer,
    tagged_classes,
)
from cryobench.geo.labels.opening import shape_mask
from cryobench.geo.objects import Raster, Shapes
from cryobench.geo.rasters import corners
from cryobench.geo.vectors.sources import VECTOR_SUFFIXES
from cryobench.predict import zonal
from cryobench.predict.map_files import MapFile

# Gives the map's class indices in a box, with IGNORED where the reference has none.
Truth = Callable[[Box], np.ndarray]


@dataclass(frozen=True)
class Reference:
    """A file of true classes for `assess`, with the options that say how to read it.

    The file may be in any form that labels may have. If it needs no options, `assess` takes its
    path alone. Nothing is read or checked until then.

    Args:
        file: Polygons or a raster, as a path, a GeoDataFrame or a DataArray. It may also be the
            points of `sample`, to name their `field` or `layer`.
        field: The field that holds each feature's class.
        inside: The class of all the polygons, if there is no `field`. By default, the map's last.
        outside: The class of the ground around the polygons, or "ignore" to leave it out. With no
            `field`, a map of over two classes needs both `inside` and `outside`.
        layer: The layer to read, if the file has several.
        where: A filter in OGR SQL that chooses among the polygons.
        values: Each class's value in a raster. By default, the value that the raster's own tags
            give it, or else the map's. The key "ignore" names a value to leave out.

    Example:
        outlines = cryobench.Reference("rgi.gpkg", inside="glacier")
        raster = cryobench.Reference("truth.tif", values={"land": 0, "lake": 255})
        found = cryobench.assess("maps/scene.tif", "points.gpkg", reference=outlines)
    """

    file: "Shapes | Raster"
    field: str | None = None
    inside: str | None = None
    outside: str | None = None
    layer: str | None = None
    where: str | None = None
    values: Mapping[str, int] | None = None


@contextmanager
def open_reference(reference: Reference, file: MapFile) -> Iterator[Truth]:
    path = Path(reference.file)
    for name in (reference.inside, reference.outside, *(reference.values or ())):
        if name not in (None, "ignore", *file.classes):
            raise SettingsError(f"the map has an {unknown('label', name, file.classes)}")
    if path.suffix.lower() in VECTOR_SUFFIXES:
        yield _polygons(path, reference, file)
        return
    with open_layer(path, None, MASK_BAND_COUNTS) as layer:
        own = tagged_classes(layer) or file.classes
        if not reference.values and (strange := [name for name in own if name not in file.classes]):
            raise DataError(f"{path} has classes that the map lacks: {few(strange)}. Give --values")
        values = reference.values or {name: value for value, name in enumerate(own)}
        codes = {name: [values[name]] if name in values else [] for name in file.classes}
        # 255 often marks the polygons that were burnt in, so it is no data only where tagged so.
        ignored = [NOT_PREDICTED] * bool(tagged_classes(layer))
        legend = Legend(codes, [values["ignore"]] if "ignore" in values else ignored)
        mask = RasterMask(layer, file.layer, LabelRules(legend, where=reference.where))

        def read(box: Box) -> np.ndarray:
            try:
                return mask.read(box)
            except UndeclaredValuesError as error:
                example = ",".join(f"{name}={n}" for n, name in enumerate(file.classes))
                fix = f"Give each one's, as in --values {example}"
                raise DataError(f"{error.fact}. {fix}") from error

        yield read


def _polygons(path: Path, reference: Reference, file: MapFile) -> Truth:
    classes, inside, outside = list(file.classes), reference.inside, reference.outside
    if reference.field is None:
        if len(classes) > 2 and not (inside and outside):
            raise SettingsError(
                f"the map has {len(classes)} classes. Name the field that holds each polygon's "
                "with --field, or give --inside and --outside"
            )
        inside = inside or next(name for name in reversed(classes) if name != outside)
        if inside in (outside, "ignore"):
            raise SettingsError("--inside is a class, and --outside another one or `ignore`")
        log.info("the polygons of %s are taken as '%s'", path.name, inside)
        # Labels without a field take the last class.
        classes.append(classes.pop(classes.index(inside)))
    legend = Legend({name: [value] for value, name in enumerate(classes)})
    rules = LabelRules(legend, reference.layer, reference.field, outside, reference.where)
    mask = shape_mask(path, file.layer, rules)
    zonal.log_faults(mask.diagnostics)
    where = file.surface.where
    frame = shapely.multipoints(np.column_stack(where.to_map(*corners(file.shape).T))).convex_hull
    if where.crs and not shapely.intersects(mask.placed.shapes, frame).any():
        raise DataError(f"no polygon of {path} lies on {file.path}. Check their coordinates")
    indices = np.full(256, IGNORED, np.uint8)
    indices[: len(classes)] = list(map(file.classes.index, classes))
    return lambda box: indices[mask.read(box)]
