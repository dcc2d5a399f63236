"""The scenes that a dataset's `images` name: plain files, products, and the steps of arrays."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from cryobench.core.bands import common
from cryobench.core.errors import DataError
from cryobench.datasets import patterns
from cryobench.datasets.patterns import Match
from cryobench.geo.arrays.cubes import Cube, cubes_in, is_cube
from cryobench.geo.products.names import band_number, landsat_of, product_part
from cryobench.geo.products.product import Product
from cryobench.geo.products.remote import is_url, shown
from cryobench.geo.sources import PlainFile, SceneSource, Unreadable, find_sources

if TYPE_CHECKING:
    from cryobench.geo.reading.layers import Layer, LayerSource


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
        from cryobench.geo.reading.layers import open_layer
        from cryobench.geo.reading.overlays import CloudMasked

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
        from cryobench.geo.products.reading import open_product
        from cryobench.geo.reading.layers import open_layer
        from cryobench.geo.reading.overlays import landsat_band_names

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
        from cryobench.geo.arrays.reading import open_cube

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
