"""From what the user gave `predict` to open scenes, read by the same rules as in training."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import date
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

import numpy as np

from cryobench.core.bands import canonical
from cryobench.core.clouds import flags_in_force
from cryobench.core.diagnostics import Diagnostic
from cryobench.core.errors import DataError, File
from cryobench.core.labels import Decoded, Pixels, combine
from cryobench.core.tiling import Box
from cryobench.geo.cubes import Cube, cubes_of, is_xarray
from cryobench.geo.images import CloudMasked, Image, UntaggedFillError, open_layer
from cryobench.geo.products.names import landsat_of, product_part
from cryobench.geo.products.product import Product
from cryobench.geo.products.reading import open_product
from cryobench.geo.products.remote import is_url
from cryobench.geo.rasters import ArrayLayer, Layer, corners
from cryobench.geo.sources import PlainFile, SceneSource, Unreadable, find_sources
from cryobench.geo.surface import Georeference
from cryobench.geo.values import Origin, ValueRules
from cryobench.inference.exports import ModelRecord
from cryobench.predict.bands import Naming, differences, in_units_of, name_bands

if TYPE_CHECKING:
    import xarray as xr

MOSAIC = "mosaic"

Labelled: TypeAlias = "xr.DataArray | xr.Dataset"
# Several files are the bands of one scene.
Imagery: TypeAlias = "np.ndarray | Labelled | File | Sequence[File] | UnopenedScene"

__all__ = ["ReadOptions", "Scene", "UnopenedScene", "find_scenes", "open_scene"]


@dataclass(frozen=True, eq=False)
class UnopenedScene:
    """A scene for `open_scene`. Its `parts` are stacked on the first one's grid, and it has an
    `array` in their place if it is a bare one. `stem` names its outputs."""

    stem: str
    parts: tuple[SceneSource, ...] = ()
    array: np.ndarray | None = None

    def __str__(self) -> str:
        return str(self.parts[0]) if self.parts else self.stem

    @property
    def date(self) -> date | None:
        return self.parts[0].date if self.parts else None

    @property
    def problem(self) -> str | None:
        """Why it cannot be read, as far as can be told without opening it."""
        for part in self.parts:
            if isinstance(part, Unreadable):
                return part.problem
            if isinstance(part, PlainFile) and not part.path.exists():
                return f"{part.path} is absent"
        return None

    @property
    def identity(self) -> str | None:
        """What tells it from another scene of the same stem. None for an array in memory."""
        match self.parts[:1]:
            case [PlainFile(path=path)]:
                return str(path.resolve())
            case [Cube(path=path, data=None)]:
                return str(path.resolve())
            case [Product() as product]:
                return f"{product.name} {product.sensor} {product.date}"
        return None


class UnopenedMosaic(NamedTuple):
    """Scenes to be joined into one map, the best first."""

    scenes: Sequence[UnopenedScene]
    stem: str = MOSAIC


def find_scenes(
    images: Sequence[File], model: ModelRecord, stack: bool = False
) -> list[UnopenedScene]:
    """The scenes in some files, products, arrays and URLs, in their order.

    With `stack` they are the parts of one scene. What cannot be read is listed all the same, and
    raises its error when it is opened.
    """
    given: list[str | Path] = [str(image) if is_url(image) else Path(image) for image in images]
    addresses = given if stack else list(dict.fromkeys(given))
    if not addresses:
        raise DataError("no image was given")
    wants_products = bool(model.origin and model.origin.units == "reflectance")

    def is_loose(path: Path) -> bool:
        """A band file is a plain raster wherever it could be one for this model."""
        part = product_part(path.name)
        is_band = bool(part and part.part != "MTL")
        return wants_products or not (is_band and (stack or len(model.bands) == 1))

    sources = [source for _, source in find_sources(addresses, is_loose)]
    if not stack or len(addresses) == 1:
        return [UnopenedScene(source.name, (source,)) for source in sources]
    if sum(isinstance(source, Product) for source in sources) > 1 or len(sources) > len(addresses):
        problem = f"{sources[0]} and the rest hold several scenes, which cannot be stacked as one"
        sources = [Unreadable(sources[0].name, f"{problem}. Give them one at a time")]
    return [UnopenedScene(sources[0].name, tuple(sources))]


def frames_in(files: Sequence[File]) -> list[UnopenedScene]:
    """The scenes that lie along the first axis of each of some .npy files."""
    from cryobench.geo.rasters import load_array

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
    choice. `cloud_mask` may hold {stem}."""

    bands: Sequence[str] | None = None
    nodata: Sequence[float] | None = None
    clouds: Sequence[str] | None = None
    cloud_mask: File | None = None

    def flags(self, model: ModelRecord) -> Sequence[str]:
        """The quality flags that hide a product's pixels."""
        chosen = self.clouds
        if chosen is None and not self.cloud_mask and model.origin:
            chosen = model.origin.clouds
        return flags_in_force(chosen, bool(self.cloud_mask))


class Scene:
    """An open scene. Messages call it `name`, its outputs are called `stem`, and `identity` tells
    it from others of that stem. It `hides_cloud` if flags or a mask are in force."""

    def __init__(
        self, listed: UnopenedScene, layers: Sequence[Layer], naming: Naming, values: ValueRules
    ) -> None:
        self._first = first = layers[0]
        self.name, self.stem, self.date = str(listed), listed.stem, listed.date
        self.shape, self.warnings, self.hides_cloud = first.shape, naming.warnings, False
        grid = first.grid or (None, None)
        self.georeference = Georeference.of(first.file) if first.file else Georeference(*grid)
        self.identity = listed.identity or f"{self.stem} {self.shape} {grid[1]} {self.date}"
        spelt = [canonical(name) for name in naming.names]
        self._order = [spelt.index(canonical(band)) for band in naming.wanted]

        def by_file_band(
            numbers: Sequence[float] | None, neutral: float
        ) -> tuple[float, ...] | None:
            if numbers is None:
                return None
            given = np.full(len(spelt), neutral)
            given[self._order] = numbers
            return tuple(given)

        rules = ValueRules(
            nodata=values.nodata,
            scale=by_file_band(values.scale, 1.0),
            offset=by_file_band(values.offset, 0.0),
        )
        self._image = Image(layers, naming.names, rules)

    @property
    def diagnostics(self) -> list[Diagnostic]:
        return [Diagnostic("scene", message, self.name) for message in self.warnings]

    def read(self, box: Box) -> Pixels:
        """Its labels are 0, or NO_DATA."""
        try:
            image, no_data = self._image.read(box)
        except UntaggedFillError as error:
            raise DataError(f"{error.fact}. Tag it, or give --nodata={error.value}") from error
        return combine(Decoded(image[self._order], np.zeros(no_data.shape, np.uint8), no_data))

    @property
    def outline(self) -> np.ndarray:
        """The corners of its footprint as (column, row), once all of it has been read."""
        footprint = self._first.footprint
        return footprint.outline if footprint else corners(self.shape)

    @property
    def footprint_pixels(self) -> int:
        """Once all of it has been read: a product's without its collar, or else the whole grid."""
        footprint = self._first.footprint
        return footprint.pixels if footprint else self.shape[0] * self.shape[1]


@contextmanager
def open_scene(listed: UnopenedScene, model: ModelRecord, reading: ReadOptions) -> Iterator[Scene]:
    """Raises DataError for a scene that cannot be read, or does not fit the model."""
    with ExitStack() as stack:
        yield _Opening(listed, model, reading, stack).scene()


class _Opening:
    def __init__(
        self, listed: UnopenedScene, model: ModelRecord, reading: ReadOptions, stack: ExitStack
    ) -> None:
        self._listed, self._model, self._reading, self._stack = listed, model, reading, stack
        self._origin, self._flags = model.origin or Origin(), reading.flags(model)
        self._products = [part for part in listed.parts if isinstance(part, Product)]
        self._warnings: list[str] = []

    def scene(self) -> Scene:
        listed, reading = self._listed, self._reading
        counts = [len(reading.bands or self._model.bands)]
        if listed.array is not None:
            layers: list[Layer] = [ArrayLayer(Path(listed.stem), listed.array, counts, True)]
        else:
            counts = list(range(1, counts[0] + 1)) if len(listed.parts) > 1 else counts
            layers = [self._layer(part, counts) for part in listed.parts]
        if not self._products:
            naming = name_bands(layers, self._model, reading.bands)
            self._doubt_plain(layers[0])
        else:
            naming = self._beside_product(layers)
        if reading.cloud_mask:
            path = _existing(Path(str(reading.cloud_mask).replace("{stem}", listed.stem)))
            mask = self._stack.enter_context(open_layer(path, None, [1]))
            layers[0] = CloudMasked(layers[0], mask)
        elif self._origin.own_cloud_masks:
            self._warnings.append("training had cloud masks of its own. Give one with --cloud-mask")
        scene = Scene(listed, layers, naming, self._values())
        scene.warnings += self._warnings
        has_flags = bool(self._flags) and any(product.quality for product in self._products)
        scene.hides_cloud = has_flags or bool(reading.cloud_mask)
        return scene

    def _layer(self, part: SceneSource, counts: Sequence[int]) -> Layer:
        enter, model = self._stack.enter_context, self._model
        if isinstance(part, PlainFile):
            return enter(open_layer(_existing(part.path), part.frame, counts))
        if isinstance(part, Product):
            product = in_units_of(model, part)
            self._warnings += product.notes_under(self._flags)
            wanted = product.share_of(model.meanings, len(self._listed.parts) == 1)
            return enter(open_product(product, wanted, self._flags))
        if not isinstance(part, Cube):
            raise DataError(part.problem)

        from cryobench.geo.arrays import open_cube

        given = self._reading.bands
        layer = enter(open_cube(part, model.bands, model.meanings, len(given or ())))
        own = sorted(canonical(name or "") for name in layer.names)
        is_renamed = given and sorted(map(canonical, given)) != own
        if is_renamed and part.path.is_dir() and part.data is None and not layer.is_ordered:
            raise DataError(
                f"{part} has the variables {', '.join(map(str, layer.names))}, which have no order "
                "in Zarr, so --bands cannot name them. Rename them to the model's bands"
            )
        if layer.is_decoded and (model.values.scale or model.values.offset):
            raise DataError(
                f"{part} has been scaled by xarray, and the model applies the dataset's own "
                "`scale` to stored values. Open it with mask_and_scale=False"
            )
        return layer

    def _beside_product(self, layers: Sequence[Layer]) -> Naming:
        """A product names its bands, so a lone band beside it can only be the one that is left."""
        wanted = self._model.meanings
        if self._reading.bands:
            self._warnings.append("a product names its bands, so --bands is not used")
        named = [canonical(name) for layer in layers for name in layer.names if name]
        lacking = [band for band in wanted if canonical(band) not in named]
        unnamed = [layer for layer in layers if not any(layer.names)]
        if len(lacking) == sum(layer.count for layer in unnamed) == 1:
            unnamed[0].names = lacking
        elif lacking:
            raise DataError(f"{self._listed} and its other files do not name {', '.join(lacking)}")
        return Naming(wanted, wanted, [])

    def _doubt_plain(self, layer: Layer) -> None:
        if self._reading.clouds:
            self._warnings.append("it is no product and has no flags, so --clouds is not used")
        if sensor := landsat_of(layer.path.name):
            self._warnings += differences(self._origin, sensor.name, None)
            if self._origin.units == "reflectance":
                self._warnings.append(
                    "it is no product, so cloud is not masked and its values are taken for "
                    "reflectance x 10,000, as in training. Check their units"
                )

    def _values(self) -> ValueRules:
        """The dataset's `scale` and `offset` are for its files' stored values."""
        declared, nodata = self._model.values, self._reading.nodata
        if self._products and self._origin.units != "digital numbers":
            declared = ValueRules(nodata=declared.nodata)
        if nodata is None:
            return declared
        return declared.model_copy(update={"nodata": (*(declared.nodata or ()), *nodata)})


def _existing(path: Path) -> Path:
    if not path.is_file():
        found = "is a folder. Name its files, as in scenes/*.tif" if path.is_dir() else "is absent"
        raise DataError(f"{path} {found}")
    return path
