"""`assess`: from a map and its reference, to the files of corrected areas."""

import json
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import shapely

from cryobench.analysis.accuracy.estimating import (
    COLUMNS,
    ZONE_COLUMNS,
    Assessment,
    Reference,
    Tally,
    open_reference,
)
from cryobench.analysis.accuracy.sampling import REFERENCE
from cryobench.core.errors import DataError, File, SettingsError
from cryobench.core.hashing import content_key
from cryobench.core.progress import log
from cryobench.geo.vectors.features import Features
from cryobench.geo.vectors.placing import read_overlay
from cryobench.geo.vectors.sources import VECTOR_SUFFIXES
from cryobench.predict.map_files import open_map, staging
from cryobench.predict.zonal import Zones, Zoning, as_zones
from cryobench.render.tables import csv_text
from cryobench.storage.folder import FolderStore
from cryobench.storage.guard import NOT_NOTED, Guard, Written, checksum, keep

TABLE, FACTS, BY_ZONE = "assessment.csv", "assessment.json", "assessment.zones.csv"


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
    force: bool = False,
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
        force: Replace files in `out` that you edited, or that are the assessment of another map or
            by other points or another reference. They go to its folder kept/.

    Returns:
        An `Assessment`, with the corrected areas and the map's accuracy.

    Raises:
        CryobenchError: If a file cannot be read, if a point is unlabelled, misspelt, moved,
            deleted or from another map, or if a mapped class has under two labelled points. Also
            if `reference` is given and `points` holds no points, or if `out` holds files that only
            `force` replaces.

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
        names = {key: Path(path).name for key, path in sources.items() if path}
        made_from: dict[str, Any] = {"map": file.path.name, "settings": file.settings, **names}
        # Two people's labels of one draw are often in files of one name.
        places = [
            os.path.relpath(Path(p).resolve(), file.path.resolve()) for p in sources.values() if p
        ]
        options = given and asdict(given) | {"file": None, "values": dict(given.values or {})}
        guard = Guard(
            Path(out),
            "assessment",
            force,
            source=(key := content_key(file.path.name, tally.key, places, options)),
            of_another="the assessment of another map, or by other points or another reference",
            unrecorded=lambda: _unrecorded(Path(out), made_from, found, key),
        )
        _write(guard, found, made_from | {"zones_key": zones and zones.key})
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


def _earlier_facts(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        facts = dict(json.loads((folder / FACTS).read_bytes()))
        return facts if {"map", "counts", "overall_accuracy"} <= facts.keys() else {}
    return {}


def _unrecorded(
    folder: Path, made_from: dict[str, Any], found: Assessment, key: str
) -> Written | None:
    """Version 0.1 noted only names. A map of the same name would have had other counts."""
    if not (facts := _earlier_facts(folder)):
        return None
    is_same = False
    with suppress(LookupError, TypeError):
        is_same = all(
            facts.get(name) == made_from.get(name) for name in ("map", "points", "reference")
        ) and all(
            facts["counts"][mapped][true] <= number
            for mapped, row in found.counts.items()
            for true, number in row.items()
        )
    checksums = dict.fromkeys((TABLE, FACTS, BY_ZONE), NOT_NOTED)
    return Written(source=key if is_same else "another", checksums=checksums)


def _write(guard: Guard, found: Assessment, made_from: dict[str, Any]) -> None:
    """An earlier table by zone stays while it is true. Otherwise it goes to kept/, unless the new
    one is of the same zones."""
    files, earlier = FolderStore(guard.folder), _earlier_facts(guard.folder)
    facts = made_from | {
        "counts": found.counts,
        "overall_accuracy": found.overall,
        "trained_on": found.trained_on,
        "untrained_overall_accuracy": found.untrained_overall,
        "note": found.classes[0]["note"],
        "warnings": found.warnings,
    }
    contents = {TABLE: csv_text(COLUMNS, found.classes).encode()}
    is_ours = checksum(files, BY_ZONE) == guard.written.checksums.get(BY_ZONE, NOT_NOTED)
    if found.zones:
        contents[BY_ZONE] = csv_text(ZONE_COLUMNS, found.zones).encode()
    kept = guard.check([FACTS, *contents])
    if is_ours and found.zones and facts["zones_key"] != earlier.get("zones_key"):
        keep(files, {BY_ZONE} - {*kept})
    elif is_ours and not (found.zones or kept) and contents[TABLE] == files.read_bytes(TABLE):
        contents[BY_ZONE] = files.read_bytes(BY_ZONE) or b""
        facts["zones_key"] = earlier.get("zones_key")
    with staging(guard) as (_, made):
        for name, content in (contents | {FACTS: json.dumps(facts, indent=2).encode()}).items():
            (made / name).write_bytes(content)
