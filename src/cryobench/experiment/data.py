"""An ingested dataset, with the keys by which trainings and evaluations depend on it."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from cryobench.core.diagnostics import Diagnostic
from cryobench.core.hashing import content_key
from cryobench.core.labels import classes_of_interest
from cryobench.core.text import count
from cryobench.datasets.declaration import Dataset, Split
from cryobench.datasets.manifest import Manifest, Part, Tile, is_sparse, pixel_sizes, tiles_key
from cryobench.datasets.splits import few_shot_subset
from cryobench.experiment.evaluations import measures_key
from cryobench.metrics.intervals import FEWEST_GROUPS

# More groups than this are no breakdown that a reader could take in.
MOST_SUBSETS = 24
# Of a class's labels, the share that one of two datasets may lack and still be paired.
MOST_HIDDEN = 0.02


class IngestedDataset:
    """A manifest with its keys, each worked out once for all the trainings on it.

    `whole` is the data that this is a part of, or else itself.
    """

    def __init__(
        self,
        dataset: Dataset,
        manifest: Manifest,
        pin: str | None,
        whole: "IngestedDataset | None" = None,
    ) -> None:
        self.whole = whole or self
        self.dataset, self.manifest, self.pin = dataset, manifest, pin
        self.version = manifest.version
        self.tile_shape = manifest.tile_shape
        val = manifest.split("val")
        self.val_key = manifest.labelled_key(val) if val else ""
        self.statistics_key = content_key([tile.image_hash for tile in manifest.split("train")])
        test = manifest.split("test")
        self.test_key = content_key(tiles_key(test), [(tile.name, tile.scene) for tile in test])
        self._subsets: dict[tuple[float, int], tuple[list[Tile], str]] = {}
        self._parts: dict[Part, IngestedDataset] = {}

    def seen_as(self, part: Part | None) -> "IngestedDataset":
        if part is None:
            return self
        if part not in self._parts:
            self._parts[part] = IngestedDataset(
                self.dataset, self.manifest.seen_as(part), self.pin, self
            )
        return self._parts[part]

    @cached_property
    def has_chosen_labels(self) -> bool:
        return self.manifest.has_chosen_labels

    @cached_property
    def is_tested_at_points(self) -> bool:
        """Its test is no sample of the ground, and so gives no mIoU and no area."""
        given = [tile for tile in self.manifest.tiles if tile.found_in == "test"]
        return is_sparse(given or self.manifest.tiles)

    @cached_property
    def measures_key(self) -> str:
        return measures_key(self.dataset, self.manifest)

    @cached_property
    def diagnostics(self) -> list[Diagnostic]:
        """What may mislead a reader of any score on this data. Each has the dataset as subject."""
        found = (own for own in self.manifest.diagnostics if own.severity == "misleading")
        return [replace(own, subject=self.dataset.name) for own in found]

    @cached_property
    def test_pixels(self) -> dict[str, np.ndarray]:
        """Each test scene's labelled pixels, by class."""
        found: dict[str, np.ndarray] = {}
        for tile in self.manifest.split("test"):
            found[tile.scene] = np.add(found.get(tile.scene, 0), tile.class_pixels)
        return found

    def pixel_areas(self, scenes: Sequence[str], split: Split = "test") -> np.ndarray:
        """Of each of these scenes. Pixels count alike unless all have a size."""
        sources = self.manifest.sources_of(split)
        samples = {tile.scene: tile.sample for tile in self.manifest.split(split)}
        sizes = pixel_sizes([sources[samples[scene]] for scene in scenes])
        return np.array([size.area for size in sizes if size] if all(sizes) else [1.0] * len(sizes))

    @cached_property
    def classes_of_interest(self) -> list[str]:
        """Those whose area is reported and ranked on."""
        front = self.dataset.front
        return classes_of_interest(self.manifest.classes, front and front[:2], self.dataset.lakes)

    @cached_property
    def test_groups(self) -> dict[str, int]:
        """The number of each test scene's independent group."""
        from cryobench.datasets.leaks import independent_groups

        return independent_groups(self.manifest)

    @cached_property
    def test_subsets(self) -> dict[tuple[str, str], set[str]]:
        """The test scenes under each tag and value, or with no tags those of each group."""
        sources, tiles = self.manifest.sources_of("test"), self.manifest.split("test")
        found = defaultdict(set)
        for tile in tiles:
            for tag in sources[tile.sample].tags.items():
                found[tag].add(tile.scene)
        groups = {tile.group for tile in tiles}
        if not found and 1 < len(groups) < min(len(self.test_pixels), MOST_SUBSETS + 1):
            for tile in tiles:
                found["group", tile.group].add(tile.scene)
        return dict(sorted(found.items()))

    def has_labels_of(self, other: "IngestedDataset") -> bool:
        """It is the other with different bands: the same tiles, splits and labels. A band with a
        few gaps of its own, which then hide a few labels, does not part them."""
        ours, theirs = self.manifest, other.manifest
        if ours.classes != theirs.classes or len(ours.tiles) != len(theirs.tiles):
            return False
        hidden = np.zeros(len(ours.classes), int)
        for one, twin in zip(ours.tiles, theirs.tiles, strict=True):
            if any(
                getattr(one, key) != getattr(twin, key) for key in ("name", "split", "roles", "box")
            ):
                return False
            gaps = np.subtract(one.class_pixels, twin.class_pixels)
            is_only_hidden = gaps.any() and not gaps.min() < 0 < gaps.max()
            if one.label_hash != twin.label_hash and not is_only_hidden:
                return False
            hidden += np.abs(gaps)
        labelled = np.sum([tile.class_pixels for tile in ours.tiles], axis=0)
        return (
            bool(np.all(hidden <= MOST_HIDDEN * labelled)) and self.test_groups == other.test_groups
        )

    @property
    def validation_places(self) -> int:
        """How many groups validate, in all folds together."""
        return len({tile.group for tile in self.manifest.split("val")})

    @property
    def test_places(self) -> int:
        """How many independent groups the test scenes make."""
        return len(set(self.test_groups.values()))

    def groups_of(self, scenes: Sequence[str]) -> np.ndarray:
        """For each of these test scenes, the number of its independent group."""
        return np.array([self.whole.test_groups[scene] for scene in scenes], int)

    @property
    def has_leak(self) -> bool:
        """The audit found that the test shares images or ground with another split."""
        return any("leak: " in own.message for own in self.diagnostics)

    @property
    def few_places(self) -> str:
        """Why the test says nothing of other places. Empty if it has enough for an interval."""
        scenes, groups = len(self.test_groups), self.test_places
        if groups >= FEWEST_GROUPS:
            return ""
        if not self.manifest.scenes_known:
            return "it is not known how many places the test tiles are from"
        tested = self.manifest.in_words(scenes)
        if groups < scenes and len(self.manifest.sources) > 1:
            tested += f" of {count(groups, 'place')}"
            if self.manifest.places_by_name is None:
                tested += " (`cryobench ingest` checks that count)"
            elif self.manifest.places_by_name:
                tested += " (by their names and labels; `group` overrules that)"
        return f"the test is {tested}, and it takes {FEWEST_GROUPS} places to speak for others"

    @cached_property
    def constant_counts(self) -> np.ndarray:
        """The test's confusion matrix for the best constant answer: its commonest class."""
        labelled = np.sum(list(self.test_pixels.values()), axis=0)
        return np.outer(labelled, np.arange(len(labelled)) == labelled.argmax())

    @cached_property
    def pixel_sides(self) -> list[float | None]:
        """Of each training file, in metres."""
        sizes = pixel_sizes([*self.whole.manifest.sources_of("train").values()])
        return [size.side if size else None for size in sizes]

    @cached_property
    def pixel_metres(self) -> float | None:
        """The median over the training files, if all have a size. Rounded, as it enters keys."""
        if None in self.pixel_sides:
            return None
        return float(f"{statistics.median(filter(None, self.pixel_sides)):.3g}")

    def training_tiles(self, fraction: float, seed: int) -> tuple[list[Tile], str]:
        """The tiles and their key."""
        choice = (fraction, seed if fraction < 1 else 0)
        if choice not in self._subsets:
            tiles = self.manifest.split("train")
            tiles = few_shot_subset(tiles, *choice) if fraction < 1 else tiles
            self._subsets[choice] = tiles, self.manifest.labelled_key(tiles)
        return self._subsets[choice]
