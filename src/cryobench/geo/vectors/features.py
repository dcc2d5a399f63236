"""A vector file's features and polygons: read through GDAL, chosen by `where`, and checked."""

import io
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS

from cryobench.core.diagnostics import Diagnostic, counted
from cryobench.core.errors import DataError, unknown
from cryobench.geo.vectors.globe import polygons_in, unwrapped, wrap_of
from cryobench.geo.vectors.sources import VectorLayer, chosen_layers, ogr
from cryobench.geo.vectors.validation import feature_name, naming_fields, refuse_broken

# The attribute that holds the name of a KML placemark's folder.
FOLDER = "folder"
KML_DISPLAY_FIELDS = ("altitudeMode", "tessellate", "extrude", "visibility", "drawOrder", "icon")

KINDS = {"O": "text", "M": "date"}
MOST_VALUES_SHOWN = 6

UNREADABLE = "left out, with no geometry or with one that covers no ground"
UNCLOSED = "closed with a straight line, because a ring does not end where it starts"
NO_AREA = "left out, because a point or a line covers no area"


@dataclass(frozen=True)
class Features:
    """A row for each feature. `shapes` has None where there is no geometry, and
    `ids` are those that a GIS shows. `unclosed` names the features whose rings had to be closed.
    """

    path: Path
    crs: CRS
    shapes: np.ndarray
    ids: np.ndarray
    columns: dict[str, np.ndarray]
    is_kml: bool
    unclosed: tuple[str, ...] = ()
    # As the layer declares it, which an empty one does too.
    geometry: str = ""

    def column(self, name: str) -> np.ndarray | None:
        """In any letter case, as in SQL."""
        alike = (v for key, v in self.columns.items() if key.casefold() == name.casefold())
        return self.columns[name] if name in self.columns else next(alike, None)

    def values(self, field: str) -> np.ndarray:
        """A field that the user named. A file with no features need have none."""
        found = self.column(field)
        if found is None and len(self.ids):
            raise DataError(f"{self.path}: {unknown('field', field, self.columns)}")
        return np.empty(0) if found is None else found

    def named(self, rows: np.ndarray) -> list[str]:
        """Enough to find each of these rows in a GIS."""
        keys = [FOLDER, "Name"] if self.is_kml else naming_fields(self.columns)
        return [
            feature_name(self.ids[row], [(key, self.columns[key][row]) for key in keys])
            for row in rows
        ]


@dataclass(frozen=True)
class Polygons:
    """Single polygons in the file's own system. `rows` has each one's row in `features`."""

    features: Features
    shapes: np.ndarray
    rows: np.ndarray
    diagnostics: list[Diagnostic]

    @cached_property
    def tree(self) -> shapely.STRtree:
        return shapely.STRtree(self.shapes)


def as_text(value: object) -> str:
    """An attribute as it was typed. A column of whole numbers is read as floats if it has a gap."""
    if value is None or value != value:
        return ""
    is_whole = isinstance(value, float) and value.is_integer()
    return f"{value:.0f}" if is_whole else str(value).strip()


def read_features(
    path: Path, layer: str | None, needs_crs: bool = True, kind: str = ""
) -> Features:
    """All of a file's features, each of them whole, or a refusal that names the broken ones."""
    try:
        layers = chosen_layers(path, layer, kind)
        refuse_broken(path, layers[0].validity.broken)
        parts = [_read_layer(path, found) for found in layers]
    except (RuntimeError, OSError) as error:
        reason = str(error).partition("; It might help")[0]
        raise DataError(
            f"{path} cannot be read as polygons ({reason}). If it is cut short, replace it"
        ) from error
    except UnicodeDecodeError as error:
        raise DataError(f"{path} has text that is not UTF-8. Save it as UTF-8") from error
    if needs_crs and not parts[0].crs:
        raise DataError(f"{path} has no coordinate system. Add its .prj, or export it with one")
    features = _without_overlays(parts) if layers[0].is_kml_folder else parts[0]
    unclosed = tuple(layers[0].validity.unclosed)
    return replace(features, unclosed=unclosed, geometry=layers[0].geometry)


def layers_in(path: Path) -> dict[str, str]:
    """A GeoPackage's layers with their geometry: polygons, then lines, then points."""
    if path.suffix.lower() != ".gpkg":
        return {}
    # Reading the file says what is wrong with it.
    with ogr() as pyogrio, suppress(RuntimeError):
        found = [(name, kind) for name, kind in pyogrio.list_layers(path) if kind]
        return dict(sorted(found, key=lambda layer: ("Point" in layer[1], "Line" in layer[1])))
    return {}


def _read_layer(path: Path, layer: VectorLayer) -> Features:
    with ogr() as pyogrio:
        meta, ids, wkb, values = pyogrio.raw.read(
            layer.address, layer=layer.index_in_file, force_2d=True, return_fids=True
        )
        shapes = shapely.from_wkb(wkb, on_invalid="fix")
    columns = dict(zip(meta["fields"], values, strict=True))
    if layer.is_kml_folder:
        columns.setdefault(FOLDER, np.full(len(ids), layer.name, object))
    crs = CRS.from_user_input(meta["crs"]) if meta["crs"] else CRS()
    features = Features(path, crs, shapes, ids, columns, layer.is_kml_folder)
    if (held := layer.validity.features) not in (None, len(ids)):
        raise DataError(
            f"{path} holds {held:,} features, but reads as {len(ids):,}. Save it as one "
            "FeatureCollection, with one list of `features`"
        )
    _refuse_unread(features, wkb)
    return features


def _refuse_unread(features: Features, wkb: np.ndarray) -> None:
    """The faults that show only once a geometry is parsed."""
    written = features.column("WKT") if features.path.suffix.lower() == ".csv" else None
    is_written = (wkb if written is None else written).astype(bool)
    is_unread = is_written & shapely.is_missing(features.shapes)
    points, owners = shapely.get_coordinates(features.shapes, return_index=True)
    faults = {
        "its geometry cannot be parsed": np.flatnonzero(is_unread),
        "a coordinate is not a number": np.unique(owners[~np.isfinite(points).all(axis=1)]),
    }
    broken = [f"{name}: {fault}" for fault, rows in faults.items() for name in features.named(rows)]
    refuse_broken(features.path, broken)


def _without_overlays(folders: list[Features]) -> Features:
    """The placemarks of all these folders. GDAL gives a picture's frame as a polygon too."""

    def joined(key: str) -> np.ndarray:
        dtype = next(part.columns[key].dtype for part in folders if key in part.columns)
        blank = np.array(np.nan) if dtype.kind in "biuf" else np.array(None, dtype)
        return np.concatenate([x.columns.get(key, blank.repeat(len(x.ids))) for x in folders])

    columns = {key: joined(key) for folder in folders for key in folder.columns}
    if "icon" not in columns:
        raise DataError(
            f"{folders[0].path} needs GDAL's LIBKML driver, and this build of pyogrio lacks it. "
            "Save it as a GeoPackage, or install pyogrio from conda-forge"
        )
    shapes = np.concatenate([folder.shapes for folder in folders])
    ids = np.concatenate([folder.ids for folder in folders])
    keep = np.array([not icon for icon in columns["icon"]], bool)
    kept = {key: values[keep] for key, values in columns.items() if key not in KML_DISPLAY_FIELDS}
    return Features(folders[0].path, folders[0].crs, shapes[keep], ids[keep], kept, True)


def fields_in(where: str | None, features: Features) -> list[str]:
    """The file's fields that the filter names."""
    text = re.sub("'[^']*'", "", where or "")
    return [
        key for key in features.columns if re.search(rf"(?i)(?<!\w){re.escape(key)}(?!\w)", text)
    ]


def matching(features: Features, where: str | None) -> np.ndarray:
    """Whether each feature passes the filter."""
    chosen = np.full(len(features.ids), where is None)
    if where is None or not len(chosen):
        return chosen
    # Each driver has a dialect of its own, and a GeoPackage's takes a misspelt "field" for text.
    # A copy of the attributes in one format means the same whatever the file was.
    columns = {key: features.columns[key] for key in fields_in(where, features)}
    for key, values in columns.items():
        # A date that one format keeps as text is a date in another, and LIKE takes only text.
        if values.dtype.kind == "M" and re.search(rf"(?i){re.escape(key)}\W+(not )?i?like", where):
            columns[key] = values.astype(str).astype(object)
    if features.column("fid") is None:
        columns["fid"] = features.ids
    columns["cryobench_row"] = np.arange(len(chosen))
    shapes = features.shapes if "ogr_geom" in where.lower() else np.full(len(chosen), None)
    with ogr() as pyogrio:
        pyogrio.raw.write(
            table := io.BytesIO(),
            shapely.to_wkb(shapes),
            list(columns.values()),
            list(columns),
            layer="features",
            driver="FlatGeobuf",
            geometry_type="Unknown",
            promote_to_multi=False,
            layer_options={"SPATIAL_INDEX": "NO"},
        )
        try:
            query = f"SELECT cryobench_row FROM features WHERE ({where})"
            *_, (rows,) = pyogrio.raw.read(table.getvalue(), sql=query, read_geometry=False)
        except RuntimeError as error:
            raise DataError(_explained(features, where, str(error))) from error
    chosen[rows] = True
    return chosen


def nothing_matches(features: Features, where: str) -> str:
    """The message for a filter that leaves nothing, with what its fields do hold."""
    held = []
    for key in fields_in(where, features):
        values = sorted(set(map(str, features.columns[key])))
        more = ", ..." if len(values) > MOST_VALUES_SHOWN else ""
        held.append(f" {key} holds {', '.join(values[:MOST_VALUES_SHOWN])}{more}.")
    return (
        f"{features.path}: `where: {where}` matches none of its {len(features.ids):,} features."
        f"{''.join(held)} Correct the filter"
    )


def _explained(features: Features, where: str, reason: str) -> str:
    start = f"{features.path}: `where: {where}`"
    if not features.columns:
        return f"{start} needs attributes, and it has none. Remove `where`, or restore them"
    if name := re.search(r'"?([^"]+?)"? not recognised as an available field', reason):
        return (
            f"{start} has an {unknown('field', name[1], features.columns)}. "
            "Text goes in 'single quotes'"
        )
    kinds = [f"{k} ({KINDS.get(v.dtype.kind, 'number')})" for k, v in features.columns.items()]
    return (
        f"{start} is not valid OGR SQL ({reason.partition('. Occurred')[0].strip(' .')}). The "
        f"fields are {', '.join(kinds)}. Write it like: kind = 'lake' AND area > 0.1"
    )


def are_spots(shapes: np.ndarray) -> np.ndarray:
    """Whether each is made of points or lines."""
    return np.isin(shapely.get_dimensions(shapes), (0, 1)) & ~shapely.is_empty(shapes)


def spots_of(features: Features, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The single points and lines of these rows, and the row of each."""
    shapes = features.shapes[rows]
    while (shapely.get_type_id(shapes) > shapely.GeometryType.POLYGON).any():
        shapes, index = shapely.get_parts(shapes, return_index=True)
        rows = rows[index]
    shapes, rows = shapes[are_spots(shapes)], rows[are_spots(shapes)]
    _refuse_unless_on_earth(features, shapes, rows)
    # A stray click can leave a line that goes nowhere.
    is_dot = shapely.length(shapes) == 0
    shapes[is_dot] = shapely.centroid(shapes[is_dot])
    if wrap := wrap_of(features.crs):
        # A line goes the short way round the globe.
        for n in np.flatnonzero(shapely.length(shapes) > wrap.period / 2):
            xs, ys = shapely.get_coordinates(shapes[n]).T
            shapes[n] = shapely.linestrings(np.unwrap(xs, period=wrap.period), ys)
    return shapes, rows


def polygons_of(features: Features, rows: np.ndarray) -> Polygons:
    """The polygons of these rows, with a diagnostic of the rows that have none."""
    path, shapes = features.path, features.shapes[rows]
    flat = rows[are_spots(shapes)]
    # Pins and paths share a KML file with its outlines as a matter of course.
    if len(flat) and (not features.is_kml or len(flat) == len(rows)):
        raise DataError(
            f"{path} holds lines or points, which cover no area, such as "
            f"{features.named(flat[:1])[0]}. Keep only polygons, or choose them with `where`"
        )
    parts, owners = polygons_in(shapes)
    _refuse_unless_on_earth(features, parts, rows[owners])
    parts, index = polygons_in(unwrapped(parts, wrap_of(features.crs)))
    owners = rows[owners][index]
    # The halves of a figure of eight cancel out, so no area is not enough to go by.
    has_inside = shapely.area(parts) > 0
    has_inside[~has_inside] = shapely.area(shapely.convex_hull(parts[~has_inside])) > 0
    parts, owners = parts[has_inside], owners[has_inside]
    unreadable = np.setdiff1d(rows, np.union1d(owners, flat))
    diagnostics = [
        *counted(path, "unreadable labels", "polygon", UNREADABLE, features.named(unreadable)),
        *counted(path, "labels left out", "placemark", NO_AREA, features.named(flat)),
        *counted(path, "unreadable labels", "polygon", UNCLOSED, features.unclosed),
    ]
    return Polygons(features, parts, owners, diagnostics)


def _refuse_unless_on_earth(features: Features, polygons: np.ndarray, rows: np.ndarray) -> None:
    if not (features.crs.is_geographic and (wrap := wrap_of(features.crs))):
        return
    bounds = shapely.bounds(polygons)
    is_far = (np.abs(bounds) > 1.5 * wrap.period).any(axis=1)
    if is_far.any():
        raise DataError(
            f"{features.path} says that it is in degrees, but its coordinates are not, as in "
            f"{features.named(rows[is_far][:1])[0]}. Export it with its true coordinate system"
        )
    beyond = (bounds[:, 1] > wrap.north) | (bounds[:, 3] < wrap.south)
    if beyond.any():
        raise DataError(
            f"{features.path} has latitudes beyond 90 degrees, as in "
            f"{features.named(rows[beyond][:1])[0]}. Export it with longitude first"
        )
