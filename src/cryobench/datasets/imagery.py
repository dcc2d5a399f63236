"""The scenes that a dataset's `images` name, the files that belong to each, and their origin."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cryobench.config import FolderSettings
from cryobench.config.datasets import has_stem
from cryobench.core.bands import USUAL_NUMBERING, common, flags_in_force, in_words, renumbered
from cryobench.core.errors import DataError
from cryobench.core.text import count, original_stem
from cryobench.datasets import patterns
from cryobench.datasets.declaration import Listing
from cryobench.datasets.patterns import Match
from cryobench.geo.assets import is_url, shown
from cryobench.geo.cubes import Cube, cubes_in, is_cube
from cryobench.geo.sensors import product_part, sensor_of
from cryobench.geo.sensors.declaration import Product, Sensor, band_number, is_guessed_numbering
from cryobench.geo.sources import (
    PlainFile,
    SceneSource,
    UnopenedScene,
    Unreadable,
    band_meanings,
    find_sources,
    named_bands,
    takes_by_name,
)
from cryobench.geo.values import BACKSCATTER, Derivation, Origin, Units

USE_COMMON_NAMES = "Write `bands` with common names, such as [red, green, blue, nir]"
NAMED_ONE_BY_ONE = (
    "its band files are named one by one, so they are read as they are stored. For reflectance, "
    'name whole products, as in images: "scenes/*"'
)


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
    def names(self) -> tuple[str, ...]:
        """Those that its mask may have, the better first."""
        stem = self.stem or self.path.stem
        return self.name, stem, original_stem(stem)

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

    def may_join_product(path: Path) -> bool:
        """A pattern that picks one band file of each product reads it as a plain raster."""
        part, sensor = parts[path], sensor_of(path.name)
        if not (part and sensor.bands):
            return False
        if len(part.bands) > 1:
            return takes_by_name(part, bands)
        known = {common(name) for name in sensor.bands.values()}
        is_known = len(bands) > 1 or common(bands[0]) in known or bool(band_number(bands[0]))
        return part.is_metadata or (is_known and matched[path.parent, part.product] > 1)

    found = []
    for address, source in find_sources(matches, may_join_product):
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
    if isinstance(image.source, PlainFile) and image.source.quality:
        return [Path(image.source.quality.asset.shown)]
    if not isinstance(product := image.source, Product):
        return []
    assets = [band.asset for band in product.bands.values()]
    assets += [product.quality.asset] if product.quality else []
    return list(dict.fromkeys([*product.metadata, *(a.file or Path(a.shown) for a in assets)]))


def part_beside(image: ImageMatch, path: Path) -> SceneSource:
    """A further file of the same scene. Of an array with a time, the same date's step."""
    found: list[SceneSource] = [*cubes_in(path)] if is_cube(path) else [PlainFile(path)]
    if len(found) > 1:
        day = image.source.taken.date
        found = [cube for cube in found if day and cube.taken.date == day]
    if len(found) != 1:
        raise DataError(f"{path} does not have one step of the same date as {image.source}")
    return found[0]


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


def meanings_at_a_glance(settings: FolderSettings, root: Path) -> tuple[str, ...]:
    """From the name of the first file, before any ingest. Empty if that does not tell."""
    firsts = [
        found
        for pattern in settings.image_patterns
        if not is_url(pattern) and (found := patterns.first(pattern, root))
    ]
    name = firsts[0].name if firsts else ""
    if not (sensor := sensor_of(name)).has_own_numbers:
        return ()
    is_whole = len(firsts) == 1 and len(settings.bands) > 1 and product_part(name)
    try:
        parts = [cubes_in(path)[0] if is_cube(path) else PlainFile(path) for path in firsts]
        meanings = tuple(band_meanings(sensor, settings.bands, [] if is_whole else parts))
    except DataError:
        # Ingest reports a file that cannot be read.
        return ()
    return () if meanings == settings.bands else settings.model_bands(meanings)


class _SceneOrigin(NamedTuple):
    name: str
    sensor: Sensor
    meanings: tuple[str, ...]
    level: int | None = None
    units: Units | None = None
    own_names: tuple[str, ...] = ()


class Origins:
    """Takes each scene in turn, and then tells the listing what they have in common."""

    def __init__(self, settings: FolderSettings) -> None:
        self._settings, self._bands = settings, settings.bands
        self.flags = flags_in_force(settings.clouds, bool(settings.cloud_masks))
        self._scenes: list[_SceneOrigin] = []
        self._meanings_by_sensor: dict[str, tuple[str, ...]] = {}
        # Each message, with the products that it concerns. With none, it is about all the files.
        self._messages: dict[str, list[str]] = defaultdict(list)
        self._has_products = self._has_flags = False

    def add(self, parts: Sequence[SceneSource]) -> tuple[str, ...]:
        """Returns what the declared bands mean in this scene."""
        first = parts[0]
        scene = self._product(first) if isinstance(first, Product) else self._plain(parts)
        self._scenes.append(scene)
        if not any(map(band_number, scene.sensor.bands)) and is_guessed_numbering(self._bands):
            meant = ", ".join(f"{b} as {in_words(b)}" for b in self._bands if band_number(b))
            message = (
                f"its files name no sensor whose band numbers are known, so they are read as "
                f"{USUAL_NUMBERING}'s: {meant}. {USE_COMMON_NAMES}"
            )
            self._messages[message] = []
        return scene.meanings

    @property
    def derivation(self) -> Derivation | None:
        """Of the latest scene. All agree on it, or else they are refused."""
        settings, scene = self._settings, self._scenes[-1]
        if not (settings.layers or settings.derive or settings.omit):
            return None
        read, meant = (*self._bands, *settings.layers), (*scene.meanings, *settings.layers)
        try:
            formulas = tuple(formula.among(read, meant) for formula in settings.formulas)
        except ValueError as error:
            raise DataError(f"derive: {error}") from error
        return Derivation(
            read=self._bands,
            meanings=scene.meanings,
            layers=tuple(settings.layers),
            formulas=formulas,
            omitted=settings.omitted,
            backscatter=scene.units if scene.units and scene.units in BACKSCATTER else "power",
        )

    def _product(self, product: Product) -> _SceneOrigin:
        if self._settings.scale or self._settings.offset:
            raise DataError(
                f"{product} is a product, whose metadata gives its scale and offset. "
                "Remove `scale` and `offset`"
            )
        self._has_products = self._has_flags = True
        for diagnostic in product.diagnostics_under(self.flags):
            self._messages[diagnostic.message].append(product.name)
        sensor, bands = product.sensor, self._bands
        meanings = tuple(sensor.meanings(bands))
        if sensor.has_own_numbers and meanings == bands and any(map(band_number, bands)):
            message = (
                f"{', '.join(bands)} cannot all be meant as {sensor.name}'s numbers, so they are "
                f"read as {USUAL_NUMBERING}'s. {USE_COMMON_NAMES}"
            )
            self._messages[message] = []
        own = tuple(band.name if (band := product.band(name)) else "" for name in meanings)
        return _SceneOrigin(str(product), sensor, meanings, product.level, product.units, own)

    def _plain(self, parts: Sequence[SceneSource]) -> _SceneOrigin:
        names = [part.path.name for part in parts if isinstance(part, PlainFile | Cube)]
        sensor = sensor_of(names[0])
        scene = _SceneOrigin(str(parts[0]), sensor, self._meanings_in(sensor, parts))
        has_flags = bool(UnopenedScene("", tuple(parts)).flags_beside)
        self._has_flags |= has_flags
        if sensor.name and self.flags and not has_flags:
            self._messages[sensor.unmasked].append(parts[0].name)
        if not (sensor.name and (first := product_part(names[0])) and first.bands):
            return scene._replace(units=sensor.backscatter_in(names[0]))
        if len(first.bands) > 1:
            return scene
        if not sensor.is_radar:
            self._messages[NAMED_ONE_BY_ONE].append(first.product)
        own = tuple(part.part for part in map(product_part, names) if part)
        own = own if len(own) == len(self._bands) else ()
        return scene._replace(
            level=first.level, units=first.layout.stored_as(first.product), own_names=own
        )

    def _meanings_in(self, sensor: Sensor, parts: Sequence[SceneSource]) -> tuple[str, ...]:
        """Each sensor's first scene stands for the rest, so that they need not be opened."""
        known = self._meanings_by_sensor
        if sensor.has_own_numbers and sensor.name not in known:
            # A file that cannot be opened is reported when it is read.
            with suppress(DataError):
                known[sensor.name] = self._bands
                known[sensor.name] = tuple(band_meanings(sensor, self._bands, parts))
                self._say_what_numbers_mean(sensor.name, parts)
        return known.get(sensor.name, self._bands)

    def _say_what_numbers_mean(self, sensor: str, parts: Sequence[SceneSource]) -> None:
        meanings = self._meanings_by_sensor[sensor]
        changed, wrong = renumbered(self._bands, meanings), "a pretrained encoder"
        if meanings == self._bands:
            named = [pair for part in parts for pair in named_bands(part)]
            wanted = {*map(common, self._bands)}
            changed = [
                (own, meant)
                for own, meant in named
                if common(own) != common(meant) and wanted & {common(own), common(meant)}
            ]
            wrong = "any encoder"
        if changed:
            message = (
                f"the files are named after {sensor}, so their band numbers are its own: "
                f"{', '.join(f'{own} is {meant}' for own, meant in changed)}. Earlier versions of "
                f"cryobench took such numbers for Sentinel-2's. A result in which {wrong} got the "
                "wrong bands is not kept, and trains again"
            )
            self._messages[message] = []

    def report_to(self, listing: Listing) -> None:
        scenes = self._scenes
        listing.problems += self._conflicts()
        for message, names in sorted(self._messages.items(), key=lambda pair: bool(pair[1])):
            whose = f"{count(len(names), 'product')}, such as {names[0]}: " if names else ""
            listing.warn(whose + message)
        units = {scene.units for scene in scenes}
        if len(units) > 1 and None in units and self._has_products:
            plain = next(scene.name for scene in scenes if scene.units is None)
            listing.warn(
                f"{plain} does not give its units. Check that they are those of the products"
            )
        if self._settings.clouds and scenes and not self._has_flags:
            listing.problems.append(
                "`clouds` chooses among a product's quality flags, and `images` names no product. "
                "Remove it, or give `cloud_masks`"
            )
        meanings = scenes[0].meanings if scenes else self._bands
        by_band = zip(*(scene.own_names for scene in scenes if scene.own_names), strict=True)
        own_names = [" or ".join(sorted(set(names) - {""})) for names in by_band]
        derivation = None
        # A formula that lacks a band is among the problems already.
        with suppress(DataError):
            derivation = self.derivation if scenes else None
        listing.origin = Origin(
            sensors=tuple(sorted({scene.sensor.name for scene in scenes} - {""})),
            levels=tuple(sorted({scene.level for scene in scenes if scene.level})),
            units=min(filter(None, units), default=None),
            meanings=() if meanings == self._bands else self._settings.model_bands(meanings),
            own_names=self._settings.model_bands(own_names) if own_names else (),
            derivation=derivation,
            clouds=self._settings.clouds,
            own_cloud_masks=bool(self._settings.cloud_masks),
        )

    def _conflicts(self) -> Iterator[str]:
        by_units = {scene.units: scene for scene in self._scenes}
        if (raw := by_units.get("digital numbers")) and (other := by_units.get("reflectance")):
            yield (
                f"{raw.name} is in digital numbers, and {other.name} in reflectance. Put each "
                f"product's {raw.sensor.metadata} beside its bands"
            )
        if len(radar := [scene for units, scene in by_units.items() if units in BACKSCATTER]) > 1:
            yield (
                f"{radar[0].name} is in {radar[0].units}, and {radar[1].name} in {radar[1].units}. "
                'Name whole products, as in images: "scenes/*", which are all read as power'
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
