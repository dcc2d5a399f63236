"""Image, truth and prediction pictures of a few test tiles."""

import base64
import colorsys
import math
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import ImageColor

from cryobench.bands import RGB, canonical
from cryobench.datasets.declaration import Pixels
from cryobench.datasets.labels import NO_DATA
from cryobench.datasets.manifest import Manifest, Tile
from cryobench.datasets.patches import Patches, packs
from cryobench.errors import StoreError
from cryobench.ledger import Result
from cryobench.store import Store
from cryobench.store.masks import png, read_masks

TILES_SHOWN = 3
LONGEST_SIDE = 256
# Okabe and Ito's palette, which colour-blind readers can tell apart. Blue comes second, because
# the first class is usually land and the second water or ice.
COLOURS = ("#e69f00", "#0072b2", "#009e73", "#f0e442", "#cc79a7", "#56b4e9", "#d55e00")
NOT_SCORED = "#bbbbbb"


@dataclass(frozen=True)
class Strip:
    """One tile. The pictures are data URLs, and `predictions` are by encoder."""

    tile: str
    image: str
    truth: str
    predictions: dict[str, str]


def class_colours(classes: int) -> list[str]:
    if classes <= len(COLOURS):
        return list(COLOURS[:classes])
    shades = (colorsys.hsv_to_rgb(i / classes, 0.7, 0.95 - 0.3 * (i % 2)) for i in range(classes))
    return ["#" + bytes(round(255 * part) for part in shade).hex() for shade in shades]


def shown_bands(bands: Sequence[str]) -> list[int]:
    """True colour where there is any, and otherwise the first band in grey."""
    names = [canonical(band) for band in bands]
    return [names.index(band) for band in RGB] if set(RGB) <= set(names) else [0]


@dataclass(frozen=True)
class Preview:
    """A test tile at a small size: an RGB picture, its labels, and each model's mask."""

    tile: str
    image: np.ndarray
    truth: np.ndarray
    masks: list[np.ndarray]


def previews(store: Store, manifest: Manifest, masks_files: Sequence[str]) -> list[Preview]:
    """Empty if the patches were deleted."""
    if not masks_files or not all(pack.record(store) for pack in packs(manifest, ["test"])):
        return []
    patches = Patches(store, manifest, "test")
    tiles = _sample(patches.tiles)
    result = []
    for tile, *masks in zip(
        tiles, *(_masks(store, name, tiles) for name in masks_files), strict=True
    ):
        step = math.ceil(max(tile.box.height, tile.box.width) / LONGEST_SIDE)
        pixels = Pixels(*(array[..., ::step, ::step] for array in patches.read(tile)))
        image = _stretched(pixels, shown_bands(manifest.bands))
        result.append(Preview(tile.name, image, pixels.labels, [m[::step, ::step] for m in masks]))
    return result


def strips(store: Store, manifest: Manifest, results: Sequence[Result]) -> list[Strip]:
    """`results` are of one dataset, protocol and seed."""
    files = {r.cell.encoder: r.evaluation.masks_file for r in results if r.evaluation}
    palette = np.full((256, 3), ImageColor.getrgb(NOT_SCORED), np.uint8)
    colours = class_colours(len(manifest.classes))
    palette[: len(colours)] = [ImageColor.getrgb(colour) for colour in colours]
    return [
        Strip(
            preview.tile,
            _url(preview.image),
            _url(palette[preview.truth]),
            {name: _url(palette[mask]) for name, mask in zip(files, preview.masks, strict=True)},
        )
        for preview in previews(store, manifest, list(files.values()))
    ]


def _sample(tiles: list[Tile]) -> list[Tile]:
    """Evenly spaced among those with a boundary to find, whatever the models made of them."""
    mixed = [tile for tile in tiles if np.count_nonzero(tile.class_pixels) > 1] or tiles
    places = np.linspace(0, len(mixed) - 1, min(TILES_SHOWN, len(mixed)))
    return [mixed[round(place)] for place in places]


def _masks(store: Store, name: str, tiles: list[Tile]) -> list[np.ndarray]:
    try:
        return read_masks(store, name, [tile.name for tile in tiles])
    except zipfile.BadZipFile as error:
        raise StoreError(
            f"{store.address(name)} is damaged. Delete it, and the next run makes it anew"
        ) from error


def _stretched(pixels: Pixels, bands: list[int]) -> np.ndarray:
    values, valid = pixels.image[bands].astype(np.float32), pixels.labels != NO_DATA
    low, high = np.percentile(values[:, valid], [1, 99]) if valid.any() else (0, 1)
    grey = 255 * np.clip((values - low) / ((high - low) or 1), 0, 1)
    picture = np.broadcast_to(grey, (3, *valid.shape)).transpose(1, 2, 0).astype(np.uint8)
    picture[~valid] = ImageColor.getrgb(NOT_SCORED)
    return picture


def _url(picture: np.ndarray) -> str:
    return "data:image/png;base64," + base64.b64encode(png(picture)).decode()
