"""An exported model: open it, and predict with it.

Every map is made by `Model.write_maps`. It opens a scene by the read options, makes a `Prediction`
of it, and has a `MapFolder` write that by the output options.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np
import torch

from cryobench.config.training import WantedPrecision
from cryobench.core.bands import FLIPS_FALSIFY, may_flip, parse_flags
from cryobench.core.errors import (
    DataError,
    DivergedError,
    File,
    SettingsError,
    WeightsError,
    unknown,
)
from cryobench.core.progress import log, said_once
from cryobench.geo.cubes import is_xarray
from cryobench.geo.extents import read_area
from cryobench.geo.images import CLASS_TAG
from cryobench.geo.objects import Shapes, as_file, naming_objects
from cryobench.geo.sources import UnopenedScene
from cryobench.inference.devices import Arithmetic, choose_device
from cryobench.inference.exports import (
    CODE,
    TENSORS,
    UNFIT,
    ModelRecord,
    of_member,
    open_export,
    read_export_tensors,
    scene_bands,
)
from cryobench.inference.standalone import Standalone
from cryobench.inference.trained_ground import trained_on_tag
from cryobench.inference.windows import Predictor, ensemble_of
from cryobench.models.encoders import plugins
from cryobench.models.encoders.checkpoints import to_be_loaded
from cryobench.models.encoders.declaration import Encoder
from cryobench.models.encoders.registry import find_encoder, select_forms
from cryobench.models.segmenter import Segmenter, build_model
from cryobench.predict import map_files
from cryobench.predict.mosaic import MOSAIC, open_mosaic
from cryobench.predict.outputs import MapFolder, OutputOptions
from cryobench.predict.prediction import Prediction, PredictOptions
from cryobench.predict.records import Map
from cryobench.predict.scenes import (
    Imagery,
    Labelled,
    ReadOptions,
    dated,
    open_for_model,
    scenes_of,
    scenes_to_join,
)
from cryobench.predict.sieve import least_area
from cryobench.predict.zonal import Zones, as_zones
from cryobench.render.words import title_of
from cryobench.storage.folder import FolderStore

# Enough for the scenes that are mapped again in each round of corrections, and not for an archive.
MOST_GB_KEPT = 2


class Model:
    """A trained model that maps new scenes. Get one from `load_model`.

    `write_map` writes a map and its tables to a folder, as `cryobench predict` does. `predict`
    returns the classes or their probabilities as an array, and writes nothing.

    Example:
        model = cryobench.load_model("model")
        print(model.bands, model.classes)
        made = model.write_map("scenes/new.tif", "maps", polygons=True)
    """

    def __init__(
        self, record: ModelRecord, members: Sequence[Predictor], flips: bool, temperature: float
    ) -> None:
        self._record, self._members, self._temperature = record, members, temperature
        self._predictor = ensemble_of(members, flips)

    def __repr__(self) -> str:
        given = ", ".join(self.bands + self.layers)
        return f"<Model {title_of(self._record)}: {given} to {', '.join(self.classes)}>"

    @cached_property
    def module(self) -> torch.nn.Module:
        """The whole model as a torch module, in eval mode, that gives what `predict` does.

        It takes (batch, bands, height, width) of any size, in the dataset's units and with NaN for
        no data, and gives (batch, classes, height, width) of probabilities. Its `bands` name the
        input's. Its `networks` are the ensemble's members, each with an `encoder` and a `head`.
        They are copies, so training them does not change this model's maps.

        Example:
            probabilities = model.module(torch.from_numpy(image)[None])
        """
        # Without the features that are kept on disk, which have no gradients.
        networks = [deepcopy(own.model, {id(own.model.recall): None}) for own in self._members]
        whole = Standalone(self._record, networks, self._predictor.flips, self._temperature)
        return whole.to(self._predictor.arithmetic.device)

    @property
    def bands(self) -> tuple[str, ...]:
        """The bands that a scene must have: those of the dataset that it was trained on."""
        return scene_bands(self._record).read

    @property
    def layers(self) -> tuple[str, ...]:
        """The further rasters that it needs beside each scene, such as "elevation"."""
        return scene_bands(self._record).layers

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the classes. A pixel's value in a map is its class's index here."""
        return self._record.classes

    @property
    def record(self) -> ModelRecord:
        """What the folder's model.json holds, such as the model's `scores` and `area_bias`."""
        return self._record

    def predict(
        self,
        image: Imagery,
        bands: Sequence[str] | None = None,
        *,
        probabilities: bool = False,
        nodata: Sequence[float] | float | None = None,
        overlap: float | None = None,
        clouds: Sequence[str] | None = None,
        cloud_mask: File | None = None,
        layers: Mapping[str, File | np.ndarray] | None = None,
        pixel_size: float | None = None,
        force: bool = False,
    ) -> Any:
        """Give each pixel of a scene a class, and return the result as an array.

        The result is held in memory whole. For a very large scene, use `write_map`.

        Args:
            image: A path or URL as for `cryobench predict`, a list of paths whose bands make one
                scene, an xarray DataArray or Dataset, or an array of (bands, height, width). A
                bare array has no scale tags, so apply a file's to it first.
            bands: The names of the image's bands, in its order. Needed if it has several and
                does not name them.
            probabilities: Return each class's probability instead of the likeliest class.
            nodata: Values that mean no data, where the image does not tag them.
            overlap: The least share of a window that blends into the next, from 0 to 0.75. By
                default, the share with which the model was tested.
            clouds: The quality flags that hide a product's pixels, such as ["cloud", "cirrus"],
                or [] for none. By default, those of training.
            cloud_mask: A raster of your own that is 0 where the scene is clear. It replaces the
                flags, unless `clouds` is given too.
            layers: A raster on any grid for each of the model's `layers`, such as
                {"elevation": "dem.tif"}, or an array of the image's height and width.
            pixel_size: In metres, for an image with no georeferencing.
            force: Map an image whose values seem to be in other units than the model's.

        Returns:
            An array of (height, width) with each pixel's index in `classes`, and 255 for no
            data. With `probabilities`, an array of (classes, height, width), with NaN for no
            data. An xarray object gives a DataArray on its own coordinates, with its time
            dimension.

        Raises:
            CryobenchError: If the image cannot be read, lacks one of the model's bands or is in
                other units, if it holds several scenes and is not an xarray object, or if an
                option is invalid.

        Example:
            indices = model.predict("scenes/new.tif")
            is_lake = indices == model.classes.index("lake")
        """
        scenes, results = scenes_of(image, self._record), []
        if len(scenes) > 1 and not is_xarray(image):
            raise DataError(
                f"{scenes[0]} is one of {len(scenes)} scenes. Use write_map, which maps each, or "
                "open an array with xarray and pass that"
            )
        reading = read_options(bands, nodata, clouds, cloud_mask, layers, pixel_size)
        options, told = PredictOptions(overlap, pixel_size, force), []
        for scene in scenes:
            with self._predicting([scene], reading, options) as prediction:
                shape = (len(self.classes),) * probabilities + prediction.scene.shape
                result = np.empty(shape, np.float32 if probabilities else np.uint8)
                for strip, classes in prediction:
                    found = strip.probabilities(self._temperature) if probabilities else classes
                    result[..., *strip.box.slices] = found
            results.append(result)
            told += prediction.diagnostics
        if not is_xarray(image):
            return results[0]

        from cryobench.geo.arrays import on_coordinates_of

        # As a map's file has them, for `sample` and `assess`.
        tags = {
            map_files.WARNINGS: map_files.in_one_line({own.message: own for own in told}.values()),
            map_files.MODEL_NAME: self._record.provenance.get("model"),
            map_files.TRAINED_ON: trained_on_tag(self._record, prediction.surface),
        } | {CLASS_TAG.format(n): name for n, name in enumerate(self.classes) if not probabilities}
        labelled = on_coordinates_of(cast("Labelled", image), results, self.classes)
        return labelled.assign_attrs({key: own for key, own in tags.items() if own})

    @naming_objects()
    def write_map(
        self,
        image: "Imagery | Sequence[Imagery]",
        folder: File,
        bands: Sequence[str] | None = None,
        *,
        probabilities: bool = False,
        polygons: bool = False,
        areas: bool = False,
        quicklook: bool = False,
        nodata: Sequence[float] | float | None = None,
        overlap: float | None = None,
        pixel_size: float | None = None,
        clouds: Sequence[str] | None = None,
        cloud_mask: File | None = None,
        layers: Mapping[str, File | np.ndarray] | None = None,
        area: "Shapes | None" = None,
        date_format: str | None = None,
        name: str | None = None,
        mosaic: bool = False,
        doubt: bool = False,
        zones: "Zones | Shapes | None" = None,
        zone_field: str | None = None,
        min_area: float | str | None = None,
        force: bool = False,
    ) -> Any:
        """Map a scene to `<folder>/<stem>.tif`, with any other files that are asked for.

        This is what `cryobench predict` does, and docs/maps.md describes the files. Mapping a
        scene again replaces its map, unless you edited that or drew points from it.

        Args:
            image: As for `predict`. It may hold several scenes, such as the steps of a time
                dimension or the items of a STAC collection, and each then gets a map.
            folder: Where the files are written.
            bands: As for `predict`.
            probabilities: Also write `<stem>.probabilities.tif`, with a band for each class.
            polygons: Also write `<stem>.gpkg`, with the polygons and any calving fronts.
            areas: Also write the scene's rows in `areas.csv`.
            quicklook: Also write `<stem>.quicklook.png`, the image beside the map.
            nodata: As for `predict`.
            overlap: As for `predict`.
            pixel_size: In metres, for the areas of an image with no georeferencing.
            clouds: As for `predict`.
            cloud_mask: As for `predict`. `{stem}` in the path stands for each scene's.
            layers: As for `predict`. `{stem}` in a path stands for each scene's.
            area: Polygons, as a file or a GeoDataFrame. Only the rectangle round them is mapped.
                By default that is the area for which `search` found an item, and "all" is the
                whole scene.
            date_format: Where the date stands in a name that allows several, such as
                "lake_%d-%m-%Y".
            name: Replaces the stem in the files' names.
            mosaic: Join the scenes into one map, by default `mosaic.tif`. A list in `image` then
                holds scenes, the best first, and not the bands of one scene.
            doubt: Also write `<stem>.doubt.tif`, the chance that each pixel's class is wrong.
            zones: A file of polygons, a GeoDataFrame, or what `read_zones` gives. Each zone's
                areas are written in `zones.csv`.
            zone_field: The field that names the zones, unless they are from `read_zones`.
            min_area: The smallest piece of a class to keep, in km2, or with a unit, as in
                "5000m2" or "20px". Smaller ones take the class of their largest neighbour.
            force: As for `predict`. Also replace files that you made or edited, which then go to
                the folder kept/.

        Returns:
            A `Map`, or a list of them if several were made. It has the map's `path` and `date`,
            `pixels` and `area_km2` by class, the shares `observed` and `unfamiliar`, the model's
            area `bias`, the areas of the `zones` by name, `settings` and `warnings`. Its
            `to_pandas` gives the rows of areas.csv or zones.csv.

        Raises:
            CryobenchError: If a scene cannot be read, lacks one of the model's bands or is in other
                units, or if an option is invalid. Also if it would replace the map of another
                scene, a file that was edited, or a map that sample points belong to.

        Example:
            made = model.write_map("scenes/new.tif", "maps", polygons=True, min_area=0.01)
            print(made.path, made.area_km2, made.observed)
        """
        reading = read_options(
            bands, nodata, clouds, cloud_mask, layers, pixel_size, area, date_format
        )
        options = PredictOptions(overlap, pixel_size, force)
        outputs = OutputOptions(
            polygons=polygons,
            quicklook=quicklook,
            probabilities=probabilities,
            doubt=doubt,
            areas=areas,
            zones=as_zones(zones, zone_field),
            min_area=least_area(min_area),
            mosaic=(name or MOSAIC) if mosaic else None,
            force=force,
        )
        if name is not None and (not name or name != Path(name).name):
            raise DataError(f"'{name}' cannot name a map. Give a name with no folder in it")
        if mosaic:
            scenes = scenes_to_join(image, self._record)
        else:
            scenes = scenes_of(cast("Imagery", image), self._record, name)
        made = list(self.write_maps(scenes, Path(folder), reading, options, outputs))
        return made if len(made) > 1 else made[0]

    def write_maps(
        self,
        scenes: Sequence[UnopenedScene],
        folder: Path,
        reading: ReadOptions,
        options: PredictOptions,
        outputs: OutputOptions,
        on_error: Callable[[str], None] | None = None,
    ) -> Iterator[Map]:
        """What `write_map` and the command line are built on. Use one of those.

        With `on_error`, that is told of a scene that cannot be mapped, and the rest are mapped.
        """
        scenes = dated(scenes, reading.date_format)
        with said_once(), self._predictor.evaluating(), MapFolder(folder, outputs) as maps:
            if outputs.mosaic:
                with self._predicting(scenes, reading, options, outputs.mosaic) as prediction:
                    yield maps.write(prediction)
                return
            # In any letter case, because some file systems tell none apart.
            taken: dict[str, UnopenedScene] = {}
            for scene in scenes:
                try:
                    if scene.problem:
                        raise DataError(scene.problem)
                    if (first := taken.setdefault(scene.stem.lower(), scene)) is not scene:
                        raise DataError(f"{scene} and {first} would share a map. Use two folders")
                    with self._predicting([scene], reading, options) as prediction:
                        yield maps.write(prediction)
                except (DataError, DivergedError) as error:
                    if not on_error:
                        raise
                    on_error(str(error) if isinstance(error, DataError) else f"{scene}: {error}")

    @contextmanager
    def _predicting(
        self,
        scenes: Sequence[UnopenedScene],
        reading: ReadOptions,
        options: PredictOptions,
        mosaic: str | None = None,
    ) -> Iterator[Prediction]:
        """Of one scene, or of several as the mosaic of this name."""
        record, predictor = self._record, self._predictor
        each = [open_for_model(scene, record, reading) for scene in scenes]
        opened = open_mosaic(each, mosaic, len(record.bands)) if mosaic else each[0]
        with opened as scene, predictor.arithmetic.in_force():
            prediction = Prediction(record, predictor, self._temperature, scene, options)
            prediction.settings |= _read_settings(record, reading)
            with closing(prediction):
                yield prediction


def _read_settings(record: ModelRecord, reading: ReadOptions) -> dict[str, Any]:
    """As a map notes them. Files go by name alone, because maps are shared."""
    settings = {
        "bands": reading.bands,
        "nodata": list(map(str, reading.nodata or ())) or None,
        "clouds": list(reading.flags(record)),
        "cloud_mask": reading.cloud_mask and Path(reading.cloud_mask).name,
        "layers": {
            name: "an array" if isinstance(given, np.ndarray) else Path(given).name
            for name, given in reading.layers_for(record).items()
        }
        or None,
    }
    return {key: value for key, value in settings.items() if value is not None}


def read_options(
    bands: Sequence[str] | None,
    nodata: Sequence[float] | float | None,
    clouds: Sequence[str] | None,
    cloud_mask: File | None,
    layers: Mapping[str, File | np.ndarray] | None = None,
    pixel_size: float | None = None,
    area: "Shapes | None" = None,
    date_format: str | None = None,
) -> ReadOptions:
    """From the options as a user may spell them."""
    given = bands.split(",") if isinstance(bands, str) else () if bands is None else bands
    # rasterio gives None for each band that has no name.
    names = [str(name or "").strip() for name in given]
    try:
        flags = parse_flags(clouds)
    except ValueError as error:
        raise SettingsError(f"--clouds: {error}") from error
    fills = None if nodata is None else np.ravel(nodata).tolist()
    outline: list[tuple[float, float]] | None = None if area is None else []
    if area is not None and not (isinstance(area, str) and area == "all"):
        outline = read_area(as_file(area, "area")).outline.tolist()
    cloud_mask = as_file(cloud_mask, "cloud_mask") if is_xarray(cloud_mask) else cloud_mask
    layers = {
        n: as_file(own, "layer") if is_xarray(own) else own for n, own in (layers or {}).items()
    }
    named = names if any(names) else None
    return ReadOptions(named, fills, flags, cloud_mask, layers, outline, date_format, pixel_size)


def load_model(
    folder: File,
    device: str = "auto",
    precision: str | None = None,
    *,
    trust_code: bool = False,
    flips: bool | None = None,
    calibrated: bool = True,
) -> Model:
    """Open a folder that `export` wrote, ready to predict.

    Args:
        folder: The exported model, or "hf:OWNER/MODEL" for one on the Hugging Face Hub. That may
            end in "@REVISION".
        device: "cpu", "cuda", "cuda:<number>" or "mps". "auto" takes a GPU if there is one.
        precision: "fp32", "tf32", "bf16", or "auto" for bf16 where that is fast. By default, as
            its training was set.
        trust_code: Allow a model whose encoder is `python:FILE:FUNCTION`. Building it runs the
            Python files in its folder, so read them first.
        flips: Predict each window in every flip and quarter turn, and average them. By default
            that is done if it was for the model's test score.
        calibrated: Give calibrated probabilities, if the export has a calibration. False gives the
            network's own. The classes are the same either way.

    Returns:
        A `Model`, whose `predict` gives arrays and whose `write_map` writes files.

    Raises:
        CryobenchError: The folder holds no model or a damaged one, the encoder's package is not
            installed, or the device is absent.

    Example:
        model = cryobench.load_model("model", device="cpu")
        made = model.write_map("scenes/new.tif", "maps", areas=True)
        print(made.area_km2)
    """
    if precision not in (None, *get_args(WantedPrecision)):
        raise SettingsError(unknown("precision", precision, get_args(WantedPrecision)))
    files, record = open_export(folder)
    if flips and not may_flip(record.meanings):
        raise SettingsError(f"--flips: {FLIPS_FALSIFY}")
    spec, chosen = record.spec, choose_device(device)
    arithmetic = Arithmetic(chosen, cast(WantedPrecision, precision or spec.optimisation.precision))
    encoder, tensors = _encoder(files, record, trust_code), read_export_tensors(files, record)
    members = [
        Predictor.of(
            _network(files, record, encoder, of_member(tensors, number)).to(chosen),
            spec,
            normalisation,
            arithmetic,
        )
        for number, normalisation in enumerate([record.normalisation, *record.other_members])
    ]
    for member in members:
        member.keep_features(spec.model, record.feature_cache_gb, MOST_GB_KEPT)
    for reason in record.unfit:
        log.warning("%s", UNFIT.format(reason))
    flips = record.inference.flips if flips is None else flips
    calibration = record.calibration if calibrated else None
    return Model(record, members, flips, calibration.temperature if calibration else 1.0)


def _encoder(files: FolderStore, record: ModelRecord, trust_code: bool) -> Encoder:
    spec = record.spec.model.encoder
    if is_plugin := spec.name.startswith(plugins.PREFIX):
        if not trust_code:
            raise SettingsError(
                f"this model is built by the Python code in {files.address(CODE)}, which could do "
                "anything. Read it, and then give --trust-code, or trust_code=True in Python"
            )
        encoder = plugins.exported_encoder(spec.name, files.folder / CODE)
    else:
        try:
            found = find_encoder(spec.name, description=spec.architecture)
            [encoder] = select_forms(found, spec.variant or None)
        except SettingsError as error:
            package = record.package or "the package of the model's encoder"
            raise SettingsError(f"install {package}: {error}") from error
    if encoder.version != spec.version:
        code = f"{encoder.name} in {files.address(CODE)}" if is_plugin else encoder.name
        log.warning("the code of %s has changed since training, and its maps may too", code)
    return encoder


def _network(
    files: FolderStore, record: ModelRecord, encoder: Encoder, tensors: dict[str, torch.Tensor]
) -> Segmenter:
    # Building seeds torch, which is the caller's to do.
    with torch.random.fork_rng(devices=[]), to_be_loaded(encoder):
        network = build_model(encoder, record.spec.model.merged, seed=0, first_weights=None)
    try:
        network.load_state_dict(tensors)
    except RuntimeError as error:
        advice = f". It was exported with {record.package}" if record.package else ""
        raise WeightsError(
            f"{files.address(TENSORS)} no longer fits {encoder.title}{advice}"
        ) from error
    return network
