"""What a dataset tells the stages. Built-in datasets and the user's own look the same here."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import numpy as np

from cryobench.config.schema import SplitSettings

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")


class Box(NamedTuple):
    """A rectangle of pixels."""

    row: int
    col: int
    height: int
    width: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.row, self.row + self.height), slice(self.col, self.col + self.width)


class Pixels(NamedTuple):
    """`image` is (bands, height, width). `labels` is (height, width), coded as in labels.py."""

    image: np.ndarray
    labels: np.ndarray


class Reader(Protocol):
    """An open sample."""

    shape: tuple[int, int]
    files: list[Path]

    def read(self, box: Box) -> Pixels: ...


@dataclass(frozen=True)
class Sample:
    """One labelled image. `split` is the one that its files give it, or else train."""

    name: str
    split: Split
    group: str
    files: tuple[Path, ...]
    open: Callable[[], AbstractContextManager[Reader]]


@dataclass
class Listing:
    """The samples that were found, and what is wrong with the rest."""

    samples: list[Sample] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Download:
    file: str
    url: str
    sha256: str


@dataclass(frozen=True)
class Card:
    """Where a built-in dataset comes from."""

    summary: str
    source: str
    licence: str
    credit: str
    downloads: tuple[Download, ...]


@dataclass(frozen=True)
class Dataset:
    """`find` lists the samples, given the study's folder.

    `reading` holds, as JSON, whatever else decides how files become samples. It tells two
    declarations of one name apart in a store, and enters no result's key.
    """

    name: str
    bands: tuple[str, ...]
    classes: tuple[str, ...]
    find: Callable[[Path], Listing]
    reading: str = ""
    split: SplitSettings = field(default_factory=SplitSettings)
    band_map: Mapping[str, str] = field(default_factory=dict)
    wavelengths: Mapping[str, float] = field(default_factory=dict)
    card: Card | None = None
