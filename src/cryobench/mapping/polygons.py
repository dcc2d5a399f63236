"""A map's polygons and front lines, as a GeoPackage."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cryobench.core.boxes import Box
from cryobench.datasets.declaration import FrontClasses
from cryobench.geo.georeference import Georeference
from cryobench.geo.surface import Surface
from cryobench.geo.vectors.tracing import traced
from cryobench.geo.vectors.writing import writing_geopackage
from cryobench.mapping.fronts import front_lines
from cryobench.mapping.geotiffs import reading_draft
from cryobench.mapping.zoning import NO_ZONE, Zoning


def write_vectors(
    draft: Path,
    target: Path,
    classes: Sequence[str],
    front: FrontClasses | None,
    where: Georeference,
    shape: tuple[int, int],
    metres: float | None,
    zoning: Zoning | None = None,
    caveat: str = "",
) -> None:
    """`draft` is the map in pixel coordinates. Polygons end where their zone does, and a size that
    is not known is null. `caveat` is what a reader of the areas must know."""
    surface, names = Surface(where, shape, metres), np.array(classes, object)
    zones = np.array([None, *(zoning.zones.names if zoning else ())], object)
    with reading_draft(draft) as read, writing_geopackage(target, where.map_crs) as package:

        def codes(box: Box) -> np.ndarray:
            values = read(box).astype(np.int32)
            places = zoning.numbered(box) - NO_ZONE if zoning else 0
            return np.where(values < len(names), places * len(names) + values, -1)

        for polygons, found in traced(codes, shape):
            places, values = np.divmod(found, len(names))
            km2 = surface.areas(polygons) / (1e6 if surface.has_size else np.nan)
            fields = {"class": names[values], "value": values, "area_km2": km2}
            fields |= {"zone": zones[places]} if zoning else {}
            package.add("polygons", "Polygon", surface.on_map(polygons), fields, caveat)
        if front:
            lines, km = front_lines(read, surface, *map(classes.index, (front.ice, front.water)))
            package.add("fronts", "LineString", surface.on_map(lines), {"length_km": km})
