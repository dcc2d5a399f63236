"""GLIMS outlines, whose one layer mixes glaciers with their rock, debris and lakes."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import shapely

from cryobench.geo.labels.classes import STRAY
from cryobench.geo.notes import FileNote, noted
from cryobench.geo.vectors.features import Features
from cryobench.geo.vectors.globe import moved, offsets, polygons_in, without, wrap_of
from cryobench.geo.vectors.polygons import Polygons, polygons_of
from cryobench.geo.vectors.where import fields_in

LINE_TYPE = "line_type"
GLACIER, ROCK, DEBRIS = "glac_bound", "intrnl_rock", "debris_cov"
# What tells one outline of a glacier from another, the surer first.
SURVEY_FIELDS = ("src_date", "anlys_id")


def line_types(features: Features) -> np.ndarray | None:
    """None unless the file has GLIMS's glaciers."""
    column = features.column(LINE_TYPE)
    types = np.array([str(value).strip().lower() for value in (() if column is None else column)])
    return types if GLACIER in types.tolist() else None


def glims_polygons(
    features: Features, types: np.ndarray, chosen: np.ndarray, labels: np.ndarray, where: str | None
) -> tuple[Polygons, np.ndarray, np.ndarray]:
    """The polygons to draw, with the rock cut out of the ice. Then, for each feature, its label
    and whether it is drawn over the glaciers whatever the order of the classes."""
    labels, is_glacier = labels.copy(), types == GLACIER
    of_glaciers = np.unique(labels[is_glacier])
    has_own_class = ~is_glacier & (labels != STRAY) & ~np.isin(labels, of_glaciers)
    if len(of_glaciers) == 1:
        labels[(types == DEBRIS) & (labels == STRAY)] = of_glaciers[0]
    is_ice = chosen & (is_glacier | (types == DEBRIS))
    is_hole = (types == ROCK) & ~(has_own_class & chosen) & is_ice.any()
    asked_for = LINE_TYPE in map(str.lower, fields_in(where, features))
    drawn = chosen & ~is_hole & (is_ice | has_own_class | asked_for)

    polygons = polygons_of(features, np.flatnonzero(drawn))
    rock = polygons_of(features, np.flatnonzero(is_hole))
    left_out = np.flatnonzero(chosen & ~drawn & ~is_hole)
    fact = (
        f"left out as neither glacier nor its rock ({LINE_TYPE} "
        f"{', '.join(np.unique(types[left_out]))}). To use any, set `field: {LINE_TYPE}` or `where`"
    )
    notes = [
        *polygons.notes,
        *(note for note in rock.notes if note not in polygons.notes),
        *noted(features.path, "labels left out", "feature", fact, features.named(left_out)),
        *_several_dates(features, np.flatnonzero(chosen & is_glacier)),
    ]
    shapes = _without_rock(polygons, is_ice, rock, chosen, _surveys(features, where))
    shapes, index = polygons_in(shapes)
    polygons = replace(polygons, shapes=shapes, rows=polygons.rows[index], notes=notes)
    return polygons, labels, has_own_class & (types != "basin_bound")


def _surveys(features: Features, where: str | None) -> np.ndarray:
    """For each feature, what its rock has in common with it."""
    columns = [found for name in SURVEY_FIELDS if (found := features.column(name)) is not None]
    # Without GLIMS's own dates, the filter may name the user's. An area is no date.
    named = [features.columns[k] for k in fields_in(where, features) if k.lower() != LINE_TYPE]
    columns = columns[:1] or [column for column in named if column.dtype.kind != "f"]
    return np.array([str([str(c[row]) for c in columns]) for row in range(len(features.ids))])


def _without_rock(
    polygons: Polygons, is_ice: np.ndarray, rock: Polygons, chosen: np.ndarray, surveys: np.ndarray
) -> np.ndarray:
    """Rock is matched by place and date, because it may carry a neighbouring glacier's id."""
    wrap, shapes = wrap_of(polygons.features.crs), polygons.shapes.copy()
    stones, hosts = np.concatenate(
        [polygons.tree.query(moved(rock.shapes, east), "intersects") for east in offsets(wrap)], 1
    )
    # A small glacier may lie on a large outcrop.
    fits = shapely.area(rock.shapes)[stones] < shapely.area(shapely.convex_hull(shapes))[hosts]
    fits &= is_ice[polygons.rows[hosts]]
    stones, hosts = stones[fits], hosts[fits]
    same = surveys[rock.rows[stones]] == surveys[polygons.rows[hosts]]
    has_no_match = chosen[rock.rows[stones]] & ~np.isin(stones, stones[same])
    holes = defaultdict(list)
    for stone, host in zip(stones[same | has_no_match], hosts[same | has_no_match], strict=True):
        holes[host].append(stone)
    for host, found in holes.items():
        shapes[host] = without(shapes[host], rock.shapes[found], wrap)
    return shapes


def _several_dates(features: Features, rows: np.ndarray) -> list[FileNote]:
    if (glaciers := features.column("glac_id")) is None:
        return []
    for name in SURVEY_FIELDS:
        if (column := features.column(name)) is None:
            continue
        found = defaultdict(set)
        for row in rows:
            found[glaciers[row]].add(str(column[row]).partition("T")[0])
        cases = [f"{k} ({', '.join(sorted(v))})" for k, v in found.items() if k and len(v) > 1]
        if cases:
            fact = (
                f"outlined more than once, so ice in any of the outlines counts. Choose those of "
                f"your images' date with `where`, by `{name}`"
            )
            return noted(features.path, "several dates", "glacier", fact, cases)
    return []
