"""Pictures of scenes and masks: which bands are shown, their stretch, and each class's colour."""

import base64
import colorsys
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageColor

from cryobench.core.bands import RGB, SENSED, band_kind, band_labels, common, wavelength_of
from cryobench.core.labels import NO_DATA, Pixels, cover_of

# Each kind of cover's, for its classes in turn. Colour-blind readers can tell them apart.
COLOURS = {
    "water": ("#0072b2", "#0a2463"),
    "ice": ("#9adcf0", "#9d8cf0", "#5a2ca0"),
    "debris": ("#d55e00",),
    "land": ("#c2a36b", "#5c3a1e"),
    "plants": ("#00664a",),
    "cloud": ("#f7d9c4",),
    "rest": ("#8a8580",),
    "": ("#e69f00", "#e88ac0", "#f0e442"),
}
NOT_SCORED = "#bbbbbb"
# True colour, and then the usual false colours.
COMPOSITES = RGB, ("B8", "B4", "B3"), ("B11", "B8", "B4")


def class_colours(classes: Sequence[str]) -> list[str]:
    """By what each name means: water is blue, ice is pale, and land is brown."""
    left = {cover: list(own) for cover, own in COLOURS.items()}
    if (n := len(classes)) > sum(map(len, left.values())):
        shades = (colorsys.hsv_to_rgb(i / n, 0.7, 0.95 - 0.3 * (i % 2)) for i in range(n))
        return ["#" + bytes(round(255 * part) for part in shade).hex() for shade in shades]
    found = [left[cover].pop(0) if left[cover] else "" for cover in map(cover_of, classes)]
    # Those of water come last, since they would mislead most.
    spare = [colour for own in reversed(left.values()) for colour in own]
    return [colour or spare.pop(0) for colour in found]


def palette(classes: Sequence[str]) -> np.ndarray:
    """A row of red, green and blue for each of 256 values. Those that are no class are grey."""
    colours = [*class_colours(classes), *[NOT_SCORED] * (256 - len(classes))]
    return np.array([ImageColor.getrgb(colour) for colour in colours], np.uint8)


def _shown(bands: Sequence[str]) -> list[int]:
    """Three for red, green and blue, or of fewer the first."""
    names = [common(band) for band in bands]
    if usual := next((own for own in COMPOSITES if set(own) <= set(names)), None):
        return [names.index(band) for band in usual]
    sensed = sorted(range(len(bands)), key=lambda n: band_kind(bands[n]) not in SENSED)
    if len(bands) < 3:
        return sensed[:1]
    if all(band_kind(bands[n]) == "optical" for n in sensed[:3]):
        return sorted(sensed[:3], key=lambda n: -(wavelength_of(bands[n]) or 0))
    return sensed[:3]


def _is_true_colour(bands: Sequence[str]) -> bool:
    return set(RGB) <= set(map(common, bands))


def picture_in_words(bands: Sequence[str], labels: Sequence[str] = ()) -> str:
    """What `stretched` shows, such as "false colour: nir, red, green"."""
    if _is_true_colour(bands):
        return "true colour"
    names = [(labels or band_labels(bands))[n] for n in _shown(bands)]
    return f"false colour: {', '.join(names)}" if names[1:] else f"{names[0]} in grey"


def stretched(pixels: Pixels, bands: Sequence[str]) -> np.ndarray:
    """True colour keeps its hues. False colours may differ in units, so each has its own range."""
    values, valid = pixels.image[_shown(bands)].astype(np.float32), pixels.labels != NO_DATA
    low, high = np.zeros((2, 1, 1, 1))
    if valid.any():
        along = None if _is_true_colour(bands) else 1
        low, high = np.percentile(values[:, valid], [1, 99], along, keepdims=True)[..., None]
    levels = 255 * np.clip((values - low) / np.where(high > low, high - low, 1), 0, 1)
    picture = np.broadcast_to(levels, (3, *valid.shape)).transpose(1, 2, 0).astype(np.uint8)
    picture[~valid] = ImageColor.getrgb(NOT_SCORED)
    return picture


def classes_url(classes: np.ndarray, colours: Sequence[str]) -> str:
    """A picture of class indices, in which any other value is transparent."""
    table = [*(f"{own[1:]}ff" for own in colours[:255]), "00000000"]
    picture = Image.fromarray(np.minimum(classes, len(table) - 1).astype(np.uint8))
    picture.putpalette(bytes.fromhex("".join(table)), "RGBA")
    return data_url(picture, "png")


def data_url(picture: Image.Image, kind: str, **options: int) -> str:
    """As an address that needs no network."""
    picture.save(buffer := io.BytesIO(), kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
