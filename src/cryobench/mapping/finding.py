"""From what the user gave `predict`, to a list of scenes. None is opened yet."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

import numpy as np

from cryobench.core.errors import DataError
from cryobench.experiment.exports import File, ModelRecord
from cryobench.geo.arrays.cubes import Cube, cubes_of, is_xarray
from cryobench.geo.products.names import product_part
from cryobench.geo.products.product import Product
from cryobench.geo.products.remote import is_url
from cryobench.geo.sources import PlainFile, SceneSource, Unreadable, find_sources

if TYPE_CHECKING:
    import xarray as xr

MOSAIC = "mosaic"

Labelled: TypeAlias = "xr.DataArray | xr.Dataset"
# Several files are the bands of one scene.
Imagery: TypeAlias = "np.ndarray | Labelled | File | Sequence[File] | UnopenedScene"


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
    from cryobench.geo.reading.layers import load_array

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
