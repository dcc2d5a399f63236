"""The files that mapped scenes leave in a folder."""

import json
import math
import time
import zlib
from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, Self

import shapely

from cryobench.core.diagnostics import Diagnostic
from cryobench.core.hashing import content_key
from cryobench.core.progress import log
from cryobench.core.text import count, few
from cryobench.inference.trained_ground import trained_on_tag
from cryobench.predict import map_files, records
from cryobench.predict.map_files import Draft, staging
from cryobench.predict.mosaic import Mosaic
from cryobench.predict.prediction import Prediction
from cryobench.predict.records import Map
from cryobench.predict.sieve import LeastArea, sieve
from cryobench.predict.vectors import write_vectors
from cryobench.predict.zonal import ZONES_USED, Areas, Zones, Zoning
from cryobench.render.areas import percent
from cryobench.render.pictures import class_colours
from cryobench.storage import migrations
from cryobench.storage.folder import FolderStore
from cryobench.storage.guard import OverwriteGuard, checksum

# The endings of a map's files.
CLASSES, POLYGONS, QUICKLOOK = ".tif", ".gpkg", ".quicklook.png"
PROBABILITIES, DOUBT = ".probabilities.tif", ".doubt.tif"
EXTRAS = POLYGONS, QUICKLOOK, PROBABILITIES, DOUBT

# Beyond this share of the map, --min-area was probably given in another unit.
WARN_SHARE_SIEVED = 0.2
# Of many scenes' time, the most that goes on keeping the tables current between them.
SHARE_FOR_TABLES = 0.02


class OutputOptions(NamedTuple):
    """The first four ask for the EXTRAS. `mosaic` is the stem of one map of all the scenes, and
    `force` replaces files that are the user's."""

    polygons: bool
    quicklook: bool
    probabilities: bool
    doubt: bool
    areas: bool
    zones: Zones | None
    min_area: LeastArea | None
    mosaic: str | None
    force: bool


class MapFolder:
    """Writes maps into a folder. On leaving it, the folder's tables agree with all its maps."""

    def __init__(self, folder: Path, options: OutputOptions) -> None:
        self._folder, self._files, self._options = folder, FolderStore(folder), options
        self._tables = list(compress(records.TABLES, (options.areas, options.zones)))
        self._has_written, self._tables_due = False, 0.0

    def __enter__(self) -> Self:
        if not self._options.force:
            records.check_tables(self._folder, self._tables)
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_written:
            records.update_tables(self._folder, self._tables)
            if self._options.zones:
                self._show_zones()

    def write(self, prediction: Prediction) -> Map:
        """Nothing of a map appears until all of it is made. One that is made again keeps its zones
        and its other files, so that none is lost and none is left from the earlier map."""
        if self._has_written and (start := time.monotonic()) > self._tables_due:
            records.update_tables(self._folder, self._tables)
            self._tables_due = start + (time.monotonic() - start) / SHARE_FOR_TABLES
        stem, source = prediction.scene.stem, content_key(prediction.scene.identity)
        path, options = self._folder / f"{stem}{CLASSES}", self._options
        guard, extras, is_again = self._guard(path, source)
        zones, zones_key, zoned_by = self._zones_for(stem, is_again)
        zoning = Zoning(zones, prediction.surface) if zones else None
        prediction.settings |= zoned_by
        if options.min_area:
            prediction.settings["min_area"] = str(options.min_area)

        with staging(guard) as (scratch, made), ExitStack() as stack:
            least = options.min_area.pixels(prediction.surface) if options.min_area else 0
            drafts = _predicted(prediction, extras, scratch, stack)
            sieved = sieve(drafts[CLASSES].file, least)
            areas, crc = _measured(prediction, drafts[CLASSES], zoning)
            result = self._described(prediction, areas, sieved, POLYGONS in extras, path)
            is_changed = self._mind_samples(guard, drafts[CLASSES], path)
            keys = {map_files.SCENE: source, map_files.ZONES: zones_key, map_files.PIXELS: crc}
            if POLYGONS in extras:
                model, caption = prediction.model, result.caption(prediction.model.classes)
                ground = prediction.surface, model.classes, model.front, zoning
                write_vectors(made / f"{stem}{POLYGONS}", drafts[CLASSES].read, *ground, caption)
            if QUICKLOOK in extras:
                # Only now, since matplotlib is slow to import.
                from cryobench.predict.quicklook import write_quicklook

                write_quicklook(made / f"{stem}{QUICKLOOK}", prediction, result, zoning)
            # Each file carries the warnings, since any of them may be passed on alone.
            warnings = {map_files.WARNINGS: map_files.in_one_line(result.diagnostics)}
            for ending, draft in drafts.items():
                tags = _tags(prediction, result, keys) if ending == CLASSES else {}
                draft.publish(made / f"{stem}{ending}", tags | warnings)
            records.write_record(FolderStore(made), result, zones_key)
        if is_changed:
            self._files.delete(records.samples_name(stem))
        self._has_written = True
        return result

    def _guard(self, path: Path, source: str) -> tuple[OverwriteGuard, list[str], bool]:
        """With the endings of the map's other files, and whether its scene was mapped before."""
        names = {path.stem + ending: ending for ending in EXTRAS}
        guard = OverwriteGuard(
            self._folder,
            f"maps/{path.stem}",
            self._options.force,
            source=source,
            of_another="the map of another file",
            unrecorded=lambda: migrations.unrecorded_map(
                path, *records.tags_of(path), names, partial(checksum, self._files)
            ),
        )
        written, asked = guard.written, [*compress(names, self._options[: len(EXTRAS)])]
        had = written.checksums if written.source == source else {}
        wanted = [
            name for name in names if name in asked or (name in had and guard.is_intact(name))
        ]
        guard.check([path.name, *wanted])
        return guard, [names[name] for name in wanted], bool(had)

    def _described(
        self, prediction: Prediction, areas: Areas, sieved: int, has_polygons: bool, path: Path
    ) -> Map:
        """`sieved` is the number of pixels that the sieve changed."""
        scene, options, whole = prediction.scene, self._options, areas.whole
        if not prediction.surface.has_size and (options.areas or has_polygons or areas.zoning):
            message = "it is not georeferenced, so it has no areas in km2. Give --pixel-size"
            prediction.warn(Diagnostic("no pixel size", message))
        if areas.zoning:
            _check_zones(prediction, areas.zoning, areas)
        valid = sum(whole.pixels.values())
        if sieved > WARN_SHARE_SIEVED * valid:
            message = f"--min-area {options.min_area} changed {percent(sieved / valid)} of it"
            prediction.warn(Diagnostic("sieve", message))
        return Map(
            path,
            whole.pixels,
            whole.area_km2,
            prediction.diagnostics,
            scene.date,
            valid / max(scene.footprint_pixels, valid, 1),
            prediction.unfamiliar,
            prediction.model.area_bias,
            areas.by_zone,
            prediction.settings,
        )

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
            or self._files.read_unless_damaged(records.record_name(stem), records.MapRecord)
        )
        if not earlier:
            return None, None, {}
        named = {key: own for key, own in earlier.settings.items() if key in ("zones", "buffer")}
        zones = records.stored_zones(self._files, earlier.zones_key)
        return (zones, earlier.zones_key, named) if zones else (None, None, {})

    def _mind_samples(self, guard: OverwriteGuard, draft: Draft, path: Path) -> bool:
        """Points were drawn from a map's very pixels. Returns whether those are to change."""
        samples = self._files.read_unless_damaged(records.samples_name(path.stem), records.Samples)
        is_unknown = guard.written.checksums.get(path.name) == migrations.NOT_NOTED
        if not (samples or is_unknown) or draft.has_pixels_of(path):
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
        if checksum(files, ZONES_USED) == checksum(files, stored):
            return
        if records.are_zones_mixed(files, self._zones_key):
            log.warning("some scenes in %s have other zones, or another buffer", records.ZONES.name)
        earlier = partial(migrations.unnoted, [ZONES_USED])
        guard = OverwriteGuard(self._folder, "zones", force=True, unrecorded=earlier)
        with guard.replacing() as (_, made):
            (made / ZONES_USED).write_bytes(files.local_path(stored).read_bytes())


def _predicted(
    prediction: Prediction, extras: list[str], scratch: Path, stack: ExitStack
) -> dict[str, Draft]:
    """Runs the model, and returns the rasters that it fills, by their endings."""
    surface, names = prediction.surface, prediction.model.classes
    legend = dict(zip(names, class_colours(len(names)), strict=True))
    kinds = {PROBABILITIES: (names, {}), DOUBT: (["doubt"], {}), CLASSES: (["class"], legend)}
    drafts = {
        ending: stack.enter_context(closing(Draft(scratch / ending, surface, *kind)))
        for ending, kind in kinds.items()
        if ending in (CLASSES, *extras)
    }
    for strip, classes in prediction:
        drafts[CLASSES].write(strip.box, classes[None])
        if len(drafts) > 1:
            chances = strip.probabilities(prediction.temperature)
        if PROBABILITIES in drafts:
            drafts[PROBABILITIES].write(strip.box, chances)
        if DOUBT in drafts:
            drafts[DOUBT].write(strip.box, 1 - chances.max(axis=0, keepdims=True))
    return drafts


def _measured(prediction: Prediction, draft: Draft, zoning: Zoning | None) -> tuple[Areas, int]:
    """With the checksum of its pixels. The thumbnail takes them too, as the sieve left them."""
    areas, crc = Areas(prediction.surface, prediction.model.classes, zoning), 0
    for box in map_files.tiles(prediction.surface.shape):
        areas.add(box, classes := draft.read(box))
        prediction.thumbnail.add_classes(box, classes)
        crc = zlib.crc32(classes.tobytes(), crc)
    return areas, crc


def _check_zones(prediction: Prediction, zoning: Zoning, areas: Areas) -> None:
    held = areas.pixels[:-1].any(axis=1)
    if tiny := list(compress(zoning.zones.names, ~held & (zoning.beyond == 0))):
        too_small = f"{count(len(tiny), 'zone')} too small to hold a pixel's centre"
        prediction.warn(Diagnostic("zones", f"nothing was observed of {too_small}: {few(tiny)}"))
    elif not held.any():
        message = f"no zone of {prediction.settings['zones']} lies on it. Check their coordinates"
        prediction.warn(Diagnostic("zones", message))


def _tags(prediction: Prediction, made: Map, keys: Mapping[str, object]) -> dict[str, str]:
    model, scene = prediction.model, prediction.scene
    tags = {
        **keys,
        map_files.MODEL: model.tensors_sha256,
        map_files.SETTINGS: json.dumps(made.settings),
        map_files.BIAS: made.bias and made.bias.model_dump_json(),
        map_files.FRONT: model.front and json.dumps(model.front[:2]),
        map_files.OBSERVED: f"{made.observed:.6f}",
        map_files.DATE: made.date,
        map_files.UNFAMILIAR: None if made.unfamiliar is None else f"{made.unfamiliar:.4f}",
        map_files.TRAINED_ON: trained_on_tag(model, prediction.surface),
    }
    if not isinstance(scene, Mosaic) and 0 < scene.footprint_pixels < math.prod(scene.shape):
        hull = shapely.MultiPoint(scene.outline).convex_hull.simplify(1)
        tags[map_files.FOOTPRINT] = json.dumps(shapely.get_coordinates(hull).tolist())
    return {key: str(value) for key, value in tags.items() if value is not None}
