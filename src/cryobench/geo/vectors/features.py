"""Read a vector file's features, with their attributes, through GDAL."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS

from cryobench.core.errors import DataError, unknown
from cryobench.geo.vectors.sources import VectorLayer, chosen_layers, ogr
from cryobench.geo.vectors.validation import feature_name, naming_fields, refuse_broken

# The attribute that holds the name of a KML placemark's folder.
FOLDER = "folder"
KML_DISPLAY_FIELDS = ("altitudeMode", "tessellate", "extrude", "visibility", "drawOrder", "icon")

# Warning filters belong to the process, not to a thread.
_filtering = threading.RLock()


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


def as_text(value: object) -> str:
    """An attribute as it was typed. A column of whole numbers is read as floats if it has a gap."""
    if value is None or value != value:
        return ""
    is_whole = isinstance(value, float) and value.is_integer()
    return f"{value:.0f}" if is_whole else str(value).strip()


@contextmanager
def quietly() -> Iterator[None]:
    """Keep GDAL's and GEOS's remarks off the terminal. What matters is checked afterwards."""
    with _filtering, warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        warnings.simplefilter("ignore", UserWarning)
        yield


def read_features(
    path: Path, layer: str | None, needs_crs: bool = True, kind: str = ""
) -> Features:
    """All of a file's features, each of them whole, or a refusal that names the broken ones."""
    with quietly():
        try:
            layers = chosen_layers(path, layer, kind)
            refuse_broken(path, layers[0].validation.broken)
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
    return replace(features, unclosed=tuple(layers[0].validation.unclosed))


def _read_layer(path: Path, layer: VectorLayer) -> Features:
    meta, ids, wkb, values = ogr().raw.read(
        layer.address, layer=layer.index_in_file, force_2d=True, return_fids=True
    )
    columns = dict(zip(meta["fields"], values, strict=True))
    if layer.is_kml_folder:
        columns.setdefault(FOLDER, np.full(len(ids), layer.name, object))
    shapes = shapely.from_wkb(wkb, on_invalid="fix")
    crs = CRS.from_user_input(meta["crs"]) if meta["crs"] else CRS()
    features = Features(path, crs, shapes, ids, columns, layer.is_kml_folder)
    if (held := layer.validation.features) not in (None, len(ids)):
        raise DataError(
            f"{path} holds {held:,} features, but reads as {len(ids):,}. Save it as one "
            "FeatureCollection, with one list of `features`"
        )
    _refuse_unread(features, wkb)
    return features


def _refuse_unread(features: Features, wkb: np.ndarray) -> None:
    """The faults that show only once a geometry is parsed."""
    written = features.column("WKT") if features.path.suffix.lower() == ".csv" else None
    is_unread = shapely.is_missing(features.shapes) & (wkb if written is None else written).astype(
        bool
    )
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
