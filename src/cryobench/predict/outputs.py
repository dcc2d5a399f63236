"""The files that mapped scenes leave in a folder."""

import json
import math
import time
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, Self

import shapely

from cryobench.core.hashing import content_key
from cryobench.core.progress import count, few, log
from cryobench.core.tiling import abutting
from cryobench.geo.surface import Surface
from cryobench.inference.trained_ground import trained_on_tag
from cryobench.predict import map_files, records
from cryobench.predict.map_files import staging
from cryobench.predict.mapper import ScenePass
from cryobench.predict.records import (
    AREAS,
    DOUBT,
    EXTRAS,
    POLYGONS,
    PROBABILITIES,
    QUICKLOOK,
    ZONES,
    Map,
    MapRecord,
    Samples,
    check_tables,
    update_tables,
)
from cryobench.predict.scenes import Scene
from cryobench.predict.sieve import LeastArea, sieve
from cryobench.predict.vectors import write_vectors
from cryobench.predict.zonal import ZONES_USED, Areas, ZoneArea, Zones, Zoning
from cryobench.render.areas import percent
from cryobench.render.pictures import class_colours
from cryobench.storage.folder import FolderStore
from cryobench.storage.guard import NOT_NOTED, Guard, Written, checksum

# Beyond this share of the map, --min-area was probably given in another unit.
WARN_SHARE_REMOVED = 0.2
# Of many scenes' time, the most that goes on keeping the tables current between them.
SHARE_FOR_TABLES = 0.02


class OutputOptions(NamedTuple):
    """What the user asks for beside each map."""

    probabilities: bool
    polygons: bool
    areas: bool
    quicklook: bool
    doubt: bool
    zones: Zones | None
    min_area: LeastArea | None
    force: bool


class MapFolder:
    """Writes maps into a folder. On leaving it, the folder's tables agree with all its maps."""

    def __init__(self, folder: Path, options: OutputOptions) -> None:
        self._folder, self._files, self._options = folder, FolderStore(folder), options
        self._tables = list(compress((AREAS, ZONES), (options.areas, options.zones)))
        self._has_written, self._tables_due = False, 0.0

    def __enter__(self) -> Self:
        if not self._options.force:
            check_tables(self._folder, self._tables)
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_written:
            update_tables(self._folder, self._tables)
            if self._options.zones:
                self._show_zones()

    def write(self, mapping: ScenePass) -> Map:
        """Nothing of a map appears until all of it is made. One that is made again keeps its zones
        and its other files, so that none is lost and none is left from the earlier map."""
        if self._has_written and (start := time.monotonic()) > self._tables_due:
            update_tables(self._folder, self._tables)
            self._tables_due = start + (time.monotonic() - start) / SHARE_FOR_TABLES
        scene, options, files = mapping.scene, self._options, self._files
        path = self._folder / f"{scene.stem}.tif"
        guard = Guard(
            self._folder,
            f"maps/{scene.stem}",
            options.force,
            source=(source := content_key(scene.identity)),
            of_another="the map of another file",
            unrecorded=partial(records.written_by_tags, path),
        )
        written = guard.written
        had = written.checksums if written.source == source else {}
        asked = options.polygons, options.quicklook, options.probabilities, options.doubt
        extras = [
            ending
            for ending, is_asked in zip(EXTRAS, asked, strict=True)
            if is_asked or ((name := scene.stem + ending) in had and guard.is_intact(name))
        ]
        guard.check([path.name, *(scene.stem + ending for ending in extras)])
        zones, zones_key, zoned_by = self._zones_for(scene.stem, is_again=bool(had))
        mapping.settings |= zoned_by | (
            {"min_area": str(options.min_area)} if options.min_area else {}
        )
        surface = Surface(scene.georeference, scene.shape, mapping.pixel_size)
        zoning = Zoning(zones, surface) if zones else None

        with staging(guard) as (scratch, made):
            result = _drafted(mapping, scratch, extras, path, surface, zoning, options)
            is_new = self._mind_samples(guard, scratch / "classes", path)
            keys = {map_files.SCENE: source} | ({map_files.ZONES: zones_key} if zones_key else {})
            _publish(mapping, result, extras, surface, zoning, keys, scratch, made)
            staged = FolderStore(made)
            record = MapRecord(
                of_file=checksum(staged, path.name) or "",
                date=result.date,
                whole=ZoneArea(result.pixels, result.area_km2, result.observed),
                zones=result.zones,
                zones_key=zones_key,
                bias=result.bias,
                warnings=result.warnings,
                settings=result.settings,
            )
            staged.write(records.record_name(scene.stem), record)
        if is_new:
            files.delete(records.samples_name(scene.stem))
        self._has_written = True
        return result

    @cached_property
    def _zones_key(self) -> str:
        assert self._options.zones
        return records.store_zones(self._files, self._options.zones)

    def _zones_for(
        self, stem: str, is_again: bool
    ) -> tuple[Zones | None, str | None, dict[str, Any]]:
        """With their key, and the settings that name them. Files go by name, as maps are shared."""
        if zones := self._options.zones:
            buffer = {"buffer": zones.buffer} if zones.buffer else {}
            return zones, self._zones_key, {"zones": zones.path.name} | buffer
        # The record outlasts a map that she has moved away.
        earlier = is_again and (
            records.record_of(self._files, stem)
            or self._files.read_unless_damaged(records.record_name(stem), MapRecord)
        )
        if not earlier:
            return None, None, {}
        named = {key: own for key, own in earlier.settings.items() if key in ("zones", "buffer")}
        zones = records.stored_zones(self._files, earlier.zones_key)
        return (zones, earlier.zones_key, named) if zones else (None, None, {})

    def _mind_samples(self, guard: Guard, draft: Path, path: Path) -> bool:
        """Points were drawn from a map's very pixels. Returns whether those are to change."""
        samples = self._files.read_unless_damaged(records.samples_name(path.stem), Samples)
        is_unknown = guard.written.checksums.get(path.name) == NOT_NOTED
        if not (samples or is_unknown) or map_files.have_same_pixels(path, draft):
            guard.reproduced.add(path.name)
            return False
        if samples:
            guard.claims[path.name] = (
                f"would change, and the points in {few(samples.points)} are of use only with it "
                "as it is"
            )
        return True

    def _show_zones(self) -> None:
        """The latest zones, for a GIS and for `series`."""
        files, stored = self._files, records.zones_name(self._zones_key)
        unknown = Written(checksums={ZONES_USED: NOT_NOTED})
        guard = Guard(self._folder, "zones", force=True, unrecorded=lambda: unknown)
        if checksum(files, ZONES_USED) == checksum(files, stored):
            return
        if records.are_zones_mixed(files, self._zones_key):
            log.warning("some scenes in %s have other zones, or another buffer", ZONES.name)
        with staging(guard) as (_, made):
            (made / ZONES_USED).write_bytes(files.local_path(stored).read_bytes())


def _drafted(
    mapping: ScenePass,
    scratch: Path,
    extras: list[str],
    path: Path,
    surface: Surface,
    zoning: Zoning | None,
    options: OutputOptions,
) -> Map:
    """Maps the scene into `scratch`, and measures that raster, so that all outputs agree."""
    model, scene, draft = mapping.model, mapping.scene, scratch / "classes"
    least_pixels = options.min_area.pixels(surface) if options.min_area else 0
    _write_strips(mapping, scratch, extras)
    removed = sieve(draft, least_pixels)
    areas = Areas(surface, model.classes, zoning)
    with map_files.reading_draft(draft) as read:
        for box in abutting(*scene.shape, map_files.TILE):
            areas.add(box, classes := read(box))
            mapping.thumbnail.add_classes(box, classes)
    whole, zones = areas.whole, areas.by_zone
    if not surface.has_size and (options.areas or POLYGONS in extras or zoning):
        mapping.warn("it is not georeferenced, so it has no areas in km2. Give --pixel-size")
    if zoning:
        held = areas.pixels[:-1].any(axis=1)
        if tiny := list(compress(zones, ~held & (zoning.beyond == 0))):
            too_small = f"{count(len(tiny), 'zone')} too small to hold a pixel's centre"
            mapping.warn(f"nothing was observed of {too_small}: {few(tiny)}")
        elif not held.any():
            file = mapping.settings["zones"]
            mapping.warn(f"no zone of {file} lies on it. Check their coordinates")
    valid = sum(whole.pixels.values())
    if removed > WARN_SHARE_REMOVED * valid:
        mapping.warn(f"--min-area {options.min_area} changed {percent(removed / valid)} of it")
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
        mapping.settings,
    )


def _write_strips(mapping: ScenePass, scratch: Path, extras: list[str]) -> None:
    shape, names = mapping.scene.shape, mapping.model.classes
    with ExitStack() as stack:
        write, write_chances, write_doubt = (
            stack.enter_context(map_files.drafting(scratch / name, shape, *kind)) if flag else None
            for name, flag, kind in (
                ("classes", True, (["class"], "uint8")),
                (PROBABILITIES, PROBABILITIES in extras, (names, "float32")),
                (DOUBT, DOUBT in extras, (["doubt"], "float32")),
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


def _publish(
    mapping: ScenePass,
    result: Map,
    extras: list[str],
    surface: Surface,
    zoning: Zoning | None,
    keys: dict[str, str],
    scratch: Path,
    made: Path,
) -> None:
    """Each file carries the map's warnings, since any of them may be passed on alone."""
    model, where, draft = mapping.model, surface.where, scratch / "classes"
    target, valid = made / result.path.name, sum(result.pixels.values())
    warnings = {map_files.WARNINGS: "; ".join(result.warnings)}
    for ending in extras:
        extra = made / f"{target.stem}{ending}"
        if ending == POLYGONS:
            ground = where, surface.shape, mapping.pixel_size
            caption = result.caption(model.classes)
            write_vectors(draft, extra, model.classes, model.front, *ground, zoning, caption)
        elif ending == QUICKLOOK:
            from cryobench.predict.quicklook import write_quicklook

            write_quicklook(mapping, result, surface, zoning, extra)
        else:
            map_files.publish(scratch / ending, extra, where, "average", valid, **warnings)
    with map_files.reading_draft(draft) as read:
        pixels = map_files.pixels_checksum(map(read, abutting(*surface.shape, map_files.TILE)))
    tags = _tags(mapping, result, surface) | warnings | keys | {map_files.PIXELS: pixels}
    map_files.name_classes(draft, model.classes, class_colours(len(model.classes)), tags)
    map_files.publish(draft, target, where, "mode", valid)
    map_files.write_legend(target, model.classes)


def _tags(mapping: ScenePass, made: Map, surface: Surface) -> dict[str, str]:
    model = mapping.model
    tags = {
        map_files.MODEL: model.tensors_sha256,
        map_files.SETTINGS: json.dumps(made.settings),
        map_files.BIAS: made.bias and made.bias.model_dump_json(),
        map_files.FRONT: model.front and json.dumps(model.front[:2]),
        map_files.OBSERVED: f"{made.observed:.6f}",
        map_files.DATE: made.date,
        map_files.UNFAMILIAR: None if made.unfamiliar is None else f"{made.unfamiliar:.4f}",
        map_files.TRAINED_ON: trained_on_tag(model, surface),
    }
    if isinstance(scene := mapping.scene, Scene) and 0 < scene.footprint_pixels < math.prod(
        scene.shape
    ):
        hull = shapely.MultiPoint(scene.outline).convex_hull.simplify(1)
        tags[map_files.FOOTPRINT] = json.dumps(shapely.get_coordinates(hull).tolist())
    return {key: str(value) for key, value in tags.items() if value is not None}
