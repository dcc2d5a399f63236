"""The GeoPackage of a series' fronts."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import shapely

from cryobench.geo.vectors.writing import writing_geopackage
from cryobench.mapping.fronts import front_lines
from cryobench.mapping.series import tables
from cryobench.mapping.series.stack import Stack
from cryobench.mapping.series.termini import Terminus

FRONT_LINES = "series.fronts.gpkg"


def write_lines(
    stack: Stack,
    sides: tuple[int, int],
    termini: Sequence[Terminus],
    set_aside: Sequence[str],
    made: Path,
) -> list[np.ndarray]:
    """Returns each date's fronts, in columns and rows."""
    surface, dates, found = stack.surface, np.array(stack.dates, "datetime64[D]"), []
    with writing_geopackage(made / FRONT_LINES, surface.where.map_crs) as package:
        lengths = []
        for index, reason in enumerate(set_aside):
            lines, km = front_lines(partial(stack.read, index), surface, *sides)
            found.append(lines[: 0 if reason else None])
            lengths.append(km[: len(found[-1])])
        fields = {"date": dates.repeat(list(map(len, found))), "length_km": np.concatenate(lengths)}
        package.add("fronts", "LineString", surface.on_map(np.concatenate(found)), fields)
        for own in termini:
            used = np.isfinite(own.positions)
            fields = {
                "date": dates[used],
                "front": np.full(used.sum(), own.gauge.name, object),
                f"position_{tables.length_unit(stack)}": own.positions[used],
            }
            points = surface.on_map(shapely.points(own.points[used]))
            package.add("positions", "Point", points, fields)
    return found
