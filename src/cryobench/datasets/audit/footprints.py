"""Ground that two splits or two files share. It is compared on the globe, so poles, the
antimeridian and mixed projections need no special case."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cryobench.core.boxes import Box
from cryobench.datasets.audit.scenes import SPLIT_PAIRS, Item, leak, within
from cryobench.datasets.manifest import Finding, Source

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


def overlaps(items: Sequence[Item]) -> Iterator[Finding]:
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
