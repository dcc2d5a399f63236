"""Which test scenes are independent. An interval must count places, and not visits to them."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from cryobench.datasets.audit.footprints import on_the_same_ground
from cryobench.datasets.audit.leaks import LEAKY_GAIN, commonest, prefix, sketch, votes
from cryobench.datasets.inspection import Inspection
from cryobench.datasets.manifest import Manifest, Source
from cryobench.metrics.confusion import confusion, scores

PLACE_TAGS = ("glacier", "lake", "place", "site", "location")
# Under the second, a few files may be alike by chance, and must be more so.
FEWEST_ALIKE, ENOUGH_ALIKE = 3, 8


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
        traits += [("name", word) for word in _words(source).intersection(named)]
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


def _words(source: Source) -> set[str]:
    """What may name its place: the words of its name, with and without digits, and its tags.
    Empty if its place is known."""
    if source.place or any(tag.lower() in PLACE_TAGS for tag in source.tags):
        return set()
    words = *re.findall(r"[^\W_]+", source.name), *re.findall(r"[^\W\d_]+", source.name)
    return {*words, *source.tags.values()}


def _suspected(manifest: Manifest) -> list[str]:
    """Without the labels to tell, any start that some of the names share may be a place."""
    if manifest.has_groups:
        return []
    starts = Counter(map(prefix, manifest.sources))
    return [start for start, n in starts.items() if FEWEST_ALIKE <= n < starts.total()]


def places_by_name(inspections: Sequence[Inspection], classes: int) -> tuple[str, ...]:
    """The words, such as `Jorum`, whose files have much the same labels: far more like each
    other's than like those of the other files."""
    by_word = defaultdict(list)
    for index, found in enumerate(inspections):
        for word in _words(found.source):
            by_word[word].append(index)
    if not (shared := {word: own for word, own in by_word.items() if len(own) >= FEWEST_ALIKE}):
        return ()
    sketches = np.stack([sketch(found.measures) for found in inspections])

    def miou(truth: np.ndarray, guess: np.ndarray) -> float:
        counts = confusion(truth, np.broadcast_to(guess, truth.shape), classes)
        return scores(counts, skip_absent=True).miou if counts.any() else 0.0

    evidence, of_all = {}, votes(sketches, classes)
    for word, files in sorted(shared.items()):
        own = sketches[files]
        constant = commonest(own.ravel(), classes)
        of_others = (of_all - votes(own, classes)).argmax(axis=0)
        # Neighbours in the list share more words than this one, so each is guessed from far ones.
        far = np.concatenate([np.roll(own, len(own) // part, axis=0) for part in (2, 3)])
        copied = miou(np.tile(own, (2, 1)), np.where(far < classes, far, constant))
        least_gain = LEAKY_GAIN * max(ENOUGH_ALIKE / len(own), 1) ** 0.5
        if (gain := copied - max(miou(own, constant), miou(own, of_others))) >= least_gain:
            evidence[word] = gain * len(own)
    # A year or a sensor may go mostly with one place, and must not join it to others.
    places, taken = [], set[int]()
    for word in sorted(evidence, key=evidence.__getitem__, reverse=True):
        if taken.isdisjoint(shared[word]):
            places.append(word)
            taken.update(shared[word])
    return tuple(places)
