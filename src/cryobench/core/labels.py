"""Labels: their codes, how a mask's values become them, and a piece of an image with its own."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from cryobench.core.errors import DataError

# Neither is trained on or scored. Only NO_DATA is also kept out of the band statistics.
NO_DATA = 254
IGNORED = 255
# In a map, where no class was given.
NOT_PREDICTED = 255
# Colours and transparency as numbers that no mask holds. A grey is its level.
COLOUR = 2**40
TRANSPARENT = -(2**40)

MOST_VALUES_SHOWN = 8
# The side of the squares in which labels are counted, in pixels.
SPOT = 16

# Whole words in the name of a class.
_DENIAL = r"no|not|non|(non|not|no|un)(lake|pond|water|glaci|ice|snow|debris)\w*|free|off|outside"
_DENIAL += r"|without|except|background|bg|bkg|surrounding\w*|hintergrund|fondo?"
_REST = r"others?|rest|else|none|nothing|negative|absent|unlabell?ed|unclassified|unknown|nodata"
_REST += r"|autres?|otros?|sonstige\w*"
_SCENERY = r"land|ground|terrain|(bed)?rocks?|soil|dry|ocean|sea|open|clouds?|shadows?"
_LAKE = r"\w*(lake|pond)s?|tarns?|meltwater|lacs?|lagos?|lagunas?|\w*seen?"
_ICE = r"(sea|land|shelf)?ice(bergs?)?|glaciers?|glaciar(es)?|gletscher|snow|firn|debris|shelf"
_COVERS = {
    "water": rf"{_LAKE}|\w*water|ocean|sea|fjord|rivers?|streams?|leads?|polynyas?",
    "ice": rf"{_ICE}|shelves|floes?|m[eé]lange",
    "land": r"land|ground|terrain|(bed)?rocks?|soil|sand|nunataks?|mountains?",
    "plants": r"vegetation|forests?|trees?|grass|shrubs?|tundra",
    "cloud": r"clouds?",
    "rest": rf"{_REST}|shadows?",
}


class Pixels(NamedTuple):
    """A piece of an image with its labels.

    `image` is (bands, height, width). `labels` is (height, width): a class's index, or NO_DATA or
    IGNORED.
    """

    image: np.ndarray
    labels: np.ndarray


class Decoded(NamedTuple):
    """As a reader gives it: `no_data` marks the pixels that the image lacks."""

    image: np.ndarray
    labels: np.ndarray
    no_data: np.ndarray


class FrontClasses(NamedTuple):
    """The classes that meet at a front. Unless it is `scored`, it is only drawn on maps."""

    ice: str
    water: str
    scored: bool = True


@dataclass(frozen=True)
class Legend:
    """What the values in a dataset's masks mean.

    `classes` gives each class's codes in the mask files, in the order of its index. `palette` says
    whether a palette file's codes are its indices or its colours.
    """

    classes: Mapping[str, Sequence[int]]
    ignore: Sequence[int] = ()
    palette: str | None = None

    def meaning(self, code: int) -> int | None:
        for index, codes in enumerate(self.classes.values()):
            if code in codes:
                return index
        return IGNORED if code in self.ignore else None

    def decode(self, mask: np.ndarray, path: Path, absent: np.ndarray | None = None) -> np.ndarray:
        """`absent` marks what the file calls nodata. A declared value wins over it, because GIS
        tools often tag the background value so."""
        labels = np.full(mask.shape, IGNORED, np.uint8)
        for index, codes in enumerate(self.classes.values()):
            labels[mask == codes[0] if len(codes) == 1 else np.isin(mask, codes)] = index
        stray = mask[labels == IGNORED if absent is None else (labels == IGNORED) & ~absent]
        if stray.size and (stray := stray[~np.isin(stray, self.ignore)]).size:
            values, counts = np.unique(stray, return_counts=True)
            found = Counter(dict(zip(values.tolist(), counts.tolist(), strict=True)))
            raise UndeclaredValuesError(path, found, self)
        return labels


class UndeclaredValuesError(DataError):
    """A mask holds values that belong to no class.

    Keeps its counts, so that those of a file's windows can be added up.
    """

    def __init__(self, path: Path, found: Counter[float], legend: Legend) -> None:
        self.path, self.found, self.legend = path, found, legend
        shown = [f"{_spelt(v)} ({n:,} px)" for v, n in found.most_common(MOST_VALUES_SHOWN)]
        if len(found) > MOST_VALUES_SHOWN:
            shown.append(f"and {len(found) - MOST_VALUES_SHOWN} more (was it smoothed, or a JPEG?)")
        declared = ", ".join(
            f"{name}: {_all_spelt(values)}" for name, values in legend.classes.items()
        )
        self.fact = (
            f"{path} holds undeclared mask values {', '.join(shown)}; the classes are {declared}"
        )
        super().__init__(
            f"{self.fact}. Add each value to a class under `classes`, or list it under `ignore`"
            + ". A range such as 128-255 takes in a smoothed edge"
            * (len(found) > MOST_VALUES_SHOWN)
        )

    @classmethod
    def added_up(cls, path: Path, errors: Sequence[Self]) -> Self:
        return cls(path, sum((error.found for error in errors), Counter()), errors[0].legend)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.path, self.found, self.legend)


def _all_spelt(codes: Sequence[int]) -> str:
    is_range = len(codes) > 4 and max(codes) - min(codes) == len(codes) - 1
    return f"{min(codes)}-{max(codes)}" if is_range else "/".join(map(_spelt, codes[:4]))


def _spelt(code: float) -> str:
    if code == TRANSPARENT:
        return "transparent"
    return f'"#{int(code) - COLOUR:06x}"' if COLOUR <= code < 2 * COLOUR else f"{code:g}"


def combine(decoded: Decoded) -> Pixels:
    """Mark the pixels where any band lacks a value, and blank them so that no NaN spreads."""
    image, labels, no_data = decoded
    if image.dtype.kind == "f":
        with np.errstate(over="ignore"):
            image = image.astype(np.float32, copy=False)
        no_data = no_data | ~np.isfinite(image).all(axis=0)
    if no_data.any():
        image = np.where(no_data, image.dtype.type(0), image)
        labels = np.where(no_data, np.uint8(NO_DATA), labels)
    return Pixels(image, labels)


def class_edges(labels: np.ndarray, classes: int) -> tuple[int, ...]:
    """The length of each class's border with the others, in sides of a pixel."""
    found = np.zeros(classes, np.int64)
    for one, other in (labels[1:], labels[:-1]), (labels[:, 1:], labels[:, :-1]):
        differ = np.flatnonzero(one != other)
        pairs = np.stack([one.take(differ), other.take(differ)])
        found += np.bincount(pairs[:, (pairs < classes).all(axis=0)].ravel(), minlength=classes)
    return tuple(found.tolist())


def piece_pixels(labels: np.ndarray, most: int) -> tuple[int, ...]:
    """The flat index of one pixel in the middle row of each connected piece of a class. If there
    are more than `most`, they are evenly spread."""
    from scipy.ndimage import label

    found: list[int] = []
    for index in np.unique(labels[labels < NO_DATA]):
        pieces = label(labels == index, np.ones((3, 3)))[0].ravel()
        where = np.flatnonzero(pieces)
        sizes = np.bincount(pieces[where])[1:]
        found += where[np.argsort(pieces[where], kind="stable")][
            sizes.cumsum() - 1 - sizes // 2
        ].tolist()
    found.sort()
    return (
        tuple(found[n * len(found) // most] for n in range(most)) if found[most:] else tuple(found)
    )


def spots(labels: np.ndarray) -> int:
    """How many squares of a grid hold a label. Neighbouring pixels teach much the same."""
    rows, cols = (np.arange(0, side, SPOT) for side in labels.shape)
    least = np.minimum.reduceat(np.minimum.reduceat(labels, rows, 0), cols, 1)
    return int(np.count_nonzero(least < NO_DATA))


def class_pixels(labels: np.ndarray, classes: int) -> tuple[int, ...]:
    return tuple(int(np.count_nonzero(labels == index)) for index in range(classes))


def classes_of_interest(
    classes: Sequence[str], front: Sequence[str] | None = None, lakes: str | None = None
) -> list[str]:
    """The classes whose area is wanted: the lakes or the ice, never the background.

    `front` is the ice and the water that meet at one, and `lakes` the class declared as such. If
    no name tells, it is all but the first.
    """

    def without(names: Sequence[str], words: str) -> list[str]:
        return [name for name in names if not _called([name], words)]

    named = without(classes, _DENIAL)
    wet = [lakes] if lakes else _called(named, _LAKE)
    if front:
        return list(dict.fromkeys([front[0], *wet]))
    ice, things = _called(named, _ICE), without(named, _REST)
    subjects = without(things, _SCENERY)
    water = _called(subjects, "water")
    if len(classes) == 2:
        # One is the other's background, as ice is for the lakes on it.
        if wet or (water and not ice):
            return (wet or water)[-1:]
        # Beside ice, a crevasse is the subject and a forest is not. No list has them all,
        # so both classes count.
        if ice:
            return [n for n in reversed(classes) if n in (*ice, *without(subjects, "water"))]
        return (subjects or things or named or list(classes))[-1:]
    if wet or ice:
        return list(dict.fromkeys([*(wet or water), *ice]))
    return subjects if 0 < len(subjects) < len(classes) else list(classes[1:] or classes)


def cover_of(name: str) -> str:
    """What a class's name means: "debris", a key of `_COVERS`, or empty if that cannot be told.

    The last noun decides, so `lake ice` is ice and `glacier lake` is water.
    """
    plain, denials = re.subn(rf"\w+ free\b|\b({_DENIAL})\b.*", "", _spaced(name))
    words = re.split(" (?:on|in|of|and|or|with|under) ", plain)[0].split()
    if _called(words, "debris|moraines?"):
        return "debris"
    covers = (key for word in words[::-1] for key, own in _COVERS.items() if _called([word], own))
    return next(covers, "rest" if denials else "")


def _called(classes: Sequence[str], words: str) -> list[str]:
    """Those whose name has one of these words, as `GlacialLake` and `lake_2020` have `lake`."""
    return [name for name in classes if re.search(rf"\b({words})\b", _spaced(name))]


def _spaced(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W\d_]+", " ", name).lower()
