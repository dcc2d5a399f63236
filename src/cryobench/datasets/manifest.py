"""The manifest: every tile of a dataset, its split, and hashes of its decoded pixels."""

import datetime
import hashlib
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field, PlainSerializer

from cryobench.config.loading import parse_yaml
from cryobench.core.diagnostics import Diagnostic, Severity
from cryobench.core.errors import DataError, SettingsError
from cryobench.core.hashing import KEY_LENGTH, content_key
from cryobench.core.labels import NO_DATA, Pixels, class_edges, class_pixels, spots
from cryobench.core.text import count
from cryobench.core.tiling import Box
from cryobench.datasets.declaration import Front, Sample, SceneFiles, Split
from cryobench.geo.ground import PixelSize, Place, affine_map, ground_sizes, size_at
from cryobench.geo.values import BandsOfOrigin, Origin
from cryobench.storage import Record

# Raise this when the same files would now give other tiles.
READER_VERSION = 3
# With fewer scenes, which of them validate can matter more than which model is validated.
ENOUGH_TO_CHOOSE = 5
THIN_VALIDATION = "thin validation"
# Chosen labels cover less of their scenes, and their classes touch along fewer sides of a pixel.
MOST_SPARSE_COVERAGE, CHANCE_EDGES = 0.75, 16

PIN_FILE = "data.dvc"

# How a training sees a manifest: as one of its folds, or with every label to train on.
Part = int | Literal["all"]


class Tile(BaseModel, frozen=True):
    """`sample` and `found_in` lead back to the file. `name` is unique within a split.

    With folds, `roles` has its split in each, and `split` is test: that comes to every tile once.
    """

    name: str
    split: Split
    scene: str
    group: str
    sample: str
    found_in: Split
    box: Box
    dtype: str
    image_hash: str
    label_hash: str
    class_pixels: tuple[int, ...]
    # Empty if it was ingested before outlines were measured.
    class_edges: tuple[int, ...] = ()
    roles: tuple[Split, ...] = ()
    spots: int = 0
    # The flat index of one pixel of each piece that a later file of `masks` labelled.
    corrections: tuple[int, ...] = ()
    # Its `class_pixels` and `class_edges` without those pieces, if there are later files.
    uncorrected: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    # The share of its whole image's data that the first file labels. It is 1 where outlines are
    # known to be complete, and 0 where there are only points and lines.
    coverage: float | None = None
    # It has only points, lines, corrections, or labels that lie outside `labelled`.
    is_extra: bool = False

    @classmethod
    def of(cls, sample: Sample, name: str, box: Box, pixels: Pixels, classes: int) -> Self:
        image_hash, label_hash = pixel_hashes(pixels)
        return cls(
            name=name,
            split=sample.split,
            scene=sample.scene or sample.name,
            group=sample.group or sample.scene or sample.name,
            sample=sample.name,
            found_in=sample.split,
            box=box,
            dtype=pixels.image.dtype.name,
            image_hash=image_hash,
            label_hash=label_hash,
            class_pixels=class_pixels(pixels.labels, classes),
            class_edges=class_edges(pixels.labels, classes),
            spots=spots(pixels.labels),
        )


def is_sparse(tiles: Sequence[Tile]) -> bool:
    """Whether the labels are chosen spots, and so no sample of the ground: they leave much of it
    out, and no class is followed up to its border with another. Corrections are chosen in any
    case, and have no say. Ask it of all a dataset's tiles."""
    tiles = [tile for tile in tiles if any(tile.class_pixels)]
    if not tiles or not all(tile.class_edges for tile in tiles):
        return False
    pixels, edges = np.swapaxes(
        [t.uncorrected or (t.class_pixels, t.class_edges) for t in tiles], 0, 1
    )
    if not pixels.any():
        return True
    shares = [sum(t.class_pixels) / t.box.area if t.coverage is None else t.coverage for t in tiles]
    coverage, edges = np.average(shares, weights=pixels.sum(axis=1)), edges.sum(axis=0)
    by_chance = np.maximum(np.sqrt(pixels.sum(axis=0)), min(CHANCE_EDGES, pixels.sum() / 10))
    return bool(coverage == 0 or (coverage < MOST_SPARSE_COVERAGE and (edges < by_chance).all()))


class SampleRecord(BaseModel, frozen=True):
    """The sample that some tiles were cut from. `file` is its first, from the study's folder."""

    name: str
    found_in: Split
    file: str
    shape: tuple[int, int]
    place: Place | None
    pixel_metres: float | None
    tags: dict[str, str]
    front: Front | None
    date: datetime.date | None = None

    def pixel_size(self, box: Box | None = None) -> PixelSize | None:
        """A declared size wins over the georeferencing. With neither, it is not guessed."""
        if metres := self.pixel_metres:
            return PixelSize(metres, metres, metres**2)
        return size_at(self.place, box or Box(0, 0, *self.shape))


def pixel_sizes(sources: Sequence[SampleRecord]) -> list[PixelSize | None]:
    """Each one's `pixel_size`, for all of a coordinate system at once."""
    by_crs, found = defaultdict(list), dict[int, PixelSize]()
    for at, own in enumerate(sources):
        if own.place and not own.pixel_metres:
            by_crs[own.place.crs].append((at, *own.shape, *own.place.transform))
    for crs, rows in by_crs.items():
        places, heights, widths, *transform = np.transpose(rows)
        sizes = ground_sizes(crs, partial(affine_map, transform), heights / 2, widths / 2)
        if sizes is not None:
            found |= dict(zip(places.tolist(), map(PixelSize._make, sizes.T.tolist()), strict=True))
    return [found.get(at) or own.pixel_size() for at, own in enumerate(sources)]


def _read_diagnostic(stored: Diagnostic | dict[str, Any]) -> Diagnostic:
    """A manifest stores the fields that audit.csv shows."""
    if isinstance(stored, Diagnostic):
        return stored
    severity: Severity = "misleading" if stored["taints_scores"] else "warning"
    return Diagnostic(stored["kind"], stored["summary"], "", severity, stored["cases"])


def _stored_diagnostic(found: Diagnostic) -> dict[str, Any]:
    told = {"kind": found.code, "summary": found.message, "cases": found.cases}
    return told | {"taints_scores": found.severity == "misleading"}


StoredDiagnostic = Annotated[
    Diagnostic, BeforeValidator(_read_diagnostic), PlainSerializer(_stored_diagnostic)
]


class Manifest(Record, BandsOfOrigin):
    """With folds, a split has the tiles that any fold puts in it, until `seen_as` picks one."""

    bands: tuple[str, ...]
    classes: tuple[str, ...]
    tiles: list[Tile]
    sources: list[SampleRecord]
    band_ranges: list[tuple[float, float]]
    tile_side: int | None
    scenes_known: bool
    not_comparable: str
    unpublished_bands: tuple[int, ...]
    # What ingest found. `diagnostics` adds what follows from the other fields.
    findings: list[StoredDiagnostic]
    # None if it was made before origins were recorded.
    origin: Origin | None = None
    # In pixels, around each fold's test blocks of a lone scene.
    gap: int = 0
    example: SceneFiles | None = None
    # How the splits were cut, if not at random.
    cut_by: Literal["", "date", "strips"] = ""
    # With no `group`: the words of names whose files seem to show one place. None if the labels
    # were not looked at.
    places_by_name: tuple[str, ...] | None = None
    # In their stead, for a manifest that was stored without them.
    guessed_places: tuple[str, ...] = Field(default=(), exclude=True)
    part: Part | None = Field(default=None, exclude=True)

    @property
    def folds(self) -> int:
        return len(self.tiles[0].roles)

    def seen_as(self, part: Part) -> Self:
        return self.model_copy(update={"part": part})

    @property
    def views(self) -> list[Self]:
        """Each fold, or else the one cut that there is."""
        return [self.seen_as(fold) for fold in range(self.folds)] or [self]

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """All that is known against this data. The misleading ones go with every score on it."""
        found = list(self.findings)
        # It concerns what is chosen, and takes nothing from a test score.
        if (scenes := self.validation_scenes) < ENOUGH_TO_CHOOSE and not is_sparse(self.tiles):
            few = f"validation rests on {self.in_words(scenes)}"
            message = (
                f"in a fold, {few}, so its choice of epoch or rate may be luck"
                if self.folds
                else f"{few}, so the choice of an epoch, a rate or a model may be luck. Label more "
                "scenes, or set `split.folds`"
            )
            found.append(Diagnostic(THIN_VALIDATION, message))
        if self.not_comparable:
            message = f"not directly comparable with the paper: {self.not_comparable}"
            found.append(Diagnostic("not comparable", message, severity="misleading"))
        return found

    @property
    def has_chosen_labels(self) -> bool:
        """Those to learn from are points, lines or scribbles."""
        return is_sparse([tile for tile in self.tiles if tile.found_in == "train"])

    @property
    def has_groups(self) -> bool:
        """Some scenes were given a group other than their own."""
        return any(tile.group != tile.scene for tile in self.tiles)

    def class_shares(self, split: Split) -> list[float]:
        """In per cent."""
        pixels = np.sum([tile.class_pixels for tile in self.split(split)], axis=0)
        return (100 * pixels / pixels.sum()).tolist()

    def split(self, name: Split) -> list[Tile]:
        if self.part == "all":
            return list(self.tiles) if name == "train" else []
        if self.part is None:
            return [tile for tile in self.tiles if name in (tile.roles or (tile.split,))]
        return [tile for tile in self.tiles if tile.roles[self.part] == name]

    def withheld(self, tile: Tile) -> list[Box]:
        """The parts of a tile, from its corner, that are too near this fold's test to be used."""
        if not (self.gap and isinstance(self.part, int)) or tile.roles[self.part] == "test":
            return []
        reach = tile.box.widened(self.gap)
        near = [t.box.widened(self.gap) for t in self.split("test") if reach.overlap(t.box)]
        return [box.within(tile.box) for box in map(tile.box.overlap, near) if box]

    def labelled_key(self, tiles: Sequence[Tile]) -> str:
        """Of their pixels, and of the labels that a training gets of them."""
        gaps = list(map(self.withheld, tiles))
        return content_key(tiles_key(tiles), gaps) if any(gaps) else tiles_key(tiles)

    @property
    def validation_scenes(self) -> int:
        """Of the fold that has the fewest."""
        return min(len({tile.scene for tile in view.split("val")}) for view in self.views)

    def in_words(self, scenes: int) -> str:
        """A number of the units that are held out, under the name of what they really are."""
        if len(self.sources) == 1:
            return f"{count(scenes, 'block')} of one scene"
        if all(tile.scene == tile.name != tile.sample for tile in self.tiles):
            return count(scenes, "block")
        return count(scenes, "scene" if self.scenes_known else "tile")

    def sources_of(self, split: Split) -> dict[str, SampleRecord]:
        """By sample."""
        wanted = {(tile.found_in, tile.sample) for tile in self.split(split)}
        return {s.name: s for s in self.sources if (s.found_in, s.name) in wanted}

    @property
    def version(self) -> str:
        """Names the data that a result came from: pixels, labels, names and splits."""
        tiles = [(t.name, t.split, t.scene, t.image_hash, t.label_hash) for t in self.tiles]
        key = content_key(self.bands, self.classes, tiles)
        if self.folds or self.part is not None:
            return content_key(key, [tile.roles for tile in self.tiles], self.gap, self.part)
        return key

    @property
    def tile_shape(self) -> tuple[int, int]:
        """The size of a typical training tile."""
        if self.tile_side:
            return self.tile_side, self.tile_side
        # All folds have one window, so that their models can be averaged.
        boxes = [tile.box for tile in self.tiles if tile.roles or tile.split == "train"]
        return (
            statistics.median_high(box.height for box in boxes),
            statistics.median_high(box.width for box in boxes),
        )


class Ingested(Record):
    """What the last ingest of a declaration found. A failure replaces the manifest, so that
    scores for data that has since changed are never reported as current."""

    manifest: Manifest | None = None
    failure: str | None = None
    # The hash of its files' entries in data.dvc, if they were exactly the pinned ones.
    pin: str | None = None
    reader_version: int = READER_VERSION


def pinned_md5(root: Path) -> str | None:
    """Which data a study's folder has pinned. Reading that needs no DVC."""
    if not (root / PIN_FILE).exists():
        return None
    try:
        [output] = parse_yaml((root / PIN_FILE).read_text("utf-8"), PIN_FILE)["outs"]
        if output["path"] == "data" and output["hash"] == "md5" and output["md5"].endswith(".dir"):
            return output["md5"]
    except (SettingsError, KeyError, TypeError, ValueError):
        pass
    raise DataError(
        f"{root / PIN_FILE} is not DVC 3's pin of the folder data/. Restore it from git"
    )


def pixel_hashes(pixels: Pixels) -> tuple[str, str]:
    """Of values, not bytes on disk: saving a file in another format changes neither."""
    image = hashlib.sha256(repr(pixels.image.shape).encode())
    for band in pixels.image:
        image.update(np.ascontiguousarray(band, "<f4").data)
    image.update(np.packbits(pixels.labels == NO_DATA).data)
    labels = hashlib.sha256(np.ascontiguousarray(pixels.labels).data)
    return image.hexdigest()[:KEY_LENGTH], labels.hexdigest()[:KEY_LENGTH]


def tiles_key(tiles: Iterable[Tile]) -> str:
    return content_key([(tile.image_hash, tile.label_hash) for tile in tiles])
