"""`assess`: from a map and its reference, to the files of corrected areas."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import shapely

from cryobench.core.errors import DataError, SettingsError
from cryobench.core.progress import log
from cryobench.datasets.pairs import VECTOR_SUFFIXES
from cryobench.experiment.exports import File
from cryobench.geo.vectors.features import Features
from cryobench.geo.vectors.overlay import read_overlay
from cryobench.mapping.accuracy.estimating import COLUMNS, ZONE_COLUMNS, Assessment, Tally
from cryobench.mapping.accuracy.points import REFERENCE
from cryobench.mapping.accuracy.reference import Reference, open_reference
from cryobench.mapping.map_files import open_map
from cryobench.mapping.staging import staging
from cryobench.mapping.zones import Zones, as_zones
from cryobench.mapping.zoning import Zoning
from cryobench.render.tables import csv_text
from cryobench.storage.guard import Guard


def assess(
    map_file: File,
    points: "File | Reference",
    out: File | None = None,
    *,
    reference: "File | Reference | None" = None,
    zones: "Zones | File | None" = None,
    zone_field: str | None = None,
    skip_unlabelled: bool = False,
    classes: Sequence[str] = (),
    pixel_size: float | None = None,
) -> Assessment:
    """Correct a map's areas by the true classes at random points, and give them 95 % intervals.

    This is what `cryobench assess` does, and docs/areas.md gives the method. The intervals cover
    the choice of points, and not errors in their labels.

    Args:
        map_file: The map that the points were drawn from.
        points: The file that `sample` wrote, labelled by eye unless `reference` is given. Polygons
            or a raster in its place are compared with every pixel, with no sampling error.
        out: A folder for assessment.csv, assessment.json and, with zones, assessment.zones.csv.
            Without it, nothing is written.
        reference: Polygons or a raster that label the points, as a path or a `Reference`.
        zones: A file of polygons, or what `read_zones` gives, for the areas of each zone.
        zone_field: The field that names the zones, if `zones` is a file.
        skip_unlabelled: Go on without the points that have no label or were deleted. That biases
            the areas if they are the ones that were hard to tell.
        classes: The names of the map's values, in order, if the map has lost them.
        pixel_size: In metres, for a map with no georeferencing.

    Returns:
        An `Assessment`, with the corrected areas and the map's accuracy.

    Raises:
        CryobenchError: If a file cannot be read, if a point is unlabelled, misspelt, moved,
            deleted or from another map, or if a mapped class has under two labelled points. Also
            if `reference` is given and `points` holds no points.

    Example:
        found = cryobench.assess("maps/scene.tif", "points.gpkg", "assessment")
        for row in found.classes:
            print(row["class"], row["area_km2"], row["low_km2"], row["high_km2"])
    """
    points = points if isinstance(points, Reference) else Reference(points)
    features = _points_in(Path(points.file), points.layer)
    if features is None and reference is not None:
        raise SettingsError(
            f"--reference gives points their classes, and {points.file} holds no points"
        )
    source, zones = points if features is None else reference, as_zones(zones, zone_field)
    with ExitStack() as stack:
        file = stack.enter_context(open_map(Path(map_file), classes, pixel_size))
        tally = Tally(file, Zoning(zones, file.surface) if zones else None)
        given = source if source is None or isinstance(source, Reference) else Reference(source)
        truth = stack.enter_context(open_reference(given, file)) if given else None
        if features is not None:
            found = tally.of_sample(features, points.field or REFERENCE, truth, skip_unlabelled)
        else:
            assert truth
            found = tally.of_every_pixel(truth)
    for warning in found.warnings:
        log.warning("%s", warning)
    if out is not None:
        sources = {"points": features and features.path, "reference": given and given.file}
        made_from = {key: Path(path).name for key, path in sources.items() if path}
        _write(Path(out), found, {"map": file.path.name, "settings": file.settings, **made_from})
    return found


def _points_in(path: Path, layer: str | None) -> Features | None:
    """None if it holds polygons, or is a raster."""
    if not path.is_file():
        raise DataError(f"{path} is absent")
    if path.suffix.lower() not in VECTOR_SUFFIXES:
        return None
    features = read_overlay(path, layer, "Point")
    if not len(features.ids):
        raise DataError(f"{path} is empty. Draw points with `cryobench sample`")
    return None if (shapely.get_dimensions(features.shapes) == 2).any() else features


def _write(folder: Path, found: Assessment, made_from: dict[str, Any]) -> None:
    facts = {"counts": found.counts, "overall_accuracy": found.overall, "warnings": found.warnings}
    texts = {
        "assessment.csv": csv_text(COLUMNS, found.classes),
        "assessment.json": json.dumps(made_from | facts, indent=2),
    } | ({"assessment.zones.csv": csv_text(ZONE_COLUMNS, found.zones)} if found.zones else {})
    with staging(Guard(folder, "assessment")) as (_, made):
        for name, text in texts.items():
            (made / name).write_bytes(text.encode())
    if not found.zones:
        (folder / "assessment.zones.csv").unlink(missing_ok=True)
