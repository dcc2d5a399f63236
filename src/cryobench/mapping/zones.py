"""The named polygons by which areas are split: glaciers, basins, or one box."""

import hashlib
import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import shapely

from cryobench.core.errors import DataError, SettingsError
from cryobench.core.hashing import content_key
from cryobench.core.progress import count, few, log
from cryobench.experiment.exports import File
from cryobench.geo.labels import glims
from cryobench.geo.labels.classes import STRAY
from cryobench.geo.vectors.features import Features, as_text
from cryobench.geo.vectors.overlay import read_overlay
from cryobench.geo.vectors.polygons import Polygons, polygons_of
from cryobench.geo.vectors.where import matching, nothing_matches
from cryobench.geo.vectors.writing import writing_geopackage

# The zones of a folder's latest maps, which `series` takes by default.
KEPT = "zones.used.gpkg"


@dataclass(frozen=True)
class Zones:
    """Made by `read_zones`. `numbers` has each polygon's index in `names`. It is negative for
    a neighbour, which was not chosen but keeps a buffer off its ground."""

    names: list[str]
    polygons: Polygons
    numbers: np.ndarray
    buffer: float

    @property
    def path(self) -> Path:
        return self.polygons.features.path

    @cached_property
    def key(self) -> str:
        """Tells these zones from others."""
        shapes = hashlib.sha256(b"".join(shapely.to_wkb(self.polygons.shapes))).hexdigest()
        crs = str(self.polygons.features.crs)
        return content_key(shapes, self.names, self.numbers.tolist(), crs, float(self.buffer))

    def keep(self, target: Path) -> None:
        crs = self.polygons.features.crs
        names = np.array([*self.names, None], object)[self.numbers.clip(-1)]
        buffers = np.full(len(names), float(self.buffer))
        fields: dict[str, np.ndarray] = {"zone": names, "buffer_m": buffers}
        with writing_geopackage(target, crs.to_wkt() if crs else None) as package:
            package.add("zones", "Polygon", self.polygons.shapes, fields)


def read_zones(
    file: File,
    field: str | None = None,
    *,
    layer: str | None = None,
    where: str | None = None,
    buffer: float = 0,
) -> Zones:
    """Read the polygons by which areas are split, such as the glaciers of an inventory.

    Pass the result as the `zones` of `Model.write_map`, `series` or `assess`. Those also take the
    file itself, so this is needed only for `layer`, `where` or `buffer`.

    Args:
        file: Polygons in any GIS format that labels may have.
        field: The field that names the zones. By default, the first id or name that tells them
            all apart. Features of one name are one zone, and those with none go by number.
        layer: The layer to read, if the file has several.
        where: A filter in OGR SQL that chooses among the features.
        buffer: Widens each zone by this many metres, onto ground that is in no other zone.

    Returns:
        The zones. Their `names` lists what they are called in the tables.

    Raises:
        CryobenchError: If the file cannot be read or holds no polygon, if the field or layer is
            unknown, if `where` is invalid or matches nothing, or if `buffer` is negative.

    Example:
        glaciers = cryobench.read_zones("rgi.gpkg", "RGIId", where="Area > 1", buffer=100)
        made = model.write_map("scene.tif", "maps", zones=glaciers)
    """
    if not 0 <= buffer < math.inf:
        raise SettingsError(f"--buffer is a distance in metres, from 0 up, and not {buffer:g}")
    features = read_overlay(Path(file), layer)
    chosen = matching(features, where)
    if where is not None and not chosen.any():
        raise DataError(nothing_matches(features, where))
    if (types := glims.line_types(features)) is not None:
        labels = np.where(types == glims.GLACIER, 0, STRAY)
        polygons, *_ = glims.glims_polygons(features, types, chosen, labels, where)
    else:
        polygons = polygons_of(features, np.flatnonzero(chosen))
    for note in polygons.notes:
        log.warning(
            "%s: %s %s: %s", file, count(note.number, note.noun), note.fact, few(note.cases)
        )
    if not len(polygons.shapes):
        raise DataError(f"{file} holds no polygon, so there are no zones")
    rows, index = np.unique(polygons.rows, return_inverse=True)
    by_row = feature_names(features, rows, field)
    if shared := [name for name, n in Counter(by_row).items() if n > 1 and types is None]:
        log.warning("%s: features of one name are one zone: %s", file, few(shared))
    names = [by_row[row] for row in index]
    if buffer and not chosen.all():
        is_ground = shapely.get_dimensions(features.shapes) == 2
        is_ground &= True if types is None else types == glims.GLACIER
        polygons = _with_neighbours(
            polygons, polygons_of(features, np.flatnonzero(is_ground & ~chosen))
        )
    return _numbered(polygons, names + [""] * (len(polygons.shapes) - len(names)), buffer)


def _with_neighbours(chosen: Polygons, others: Polygons) -> Polygons:
    """One that lies over a chosen polygon is its outline of another date, and no neighbour."""
    is_apart = np.ones(len(others.shapes), bool)
    is_apart[chosen.tree.query(shapely.point_on_surface(others.shapes), "within")[0]] = False
    is_apart[others.tree.query(shapely.point_on_surface(chosen.shapes), "within")[1]] = False
    shapes = np.concatenate([chosen.shapes, others.shapes[is_apart]])
    return replace(chosen, shapes=shapes, rows=np.concatenate([chosen.rows, others.rows[is_apart]]))


def _numbered(polygons: Polygons, names: list[str], buffer: float) -> Zones:
    """`names` has that of each polygon, and is empty for a neighbour."""
    numbers = {name: number for number, name in enumerate(filter(None, dict.fromkeys(names)))}
    each = [numbers.get(name, -1 - index) for index, name in enumerate(names)]
    return Zones(list(numbers), polygons, np.array(each), buffer)


def as_zones(zones: "Zones | File | None", field: str | None) -> Zones | None:
    """From the arguments of a public function."""
    if field is not None and (zones is None or isinstance(zones, Zones)):
        raise SettingsError("--zone-field names a field of the file in --zones. Give that too")
    return zones if zones is None or isinstance(zones, Zones) else read_zones(zones, field)


def kept_zones(folder: Path) -> Zones | None:
    if not (folder / KEPT).exists():
        return None
    features = read_overlay(folder / KEPT, None)
    polygons = polygons_of(features, np.arange(len(features.ids)))
    names = list(map(as_text, features.values("zone")[polygons.rows]))
    return _numbered(polygons, names, float(features.values("buffer_m").max(initial=0)))


def feature_names(features: Features, rows: np.ndarray, field: str | None) -> list[str]:
    """With no `field`, the first id or name that tells them all apart, and else their numbers."""
    if field is None:
        keys = (key for key in features.columns if re.search("(?i)(id|name|zone)$", key))
        spelt = ([as_text(value) for value in features.columns[key][rows]] for key in keys)
        names = next((own for own in spelt if len({*own} - {""}) == len(rows)), [""] * len(rows))
        if len(rows) == 1:
            return [names[0] or features.path.stem]
    else:
        names = [as_text(value) for value in features.values(field)[rows]]
    numbered = [f"feature {number}" for number in features.ids[rows]]
    if blank := [number for number, name in zip(numbered, names, strict=True) if not name]:
        has = f"no {field}" if field else "no field that names each"
        log.warning("%s has %s, so some go by number: %s", features.path, has, few(blank))
    return [name or number for number, name in zip(numbered, names, strict=True)]
