"""What scenes share, in pixels, names and ground: leaks between splits, and independent places."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import shapely
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import KDTree

from cryobench.core.diagnostics import Diagnostic
from cryobench.core.errors import DataError
from cryobench.core.text import original_stem
from cryobench.core.tiling import Box
from cryobench.datasets.declaration import SPLITS, Sample, Split
from cryobench.datasets.inspection import Inspection, Measures
from cryobench.datasets.manifest import Manifest, SampleRecord, Tile
from cryobench.geo.ground import affine_map, to_degrees
from cryobench.metrics.confusion import confusion, scores

# The later split of each pair must be new to the earlier one.
SPLIT_PAIRS: list[tuple[Split, Split]] = [("train", "test"), ("val", "test"), ("train", "val")]

# Copying labels by name is a leak once it scores this much, and this far above a constant.
LEAKY_MIOU = 60
LEAKY_GAIN = 20
FEWEST_TO_JUDGE = 5

# Less than this share of the smaller tile is rounding where two tiles abut.
LEAST_OVERLAP = 0.005
# From this share, two files show one place. Neighbouring scenes of a satellite share less.
SAME_GROUND = 0.2
# Trying only the nearest keeps a long time series of one place from being quadratic.
NEIGHBOURS = 8
PAIRS_AT_ONCE = 20_000

# Points round a rectangle, as shares of its width and height.
_EDGE = np.linspace(0, 1, 4, endpoint=False)
_ACROSS = np.concatenate([_EDGE, np.ones(4), 1 - _EDGE, np.zeros(4)])
_DOWN = np.roll(_ACROSS, 4)

KNOWN_PLACE = (
    "the test is of places that training saw on other dates. So its scores are for new dates of a "
    "known place, and are optimistic for any other"
)
T = TypeVar("T")

PLACE_TAGS = ("glacier", "lake", "place", "site", "location")
# Under the second, a few files may be alike by chance, and must be more so.
FEWEST_ALIKE, ENOUGH_ALIKE = 3, 8


@dataclass(frozen=True, eq=False)
class Item:
    """One labelled image, with all that ingest has learnt of it."""

    sample: Sample
    source: SampleRecord
    measures: Measures
    tiles: list[Tile]

    def __str__(self) -> str:
        file, name = self.source.file, self.source.name
        is_frame = file.lower().endswith(".npy") and name not in file
        return f"{file} ({name})" if is_frame else file

    @property
    def key(self) -> tuple[Split, str]:
        return self.sample.split, self.sample.name

    def in_fold(self, fold: int) -> "Item":
        tiles = [tile.model_copy(update={"split": tile.roles[fold]}) for tile in self.tiles]
        return replace(self, tiles=tiles)


def audited(
    samples: Sequence[Sample], inspections: Sequence[Inspection], tiles: Sequence[Tile]
) -> list[Item]:
    by_sample = defaultdict(list)
    for tile in tiles:
        by_sample[tile.found_in, tile.sample].append(tile)
    return [
        Item(sample, found.source, found.measures, by_sample[sample.split, sample.name])
        for sample, found in zip(samples, inspections, strict=True)
    ]


def leaks(items: Sequence[Item], classes: int, is_by_date: bool) -> list[Diagnostic]:
    """Where the splits were cut by date, they are meant to share their places."""
    found = [*_copies(items), *_overlaps(items, is_by_date), *_lone_scene(items)]
    return found if is_by_date else [*found, *_shared_names(items), *_same_places(items, classes)]


def copies(items: Sequence[Item]) -> Iterator[tuple[Item, Item]]:
    """Those with the same pixels, however turned, or that a labelling tool made from one image."""
    first: dict[object, Item] = {}
    for item in items:
        stem = original_stem(item.sample.name)
        traits = [("pixels", item.measures.turned)] * _is_varied(item)
        for trait in traits + [("name", stem)] * (stem != item.sample.name):
            if (twin := first.setdefault(trait, item)) is not item:
                yield twin, item


def overlapping_items(
    items: Sequence[Item], least: float = LEAST_OVERLAP
) -> Iterator[tuple[Item, Item]]:
    """Enough pairs to link all those whose tiles share this much ground."""
    boxes = [(item, item.source, tile.box) for item in items for tile in item.tiles]
    return _linked(boxes, least) if len(items) > 1 else iter(())


def places_of(
    items: Sequence[Item], least: float, name: Callable[[Item], Hashable] = lambda item: item
) -> DisjointSet:
    """Their names, joined where they share this much ground."""
    places = DisjointSet(map(name, items))
    for pair in overlapping_items(items, least):
        places.merge(*map(name, pair))
    return places


def overlapping_across(
    tiles: Sequence[Tile], sources: Mapping[tuple[Split, str], SampleRecord]
) -> set[int]:
    """The ids of some tiles that overlap one of a later split. Only those of `sources` count."""
    footprints = {
        split: _footprints(
            (id(tile), sources[tile.found_in, tile.sample], tile.box)
            for tile in tiles
            if tile.split == split and (tile.found_in, tile.sample) in sources
        )
        for split in SPLITS
    }
    pairs = (_overlapping(footprints[one], footprints[later]) for one, later in SPLIT_PAIRS)
    return {tile for found in pairs for tile, _, _ in found}


def centres(items: Sequence[Item]) -> np.ndarray:
    """On the unit sphere. Raises DataError unless each has a place on Earth."""
    found = _footprints((n, i.source, Box(0, 0, *i.source.shape)) for n, i in enumerate(items))
    if len(found.owners) < len(items):
        raise DataError("not all images have a place on Earth")
    return found.centres[np.argsort(found.owners)]


def independent_groups(manifest: Manifest) -> dict[str, int]:
    """Number each test scene. Two get one number if they share a group, a file, a tagged place,
    their pixels or their ground. Tiles of unknown scenes all get one."""
    tiles, sources = manifest.split("test"), manifest.sources_of("test")
    scenes = DisjointSet(tile.scene for tile in tiles)
    first_with: dict[Hashable, str] = {}
    named = manifest.places_by_name or manifest.guessed_places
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
    wholes = [(name, source, Box(0, 0, *source.shape)) for name, source in sources.items()]
    for one, other in _linked(wholes, SAME_GROUND):
        scenes.merge(scene_of[one], scene_of[other])
    numbers: dict[str, int] = {}
    return {scene: numbers.setdefault(scenes[scene], len(numbers)) for scene in sorted(scenes)}


def places_by_name(inspections: Sequence[Inspection], classes: int) -> tuple[str, ...]:
    """The words, such as `Jorum`, whose files have much the same labels: far more like each
    other's than like those of the other files."""
    by_word = defaultdict(list)
    for index, found in enumerate(inspections):
        for word in _words(found.source):
            by_word[word].append(index)
    if not (shared := {word: own for word, own in by_word.items() if len(own) >= FEWEST_ALIKE}):
        return ()
    sketches, miou = _sketches(inspections), partial(_miou, classes=classes, skip_absent=True)
    evidence, of_all = {}, _votes(sketches, classes)
    for word, files in sorted(shared.items()):
        own = sketches[files]
        constant = _commonest(own.ravel(), classes)
        of_others = (of_all - _votes(own, classes)).argmax(axis=0)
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


def _within(items: Sequence[Item], split: Split) -> list[Item]:
    return [item for item in items if any(tile.split == split for tile in item.tiles)]


def _leak(code: str, split: Split, total: int, what: str, cases: list[str]) -> Iterator[Diagnostic]:
    """Nothing if there are no cases."""
    if cases:
        message = f"leak: {len(cases):,} of {total:,} {split} images {what}"
        yield Diagnostic(code, message, "", "misleading" if split == "test" else "warning", cases)


def _is_varied(item: Item) -> bool:
    """Blank images are alike without being copies."""
    return any(low < high for low, high in item.measures.ranges)


def _copies(items: Sequence[Item]) -> Iterator[Diagnostic]:
    varied = list(filter(_is_varied, items))
    for earlier, later in SPLIT_PAIRS:
        upright = {item.measures.upright: item for item in _within(varied, earlier)}
        turned = {item.measures.turned: item for item in _within(varied, earlier)}
        identical, flipped = [], []
        for item in _within(varied, later):
            if (twin := upright.get(item.measures.upright, item)) is not item:
                identical.append(f"{item} = {twin}")
            elif (twin := turned.get(item.measures.turned, item)) is not item:
                flipped.append(f"{item} = {twin}")
        total = len(_within(items, later))
        yield from _leak(
            "identical", later, total, f"are identical to a {earlier} image", identical
        )
        what = f"are flipped or rotated copies of a {earlier} image"
        yield from _leak("flipped or rotated", later, total, what, flipped)


def _shared_names(items: Sequence[Item]) -> Iterator[Diagnostic]:
    """Only scenes and groups that the dataset names: 1.png may be in every folder."""
    for earlier, later in SPLIT_PAIRS:
        before, after = _within(items, earlier), _within(items, later)
        reported: set[Item] = set()
        for level in ("scene", "group"):
            known = {name: item for item in before if (name := getattr(item.sample, level))}
            shared = {
                item: f"{item} and {other} ({getattr(item.sample, level)})"
                for item in after
                if (other := known.get(getattr(item.sample, level), item)) is not item
                and item not in reported
            }
            reported.update(shared)
            what = f"share a {level} with {earlier}"
            yield from _leak(f"shared {level}", later, len(after), what, list(shared.values()))


def _lone_scene(items: Sequence[Item]) -> Iterator[Diagnostic]:
    for item in items:
        if {"train", "test"} <= {tile.split for tile in item.tiles}:
            message = (
                "train and test are neighbouring blocks of one scene, so scores are optimistic "
                "for other places and dates"
            )
            yield Diagnostic("lone scene", message, cases=[str(item)], severity="misleading")


def _same_places(items: Sequence[Item], classes: int) -> Iterator[Diagnostic]:
    """With no groups declared: do names that start alike show one place, again and again?"""
    if any(item.sample.group or item.sample.scene for item in items):
        return
    by_start = defaultdict(list)
    for item in _within(items, "train"):
        by_start[_prefix(item.source)].append(item)
    test = _within(items, "test")
    repeats = {item: start for item in test if len(by_start[start := _prefix(item.source)]) > 1}
    # Of these, the footprints and the dates tell more.
    repeats = {i: start for i, start in repeats.items() if not (i.source.place and i.sample.date)}
    if len(repeats) < FEWEST_TO_JUDGE:
        return

    usual = {
        start: _commonest(_sketches(by_start[start]), classes) for start in set(repeats.values())
    }
    truth, guess = _sketches(repeats), np.stack([usual[start] for start in repeats.values()])
    copied = _miou(truth, guess, classes)
    constant = _miou(truth, _commonest(truth.ravel(), classes), classes)
    if copied >= max(LEAKY_MIOU, constant + LEAKY_GAIN):
        what = (
            "seem to show a place that train shows too. Copying the training labels of files whose "
            f"names start alike scores about {copied:.0f} mIoU without seeing the image. Set "
            "`group` to keep each place in one split, or `split: {by: date}` to follow known places"
        )
        cases = [f"{item} and {by_start[start][0]}" for item, start in repeats.items()]
        yield from _leak("same place", "test", len(test), what, cases)


def _words(source: SampleRecord) -> set[str]:
    """What may name its place: the words of its name, with and without digits, and its tags.
    Empty if its place is known."""
    if source.place or any(tag.lower() in PLACE_TAGS for tag in source.tags):
        return set()
    words = *re.findall(r"[^\W_]+", source.name), *re.findall(r"[^\W\d_]+", source.name)
    return {*words, *source.tags.values()}


def _prefix(source: SampleRecord) -> str:
    return re.split(r"[_\- .]", source.name)[0]


def _sketches(images: Iterable[Item | Inspection]) -> np.ndarray:
    """A row of coarse labels for each."""
    return np.stack([np.frombuffer(bytes.fromhex(i.measures.sketch), np.uint8) for i in images])


def _miou(truth: np.ndarray, guess: np.ndarray, classes: int, skip_absent: bool = False) -> float:
    counts = confusion(truth, np.broadcast_to(guess, truth.shape), classes)
    return scores(counts, skip_absent=skip_absent).miou if counts.any() else 0.0


def _votes(labels: np.ndarray, classes: int) -> np.ndarray:
    return np.array([(labels == index).sum(axis=0) for index in range(classes)])


def _commonest(labels: np.ndarray, classes: int) -> np.ndarray:
    return _votes(labels, classes).argmax(axis=0)


def _overlaps(items: Sequence[Item], is_by_date: bool) -> Iterator[Diagnostic]:
    """The same ground on another date is no leak, but a test of something else."""
    known: dict[int, str] = {}
    footprints = {
        split: _footprints(
            (number, item.source, tile.box)
            for number, item in enumerate(items)
            for tile in item.tiles
            if tile.split == split
        )
        for split in SPLITS
    }
    for earlier, later in SPLIT_PAIRS:
        cases: dict[int, str] = {}
        for one, other, share in _overlapping(footprints[later], footprints[earlier]):
            days = items[one].sample.date, items[other].sample.date
            is_revisit = all(days) and days[0] != days[1]
            if one != other and (later == "test" or not is_revisit):
                case = f"{items[one]} and {items[other]} ({share:.0%})"
                (known if is_revisit else cases).setdefault(one, case)
        what = f"overlap a {earlier} image on the ground"
        yield from _leak("overlap", later, len(_within(items, later)), what, list(cases.values()))
    if known or is_by_date:
        yield Diagnostic("known place", KNOWN_PLACE, "", "misleading", list(known.values()))


def _linked(boxes: Sequence[tuple[T, SampleRecord, Box]], least: float) -> Iterator[tuple[T, T]]:
    """Enough pairs of owners to link all those whose boxes share this much ground."""
    left = [entry for entry in boxes if entry[1].place]
    while len(left) > 1:
        found = _footprints((n, source, box) for n, (_, source, box) in enumerate(left))
        linked, alike = DisjointSet(range(len(left))), DisjointSet(range(len(left)))
        for one, other, share in _overlapping(found, found):
            if share >= least and linked.merge(one, other):
                yield left[one][0], left[other][0]
            if share >= max(least, SAME_GROUND):
                alike.merge(one, other)
        if alike.n_subsets == len(left):
            return
        # The dates of one orbit are each other's nearest, and hide those of another orbit.
        left = [left[min(subset)] for subset in alike.subsets()]


class _Footprints(NamedTuple):
    """`outlines` are (tiles, points, 3) on the unit sphere, and `owners` number their files."""

    owners: list[int]
    outlines: np.ndarray
    centres: np.ndarray
    radii: np.ndarray


def _footprints(boxes: Iterable[tuple[int, SampleRecord, Box]]) -> _Footprints:
    """Of those that have a place on Earth."""
    by_crs = defaultdict(list)
    for owner, source, box in boxes:
        if place := source.place:
            cols, rows = box.col + _ACROSS * box.width, box.row + _DOWN * box.height
            by_crs[place.crs].append((owner, *affine_map(place.transform, cols, rows)))
    numbers, degrees = [], []
    for crs, found in by_crs.items():
        if transformer := to_degrees(crs):
            owners, xs, ys = map(np.array, zip(*found, strict=True))
            points = np.stack(transformer.transform(xs, ys), axis=1)
            is_finite = np.isfinite(points).all(axis=(1, 2))
            numbers += owners[is_finite].tolist()
            degrees += list(points[is_finite])
    lon, lat = np.radians(np.reshape(degrees, (-1, 2, len(_ACROSS)))).swapaxes(0, 1)
    outlines = np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], -1)
    centres = outlines.mean(axis=1)
    centres /= np.linalg.norm(centres, axis=1, keepdims=True)
    radii = np.linalg.norm(outlines - centres[:, None], axis=2).max(axis=1)
    return _Footprints(numbers, outlines, centres, radii)


def _overlapping(new: _Footprints, known: _Footprints) -> Iterator[tuple[int, int, float]]:
    """The owners of each two tiles that overlap, and the share of the smaller that both cover."""
    if not (new.owners and known.owners):
        return
    # By size, so that near small tiles cannot crowd out a large one that reaches this far.
    sizes = np.floor(np.log2(known.radii))
    for size in np.unique(sizes):
        members = np.flatnonzero(sizes == size)
        nearest = range(1, min(NEIGHBOURS, len(members)) + 1)
        distances, found = KDTree(known.centres[members]).query(new.centres, list(nearest))
        mine, rank = np.nonzero(distances < new.radii[:, None] + known.radii[members[found]])
        pairs = np.stack([mine, members[found[mine, rank]]])
        for start in range(0, len(mine), PAIRS_AT_ONCE):
            ours, theirs = pairs[:, start : start + PAIRS_AT_ONCE]
            shares = _shares(new.outlines[ours], known.outlines[theirs], new.centres[ours])
            for index in np.flatnonzero(shares >= LEAST_OVERLAP):
                yield new.owners[ours[index]], known.owners[theirs[index]], shares[index]


def _shares(first: np.ndarray, second: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Each pair's overlap over its smaller area, on the plane that touches the globe there."""
    across = np.cross(centres, np.eye(3)[np.abs(centres).argmin(axis=1)])
    across /= np.linalg.norm(across, axis=1, keepdims=True)
    plane = np.stack([across, np.cross(centres, across)], axis=-1)
    a, b = (
        shapely.make_valid(shapely.polygons((x - centres[:, None]) @ plane * 1e6))
        for x in (first, second)
    )
    smaller = np.minimum(shapely.area(a), shapely.area(b))
    return shapely.area(shapely.intersection(a, b)) / np.maximum(smaller, 1e-12)
