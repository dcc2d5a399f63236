"""What a dataset tells the stages. Built-in datasets and the user's own look the same here."""

import datetime
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

from pydantic import BaseModel, Field

from cryobench.config import SplitSettings
from cryobench.core.bands import RGB, WAVELENGTHS, canonical, common, renumbered, wavelength_of
from cryobench.core.diagnostics import Diagnostic
from cryobench.core.labels import Decoded, FrontClasses
from cryobench.core.tiling import Box
from cryobench.geo.ground import Place
from cryobench.geo.values import Origin, ValueRules

if TYPE_CHECKING:
    from cryobench.core.labels import Legend

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")


class Front(BaseModel, frozen=True):
    """A labelled calving front: its pixels, and the box in which a predicted one counts."""

    rows: list[int]
    cols: list[int]
    box: Box


class LabelFile(BaseModel, frozen=True):
    """What one image learnt of a label file, for the checks that take all the images.

    Of its `spots`, which are its points and lines, or else a raster as a whole, `landed` lie on the
    image. `lacks_field` is the refusal for the case that no other file `has_field`.
    """

    path: str
    kind: Literal["raster", "drawing", "polygons", "spots", "empty"]
    spots: int = 0
    landed: list[int] = []
    has_field: bool = False
    lacks_field: str = ""
    # The ground outside its polygons has a class that the user did not ask for.
    is_presumed: bool = False


class Reader(Protocol):
    """An open sample. `files` are all that it depends on."""

    shape: tuple[int, int]
    files: list[Path]
    place: Place | None

    def read(self, box: Box) -> Decoded: ...


@dataclass(frozen=True)
class Sample:
    """One labelled image. `split` is the one that its files give it, or else train.

    With no `scene` it is its own, and with no `group` its scene is one. `tiling` replaces the
    usual cut of an image of a given height and width.
    """

    name: str
    split: Split
    files: tuple[Path, ...]
    open: Callable[[], AbstractContextManager[Reader]]
    scene: str = ""
    group: str = ""
    tags: Mapping[str, str] = field(default_factory=dict)
    pixel_metres: float | None = None
    tiling: Callable[[int, int], list[Box]] | None = None
    front: Callable[[], Front] | None = None
    date: datetime.date | None = None


class SceneFiles(BaseModel, frozen=True):
    """What `predict` must be given to read one scene as training did. Paths start at the study's
    folder. A product names its own bands."""

    images: tuple[str, ...]
    cloud_mask: str | None = None
    is_product: bool = False
    layers: dict[str, str] = Field(default_factory=dict)


@dataclass
class Listing:
    """The samples that were found, and what is wrong with the rest.

    `not_comparable` says why scores on this layout cannot stand beside the published ones.
    `unpublished_bands` are our choice, so the published statistics are not theirs.
    """

    samples: list[Sample] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    not_comparable: str = ""
    unpublished_bands: tuple[int, ...] = ()
    origin: Origin = field(default_factory=Origin)
    example: SceneFiles | None = None

    def warn(self, message: str) -> None:
        self.diagnostics.append(Diagnostic("files", message))


@dataclass(frozen=True)
class Download:
    """`checksum` is `sha256:...`, `md5:...`, or empty if none is known."""

    file: str
    url: str
    checksum: str = ""


@dataclass(frozen=True)
class Card:
    """Where a built-in dataset comes from. `gigabytes` is about what its download takes."""

    summary: str
    source: str
    licence: str
    credit: str
    grouping: str
    downloads: tuple[Download, ...] = ()
    gigabytes: float = 0.0


@dataclass(frozen=True)
class View:
    """How a dataset's bands are offered to the encoders.

    `band_map` says which band answers to a name. `own_bands` are the names that an encoder gets
    if it takes the dataset's own; they and `variants` are by encoder, with "" for the rest.
    `mean` and `std` replace the statistics of the training split.
    """

    band_map: Mapping[str, str | None] = field(default_factory=dict)
    wavelengths: Mapping[str, float] = field(default_factory=dict)
    own_bands: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    variants: Mapping[str, str] = field(default_factory=dict)
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()


@dataclass(frozen=True)
class Dataset:
    """`find` lists the samples, given the study's folder; `folders` are where they lie in it.

    `reading` holds whatever else decides how files become samples. It tells two declarations of
    one name apart in a store, and enters no result's key. `recipes` replace `view`. `tile_side`
    is for datasets that train on whole scenes. Where files are tiles of larger scenes, either they
    name them (`cut_from_scenes`) or `scenes_known` is false. `legend` has the masks' values in
    every layout, and `lakes` is the class whose pieces are counted as objects.

    `meanings` are the bands' common names where their numbers are a sensor's own. A dataset for
    which that is possible has `glance`, to tell them from its files' names before any ingest.
    With `is_partly_labelled`, its outlines are complete only inside the polygons of `labelled`.
    One that has `patterns` reads only the files that they match, and what those lead to.
    """

    name: str
    bands: tuple[str, ...]
    legend: "Legend"
    find: Callable[[Path], Listing]
    folders: tuple[str, ...]
    reading: str = ""
    split: SplitSettings = field(default_factory=SplitSettings)
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    values: ValueRules = field(default_factory=ValueRules)
    view: View = field(default_factory=View)
    recipes: Mapping[str, View] = field(default_factory=dict)
    tile_side: int | None = None
    scenes_known: bool = True
    cut_from_scenes: bool = False
    lakes: str | None = None
    front: FrontClasses | None = None
    published_samples: int | None = None
    card: Card | None = None
    meanings: tuple[str, ...] = ()
    glance: Callable[[Path], tuple[str, ...]] | None = None
    is_partly_labelled: bool = False
    patterns: tuple[str, ...] = ()

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.legend.classes)

    @property
    def scores_fronts(self) -> bool:
        return bool(self.front and self.front.scored)

    @property
    def common_bands(self) -> tuple[str, ...]:
        """The bands, with a common name for each whose number would mislead."""
        pairs = zip(self.bands, self.meanings or self.bands, strict=True)
        return tuple(band if common(band) == common(meant) else meant for band, meant in pairs)

    def view_under(self, recipe: str) -> View:
        """With each numbered band offered as what it means. The user's own `band_map` and
        `wavelengths` still win."""
        view = self.recipes.get(recipe, self.view)
        changed = renumbered(self.bands, self.meanings or self.bands)
        # A lone band fills red, green and blue whatever it is.
        spared = RGB if len(self.bands) == 1 else ()
        offered: dict[str, str | None] = {canonical(b): None for b, _ in changed if b not in spared}
        offered |= {common(meaning): band for band, meaning in changed}
        band_map = {name: band for name, band in offered.items() if name in WAVELENGTHS}
        wavelengths = {band: found for band, meant in changed if (found := wavelength_of(meant))}
        return replace(
            view,
            band_map={**band_map, **view.band_map},
            wavelengths={**wavelengths, **view.wavelengths},
        )

    @property
    def under_data(self) -> bool:
        """Only then can it be pinned."""
        return all(folder.partition("/")[0] == "data" for folder in self.folders)
