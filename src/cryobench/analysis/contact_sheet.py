"""A picture of some places side by side, each with its middle pixel marked."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cryobench.core.labels import NO_DATA, Pixels
from cryobench.core.tiling import Box
from cryobench.geo.scenes import Scene
from cryobench.render.pictures import picture_in_words, stretched

RADIUS, ZOOM = 24, 4
SIDE = 2 * RADIUS + 1
MOST_COLUMNS, GAP, CAPTION = 10, 8, 20
MARK = "#ffe600"


def surroundings(scene: Scene, row: int, col: int) -> Pixels:
    """With no data beyond the scene's edge."""
    wanted = Box(row, col, 1, 1).widened(RADIUS)
    found = wanted.overlap(Box(0, 0, *scene.shape))
    assert found
    image, labels = scene.read(found)
    whole = Pixels(np.zeros((len(image), SIDE, SIDE)), np.full((SIDE, SIDE), NO_DATA, np.uint8))
    part = found.within(wanted).slices
    whole.image[:, *part], whole.labels[part] = image, labels
    return whole


def write_sheet(
    path: Path, places: Sequence[Pixels], stems: Sequence[str], bands: Sequence[str]
) -> None:
    # One stretch for all: its own would make an even place look rough, and a dark one grey.
    joined = Pixels(*(np.concatenate(part, axis=-1) for part in zip(*places, strict=True)))
    pictures = np.hsplit(stretched(joined, bands), len(places))
    columns, side = min(math.ceil(len(places) ** 0.5), MOST_COLUMNS), SIDE * ZOOM
    across, down = side + GAP, side + GAP + CAPTION
    size = GAP + columns * across, GAP + math.ceil(len(places) / columns) * down + CAPTION
    sheet, font = Image.new("RGB", size, "white"), ImageFont.load_default(14)
    for index, (picture, stem) in enumerate(zip(pictures, stems, strict=True)):
        left, top = GAP + index % columns * across, GAP + index // columns * down
        # Names of scenes differ most at their ends.
        while font.getlength(caption := f"{index + 1}   {stem}") > side:
            stem = f"...{stem.removeprefix('...')[1:]}"
        ImageDraw.Draw(sheet).text((left, top), caption, "black", font)
        sheet.paste(_marked(picture), (left, top + CAPTION))
    ImageDraw.Draw(sheet).text((GAP, size[1] - CAPTION), picture_in_words(bands), "black", font)
    sheet.save(path)


def _marked(picture: np.ndarray) -> Image.Image:
    """Cross hairs, which stop short of the pixel and show on dark and on bright ground."""
    image = Image.fromarray(picture.repeat(ZOOM, 0).repeat(ZOOM, 1))
    draw, middle = ImageDraw.Draw(image), RADIUS * ZOOM + ZOOM // 2
    for start in middle - 5 * ZOOM, middle + 2 * ZOOM:
        end = start + 3 * ZOOM - 1
        draw.rectangle((start, middle - 2, end, middle + 1), MARK, "black")
        draw.rectangle((middle - 2, start, middle + 1, end), MARK, "black")
    return image
