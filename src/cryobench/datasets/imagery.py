"""The scenes that a dataset's `images` name, the files that belong to each, and their origin."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from cryobench.config import FolderSettings
from cryobench.config.datasets import has_stem
from cryobench.core.bands import RGB, WAVELENGTHS, canonical, common
from cryobench.core.bands import flags_in_force
from cryobench.core.errors import DataError
from cryobench.core.progress import count
from cryobench.datasets import patterns
from cryobench.datasets.declaration import Dataset, Listing
from cryobench.datasets.patterns import Match
from cryobench.geo.cubes import Cube, cubes_in, is_cube
from cryobench.geo.products.names import (
    Landsat,
    as_landsats,
    band_number,
    landsat_called,
    landsat_of,
    product_part,
    renumbered,
)
from cryobench.geo.products.product import Product
from cryobench.geo.products.remote import is_url, shown
from cryobench.geo.sources import PlainFile, SceneSource, Unreadable, find_sources
from cryobench.geo.values import Origin, Units

if TYPE_CHECKING:
    from cryobench.geo.images import LayerSource
    from cryobench.geo.rasters import Layer

# In micrometres, for the bands that Sentinel-2 lacks.
LANDSAT_WAVELENGTHS = WAVELENGTHS | {"PAN": 0.59, "TIR2": 12.0}

USE_COMMON_NAMES = "Write `bands` with common names, such as [red, green, blue, nir]"


class ImageMatch(NamedTuple):
    """A scene with its own `name`, and the match of the file or folder that led to it."""

    path: Path
    stem: str | None
    split: str | None
    name: str
    source: SceneSource

    def __str__(self) -> str:
        return str(self.path if isinstance(self.source, Unreadable) else self.source)

    @property
    def names(self) -> tuple[str, str]:
        """Those that its mask may have, the better first."""
        return self.name, self.stem or self.path.stem

    @property
    def is_whole(self) -> bool:
        """It cannot be some bands of another scene."""
        return isinstance(self.source, Product) or self.path.parts[0] in ("http:", "https:")


def find_images(pattern: str, root: Path, bands: Sequence[str]) -> list[ImageMatch]:
    matches: dict[str | Path, Match]
    if is_url(pattern):
        matches = {pattern: Match(Path(shown(pattern)), None, None)}
    else:
        matches = {match.path: match for match in patterns.find(pattern, root, folders=True)}
    parts = {match.path: product_part(match.path.name) for match in matches.values()}
    matched = Counter((path.parent, part.product) for path, part in parts.items() if part)

    def is_loose(path: Path) -> bool:
        """A pattern that picks one band file of each product reads it as a plain raster."""
        part, sensor = parts[path], landsat_of(path.name)
        if not (part and sensor):
            return False
        known = {common(name) for name in sensor.bands.values()}
        is_known = len(bands) > 1 or common(bands[0]) in known or bool(band_number(bands[0]))
        return part.part == "MTL" or (is_known and matched[path.parent, part.product] > 1)

    found = []
    for address, source in find_sources(matches, is_loose):
        match = matches[address]
        stem = match.stem or match.path.stem
        if isinstance(source, Cube):
            own = stem + source.name.removeprefix(match.path.stem)
        else:
            own = source.name if isinstance(source, Product) else stem
        if not (isinstance(source, Unreadable) and source.is_bystander):
            found.append(ImageMatch(*match, own, source))
    return found


def files_behind(image: ImageMatch) -> list[Path]:
    """Those of a product's files whose coming or going changes how it is read."""
    if not isinstance(product := image.source, Product):
        return []
    assets = [band.asset for band in product.bands.values()]
    assets += [product.quality.asset] if product.quality else []
    return list(dict.fromkeys([*product.metadata, *(a.file or Path(a.shown) for a in assets)]))


@dataclass(frozen=True)
class ImageOpener:
    """Opens one part of a scene as a layer whose bands answer to the declared `bands`.

    `meanings` are their common names. A part that `is_alone` must have them all.
    """

    source: SceneSource
    bands: Sequence[str]
    meanings: Sequence[str]
    is_alone: bool = True
    flags: Sequence[str] = ()
    cloud_mask: Path | None = None

    @contextmanager
    def __call__(self, frame: int | None, counts: Sequence[int]) -> Iterator["Layer"]:
        from cryobench.geo.images import CloudMasked, open_layer

        with ExitStack() as stack:
            layer = self._open(stack, frame, counts)
            if self.cloud_mask:
                mask = stack.enter_context(open_layer(self.cloud_mask, frame, [1]))
                layer = CloudMasked(layer, mask)
            yield layer

    @property
    def simplest(self) -> "LayerSource":
        """Just the file, if there is nothing to add to it."""
        source = self.source
        if isinstance(source, PlainFile) and not (self.cloud_mask or landsat_of(source.path.name)):
            return source.path
        return self

    def beside(self, path: Path) -> "ImageOpener":
        """For a further file of the same scene. Of an array with a time, the same date's step."""
        found: list[SceneSource] = [*cubes_in(path)] if is_cube(path) else [PlainFile(path)]
        if len(found) > 1:
            found = [cube for cube in found if cube.date and cube.date == self.source.date]
        if len(found) != 1:
            raise DataError(f"{path} does not have one step of the same date as {self.source}")
        return replace(self, source=found[0], cloud_mask=None)

    def _open(self, stack: ExitStack, frame: int | None, counts: Sequence[int]) -> "Layer":
        from cryobench.geo.images import landsat_band_names, open_layer
        from cryobench.geo.products.reading import open_product

        source = self.source
        layer: Layer
        if isinstance(source, Unreadable):
            raise DataError(source.problem)
        if isinstance(source, Product):
            wanted = source.share_of(self.meanings, self.is_alone)
            layer = stack.enter_context(open_product(source, wanted, self.flags))
            layer.names = [self._declared(name) for name in wanted]
            return layer
        if isinstance(source, PlainFile):
            layer = stack.enter_context(open_layer(source.path, frame, counts))
        else:
            layer = self._open_cube(stack, source)
        layer.names = [
            own if own == meant else self._declared(meant or "")
            for own, meant in zip(layer.names, landsat_band_names(layer), strict=True)
        ]
        return layer

    def _open_cube(self, stack: ExitStack, cube: Cube) -> "Layer":
        from cryobench.geo.arrays import open_cube

        layer = stack.enter_context(open_cube(cube, self.bands, self.meanings))
        if not layer.is_ordered and (self.is_alone or not self._are_declared(layer.names)):
            raise DataError(
                f"{cube} has the variables {', '.join(map(str, layer.names))}, but `bands` lists "
                f"{', '.join(self.bands)}. Use the variables' names, since they have no order"
            )
        return layer

    def _are_declared(self, names: Sequence[str | None]) -> bool:
        return {common(name or "") for name in names} <= {*map(common, self.bands)}

    def _declared(self, meaning: str) -> str:
        """A band that is not declared gets a name that none is taken for."""
        pairs = zip(self.bands, self.meanings, strict=True)
        return next((b for b, m in pairs if common(m) == common(meaning)), f"Landsat's {meaning}")


class Partners:
    """The files of one pattern, to be looked up for each image."""

    def __init__(self, pattern: str, found: Sequence[Match | ImageMatch], noun: str) -> None:
        self.pattern, self.noun = pattern, noun
        self._by_name: dict[tuple[str | None, str | None], list[Path]] = defaultdict(list)
        for split, stem, path in dict.fromkeys((m.split, m.stem, m.path) for m in found):
            self._by_name[split, stem].append(path)

    def candidates(self, image: ImageMatch) -> list[Path]:
        split = image.split if "{split}" in self.pattern else None
        names = image.names if has_stem(self.pattern) else (None,)
        return next(filter(None, (self._by_name.get((split, name)) for name in names)), [])

    def of(self, image: ImageMatch) -> Path:
        found = self.candidates(image)
        if not found:
            expected = re.sub(r"\*|\{stem\}", lambda _: image.name, self.pattern)
            expected = expected.replace("{split}", image.split or "")
            raise DataError(
                f"{image} has no {self.noun} at {expected}. Add it, or move the image away"
            )
        if len(found) > 1:
            raise DataError(f"{image} has two {self.noun}s, {found[0]} and {found[1]}; keep one")
        if found[0] == image.path:
            raise DataError(f"{image} is its own {self.noun}: the patterns must differ")
        return found[0]


def with_meanings(dataset: Dataset, meanings: Sequence[str]) -> Dataset:
    """The user's own `band_map` and `wavelengths` still win."""
    changed = renumbered(dataset.bands, meanings or dataset.bands)
    # A lone band fills red, green and blue whatever it is.
    spared = RGB if len(dataset.bands) == 1 else ()
    offered: dict[str, str | None] = {canonical(b): None for b, _ in changed if b not in spared}
    offered |= {common(meaning): band for band, meaning in changed}
    view = dataset.view
    view = replace(
        view,
        band_map={k: band for k, band in offered.items() if k in WAVELENGTHS} | {**view.band_map},
        wavelengths={b: LANDSAT_WAVELENGTHS[common(m)] for b, m in changed} | {**view.wavelengths},
    )
    return replace(dataset, view=view, meanings=tuple(meanings))


def meanings_at_a_glance(settings: FolderSettings, root: Path) -> tuple[str, ...]:
    """From the name of the first file, before any ingest. Empty if that does not tell."""
    firsts = [
        found
        for pattern in settings.image_patterns
        if not is_url(pattern) and (found := patterns.first(pattern, root))
    ]
    if not firsts or not (sensor := landsat_of(firsts[0].name)):
        return ()
    is_whole = len(firsts) == 1 and len(settings.bands) > 1 and product_part(firsts[0].name)
    try:
        meanings = meanings_in_files(sensor, settings.bands, [] if is_whole else firsts)
    except DataError:
        # Ingest reports a file that cannot be read.
        return ()
    return () if meanings == tuple(settings.bands) else meanings


def meanings_in_files(
    sensor: Landsat, bands: Sequence[str], files: Sequence[Path]
) -> tuple[str, ...]:
    """Of the bands of one scene whose files are named after `sensor`."""
    meanings = as_landsats(sensor, bands, [file.name for file in files])
    if renumbered(bands, meanings):
        # Numbers that pick among bands called red, green and so on can only be Sentinel-2's.
        own = [name for file in files for name, meant in named_bands(file) if name == meant]
        if {*map(canonical, bands)} <= {*map(canonical, own)}:
            return tuple(bands)
    return tuple(meanings)


def named_bands(file: Path) -> list[tuple[str, str]]:
    """Each band that a plain raster names, with what that name means in this file."""
    from cryobench.geo.images import landsat_band_names, open_layer

    if file.suffix.lower() not in (".tif", ".tiff", ".vrt", ".jp2", ".img"):
        return []
    with open_layer(file, None, ()) as layer:
        pairs = zip(layer.names, landsat_band_names(layer), strict=True)
        return [(own, meant) for own, meant in pairs if own and meant]


class _Scene(NamedTuple):
    name: str
    sensor: str
    level: int | None
    units: Units | None
    meanings: tuple[str, ...]
    own_names: tuple[str, ...]


class Origins:
    """Takes each scene in turn, and then tells the listing what they have in common."""

    def __init__(self, settings: FolderSettings) -> None:
        self._settings, self._bands = settings, tuple(settings.bands)
        self.flags = flags_in_force(settings.clouds, bool(settings.cloud_masks))
        self._scenes: list[_Scene] = []
        self._notes: dict[str, list[str]] = defaultdict(list)
        self._by_sensor: dict[str, tuple[str, ...]] = {}
        self._warnings: list[str] = []
        self._has_products = False

    def add(self, image: ImageMatch, files: Sequence[Path]) -> tuple[str, ...]:
        """Returns what the declared bands mean in this scene."""
        source = image.source
        scene = self._product(source) if isinstance(source, Product) else self._plain(image, files)
        self._scenes.append(scene)
        return scene.meanings

    def _product(self, product: Product) -> _Scene:
        if self._settings.scale or self._settings.offset:
            raise DataError(
                f"{product} is a product, whose metadata gives its scale and offset. "
                "Remove `scale` and `offset`"
            )
        self._has_products = True
        for note in product.notes_under(self.flags):
            self._notes[note].append(product.name)
        sensor = landsat_called(product.sensor)
        meanings = tuple(as_landsats(sensor, self._bands)) if sensor else self._bands
        if sensor and meanings == self._bands and any(map(band_number, self._bands)):
            self._warnings.append(
                f"{', '.join(self._bands)} cannot all be meant as {sensor.name}'s numbers, so "
                f"they are read as Sentinel-2's. {USE_COMMON_NAMES}"
            )
        own = tuple(band.name if (band := product.band(name)) else "" for name in meanings)
        return _Scene(str(product), product.sensor, product.level, product.units, meanings, own)

    def _plain(self, image: ImageMatch, files: Sequence[Path]) -> _Scene:
        sensor = landsat_of(image.path.name)
        if sensor is None:
            return _Scene(str(image.source), "", None, None, self._bands, ())
        if sensor.name not in self._by_sensor:
            self._by_sensor[sensor.name] = self._bands
            # A file that cannot be opened is reported when it is read.
            with suppress(DataError):
                self._by_sensor[sensor.name] = meanings_in_files(sensor, self._bands, files)
                self._say_what_is_corrected(sensor.name, files)
        meanings, parts = self._by_sensor[sensor.name], [product_part(f.name) for f in files]
        if not (found := [part for part in parts if part]) or not parts[0]:
            return _Scene(str(image.source), sensor.name, None, None, meanings, ())
        note = (
            "its band files are named one by one, so they are read as they are stored, with no "
            'cloud flags. For reflectance, name whole products, as in images: "scenes/*"'
        )
        self._notes[note].append(found[0].product)
        own = tuple(part.part for part in found) if len(found) == len(meanings) else ()
        level = int(found[0].product[6])
        return _Scene(str(image.source), sensor.name, level, "digital numbers", meanings, own)

    def _say_what_is_corrected(self, sensor: str, files: Sequence[Path]) -> None:
        meanings = self._by_sensor[sensor]
        changed, wrong = renumbered(self._bands, meanings), "a pretrained encoder"
        if meanings == self._bands:
            named = [pair for file in files for pair in named_bands(file)]
            wanted = {*map(common, self._bands)}
            changed = [
                (own, meant)
                for own, meant in named
                if common(own) != common(meant) and wanted & {common(own), common(meant)}
            ]
            wrong = "any encoder"
        if changed:
            self._warnings.append(
                f"the files are named after {sensor}, so their band numbers are its own: "
                f"{', '.join(f'{own} is {meant}' for own, meant in changed)}. Earlier versions of "
                f"cryobench took such numbers for Sentinel-2's. A result in which {wrong} got the "
                "wrong bands is not kept, and trains again"
            )

    def report_to(self, listing: Listing) -> None:
        scenes = self._scenes
        listing.problems += self._conflicts()
        listing.warnings += dict.fromkeys(self._warnings)
        listing.warnings += [
            f"{count(len(names), 'product')}, such as {names[0]}: {note}"
            for note, names in self._notes.items()
        ]
        units = {scene.units for scene in scenes}
        if len(units) > 1 and self._has_products:
            plain = next((scene for scene in scenes if scene.units is None), None)
            listing.warnings += [
                f"{scene.name} does not give its units. Check that they are those of the products"
                for scene in filter(None, [plain])
            ]
        if self._settings.clouds and scenes and not self._has_products:
            listing.problems.append(
                "`clouds` chooses among a product's quality flags, and `images` names no product. "
                "Remove it, or give `cloud_masks`"
            )
        meanings = scenes[0].meanings if scenes else self._bands
        own_names = zip(*(scene.own_names for scene in scenes if scene.own_names), strict=True)
        listing.origin = Origin(
            sensors=tuple(sorted({scene.sensor for scene in scenes} - {""})),
            levels=tuple(sorted({scene.level for scene in scenes if scene.level})),
            units=min(filter(None, units), default=None),
            meanings=() if meanings == self._bands else meanings,
            own_names=tuple(" or ".join(sorted(set(names) - {""})) for names in own_names),
            clouds=self._settings.clouds,
            own_cloud_masks=bool(self._settings.cloud_masks),
        )

    def _conflicts(self) -> Iterator[str]:
        by_units = {scene.units: scene.name for scene in self._scenes}
        if "reflectance" in by_units and "digital numbers" in by_units:
            yield (
                f"{by_units['digital numbers']} is in digital numbers, and "
                f"{by_units['reflectance']} in reflectance. Put each product's MTL beside its bands"
            )
        by_meaning = {tuple(map(common, scene.meanings)): scene.name for scene in self._scenes}
        if len(by_meaning) > 1:
            first, second, *_ = by_meaning.values()
            yield (
                f"{', '.join(self._bands)} are other bands in {first} than in {second}, since "
                f"sensors number them differently. {USE_COMMON_NAMES}"
            )


def nothing_clear(listing: Listing, has_data: Sequence[bool]) -> list[str]:
    """What to say of the samples that cloud hides entirely. `has_data` is by sample."""
    origin = listing.origin
    if not (origin.own_cloud_masks or (origin.units == "reflectance" and origin.clouds != ())):
        return []
    return [
        f"{sample.name} has no clear pixel: all of it is cloud or fill. If snow or lakes are "
        "flagged as cloud, choose fewer flags with `clouds`"
        for sample, found in zip(listing.samples, has_data, strict=True)
        if not found
    ]
