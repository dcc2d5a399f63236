"""The scenes in what the user gave `predict`, opened as a model needs them, and how each differs
from those of its training."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

import numpy as np

from cryobench.core.bands import band_kind, canonical, covers, flags_in_force
from cryobench.core.errors import DataError, File, SettingsError
from cryobench.geo.assets import BUCKET, is_url
from cryobench.geo.cubes import cubes_of, is_xarray
from cryobench.geo.dates import settled
from cryobench.geo.rasters import load_array
from cryobench.geo.scenes import Scene, open_scene
from cryobench.geo.sensors import (
    may_be_renumbered,
    product_part,
    sensor_called,
    sensor_of,
    sensor_of_item,
)
from cryobench.geo.sensors.declaration import REFLECTANCE, Product
from cryobench.geo.sources import (
    PlainFile,
    SceneSource,
    UnopenedScene,
    Unreadable,
    find_sources,
    named_bands,
    takes_by_name,
)
from cryobench.geo.values import BACKSCATTER, Origin, Request, Units, ValueRules
from cryobench.inference.exports import ModelRecord, scene_bands
from cryobench.storage import migrations

if TYPE_CHECKING:
    import xarray as xr

LEVELS = {1: "at the top of the atmosphere (Level 1)", 2: "at the surface (Level 2)"}

Labelled: TypeAlias = "xr.DataArray | xr.Dataset"
# Several files are the bands of one scene.
Imagery: TypeAlias = "np.ndarray | Labelled | File | Sequence[File] | UnopenedScene"


def find_scenes(
    images: Sequence[File], model: ModelRecord, stack: bool = False
) -> list[UnopenedScene]:
    """The scenes in some files, products, arrays and URLs, in their order.

    With `stack` they are the parts of one scene. What cannot be read is listed all the same, and
    raises its error when it is opened.
    """
    given: list[str | Path] = [
        str(image) if is_url(image) or str(image).startswith(BUCKET) else Path(image)
        for image in images
    ]
    addresses = given if stack else list(dict.fromkeys(given))
    if not addresses:
        raise DataError("no image was given")
    wants_products = bool(model.origin and model.origin.units in ("reflectance", *BACKSCATTER))
    bands = scene_bands(model).meanings

    def may_join_product(path: Path) -> bool:
        """Not a band file that this model could take as a plain raster."""
        part = product_part(path.name)
        if part and len(part.bands) > 1:
            return takes_by_name(part, bands)
        is_band = bool(part and not part.is_metadata and (part.bands or stack))
        # Radar files may have been called anything, and been stacked with the product's DEM.
        sensor = sensor_of(path.name)
        has_its_names = not sensor.is_radar or covers(sensor.bands, bands)
        return (wants_products and has_its_names) or not (is_band and (stack or len(bands) == 1))

    sources = [source for _, source in find_sources(addresses, may_join_product)]
    if not stack or len(addresses) == 1:
        return [UnopenedScene(source.name, (source,)) for source in sources]
    if sum(isinstance(source, Product) for source in sources) > 1 or len(sources) > len(addresses):
        problem = f"{sources[0]} and the rest hold several scenes, which cannot be stacked as one"
        sources = [Unreadable(sources[0].name, f"{problem}. Give them one at a time")]
    return [UnopenedScene(sources[0].name, tuple(sources))]


def dated(scenes: Sequence[UnopenedScene], written: str | None) -> list[UnopenedScene]:
    """With the dates that their names give together, or by the user's format."""
    taken = settled([scene.taken for scene in scenes], [scene.stem for scene in scenes], written)
    return [replace(scene, dated=own) for scene, own in zip(scenes, taken, strict=True)]


def frames_in(files: Sequence[File]) -> list[UnopenedScene]:
    """The scenes that lie along the first axis of each of some .npy files."""
    frames = []
    for path in dict.fromkeys(map(Path, files)):
        if (
            path.suffix.lower() != ".npy"
            or not path.is_file()
            or (stack := load_array(path)).ndim < 3
        ):
            raise DataError(
                f"--frames takes .npy files of three or four dimensions, and {path} is none"
            )
        frames += [PlainFile(path, frame) for frame in range(len(stack))]
    return [UnopenedScene(frame.name, (frame,)) for frame in frames]


def scenes_of(image: Imagery, model: ModelRecord, name: str | None = None) -> list[UnopenedScene]:
    """The scenes of one argument in Python. `name` replaces the stem of their outputs."""
    if isinstance(image, UnopenedScene):
        return [image]
    if isinstance(image, np.ndarray):
        return [UnopenedScene(name or "the array", array=image)]
    if is_xarray(image):
        return [UnopenedScene(c.name, (c,)) for c in cubes_of(cast("Labelled", image), name)]
    files = [image] if isinstance(image, str | PathLike) else cast(Sequence[File], image)
    found = find_scenes(files, model, stack=True)
    if name and len(found) > 1:
        return [UnopenedScene(f"{name}_{scene.stem}", scene.parts) for scene in found]
    return [UnopenedScene(name, found[0].parts)] if name else found


def scenes_to_join(
    images: "Imagery | Sequence[Imagery]", model: ModelRecord
) -> list[UnopenedScene]:
    """The scenes of a mosaic. Here a list holds several scenes, and not the bands of one."""
    if not isinstance(images, list | tuple):
        return scenes_of(cast("Imagery", images), model)
    if all(isinstance(image, str | PathLike) for image in images):
        return find_scenes(images, model)
    return [scene for image in images for scene in scenes_of(image, model)]


class ReadOptions(NamedTuple):
    """What the user says of her scenes. `clouds` are quality flags, and None for the model's
    choice. `cloud_mask` and the files of `layers` may hold {stem}. `area` is an outline in
    degrees: None for any that `search` noted, and empty for the whole scene."""

    bands: Sequence[str] | None = None
    nodata: Sequence[float] | None = None
    clouds: Sequence[str] | None = None
    cloud_mask: File | None = None
    layers: Mapping[str, File | np.ndarray] = {}
    area: Sequence[tuple[float, float]] | None = None
    date_format: str | None = None
    pixel_size: float | None = None

    def layers_for(self, model: ModelRecord) -> dict[str, File | np.ndarray]:
        """By the model's own names."""
        given = {canonical(name): file for name, file in self.layers.items()}
        wanted = scene_bands(model).layers
        if lacking := [name for name in wanted if canonical(name) not in given]:
            options = " ".join(f"--layer {name}=FILE" for name in lacking)
            raise SettingsError(f"the model needs a layer beside each scene. Give {options}")
        if idle := [name for name in self.layers if canonical(name) not in map(canonical, wanted)]:
            takes = f"Its layers are {', '.join(wanted)}" if wanted else "It was trained with none"
            raise SettingsError(f"the model takes no layer called {idle[0]}. {takes}")
        return {name: given[canonical(name)] for name in wanted}

    def flags(self, model: ModelRecord) -> Sequence[str]:
        """The quality flags that hide a product's pixels."""
        chosen = self.clouds
        if chosen is None and not self.cloud_mask and model.origin:
            chosen = model.origin.clouds
        return flags_in_force(chosen, bool(self.cloud_mask))


@contextmanager
def open_for_model(
    listed: UnopenedScene, model: ModelRecord, reading: ReadOptions
) -> Iterator[Scene]:
    """Raises DataError for a scene that cannot be read, or does not fit the model."""
    if listed.problem:
        raise DataError(listed.problem)
    origin = model.origin or Origin()
    parts = (_in_units_of(model, part, reading) for part in listed.parts)
    listed = replace(
        listed,
        parts=tuple(parts),
        cloud_mask=PlainFile(_file_for(listed, reading.cloud_mask)) if reading.cloud_mask else None,
        layers={
            name: given if isinstance(given, np.ndarray) else _file_for(listed, given)
            for name, given in reading.layers_for(model).items()
        },
        area=reading.area,
    )
    wanted = scene_bands(model)
    as_written, guesses = (False, []) if model.origin else _guess_numbering(listed, model, reading)
    request = Request(
        bands=wanted.read,
        meanings=wanted.meanings,
        values=_values(listed, model, reading),
        flags=reading.flags(model),
        fill_advice="Tag it, or give --nodata={}",
        given=reading.bands,
        as_written=as_written,
        trained_on=next(iter(origin.sensors), ""),
        derivation=origin.derivation and wanted,
        pixel_size=reading.pixel_size,
    )
    with open_scene(listed, request) as scene:
        for guess in guesses:
            scene.warn("band numbers", guess)
        for product in listed.products:
            _compare_product(scene, product, model)
        if not listed.products:
            _compare_plain_file(scene, listed, model, reading)
        if doubt := listed.taken.doubt(listed.stem):
            scene.warn("no date", f"its map has no date, since {doubt}")
        if origin.own_cloud_masks and not listed.cloud_mask:
            scene.warn(
                "no cloud mask", "training had cloud masks of its own. Give one with --cloud-mask"
            )
        yield scene


def _file_for(listed: UnopenedScene, pattern: File) -> Path:
    path = Path(str(pattern).replace("{stem}", listed.stem))
    if not path.is_file():
        found = "is a folder. Name its files, as in scenes/*.tif" if path.is_dir() else "is absent"
        raise DataError(f"{path} {found}")
    return path


def _values(listed: UnopenedScene, model: ModelRecord, reading: ReadOptions) -> ValueRules:
    """The dataset's `scale` and `offset` are for its files' stored values."""
    rules = model.values
    is_calibrated = any(p.units != "digital numbers" or p.diagnostics for p in listed.products)
    if is_calibrated and not (model.origin and model.origin.units):
        rules = ValueRules(nodata=rules.nodata)
    if derivation := model.origin and model.origin.derivation:
        used = [band not in derivation.unused for band in derivation.read]
        by_band = {key: own for key, own in rules if key != "nodata" and len(own or ()) > 1}
        rules = rules.model_copy(update={k: tuple(compress(v, used)) for k, v in by_band.items()})
    if reading.nodata is None:
        return rules
    return rules.model_copy(update={"nodata": (*(rules.nodata or ()), *reading.nodata)})


def _in_units_of(model: ModelRecord, part: SceneSource, reading: ReadOptions) -> SceneSource:
    origin = model.origin or Origin()
    if isinstance(part, PlainFile) and (origin.units or origin.derivation):
        held = sensor_of(part.path.name).backscatter_in(part.path.name)
        if held and (wanted := _backscatter_of(model)) and held != wanted:
            raise DataError(
                f"{part} is in {held}, and the model was trained on {wanted}. Give the "
                "whole product, which is converted, with --area to clip it"
            )
    if not isinstance(part, Product):
        return part
    if part.units in BACKSCATTER:
        if not (units := _backscatter_of(model)) and part.units == "amplitude":
            raise DataError(
                f"{part} is in amplitude, and the model was trained on plain rasters that may have "
                "been in power. If they were in amplitude too, give its band files with --stack. "
                "If not, order it in power"
            )
        return part.as_backscatter(units or "power")
    if origin.units == "digital numbers":
        return _in_digital_numbers(origin, part)
    if origin.units and part.units == "digital numbers":
        why = ". ".join(own.message for own in part.diagnostics)
        raise DataError(f"{part} cannot be mapped by a model of reflectance: {why}")
    assets = [band.asset for band in part.bands.values()]
    if origin.units or not len({*assets}) == 1 < len(assets):
        return part
    # A provider's one file is also a plain raster, such as the model was trained on.
    if not (own := product_part(Path(assets[0].shown).name)):
        return part
    is_loose = assets[0].file and assets[0].file.suffix.lower() == own.ending
    return PlainFile(Path(assets[0].shown)) if reading.bands and is_loose else part.uncalibrated()


def _backscatter_of(model: ModelRecord) -> Units | None:
    """What its radar bands were read as. Of plain rasters, only decibels can be told: they are
    mostly negative."""
    origin = model.origin or Origin()
    if origin.units and origin.units in BACKSCATTER:
        return origin.units
    formulas = origin.derivation.formulas if origin.derivation else ()
    converted = {band for own in formulas if own.kind == "decibels" for band in own.of}
    means = zip(model.bands, model.normalisation.mean, strict=True)
    radar = [mean for band, mean in means if band_kind(band) == "radar" and band not in converted]
    if radar and max(radar) < 0:
        return "decibels"
    return "power" if converted else None


def _in_digital_numbers(origin: Origin, product: Product) -> Product:
    """A family of sensors may store Level 2 alike. Level 1 is each sensor's own."""
    trained_on = [sensor_called(name) for name in origin.sensors]
    scalings = {s.family: s.surface_scaling for s in trained_on if s.surface_scaling}
    if origin.levels == (2,) and len(scalings) == 1:
        [(family, (scale, offset))] = scalings.items()
        if product.sensor.family == family and product.level == 2:
            return product.uncalibrated()
        if product.units == "reflectance":
            return product.rescaled(1 / (REFLECTANCE * scale), -offset / scale)
    is_same_level = product.level in (origin.levels or [None])
    is_akin = product.level == 2 and product.sensor.family in {s.family for s in trained_on} - {""}
    if (product.sensor.name in origin.sensors or is_akin) and is_same_level:
        return product.uncalibrated()
    level = "".join(f", Level {level}" for level in origin.levels[:1])
    raise DataError(
        f"{product} cannot be put in the units that the model was trained on: the digital numbers "
        f"of {' and '.join(origin.sensors)}{level}. Train on whole products with their "
        f"{trained_on[0].metadata} files, which are read as reflectance"
    )


def _compare_product(scene: Scene, product: Product, model: ModelRecord) -> None:
    origin, ranges = model.origin or Origin(), model.band_ranges
    _compare_sensor(scene, product.sensor.name, origin)
    if product.level and origin.levels and product.level not in origin.levels:
        now, before = LEVELS[product.level], LEVELS[origin.levels[0]]
        scene.warn("other level", f"it is measured {now}, and in training {before}")
    if not origin.units and product.units == "reflectance":
        scene.warn(
            "unknown units",
            "it is read as reflectance x 10,000, and the model was trained on plain rasters whose "
            f"units are not known (from {np.min(ranges):.5g} to {np.max(ranges):.5g}). If those "
            "were others, such as digital numbers, this map is wrong: train on products, or give "
            "such files with --stack",
        )
    if product.units in BACKSCATTER and not _backscatter_of(model):
        scene.warn(
            "unknown units",
            "it is read as linear power, and the model was trained on plain rasters whose units "
            "are not known. If those were amplitude, this map is wrong: train on products, or give "
            "such files with --stack",
        )


def _compare_plain_file(
    scene: Scene, listed: UnopenedScene, model: ModelRecord, reading: ReadOptions
) -> None:
    origin, sensor = model.origin or Origin(), sensor_of(scene.first.path.name)
    if reading.clouds and not listed.flags_beside:
        scene.warn("clouds unused", "it is no product and has no flags, so --clouds is not used")
    elif sensor.name and reading.flags(model) and not scene.hides_cloud:
        scene.warn("no quality band", sensor.unmasked)
    _compare_sensor(scene, sensor.name, origin)
    if sensor.name and origin.units == "reflectance":
        scene.warn(
            "unknown units",
            "it is no product, so its values are taken for reflectance x 10,000, as in training. "
            "Check their units",
        )


def _compare_sensor(scene: Scene, sensor: str, origin: Origin) -> None:
    # An item's platform may have been noted as it was spelt, such as sentinel-1a.
    known = {name for own in origin.sensors for name in (own, sensor_of_item("", own).name)}
    if sensor and known and sensor not in known:
        scene.warn(
            "other sensor",
            f"the sensor differs: it is from {sensor}, and the model was trained on "
            f"{' and '.join(origin.sensors)}. Check the map against the image",
        )


def _guess_numbering(
    listed: UnopenedScene, model: ModelRecord, reading: ReadOptions
) -> tuple[bool, list[str]]:
    """For a model that recorded no origin: `Request.as_written`, and the warnings."""
    bands = model.bands
    if listed.products:
        is_unclear = listed.products[0].sensor.has_own_numbers and may_be_renumbered(bands)
        return False, [migrations.product_numbering_without_origin(bands)] if is_unclear else []
    names = [Path(str(part)).name for part in listed.parts] or [listed.stem]
    if not (sensor := sensor_of(names[0])).has_own_numbers:
        return False, []
    named = [pair for part in listed.parts for pair in named_bands(part)]
    meant = sensor.meanings(bands, names), [meaning for _, meaning in named]
    own = [name for name, _ in named]
    return migrations.numbering_without_origin(bands, reading.bands, own, sensor.name, meant)
