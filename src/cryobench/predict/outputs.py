"""The files that a prediction leaves in a folder: its map, and what is asked for beside that."""

import json
import math
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from typing import NamedTuple, Self

import shapely

from cryobench.core.bands import band_kind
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
from cryobench.render.pictures import class_colours
from cryobench.render.words import percent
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
    """`mosaic` is the stem of one map of all the scenes. `force` replaces the user's files."""

    polygons: bool
    quicklook: bool
    probabilities: bool
    doubt: bool
    areas: bool
    zones: Zones | None
    min_area: LeastArea | None
    mosaic: str | None
    force: bool

    @property
    def extras(self) -> list[str]:
        asked = self.polygons, self.quicklook, self.probabilities, self.doubt
        return list(compress(EXTRAS, asked))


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
        path = self._folder / f"{stem}{CLASSES}"
        guard, extras, is_again = self._guard(path, source)
        zones, zones_key = self._zones_for(prediction, is_again)
        writer = _MapWriter(prediction, self._options, extras, zones)
        with staging(guard) as (scratch, made), ExitStack() as open_drafts:
            classes = writer.draft(scratch, open_drafts)
            result = writer.measure(path)
            is_changed = self._mind_samples(guard, classes, path)
            writer.publish(result, made, {map_files.SCENE: source, map_files.ZONES: zones_key})
            records.write_record(FolderStore(made), result, zones_key)
        if is_changed:
            self._files.delete(records.samples_name(stem))
        self._has_written = True
        return result

    def _guard(self, path: Path, source: str) -> tuple[OverwriteGuard, list[str], bool]:
        """With the endings of the map's other files, and whether its scene was mapped before."""
        names = {ending: path.stem + ending for ending in EXTRAS}
        guard = OverwriteGuard(
            self._folder,
            f"maps/{path.stem}",
            self._options.force,
            source=source,
            of_another="the map of another file",
            unrecorded=lambda: migrations.unrecorded_map(
                path, *records.tags_of(path), names.values(), partial(checksum, self._files)
            ),
        )
        written = guard.written
        had = written.checksums if written.source == source else {}
        extras = [
            ending
            for ending, name in names.items()
            if ending in self._options.extras or (name in had and guard.is_intact(name))
        ]
        guard.check([path.name, *(names[ending] for ending in extras)])
        return guard, extras, bool(had)

    @cached_property
    def _zones_key(self) -> str:
        assert self._options.zones
        return records.store_zones(self._files, self._options.zones)

    def _zones_for(self, prediction: Prediction, is_again: bool) -> tuple[Zones | None, str | None]:
        """With their key. The settings name them by their file alone, as maps are shared."""
        files, stem, settings = self._files, prediction.scene.stem, prediction.settings
        if zones := self._options.zones:
            settings |= {"zones": zones.path.name}
            settings |= {"buffer": zones.buffer} if zones.buffer else {}
            return zones, self._zones_key
        # The record outlasts a map that she has moved away.
        earlier = is_again and (records.record_of(files, stem) or records.last_record(files, stem))
        if not (earlier and (zones := records.stored_zones(files, earlier.zones_key))):
            return None, None
        settings |= {k: own for k, own in earlier.settings.items() if k in ("zones", "buffer")}
        return zones, earlier.zones_key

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


class _MapWriter:
    """Makes the files of one map in three steps. All come from one raster, so that they agree."""

    def __init__(
        self, prediction: Prediction, options: OutputOptions, extras: list[str], zones: Zones | None
    ) -> None:
        self._prediction, self._options, self._extras = prediction, options, extras
        self._zoning = Zoning(zones, prediction.surface) if zones else None
        self._drafts: dict[str, Draft] = {}
        self._sieved = self._crc = 0

    def draft(self, scratch: Path, stack: ExitStack) -> Draft:
        """Runs the model and the sieve. Returns the draft of the classes."""
        prediction, drafts, least = self._prediction, self._drafts, 0
        surface, names = prediction.surface, prediction.model.classes
        if min_area := self._options.min_area:
            prediction.settings["min_area"], least = str(min_area), min_area.pixels(surface)
        legend = dict(zip(names, class_colours(names), strict=True))
        kinds = {PROBABILITIES: (names, {}), DOUBT: (["doubt"], {}), CLASSES: (["class"], legend)}
        for ending, kind in kinds.items():
            if ending in (CLASSES, *self._extras):
                drafts[ending] = Draft(scratch / ending, surface, *kind)
                stack.callback(drafts[ending].close)
        for strip, classes in prediction:
            drafts[CLASSES].write(strip.box, classes[None])
            if len(drafts) > 1:
                chances = strip.probabilities(prediction.temperature)
            if PROBABILITIES in drafts:
                drafts[PROBABILITIES].write(strip.box, chances)
            if DOUBT in drafts:
                drafts[DOUBT].write(strip.box, 1 - chances.max(axis=0, keepdims=True))
        self._sieved = sieve(drafts[CLASSES].file, least)
        return drafts[CLASSES]

    def measure(self, path: Path) -> Map:
        prediction, scene = self._prediction, self._prediction.scene
        areas = Areas(prediction.surface, prediction.model.classes, self._zoning)
        for box in map_files.tiles(scene.shape):
            areas.add(box, classes := self._drafts[CLASSES].read(box))
            prediction.thumbnail.add_classes(box, classes)
            self._crc = zlib.crc32(classes.tobytes(), self._crc)
        valid = sum(areas.whole.pixels.values())
        for found in self._diagnostics(areas, valid):
            prediction.warn(found)
        return Map(
            path,
            areas.whole.pixels,
            areas.whole.area_km2,
            prediction.diagnostics,
            scene.date,
            valid / max(scene.footprint_pixels, valid, 1),
            prediction.unfamiliar,
            prediction.model.area_bias,
            areas.by_zone,
            prediction.settings,
            not scene.hides_cloud and "optical" in map(band_kind, prediction.model.meanings),
        )

    def publish(self, made: Map, folder: Path, keys: Mapping[str, str | None]) -> None:
        """Each file carries the map's warnings, since any of them may be passed on alone."""
        prediction, model, stem = self._prediction, self._prediction.model, made.path.stem
        if POLYGONS in self._extras:
            ground = self._drafts[CLASSES].read, prediction.surface, model.classes, model.front
            caption = made.caption(model.classes)
            write_vectors(folder / f"{stem}{POLYGONS}", *ground, self._zoning, caption)
        if QUICKLOOK in self._extras:
            # Only now, since matplotlib is slow to import.
            from cryobench.predict.quicklook import write_quicklook

            write_quicklook(folder / f"{stem}{QUICKLOOK}", prediction, made, self._zoning)
        warnings = {map_files.WARNINGS: map_files.in_one_line(made.diagnostics)}
        for ending, draft in self._drafts.items():
            tags = self._tags(made, keys) if ending == CLASSES else {}
            draft.publish(folder / f"{stem}{ending}", tags | warnings)

    def _diagnostics(self, areas: Areas, valid: int) -> Iterator[Diagnostic]:
        options, zoning, held = self._options, self._zoning, areas.pixels[:-1].any(axis=1)
        wants_areas = options.areas or POLYGONS in self._extras or zoning
        if wants_areas and not self._prediction.surface.has_size:
            message = "it is not georeferenced, so it has no areas in km2. Give --pixel-size"
            yield Diagnostic("no pixel size", message)
        if zoning and (tiny := list(compress(zoning.zones.names, ~held & (zoning.beyond == 0)))):
            too_small = f"{count(len(tiny), 'zone')} too small to hold a pixel's centre"
            yield Diagnostic("zones", f"nothing was observed of {too_small}: {few(tiny)}")
        elif zoning and not held.any():
            file = self._prediction.settings["zones"]
            yield Diagnostic("zones", f"no zone of {file} lies on it. Check their coordinates")
        if (share := self._sieved / max(valid, 1)) > WARN_SHARE_SIEVED:
            yield Diagnostic(
                "sieve", f"--min-area {options.min_area} changed {percent(share)} of it"
            )

    def _tags(self, made: Map, keys: Mapping[str, str | None]) -> dict[str, str]:
        model, scene = self._prediction.model, self._prediction.scene
        tags = {
            **keys,
            map_files.PIXELS: self._crc,
            map_files.MODEL: model.tensors_sha256,
            map_files.MODEL_NAME: model.provenance.get("model"),
            map_files.SETTINGS: json.dumps(made.settings),
            map_files.BIAS: made.bias and made.bias.model_dump_json(),
            map_files.FRONT: model.front and json.dumps(model.front[:2]),
            map_files.OBSERVED: f"{made.observed:.6f}",
            map_files.DATE: made.date,
            map_files.PASS: map_files.pass_tag(scene.taken, model.meanings),
            map_files.UNFAMILIAR: None if made.unfamiliar is None else f"{made.unfamiliar:.4f}",
            map_files.TRAINED_ON: trained_on_tag(model, self._prediction.surface),
        }
        if not isinstance(scene, Mosaic) and 0 < scene.footprint_pixels < math.prod(scene.shape):
            hull = shapely.MultiPoint(scene.outline).convex_hull.simplify(1)
            tags[map_files.FOOTPRINT] = json.dumps(shapely.get_coordinates(hull).tolist())
        return {key: str(value) for key, value in tags.items() if value is not None}
