"""The glaciological scores of one evaluation, from its stored masks and the test labels."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy.ndimage import distance_transform_edt

from cryobench.core.boxes import Box
from cryobench.core.labels import IGNORED, class_pixels
from cryobench.datasets.declaration import Dataset
from cryobench.datasets.manifest import Manifest, Source, Tile
from cryobench.datasets.patches import Patches
from cryobench.experiment.measures import MeasuresRecord
from cryobench.geo.ground import PixelSize
from cryobench.metrics.boundaries import boundary_counts
from cryobench.metrics.fronts import front_error, front_pixels
from cryobench.metrics.lakes import lake_counts
from cryobench.storage import Store
from cryobench.storage.masks import reading_masks

# Finding connected pieces takes some 20 bytes a pixel, so a larger scene is measured in parts.
LONGEST_STITCHED_SIDE = 6144


def measure(store: Store, dataset: Dataset, manifest: Manifest, masks_file: str) -> MeasuresRecord:
    patches, sources = Patches(store, manifest, "test"), manifest.sources_of("test")
    classes = len(manifest.classes)
    parts = list(_parts(patches.tiles))
    sizes = [sources[tiles[0].sample].pixel_size(_bounds(tiles)) for tiles in parts]
    # A total over just some of the scenes would pass for that of all.
    in_metres = all(sizes)
    totals: dict[str, np.ndarray] = {}
    fronts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(4))

    with reading_masks(store, masks_file) as read_mask:
        for tiles, size in zip(parts, sizes if in_metres else [None] * len(parts), strict=True):
            truth = _stitch(tiles, lambda tile: patches.read(tile).labels)
            mask = _stitch(tiles, lambda tile: read_mask(tile.name))
            # As in the confusion counts, what is predicted on unscored ground does not matter.
            scored = np.where(truth < classes, mask, np.uint8(IGNORED))
            found = {"boundaries": boundary_counts(truth, mask, classes)}
            if size:
                pixels = [class_pixels(values, classes) for values in (truth, scored)]
                found["areas"] = np.transpose(pixels) * size.area / 1e6
            if dataset.lakes:
                lake = dataset.classes.index(dataset.lakes)
                found["lakes"] = lake_counts(truth == lake, scored == lake, size and size.area)
            if dataset.front and dataset.front.scored and size:
                ice, water = map(dataset.classes.index, dataset.front[:2])
                source = sources[tiles[0].sample]
                fronts[tiles[0].scene] += _front(truth, scored, ice, water, source, size)
            totals = {name: totals.get(name, 0) + values for name, values in found.items()}

    return MeasuresRecord(
        **{name: values.tolist() for name, values in totals.items()},
        lake_unit="km2" if in_metres else "px",
        fronts={scene: tuple(values) for scene, values in fronts.items()},
    )


def _parts(tiles: Sequence[Tile]) -> Iterator[list[Tile]]:
    """The tiles that are stitched together: those of one file and scene."""
    files = defaultdict(list)
    for tile in tiles:
        files[tile.sample, tile.scene].append(tile)
    for together in files.values():
        if max(_bounds(together)[2:]) <= LONGEST_STITCHED_SIDE or _overlap(together):
            yield together
            continue
        squares = defaultdict(list)
        for tile in together:
            squares[tuple(at // LONGEST_STITCHED_SIDE for at in tile.box[:2])].append(tile)
        yield from squares.values()


def _overlap(tiles: Sequence[Tile]) -> bool:
    bounds = _bounds(tiles)
    return sum(tile.box.height * tile.box.width for tile in tiles) > bounds.height * bounds.width


def _bounds(tiles: Sequence[Tile]) -> Box:
    boxes = np.array([tile.box for tile in tiles])
    start, end = boxes[:, :2].min(axis=0), (boxes[:, :2] + boxes[:, 2:]).max(axis=0)
    return Box(*start.tolist(), *(end - start).tolist())


def _stitch(tiles: Sequence[Tile], read: Callable[[Tile], np.ndarray]) -> np.ndarray:
    """Where tiles overlap, the first wins."""
    bounds = _bounds(tiles)
    whole = np.full(bounds[2:], IGNORED, np.uint8)
    for tile in reversed(tiles):
        row, col, height, width = tile.box
        whole[Box(row - bounds.row, col - bounds.col, height, width).slices] = read(tile)
    return whole


def _front(
    truth: np.ndarray, mask: np.ndarray, ice: int, water: int, source: Source, size: PixelSize
) -> np.ndarray:
    scored = mask != IGNORED
    # Taken as land, a stripe with no data would cut the sea in two and hide a part of the front.
    nearest = (
        ...
        if scored.all()
        else tuple(distance_transform_edt(~scored, return_distances=False, return_indices=True))
    )

    def front_of(zones: np.ndarray, box: Box | None = None) -> np.ndarray:
        return np.argwhere(front_pixels(zones[nearest], ice, water, size.side, box) & scored)

    if source.front and truth.shape == source.shape:
        predicted = front_of(mask, source.front.box)
        labelled = np.column_stack([source.front.rows, source.front.cols])
    else:
        predicted, labelled = front_of(mask), front_of(truth)
    has_front = bool(len(labelled))
    error = front_error(predicted, labelled, size)
    return np.array([*error, has_front, has_front and not len(predicted)], float)
