"""Read from the patches what an export keeps of its labelled pixels."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from affine import Affine

from cryobench.core.labels import NO_DATA
from cryobench.datasets.patches import Patches, packs
from cryobench.experiment.jobs import Job
from cryobench.inference.labelled import LabelledPixels, LabelledTile, Looks
from cryobench.storage import Store

T = TypeVar("T")
MOST_LOOKS = 600
# From a bucket, each pack that is looked at must be downloaded.
MOST_PACKS, MOST_TILES = 16, 512


def labelled_pixels(store: Store, jobs: Sequence[Job]) -> LabelledPixels | None:
    """Of a large dataset, only some tiles are noted. None if the patches are gone."""
    manifest = jobs[0].data.whole.manifest.seen_as("all")
    chosen = spread(packs(manifest), MOST_PACKS)
    at_hand = [tile for pack in chosen if pack.record(store) for tile in pack.tiles]
    if not (tiles := spread([tile for tile in at_hand if any(tile.class_pixels)], MOST_TILES)):
        return None
    places = {(source.found_in, source.name): source.place for source in manifest.sources}
    trained = {(tile.found_in, tile.name) for job in jobs for tile in job.tiles}
    sizes = np.array([sum(t.class_pixels) * ((t.found_in, t.name) in trained) for t in tiles])
    # Each tile gives as many, so that one large outline does not crowd out the points.
    each = max(n for n in range(1, MOST_LOOKS + 1) if sizes.clip(max=n).sum() <= MOST_LOOKS)

    patches, rng = Patches(store, manifest, "train"), np.random.default_rng(0)
    looks, described, placed = Looks(jobs[0].spec, jobs[0].record.normalisation), [], []
    for tile, size in zip(tiles, sizes, strict=True):
        pixels = patches.read(tile)
        some = rng.choice(np.argwhere(pixels.labels < NO_DATA), min(size, each), replace=False)
        described.append(looks.of(pixels, *some.T))
        if place := places[tile.found_in, tile.sample]:
            corner = Affine(*place.transform) @ Affine.translation(tile.box.col, tile.box.row)
            placed.append(LabelledTile.of(pixels, corner, looks))
    return LabelledPixels.of(np.vstack(described), placed)


def spread(items: Sequence[T], most: int) -> Sequence[T]:
    return items[:: max(-(-len(items) // most), 1)]
