"""Labels from georeferenced polygons, in any format and coordinate system."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from cryobench.core.errors import DataError
from cryobench.geo.labels import glims
from cryobench.geo.labels.classes import STRAY, ShapeMask, labels_of, refuse_strays
from cryobench.geo.labels.nesting import nesting_notes
from cryobench.geo.notes import NOTHING_MATCHES, FileNote, noted
from cryobench.geo.reading.layers import Layer
from cryobench.geo.reading.masks import LabelRules
from cryobench.geo.vectors.features import FOLDER, Features, read_features
from cryobench.geo.vectors.placing import place
from cryobench.geo.vectors.polygons import Polygons, polygons_of
from cryobench.geo.vectors.sources import files_of
from cryobench.geo.vectors.where import matching, nothing_matches


class Outlines:
    """A polygon file with a class for each polygon. A later class wins an overlap."""

    def __init__(self, path: Path, rules: LabelRules) -> None:
        features = read_features(path, rules.layer)
        chosen, labels = matching(features, rules.where), _labels(features, rules)
        if (types := glims.line_types(features)) is not None:
            polygons, labels, on_top = glims.glims_polygons(
                features, types, chosen, labels, rules.where
            )
        else:
            polygons, on_top = polygons_of(features, np.flatnonzero(chosen)), np.zeros_like(chosen)
        if rules.field is not None:
            rows = np.unique(polygons.rows)
            strays = features.values(rules.field)[rows[labels[rows] == STRAY]]
            refuse_strays(path, f"polygons have {rules.field} values", strays, rules.legend)

        self._notes = [*polygons.notes, *_folders_as_one(polygons, rules)]
        if types is None:
            self._notes += nesting_notes(polygons, labels, list(rules.legend.classes))
        if rules.where is not None and len(chosen) and not chosen.any():
            # One image's own file may well have nothing of the kind, so the survey decides.
            fact = nothing_matches(features, rules.where)
            self._notes += noted(path, NOTHING_MATCHES, "file", fact, [str(path)])
        order = np.lexsort((labels[polygons.rows], on_top[polygons.rows]))
        self._polygons = replace(polygons, shapes=polygons.shapes[order], rows=polygons.rows[order])
        self._labels, self._rules = labels[self._polygons.rows].astype(np.uint8), rules
        self._has_first_class = 0 in self._labels

    def on(self, image: Layer) -> ShapeMask:
        path = self._polygons.features.path
        if image.grid is None or image.grid.crs is None:
            raise DataError(
                f"{image.path} is not georeferenced, so the polygons of {path} cannot be placed "
                "on it. Georeference it, or use raster masks, LabelMe or COCO"
            )
        placed = place(self._polygons, image.grid, image.shape)
        return ShapeMask(
            files_of(path), placed, self._labels, self._rules, self._has_first_class, self._notes
        )


def _labels(features: Features, rules: LabelRules) -> np.ndarray:
    legend = rules.legend
    if rules.field is not None:
        return labels_of(features.values(rules.field).tolist(), legend)
    last, codes = list(legend.classes.items())[-1]
    if 0 in codes:
        raise DataError(
            f"the polygons of {features.path} would be the last class, '{last}', whose value "
            "0 suggests the background. List the polygons' class last"
        )
    return np.full(len(features.ids), len(legend.classes) - 1)


def _folders_as_one(polygons: Polygons, rules: LabelRules) -> list[FileNote]:
    features = polygons.features
    if not features.is_kml or rules.field or rules.where:
        return []
    folders = list(dict.fromkeys(features.columns[FOLDER][polygons.rows]))
    fact = (
        f"read as one class, '{list(rules.legend.classes)[-1]}'. If they differ, choose with "
        f"`layer` or `where`, or set `field: {FOLDER}`"
    )
    return noted(features.path, "KML folders", "folder", fact, folders) if len(folders) > 1 else []
