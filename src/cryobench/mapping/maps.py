"""The files that a mapped scene leaves."""

import datetime
import json
import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import shapely

from cryobench.core.progress import count, few
from cryobench.core.tiling import abutting
from cryobench.experiment.exports import AreaBias
from cryobench.geo.surface import Surface
from cryobench.mapping import geotiffs, map_files
from cryobench.mapping.area_tables import AREAS, ZONES
from cryobench.mapping.areas import Areas, ZoneArea
from cryobench.mapping.caveats import bias_columns, bias_in_words, percent
from cryobench.mapping.earlier import Earlier
from cryobench.mapping.polygons import write_vectors
from cryobench.mapping.scene_pass import ScenePass
from cryobench.mapping.scenes import Scene
from cryobench.mapping.specks import LeastArea, remove_specks
from cryobench.mapping.staging import staging
from cryobench.mapping.zones import KEPT, Zones, kept_zones
from cryobench.mapping.zoning import Zoning
from cryobench.render.colours import class_colours
from cryobench.storage.guard import Guard

EXTRAS = (".gpkg", ".quicklook.png", ".probabilities.tif", ".doubt.tif")
# Beyond this share of the map, --min-area was probably given in another unit.
WARN_SHARE_REMOVED = 0.2


class Wanted(NamedTuple):
    """`settings` are the user's choices that bear on the map, to be recorded with it."""

    probabilities: bool
    polygons: bool
    areas: bool
    quicklook: bool
    doubt: bool
    zones: Zones | None
    min_area: LeastArea | None
    settings: dict[str, Any]


@dataclass(frozen=True)
class Map:
    """`pixels` and `area_km2` are by class. There are no areas unless the pixel size is known.

    `observed` is the share of the scene's footprint that got a class, from 0 to 1.
    `unfamiliar` is the share of that which is unlike any pixel in training, if the model can tell.
    `bias` is the model's error in each class's area on held-out labels, if it was measured.
    `zones` has the areas of each zone by its name, and `settings` are those that made the map.
    """

    path: Path
    pixels: dict[str, int]
    area_km2: dict[str, float] | None
    warnings: list[str]
    date: datetime.date | None = None
    observed: float = 1.0
    unfamiliar: float | None = None
    bias: AreaBias | None = None
    zones: dict[str, ZoneArea] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)


def write_map(mapping: ScenePass, folder: Path, wanted: Wanted) -> Map:
    """Nothing appears in `folder` until all of it is made."""
    model, scene, where = mapping.model, mapping.scene, mapping.scene.georeference
    path = folder / f"{scene.stem}.tif"
    flags = wanted.polygons, wanted.quicklook, wanted.probabilities, wanted.doubt
    extras = {f"{scene.stem}{ending}": flag for ending, flag in zip(EXTRAS, flags, strict=True)}
    earlier = Earlier(path, scene.identity)
    earlier.check(name for name, is_wanted in extras.items() if is_wanted)
    # An earlier map's rows must not outlive it.
    notes_areas = AREAS.is_in(folder, wanted.areas) or wanted.areas
    notes_zones = ZONES.is_in(folder, bool(wanted.zones)) or wanted.zones
    surface = Surface(where, scene.shape, mapping.pixel_size)
    zoning = Zoning(wanted.zones, surface) if wanted.zones else None
    least_pixels = wanted.min_area.pixels(surface) if wanted.min_area else 0

    with staging(Guard(folder, f"maps/{scene.stem}", True)) as (scratch, made):
        draft = scratch / "classes"
        _write_strips(mapping, scratch, wanted)
        removed = remove_specks(draft, least_pixels)
        result = _measured(mapping, draft, path, surface, zoning, wanted)
        valid = sum(result.pixels.values())
        if removed > WARN_SHARE_REMOVED * valid:
            mapping.warn(f"--min-area {wanted.min_area} changed {percent(removed / valid)} of it")
        if old := [name for name, flag in extras.items() if not flag and (folder / name).exists()]:
            mapping.warn(f"{', '.join(old)} in {folder} is left from an earlier map")

        kept = kept_zones(folder) if wanted.zones else None
        if (
            wanted.zones
            and kept
            and kept.key != wanted.zones.key
            and ZONES.has_others(folder, scene.stem)
        ):
            mapping.warn(f"its zones or buffer are not those of the other scenes in {ZONES.name}")

        vectors, picture, *rasters = (made / name for name in extras)
        if wanted.polygons:
            seen = f"{percent(result.observed)} of the scene was observed."
            caveat = f"{seen} {bias_in_words(model.area_bias, model.classes)}"
            ground = where, scene.shape, mapping.pixel_size
            write_vectors(draft, vectors, model.classes, model.front, *ground, zoning, caveat)
        if wanted.quicklook:
            from cryobench.mapping.quicklook import write_quicklook

            write_quicklook(mapping, result, surface, zoning, picture)
        for name, target in zip(("probabilities", "doubt"), rasters, strict=True):
            if extras[target.name]:
                geotiffs.publish(scratch / name, target, where, "average", valid)

        tags = _tags(mapping, result) | earlier.tags(made.iterdir())
        geotiffs.name_classes(draft, model.classes, class_colours(len(model.classes)), tags)
        geotiffs.publish(draft, made / path.name, where, "mode", valid)
        geotiffs.write_legend(made / path.name, model.classes)
        if wanted.zones:
            wanted.zones.keep(made / KEPT)

    if notes_areas:
        AREAS.replace_rows(folder, scene.stem, _area_rows(result))
    if notes_zones:
        ZONES.replace_rows(folder, scene.stem, _zone_rows(result))
    return result


def _write_strips(mapping: ScenePass, scratch: Path, wanted: Wanted) -> None:
    shape, names = mapping.scene.shape, mapping.model.classes
    with ExitStack() as stack:
        write, write_chances, write_doubt = (
            stack.enter_context(geotiffs.drafting(scratch / name, shape, *kind)) if flag else None
            for name, flag, kind in (
                ("classes", True, (["class"], "uint8")),
                ("probabilities", wanted.probabilities, (names, "float32")),
                ("doubt", wanted.doubt, (["doubt"], "float32")),
            )
        )
        assert write
        for strip, classes in mapping:
            write(strip.box, classes[None])
            if write_chances or write_doubt:
                chances = strip.probabilities(mapping.temperature)
            if write_chances:
                write_chances(strip.box, chances)
            if write_doubt:
                write_doubt(strip.box, 1 - chances.max(axis=0, keepdims=True))


def _measured(
    mapping: ScenePass,
    draft: Path,
    path: Path,
    surface: Surface,
    zoning: Zoning | None,
    wanted: Wanted,
) -> Map:
    """From the raster as it will be written, so that all outputs agree."""
    model, scene = mapping.model, mapping.scene
    areas = Areas(surface, model.classes, zoning)
    with geotiffs.reading_draft(draft) as read:
        for box in abutting(*scene.shape, map_files.TILE):
            areas.add(box, classes := read(box))
            mapping.thumbnail.add_classes(box, classes)
    whole, zones = areas.whole, areas.by_zone
    if whole.area_km2 is None and (wanted.areas or wanted.polygons or zoning):
        mapping.warn("it is not georeferenced, so it has no areas in km2. Give --pixel-size")
    if zoning:
        held = areas.pixels[:-1].any(axis=1)
        if tiny := list(compress(zones, ~held & (zoning.beyond == 0))):
            too_small = f"{count(len(tiny), 'zone')} too small to hold a pixel's centre"
            mapping.warn(f"nothing was observed of {too_small}: {few(tiny)}")
        elif not held.any():
            mapping.warn(f"no zone of {zoning.zones.path.name} lies on it. Check their coordinates")
    valid = sum(whole.pixels.values())
    return Map(
        path,
        whole.pixels,
        whole.area_km2,
        mapping.warnings,
        scene.date,
        valid / max(scene.footprint_pixels, valid, 1),
        mapping.unfamiliar,
        model.area_bias,
        zones,
        mapping.settings | wanted.settings,
    )


def _tags(mapping: ScenePass, made: Map) -> dict[str, str]:
    model = mapping.model
    tags = {
        map_files.MODEL: model.tensors_sha256,
        map_files.SETTINGS: json.dumps(made.settings),
        map_files.BIAS: made.bias and made.bias.model_dump_json(),
        map_files.FRONT: model.front and json.dumps(model.front[:2]),
        map_files.WARNINGS: "; ".join(made.warnings),
        map_files.OBSERVED: f"{made.observed:.6f}",
        map_files.DATE: made.date,
        map_files.UNFAMILIAR: None if made.unfamiliar is None else f"{made.unfamiliar:.4f}",
    }
    if isinstance(scene := mapping.scene, Scene) and 0 < scene.footprint_pixels < math.prod(
        scene.shape
    ):
        hull = shapely.MultiPoint(scene.outline).convex_hull.simplify(1)
        tags[map_files.FOOTPRINT] = json.dumps(shapely.get_coordinates(hull).tolist())
    return {key: str(value) for key, value in tags.items() if value is not None}


def _class_rows(made: Map, area: ZoneArea) -> Iterator[dict[str, object]]:
    total = sum(area.pixels.values())
    for name, pixels in area.pixels.items():
        yield {
            "date": made.date,
            "class": name,
            "pixels": pixels,
            "share": pixels / total if total else None,
            "area_km2": area.area_km2[name] if area.area_km2 else None,
            "observed": area.observed,
            **bias_columns(made.bias, name),
        }


def _area_rows(made: Map) -> Iterator[dict[str, object]]:
    notes = {"warnings": "; ".join(made.warnings), "settings": json.dumps(made.settings)}
    whole = ZoneArea(made.pixels, made.area_km2, made.observed)
    return (row | notes for row in _class_rows(made, whole))


def _zone_rows(made: Map) -> Iterator[dict[str, object]]:
    for name, area in made.zones.items():
        yield from (row | {"zone": name} for row in _class_rows(made, area))
