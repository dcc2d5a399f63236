"""The files that a mapped scene leaves."""

import csv
import datetime
import io
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

import rasterio
from filelock import FileLock
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioError

from cryobench.core.errors import StoreError
from cryobench.mapping import geotiffs
from cryobench.mapping.earlier import Earlier
from cryobench.mapping.scene_pass import ScenePass
from cryobench.mapping.survey import Areas
from cryobench.render.colours import class_colours
from cryobench.render.tables import csv_text, inert
from cryobench.storage.folder import FolderStore

EXTRAS = (".gpkg", ".quicklook.png", ".probabilities.tif")
AREAS = "areas.csv"
# A file with only the first columns is extended.
FIRST_AREA_COLUMNS = ("scene", "class", "pixels", "share", "area_km2", "warnings")
AREA_COLUMNS = (*FIRST_AREA_COLUMNS, "date", "observed")
# Enough for a strip of a wide scene. GDAL would otherwise keep all that it reads and writes.
GDAL_CACHE_BYTES = 2**28


class Wanted(NamedTuple):
    probabilities: bool
    polygons: bool
    areas: bool
    quicklook: bool


@dataclass(frozen=True)
class Map:
    """`pixels` and `area_km2` are by class. There are no areas unless the pixel size is known.

    `observed` is the share of the scene's footprint that got a class, from 0 to 1.
    `unfamiliar` is the share of that which is unlike any pixel in training, if the model can tell.
    """

    path: Path
    pixels: dict[str, int]
    area_km2: dict[str, float] | None
    warnings: list[str]
    date: datetime.date | None = None
    observed: float = 1.0
    unfamiliar: float | None = None


def write_map(mapping: ScenePass, folder: Path, wanted: Wanted) -> Map:
    """Nothing appears in `folder` until all of it is made."""
    model, scene = mapping.model, mapping.scene
    stem = scene.stem
    path, colours = folder / f"{stem}.tif", class_colours(len(model.classes))
    flags = wanted.polygons, wanted.quicklook, wanted.probabilities
    extras = {f"{stem}{ending}": flag for ending, flag in zip(EXTRAS, flags, strict=True)}
    earlier = Earlier(path, scene.identity)
    earlier.check(name for name, is_wanted in extras.items() if is_wanted)
    # An earlier map's rows must not outlive it.
    notes_areas = bool(_noted_areas(folder, strict=wanted.areas)) or wanted.areas
    areas = Areas(scene.georeference, len(model.classes), mapping.pixel_size)

    with _staging(folder) as (scratch, made):
        _write_strips(mapping, areas, scratch, wanted.probabilities)
        draft, where, valid = scratch / "classes", scene.georeference, int(areas.pixels.sum())
        vectors, picture, chances = (made / name for name in extras)
        if wanted.polygons:
            from cryobench.mapping.polygons import write_vectors

            ground = where, scene.shape, mapping.pixel_size
            write_vectors(draft, vectors, model.classes, model.front, *ground)
        if wanted.quicklook:
            from cryobench.mapping.quicklook import write_quicklook

            write_quicklook(mapping.thumbnail, model, stem, picture)
        if wanted.probabilities:
            geotiffs.publish(scratch / "probabilities", chances, where, "average", valid)
        if areas.square_metres is None and (wanted.areas or wanted.polygons):
            mapping.warn("it is not georeferenced, so it has no areas in km2. Give --pixel-size")
        if old := [name for name, flag in extras.items() if not flag and (folder / name).exists()]:
            mapping.warn(f"{', '.join(old)} in {folder} is left from an earlier map")

        tags = {"MODEL_SHA256": model.tensors_sha256, "WARNINGS": "; ".join(mapping.warnings)}
        observed = valid / max(scene.footprint_pixels, valid, 1)
        tags |= {"OBSERVED": f"{observed:.6f}"} | ({"DATE": str(scene.date)} if scene.date else {})
        if mapping.unfamiliar is not None:
            tags["UNFAMILIAR"] = f"{mapping.unfamiliar:.4f}"
        geotiffs.name_classes(draft, model.classes, colours, tags | earlier.tags(made.iterdir()))
        geotiffs.publish(draft, made / path.name, where, "mode", valid)
        geotiffs.write_legend(made / path.name, model.classes)
        # A GIS would go on showing the old map from these.
        for raster, ending in product(made.glob("*.tif"), (".ovr", ".aux.xml")):
            (folder / f"{raster.name}{ending}").unlink(missing_ok=True)

    km2 = None if areas.square_metres is None else (areas.square_metres / 1e6).tolist()
    result = Map(
        path,
        dict(zip(model.classes, areas.pixels.tolist(), strict=True)),
        None if km2 is None else dict(zip(model.classes, km2, strict=True)),
        mapping.warnings,
        scene.date,
        observed,
        mapping.unfamiliar,
    )
    if notes_areas:
        _note_areas(folder, stem, result)
    return result


@contextmanager
def _staging(folder: Path) -> Iterator[tuple[Path, Path]]:
    """A folder for scratch, and one whose files move to `folder` if the block ends well."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(".partial", ".", folder) as scratch,
            rasterio.Env(GDAL_CACHEMAX=GDAL_CACHE_BYTES),
        ):
            (made := Path(scratch) / "made").mkdir()
            yield Path(scratch), made
            for file in made.iterdir():
                file.replace(folder / file.name)
    except (OSError, RasterioError, CPLE_BaseError) as error:
        cause = getattr(error, "strerror", None) or error.__cause__ or error
        raise StoreError(f"cannot write in {folder}: {cause}") from error


def _write_strips(mapping: ScenePass, areas: Areas, scratch: Path, probabilities: bool) -> None:
    shape, names = mapping.scene.shape, mapping.model.classes
    with ExitStack() as stack:
        write = stack.enter_context(
            geotiffs.drafting(scratch / "classes", shape, ["class"], "uint8")
        )
        if probabilities:
            drafted = geotiffs.drafting(scratch / "probabilities", shape, names, "float32")
            write_probabilities = stack.enter_context(drafted)
        for strip, classes in mapping:
            write(strip.box, classes[None])
            areas.add(strip.box, classes)
            if probabilities:
                write_probabilities(strip.box, strip.probabilities)


def _noted_areas(folder: Path, strict: bool = True) -> list[dict[str, str]]:
    text = (FolderStore(folder).read_bytes(AREAS) or b"").decode("utf-8-sig", "replace")
    table = csv.DictReader(io.StringIO(text, newline=""))
    if tuple(table.fieldnames or AREA_COLUMNS) in (AREA_COLUMNS, FIRST_AREA_COLUMNS):
        return list(table)
    if strict:
        raise StoreError(f"{folder / AREAS} has other columns than cryobench's. Move it away")
    return []


def _note_areas(folder: Path, stem: str, found: Map) -> None:
    """Replaces this scene's rows, and keeps those of other scenes."""
    files, total = FolderStore(folder), sum(found.pixels.values())
    rows: list[dict[str, object]] = [
        {
            "scene": stem,
            "class": name,
            "pixels": pixels,
            "share": pixels / total if total else None,
            "area_km2": found.area_km2[name] if found.area_km2 else None,
            "warnings": "; ".join(found.warnings),
            "date": found.date,
            "observed": found.observed,
        }
        for name, pixels in found.pixels.items()
    ]
    with FileLock(folder / f".{AREAS}.lock"):
        others = [row for row in _noted_areas(folder) if row["scene"] != inert(stem)]
        files.write_bytes(AREAS, csv_text(AREA_COLUMNS, [*others, *rows]).encode())
