"""The test scenes that the models do best and worst on, with each model's errors."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from cryobench.datasets.manifest import Manifest, Tile
from cryobench.experiment.results import Result
from cryobench.render.colours import palette
from cryobench.render.pictures import Preview, previews
from cryobench.storage import Store

SHOWN_AT_EACH_END = 2
_CLEAR = 253


@dataclass(frozen=True)
class Example:
    """One tile. The pictures are data URLs, and `errors` and `scores` are by encoder."""

    standing: str
    tile: str
    width: int
    height: int
    image: str
    truth: str
    errors: dict[str, str]
    scores: dict[str, float]


def scene_scores(counts: np.ndarray) -> np.ndarray:
    """Each scene's mIoU, over the classes that are labelled in it."""
    hits, true = counts.diagonal(axis1=1, axis2=2), counts.sum(axis=2)
    iou = 100 * hits / np.maximum(true + counts.sum(axis=1) - hits, 1)
    return iou.sum(axis=1) / np.count_nonzero(true, axis=1)


def best_and_worst(store: Store, manifest: Manifest, results: Sequence[Result]) -> list[Example]:
    """By the models' mean score. `results` are of one dataset, protocol and seed."""
    evaluations = {r.cell.encoder: r.evaluation for r in results if r.evaluation}
    if not evaluations:
        return []
    scenes = next(iter(evaluations.values())).scenes
    scores = {name: scene_scores(found.scenes.counts) for name, found in evaluations.items()}
    order = np.argsort(-np.mean(list(scores.values()), axis=0), kind="stable").tolist()
    # A scene of one class is easy, and shows nothing.
    mixed = np.count_nonzero(scenes.counts.sum(axis=2), axis=1) > 1
    order = [place for place in order if mixed[place]] or order
    each = min(SHOWN_AT_EACH_END, len(order) // 2)
    picked = dict.fromkeys(order[:each], "Best") | dict.fromkeys(order[-each:][::-1], "Worst")
    picked = picked if each else {order[0]: "Only"}

    test = manifest.split("test")
    tiles = [_most_mixed([t for t in test if t.scene == scenes.names[place]]) for place in picked]
    files = [found.masks_file for found in evaluations.values()]
    return [
        _strip(standing, preview, {n: float(s[place]) for n, s in scores.items()}, manifest)
        for (place, standing), preview in zip(
            picked.items(), previews(store, manifest, files, tiles), strict=False
        )
    ]


def _most_mixed(tiles: Sequence[Tile]) -> Tile:
    return max(tiles, key=lambda tile: sum(tile.class_pixels) - max(tile.class_pixels))


def _strip(
    standing: str, preview: Preview, scores: dict[str, float], manifest: Manifest
) -> Example:
    classes, truth = len(manifest.classes), preview.truth

    def coloured(indices: np.ndarray) -> str:
        picture = Image.fromarray(indices)
        picture.putpalette(palette(classes).tobytes())
        return _url(picture, "png", transparency=_CLEAR)

    errors = [
        np.where((m != truth) & (truth < classes), m, np.uint8(_CLEAR)) for m in preview.masks
    ]
    return Example(
        standing,
        preview.tile,
        truth.shape[1],
        truth.shape[0],
        _url(Image.fromarray(preview.image), "jpeg", quality=85),
        coloured(truth),
        dict(zip(scores, map(coloured, errors), strict=True)),
        scores,
    )


def _url(picture: Image.Image, kind: str, **options: int) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
