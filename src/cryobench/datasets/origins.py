"""Where a dataset's scenes come from, and whether they can be trained on together."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cryobench.config import FolderSettings
from cryobench.core.bands import common
from cryobench.core.clouds import flags_in_force
from cryobench.core.errors import DataError
from cryobench.core.progress import count
from cryobench.datasets.declaration import Listing
from cryobench.datasets.imagery import ImageMatch
from cryobench.datasets.numbering import meanings_in_files, named_bands
from cryobench.geo.products.names import (
    as_landsats,
    band_number,
    landsat_called,
    landsat_of,
    product_part,
    renumbered,
)
from cryobench.geo.products.product import Product
from cryobench.geo.values import Origin, Units

USE_COMMON_NAMES = "Write `bands` with common names, such as [red, green, blue, nir]"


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
