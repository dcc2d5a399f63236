"""Open a scene's image files with its labels, or with a mask that another tool made."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from affine import Affine
from rasterio.crs import CRS

from cryobench.core.diagnostics import Diagnostic, counted
from cryobench.core.errors import DataError
from cryobench.core.labels import IGNORED, NO_DATA, NOT_PREDICTED, Decoded, Legend
from cryobench.core.tiling import Box
from cryobench.datasets.declaration import LabelFile
from cryobench.datasets.manifest import SampleRecord
from cryobench.geo.ground import Place
from cryobench.geo.images import (
    CLASS_TAG,
    MASK_BAND_COUNTS,
    LabelRules,
    RasterMask,
    open_layer,
    tagged_classes,
)
from cryobench.geo.rasters import Extent, Grid, Layer, RasterLayer, Regridded
from cryobench.geo.scenes import Scene, open_scene
from cryobench.geo.sources import PlainFile, UnopenedScene
from cryobench.geo.values import Request
from cryobench.geo.vectors.sources import VECTOR_SUFFIXES

if TYPE_CHECKING:
    from cryobench.geo.labels.classes import ShapeMask

CIRCULAR = (
    "by `predict` used as labels, so scores show how well a model agrees with that one, and not "
    "how right it is. For an accuracy, use `cryobench sample` and `assess`"
)


@cache
def _crs_name(wkt: str) -> str:
    return CRS.from_wkt(wkt).to_string()


def _place_of(layer: Layer) -> Place | None:
    if layer.grid is None or layer.grid.crs is None:
        return None
    return Place(crs=_crs_name(layer.grid.crs.to_wkt()), transform=layer.grid.transform[:6])


class Labels(NamedTuple):
    """One image's files of `masks`, and any of `labelled`. With no `regions` it is all meant."""

    first: PlainFile
    later: Sequence[PlainFile] = ()
    regions: Sequence[Path] | None = None


class _UsersPair:
    """Only labels that are shapes give it a `label_entry`. `coverage` is a tile's, if the kind of
    its labels tells."""

    def __init__(self, scene: Scene, labels: Labels, rules: LabelRules, stack: ExitStack) -> None:
        self._scene, self.shape, self.place = scene, scene.shape, _place_of(scene.first)
        self.files, self._stack = list(scene.files), stack
        self._of_labels: list[Diagnostic] = []
        self.label_files: list[LabelFile] = []
        [self._first] = self._opened(labels.first, rules)
        self.label_entry = getattr(self._first, "entry", "")
        as_later = LabelRules(rules.legend, field=rules.field, role="later")
        self._later = [mask for file in labels.later for mask in self._opened(file, as_later)]
        _require_classes([self._first, *self._later])
        self._regions = None if labels.regions is None else list(map(self._region, labels.regions))

        self.coverage: float | None = None
        if not isinstance(self._first, RasterMask) and self._first.rules.outside != "ignore":
            self.coverage = 1
        elif self.label_files[0].kind in ("spots", "empty"):
            self.coverage = 0

    def _opened(self, file: PlainFile, rules: LabelRules) -> "Sequence[RasterMask | ShapeMask]":
        if file.path.suffix.lower() not in VECTOR_SUFFIXES:
            return self._raster(file, rules)
        from cryobench.geo.labels.opening import shape_mask
        from cryobench.geo.vectors.features import layers_in

        # A GeoPackage keeps points and polygons in a layer each.
        layers = layers_in(file.path) if rules.role == "later" else {}
        each = [replace(rules, layer=layer) for layer in layers] or [rules]
        masks = [shape_mask(file.path, self._scene.first, own) for own in each]
        is_unsaid = rules.role != "later" and not (rules.outside or rules.is_complete)
        for mask in masks:
            self.files += mask.files
            self._of_labels += mask.diagnostics
            told = LabelFile(
                path=str(file.path) + f" ({mask.rules.layer})" * (len(masks) > 1),
                kind=mask.kind,
                spots=len(mask.spots.labels) if mask.spots else 0,
                landed=mask.spots.placed.owners.tolist() if mask.spots else [],
                has_field=mask.lacks_field == "",
                lacks_field=mask.lacks_field or "",
                is_presumed=is_unsaid and mask.kind in ("polygons", "empty"),
            )
            self.label_files.append(told)
        return masks

    def _raster(self, file: PlainFile, rules: LabelRules) -> list[RasterMask]:
        layer = self._stack.enter_context(open_layer(file.path, file.frame, MASK_BAND_COUNTS))
        self.files += layer.files
        image, here, there = self._scene.first, self._scene.first.grid, layer.grid
        # One that corrects a single image is no fault of the others.
        is_elsewhere = bool(
            rules.role == "later"
            and (here and there and here.crs and there.crs)
            and not Regridded(layer, there, here, self.shape).source_box(Box(0, 0, *self.shape))
        )
        landed = [] if is_elsewhere else [0]
        self.label_files.append(
            LabelFile(path=str(file.path), kind="raster", spots=1, landed=landed)
        )
        if is_elsewhere:
            return []
        if names := tagged_classes(layer):
            [told] = counted(file.path, "circular labels", "map", CIRCULAR, [file.path.name])
            self._of_labels.append(replace(told, severity="misleading"))
            classes = rules.legend.classes
            if set(names) <= set(classes):
                codes = {own: [names.index(own)] if own in names else [] for own in classes}
                rules = replace(rules, legend=Legend(codes, [NOT_PREDICTED], "index"))
            elif rules.role == "later":
                raise DataError(
                    f"{file.path} is a map of {', '.join(names)}, but the classes are "
                    f"{', '.join(classes)}. Use the map's names under `classes`"
                )
        return [RasterMask(layer, image, rules)]

    def _region(self, path: Path) -> "ShapeMask":
        from cryobench.geo.labels.opening import shape_mask

        if path.suffix.lower() not in VECTOR_SUFFIXES:
            raise DataError(f"`labelled` is a file of polygons, or `all`; found {path}")
        mask = shape_mask(path, self._scene.first, LabelRules(Legend({"no": [0], "yes": [1]})))
        self.files += mask.files
        return mask

    @property
    def diagnostics(self) -> list[Diagnostic]:
        found = list(self._of_labels)
        for code, (fact, how) in self._scene.flaws.items():
            found += counted("images", code, "scene", fact, [f"{self._scene.stem} ({how})"])
        return found

    def read(self, box: Box) -> Decoded:
        image, no_data = self._scene.values(box)
        labels = self._of_first(box, self._complete(box))
        if self._later:
            later = self._of_later(box)
            labels = np.where(later == NO_DATA, labels, later)
        return Decoded(image, labels, no_data)

    def origins(self, box: Box) -> tuple[np.ndarray, np.ndarray] | None:
        """The pixels that a later file labels, and those that the first labels inside `labelled`.
        None if there is only the one file."""
        if not self._later and self._regions is None:
            return None
        complete = self._complete(box)
        is_first = self._of_first(box, complete) < NO_DATA
        return self._of_later(box) < NO_DATA, is_first if complete is None else is_first & complete

    def _complete(self, box: Box) -> np.ndarray | None:
        if self._regions is None:
            return None
        inside = [region.drawn(box) == 1 for region in self._regions]
        return inside[0] if inside else np.zeros((box.height, box.width), bool)

    def _of_first(self, box: Box, complete: np.ndarray | None) -> np.ndarray:
        if not isinstance(self._first, RasterMask):
            return self._first.read(box, complete)
        # A raster cannot tell what was drawn from what was left.
        labels = self._first.read(box)
        return labels if complete is None else np.where(complete, labels, np.uint8(IGNORED))

    def _of_later(self, box: Box) -> np.ndarray:
        """NO_DATA where none of them draws."""
        labels = np.full((box.height, box.width), NO_DATA, np.uint8)
        for mask in self._later:
            if isinstance(mask, RasterMask):
                np.copyto(labels, own := mask.read(box), where=own != IGNORED)
            else:
                np.copyto(labels, own := mask.drawn(box), where=own != NO_DATA)
        return labels


def _require_classes(masks: "Sequence[RasterMask | ShapeMask]") -> None:
    """After points of several classes, the last class is no likelier than another."""
    first, *later = masks
    if isinstance(first, RasterMask) or first.kind != "spots" or not first.rules.field:
        return
    for mask in later:
        if not isinstance(mask, RasterMask) and mask.kind != "empty" and not mask.rules.field:
            raise DataError(
                f"{mask.files[0]} has no field `class`. Add one, with each shape's class"
            )


@contextmanager
def open_pair(
    listed: UnopenedScene, request: Request, labels: Labels, rules: LabelRules
) -> Iterator[_UsersPair]:
    """A user's files, with all that their metadata says."""
    with open_scene(listed, request) as scene, ExitStack() as stack:
        yield _UsersPair(scene, labels, rules, stack)


class _PublishedPair:
    def __init__(self, image: Layer, mask: Layer, bands: int, legend: Legend) -> None:
        if image.count < bands or mask.shape != image.shape:
            raise DataError(
                f"{image.path} has {image.count} bands of {image.shape} px and its mask is "
                f"{mask.shape}; the dataset has {bands} bands, and masks of the image's size. "
                "Get the dataset again"
            )
        self._image, self._mask, self._bands, self._legend = image, mask, bands, legend
        self.shape, self.place = image.shape, _place_of(image)
        self.files = [image.path, mask.path]

    def read(self, box: Box) -> Decoded:
        image, _ = self._image.read(range(self._bands), box)
        mask, _ = self._mask.read([0], box)
        return as_published(image, self._legend.decode(mask[0], self._mask.path))


def as_published(image: np.ndarray, labels: np.ndarray) -> Decoded:
    """The benchmark scores every labelled pixel, and reads what is not finite as 0."""
    return Decoded(np.nan_to_num(image, posinf=0, neginf=0), labels, np.zeros(labels.shape, bool))


@contextmanager
def open_published(
    image: Path, mask: Path, bands: int, legend: Legend, frame: int | None = None
) -> Iterator[_PublishedPair]:
    """A benchmark's files: the first bands by position, whatever their metadata says."""
    with open_layer(image, frame, [bands]) as pixels, open_layer(mask, frame, [1]) as labels:
        yield _PublishedPair(pixels, labels, bands, legend)


@contextmanager
def open_prediction(path: Path, source: SampleRecord, legend: Legend) -> Iterator[RasterMask]:
    with open_layer(path, None, MASK_BAND_COUNTS) as layer:
        tags = layer.file.tags() if isinstance(layer, RasterLayer) else {}
        named = {tags.get(CLASS_TAG.format(value)): [value] for value in range(len(legend.classes))}
        if named.keys() == legend.classes.keys():
            legend = Legend({name: named[name] for name in legend.classes}, palette="index")
        place = source.place
        grid = Grid(CRS.from_user_input(place.crs), Affine(*place.transform)) if place else None
        yield RasterMask(layer, Extent(Path(source.file), source.shape, grid), LabelRules(legend))
