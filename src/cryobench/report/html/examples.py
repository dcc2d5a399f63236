"""Test scenes as pictures: the image, its labels, and each model's prediction and errors."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from cryobench.core.labels import NO_DATA, Pixels
from cryobench.datasets.manifest import Tile
from cryobench.datasets.patches import Patches, is_patched
from cryobench.evaluation.stitching import StitchedScene, bounds, tiles_to_stitch
from cryobench.experiment.data import IngestedDataset
from cryobench.experiment.evaluations import reading_masks
from cryobench.metrics.confusion import mious
from cryobench.render.pictures import class_colours, classes_url, data_url, stretched
from cryobench.report.stats.analysis import Analysis

RIGHT, LABELLED_FRONT, PREDICTED_FRONT = "#ffffff", "#000000", "#ff00c8"
# Of the whole page. Models that are lower on validation go without pictures beyond it.
MOST_BYTES = 6_000_000
# In pixels. With many models, each gets the smaller.
LARGE_SIDE, SMALL_SIDE, MANY_MODELS = 512, 256, 16
# Up to this, a picture is shown as sharp pixels. Shrinking a larger one so would lose thin lines.
COARSE_SIDE = 128


class ModelView(NamedTuple):
    """A model on a tile: its prediction and errors as data URLs, and the scene's mIoU."""

    tile: str
    prediction: str
    errors: str
    miou: str


@dataclass(frozen=True)
class Example:
    """A scene as each model maps it. If `ranked_by` names no model, each shows its own.

    `tiles` has the image and the labels of every tile that is shown, as data URLs.
    """

    standing: str
    ranked_by: str
    has_fronts: bool
    is_coarse: bool
    tiles: dict[str, tuple[str, str]] = field(default_factory=dict)
    models: dict[str, ModelView] = field(default_factory=dict)


def examples(analysis: Analysis, dataset: str) -> list[Example]:
    """The first model's typical and best scene, and each model's own worst. None if the patches
    were deleted."""
    data, store = analysis.data[dataset], analysis.ledger.store
    tested = [own for own in analysis.contenders[dataset] if own.best.evaluation]
    if not (tested and is_patched(store, data.manifest, ["test"])):
        return []
    # Whoever entered masks wants to see them.
    tested[1:] = sorted(tested[1:], key=lambda own: bool(own.best.jobs))
    patches, names = Patches(store, data.manifest, "test"), analysis.resampled.scenes[dataset]
    side = SMALL_SIDE if len(tested) > MANY_MODELS else LARGE_SIDE
    # The shared scenes come up for every model, and so stay in the cache.
    painter_of = lru_cache(4)(lambda place: _Painter(data, patches, names[place], side))
    picked = _picked(analysis.resampled.counts(tested[0].best))
    found: dict[str, Example] = {}
    room = MOST_BYTES // len(analysis.data)
    for own in tested:
        if not own.best.evaluation or (room <= 0 and own is not tested[0]):
            continue
        scores = mious(analysis.resampled.counts(own.best), skip_absent=True)
        with reading_masks(store, own.best.evaluation.masks_file) as read_mask:
            for standing, shared in picked.items():
                place = int(scores.argmin()) if shared is None else shared
                painter, by = painter_of(place), "" if shared is None else own.name
                example = found.setdefault(standing, Example(standing, by, *painter.kind))
                if painter.name not in example.tiles:
                    example.tiles[painter.name] = painter.ground()
                    room -= sum(map(len, example.tiles[painter.name]))
                pictures = painter.prediction(read_mask)
                example.models[own.name] = ModelView(
                    painter.name, *pictures, f"{scores[place]:.1f}"
                )
                room -= sum(map(len, pictures))
    return list(found.values())


def _picked(counts: np.ndarray) -> dict[str, int | None]:
    """Each scene's place, or None for the one that is each model's own worst."""
    _, *rest = np.argsort(mious(counts, skip_absent=True), kind="stable").tolist()
    # A scene of one class that is mapped well shows nothing.
    is_mixed = np.count_nonzero(counts.sum(axis=2), axis=1) > 1
    rest = [place for place in rest if is_mixed[place]] or rest
    if not rest:
        return {"The one scene": None}
    typical = {"A typical scene": rest[len(rest) // 2 - 1]} if len(rest) > 1 else {}
    return {**typical, "The worst scene": None, "The best scene": rest[-1]}


class _Painter:
    """Paints the tile of a scene that has most to show. What is not scored is transparent."""

    def __init__(self, data: IngestedDataset, patches: Patches, scene: str, side: int) -> None:
        self._manifest, self._classes = data.manifest, len(data.manifest.classes)
        self._colours = class_colours(data.manifest.classes)
        tiles = [tile for tile in patches.tiles if tile.scene == scene]
        self._tile = max(tiles, key=lambda t: sum(t.class_pixels) - max(t.class_pixels))
        self._part = next(part for part in tiles_to_stitch(tiles) if self._tile in part)
        self._scene, self._front = None, np.zeros((0, 2), int)
        source = data.manifest.sources_of("test")[self._tile.sample]
        if data.dataset.scores_fronts and (size := source.pixel_size(bounds(self._part))):
            # A front is found in the whole scene, as it is for its score.
            self._scene = StitchedScene(data.dataset, source, patches, self._part, size)
            self._front = self._scene.labelled_front()
            if len(self._front):
                self._tile = max(self._part, key=lambda tile: len(self._inside(self._front, tile)))
        self._step = step = math.ceil(max(self._tile.box[2:]) / side)
        self._pixels = Pixels(*(np.array(v[..., ::step, ::step]) for v in patches.read(self._tile)))

    @property
    def name(self) -> str:
        return self._tile.name

    @property
    def kind(self) -> tuple[bool, bool]:
        """Whether it has fronts, and whether it is coarse."""
        return self._scene is not None, max(self._pixels.labels.shape) <= COARSE_SIDE

    def ground(self) -> tuple[str, str]:
        """The image and its labels."""
        pixels = self._pixels
        alpha = np.uint8(255) * (pixels.labels != NO_DATA)
        image = np.dstack([stretched(pixels, self._manifest.meanings), alpha])
        return (
            data_url(Image.fromarray(image), "webp", quality=85, method=1),
            self._painted(pixels.labels, labelled=self._front),
        )

    def prediction(self, read_mask: Callable[[str], np.ndarray]) -> tuple[str, str]:
        """The model's map, and its errors in the colour of the class that it took them for."""
        mask, truth = read_mask(self._tile.name)[:: self._step, :: self._step], self._pixels.labels
        front = None
        if self._scene:
            front = self._scene.front_in(self._scene.stitch(lambda tile: read_mask(tile.name)))
        errors = np.where(truth < self._classes, mask, truth)
        return (
            self._painted(mask, predicted=front),
            self._painted(errors, (mask == truth) & (truth < self._classes), self._front, front),
        )

    def _inside(self, points: np.ndarray, tile: Tile) -> np.ndarray:
        """Those of the scene's points that lie in a tile, from its corner."""
        own = points + bounds(self._part)[:2] - tile.box[:2]
        return own[((own >= 0) & (own < tile.box[2:])).all(axis=1)]

    def _painted(
        self,
        classes: np.ndarray,
        is_right: np.ndarray | None = None,
        labelled: np.ndarray | None = None,
        predicted: np.ndarray | None = None,
    ) -> str:
        colours = [*self._colours, RIGHT, LABELLED_FRONT, PREDICTED_FRONT]
        indices = np.where(classes < self._classes, classes.astype(int), len(colours))
        if is_right is not None:
            indices[is_right] = len(colours) - 3
        for index, points in enumerate((labelled, predicted), len(colours) - 2):
            if points is not None:
                _draw_line(indices, self._inside(points, self._tile) // self._step, index)
        return classes_url(indices, colours)


def _draw_line(indices: np.ndarray, points: np.ndarray, index: int) -> None:
    """Thick enough to be seen in a thumbnail."""
    width = math.ceil(max(indices.shape) / 128)
    for shift in np.ndindex(width, width):
        moved = np.clip(points + shift - width // 2, 0, np.subtract(indices.shape, 1))
        indices[tuple(moved.T)] = index
