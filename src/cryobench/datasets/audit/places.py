"""Which test scenes are independent. An interval must count places, and not visits to them."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from cryobench.datasets.audit.footprints import on_the_same_ground
from cryobench.datasets.audit.leaks import LEAKY_GAIN, commonest, prefix, sketch
from cryobench.datasets.inspection import Inspection
from cryobench.datasets.manifest import Manifest
from cryobench.metrics.confusion import confusion, scores

PLACE_TAGS = ("glacier", "lake", "place", "site", "location")
FEWEST_ALIKE = 3


def independent_groups(manifest: Manifest) -> dict[str, int]:
    """Number each test scene. Two get one number if they share a group, a file, a tagged place,
    their pixels or their ground. Tiles of unknown scenes all get one."""
    tiles, sources = manifest.split("test"), manifest.sources_of("test")
    scenes = DisjointSet(tile.scene for tile in tiles)
    first_with: dict[Hashable, str] = {}
    named = _suspected(manifest) if manifest.places_by_name is None else manifest.places_by_name
    files = Counter(tile.sample for tile in tiles)
    for tile in tiles:
        source = sources[tile.sample]
        traits = [("group", tile.group), ("file", tile.sample)]
        traits += [tag for tag in source.tags.items() if tag[0].lower() in PLACE_TAGS]
        if prefix(source) in named:
            traits.append(("name", prefix(source)))
        # Blank tiles are alike without being copies.
        if files[tile.sample] == 1 and np.count_nonzero(tile.class_pixels) > 1:
            traits.append(("pixels", tile.image_hash))
        for trait in traits if manifest.scenes_known else [("", "")]:
            scenes.merge(tile.scene, first_with.setdefault(trait, tile.scene))
    scene_of = {tile.sample: tile.scene for tile in tiles}
    for one, other in on_the_same_ground(list(sources.values())):
        scenes.merge(scene_of[one.name], scene_of[other.name])
    numbers: dict[str, int] = {}
    return {scene: numbers.setdefault(scenes[scene], len(numbers)) for scene in sorted(scenes)}


def _suspected(manifest: Manifest) -> list[str]:
    """Without the labels to tell, any start that some of the names share may be a place."""
    if any(tile.group != tile.scene for tile in manifest.tiles):
        return []
    starts = Counter(map(prefix, manifest.sources))
    return [start for start, n in starts.items() if FEWEST_ALIKE <= n < starts.total()]


def places_by_name(inspections: Sequence[Inspection], classes: int) -> tuple[str, ...]:
    """The starts of names, such as `Jorum`, whose files have much the same labels: far more like
    each other's than like those of the other files."""
    by_prefix = defaultdict(list)
    for found in inspections:
        by_prefix[prefix(found.source)].append(sketch(found.measures))
    sketches = {name: np.stack(own) for name, own in by_prefix.items() if len(own) >= FEWEST_ALIKE}
    usual = {name: commonest(own, classes) for name, own in sketches.items()}

    def miou(truth: np.ndarray, guess: np.ndarray) -> float:
        counts = confusion(truth, np.broadcast_to(guess, truth.shape), classes)
        return scores(counts, skip_absent=True).miou if counts.any() else 0.0

    places = []
    for name, own in sketches.items():
        guesses = [commonest(own.ravel(), classes)]
        if others := [labels for other, labels in usual.items() if other != name]:
            guesses.append(commonest(np.stack(others), classes))
        # Each file is guessed from the one before it.
        copied = miou(own[1:], np.where(own[:-1] < classes, own[:-1], guesses[0]))
        if copied >= max(miou(own[1:], guess) for guess in guesses) + LEAKY_GAIN:
            places.append(name)
    return tuple(places)
