"""What scenes share, in pixels, names and ground: leaks between splits, and independent places."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from cryobench.core.diagnostics import Diagnostic
from cryobench.core.tiling import Box
from cryobench.datasets.declaration import Sample, Split
from cryobench.datasets.inspection import Inspection
from cryobench.datasets.manifest import Manifest, Source, Tile
from cryobench.datasets.measures import Measures
from cryobench.metrics.confusion import confusion, scores

# The later split of each pair must be new to the earlier one.
SPLIT_PAIRS: tuple[tuple[Split, Split], ...] = (
    ("train", "test"),
    ("val", "test"),
    ("train", "val"),
)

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

_EDGE = np.linspace(0, 1, 4, endpoint=False)
_ACROSS = np.concatenate([_EDGE, np.ones(4), 1 - _EDGE, np.zeros(4)])
_DOWN = np.roll(_ACROSS, 4)

PLACE_TAGS = ("glacier", "lake", "place", "site", "location")
# Under the second, a few files may be alike by chance, and must be more so.
FEWEST_ALIKE, ENOUGH_ALIKE = 3, 8


@dataclass(frozen=True, eq=False)
class Item:
    sample: Sample
    source: Source
    measures: Measures
    tiles: list[Tile]

    def __str__(self) -> str:
        is_frame = (
            self.source.file.lower().endswith(".npy") and self.source.name not in self.source.file
        )
        return f"{self.source.file} ({self.source.name})" if is_frame else self.source.file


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


def within(items: Sequence[Item], split: Split) -> list[Item]:
    return [item for item in items if any(tile.split == split for tile in item.tiles)]


def leak(kind: str, split: Split, total: int, what: str, cases: list[str]) -> Iterator[Diagnostic]:
    """Nothing if there are no cases."""
    if cases:
        summary = f"leak: {len(cases):,} of {total:,} {split} images {what}"
        yield Diagnostic(
            kind, summary, cases=cases, severity="misleading" if split == "test" else "warning"
        )


def copies(items: Sequence[Item]) -> Iterator[Diagnostic]:
    # Blank images are alike without being copies.
    varied = [item for item in items if any(low < high for low, high in item.measures.ranges)]
    for earlier, later in SPLIT_PAIRS:
        upright = {item.measures.upright: item for item in within(varied, earlier)}
        turned = {item.measures.turned: item for item in within(varied, earlier)}
        identical, flipped = [], []
        for item in within(varied, later):
            if (twin := upright.get(item.measures.upright, item)) is not item:
                identical.append(f"{item} = {twin}")
            elif (twin := turned.get(item.measures.turned, item)) is not item:
                flipped.append(f"{item} = {twin}")
        total = len(within(items, later))
        yield from leak("identical", later, total, f"are identical to a {earlier} image", identical)
        what = f"are flipped or rotated copies of a {earlier} image"
        yield from leak("flipped or rotated", later, total, what, flipped)


def shared_names(items: Sequence[Item]) -> Iterator[Diagnostic]:
    """Only scenes and groups that the dataset names: 1.png may be in every folder."""
    for earlier, later in SPLIT_PAIRS:
        before, after = within(items, earlier), within(items, later)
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
            yield from leak(f"shared {level}", later, len(after), what, list(shared.values()))


def lone_scene(items: Sequence[Item]) -> Iterator[Diagnostic]:
    for item in items:
        if {"train", "test"} <= {tile.split for tile in item.tiles}:
            summary = (
                "train and test are neighbouring blocks of one scene, so scores are optimistic "
                "for other places and dates"
            )
            yield Diagnostic("lone scene", summary, cases=[str(item)], severity="misleading")


def repeated_places(items: Sequence[Item], classes: int) -> Iterator[Diagnostic]:
    """With no groups declared: do names that start alike show one place, again and again?"""
    if any(item.sample.group or item.sample.scene for item in items):
        return
    sketches = defaultdict(list)
    for item in within(items, "train"):
        sketches[prefix(item.source)].append(item)
    test = within(items, "test")
    repeats = [item for item in test if len(sketches.get(prefix(item.source), ())) > 1]
    if len(repeats) < FEWEST_TO_JUDGE:
        return

    usual = {
        name: commonest(np.stack([sketch(item.measures) for item in sketches[name]]), classes)
        for name in {prefix(item.source) for item in repeats}
    }
    truth = np.stack([sketch(item.measures) for item in repeats])
    copied = scores(
        confusion(truth, np.stack([usual[prefix(i.source)] for i in repeats]), classes)
    ).miou
    constant = np.full_like(truth, commonest(truth.ravel(), classes))
    if copied >= max(LEAKY_MIOU, scores(confusion(truth, constant, classes)).miou + LEAKY_GAIN):
        what = (
            "seem to show a place that train shows too. Copying the training labels of files whose "
            f"names start alike scores about {copied:.0f} mIoU without seeing the image. Set "
            "`group` to keep each place in one split"
        )
        cases = [f"{item} and {sketches[prefix(item.source)][0]}" for item in repeats]
        yield from leak("same place", "test", len(test), what, cases)


def prefix(source: Source) -> str:
    return re.split(r"[_\- .]", source.name)[0]


def sketch(measures: Measures) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(measures.sketch), np.uint8)


def votes(labels: np.ndarray, classes: int) -> np.ndarray:
    return np.array([(labels == index).sum(axis=0) for index in range(classes)])


def commonest(labels: np.ndarray, classes: int) -> np.ndarray:
    return votes(labels, classes).argmax(axis=0)


@dataclass(frozen=True)
class _Footprints:
    """`outlines` are (tiles, points, 3) on the unit sphere, and `owners` number their files."""

    owners: list[int]
    outlines: np.ndarray

    @property
    def centres(self) -> np.ndarray:
        mean = self.outlines.mean(axis=1)
        return mean / np.linalg.norm(mean, axis=1, keepdims=True)

    @property
    def radii(self) -> np.ndarray:
        return np.linalg.norm(self.outlines - self.centres[:, None], axis=2).max(axis=1)


def overlaps(items: Sequence[Item]) -> Iterator[Diagnostic]:
    placed = [item for item in items if item.source.place]
    if len(placed) < 2:
        return
    for earlier, later in SPLIT_PAIRS:
        known, new = (
            _footprints(
                (number, item.source, tile.box)
                for number, item in enumerate(placed)
                for tile in item.tiles
                if tile.split == split
            )
            for split in (earlier, later)
        )
        cases: dict[Item, str] = {}
        for mine, theirs, share in _overlapping(new, known):
            item, other = placed[new.owners[mine]], placed[known.owners[theirs]]
            if item is not other:
                cases.setdefault(item, f"{item} and {other} ({share:.0%})")
        what = f"overlap a {earlier} image on the ground"
        yield from leak("overlap", later, len(within(items, later)), what, list(cases.values()))


def on_the_same_ground(sources: Sequence[Source]) -> Iterator[tuple[Source, Source]]:
    """Enough pairs of files to link all those that show one place."""
    from scipy.cluster.hierarchy import DisjointSet

    left = [source for source in sources if source.place]
    while len(left) > 1:
        found = _footprints((n, source, Box(0, 0, *source.shape)) for n, source in enumerate(left))
        linked = DisjointSet(range(len(left)))
        for mine, theirs, share in _overlapping(found, found):
            one, other = found.owners[mine], found.owners[theirs]
            if share >= SAME_GROUND and linked.merge(one, other):
                yield left[one], left[other]
        if linked.n_subsets == len(left):
            return
        # The dates of one orbit are each other's nearest, and hide those of another orbit.
        left = [left[min(subset)] for subset in linked.subsets()]


def _footprints(boxes: Iterable[tuple[int, Source, Box]]) -> _Footprints:
    from rasterio.crs import CRS
    from rasterio.warp import transform

    by_crs = defaultdict(list)
    for owner, source, box in boxes:
        if place := source.place:
            a, b, c, d, e, f = place.transform
            cols, rows = box.col + _ACROSS * box.width, box.row + _DOWN * box.height
            by_crs[place.crs].append((owner, a * cols + b * rows + c, d * cols + e * rows + f))

    owners, outlines = [], [np.empty((0, len(_ACROSS), 3))]
    for name, found in by_crs.items():
        crs = CRS.from_user_input(name)
        if not (crs.is_projected or crs.is_geographic):
            continue
        of_crs, xs, ys = zip(*found, strict=True)
        try:
            lon, lat = np.radians(transform(crs, "EPSG:4326", np.ravel(xs), np.ravel(ys)))
        # GDAL's own errors, for coordinates that are nowhere on Earth.
        except Exception:
            continue
        with np.errstate(invalid="ignore"):
            points = np.stack(
                [np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], -1
            )
        points = points.reshape(len(found), -1, 3)
        finite = np.isfinite(points).all(axis=(1, 2))
        owners += [owner for owner, keep in zip(of_crs, finite, strict=True) if keep]
        outlines.append(points[finite])
    return _Footprints(owners, np.concatenate(outlines))


def _overlapping(new: _Footprints, known: _Footprints) -> Iterator[tuple[int, int, float]]:
    from scipy.spatial import KDTree

    if not (new.owners and known.owners):
        return
    centres, radii = new.centres, new.radii
    known_centres, known_radii = known.centres, known.radii
    # By size, so that near small tiles cannot crowd out a large one that reaches this far.
    sizes = np.floor(np.log2(known_radii))
    for size in np.unique(sizes):
        members = np.flatnonzero(sizes == size)
        nearest = range(1, min(NEIGHBOURS, len(members)) + 1)
        distances, found = KDTree(known_centres[members]).query(centres, list(nearest))
        mine, rank = np.nonzero(distances < radii[:, None] + known_radii[members[found]])
        theirs = members[found[mine, rank]]
        for start in range(0, len(mine), PAIRS_AT_ONCE):
            ours, others = (
                mine[start : start + PAIRS_AT_ONCE],
                theirs[start : start + PAIRS_AT_ONCE],
            )
            shares = _shares(new.outlines[ours], known.outlines[others], centres[ours])
            large = shares >= LEAST_OVERLAP
            yield from zip(ours[large], others[large], shares[large], strict=True)


def _shares(first: np.ndarray, second: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Each pair's overlap over its smaller area, on the plane that touches the globe there."""
    import shapely

    across = np.cross(centres, np.eye(3)[np.abs(centres).argmin(axis=1)])
    across /= np.linalg.norm(across, axis=1, keepdims=True)
    plane = np.stack([across, np.cross(centres, across)], axis=-1)
    a, b = (
        shapely.make_valid(shapely.polygons((x - centres[:, None]) @ plane * 1e6))
        for x in (first, second)
    )
    smaller = np.minimum(shapely.area(a), shapely.area(b))
    return shapely.area(shapely.intersection(a, b)) / np.maximum(smaller, 1e-12)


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
