"""The `where` setting: choose features by their attributes, in OGR SQL."""

import io
import re

import numpy as np
import shapely

from cryobench.core.errors import DataError, unknown
from cryobench.geo.vectors.features import Features, quietly
from cryobench.geo.vectors.sources import ogr

KINDS = {"O": "text", "M": "date"}
MOST_VALUES_SHOWN = 6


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
    with quietly():
        ogr().raw.write(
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
            *_, (rows,) = ogr().raw.read(
                table.getvalue(),
                sql=f"SELECT cryobench_row FROM features WHERE ({where})",
                read_geometry=False,
            )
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
