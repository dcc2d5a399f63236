from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from cryobench.core.bands import match_bands
from cryobench.core.labels import Pixels
from cryobench.datasets.splits import few_shot_subset, stratum
from cryobench.inference.records import Normalisation
from cryobench.inference.windows import Inputs
from cryobench.models.spec import DataSpec, OptimisationSpec, TrainingSpec
from cryobench.training.sampler import Batches


def tiles(*strata):
    shares = [pixels for number, pixels in strata for _ in range(number)]
    return [SimpleNamespace(name=f"t{i}", class_pixels=pixels) for i, pixels in enumerate(shares)]


def names(subset):
    return {tile.name for tile in subset}


@pytest.mark.parametrize(
    ("pixels", "expected"),
    [((0, 9), (-1, 2)), ((3, 6), (0, 1)), ((4, 5), (1, 1)), ((2, 7), (0, 2)), ((0, 0), (-1, -1))],
)
def test_strata_are_thirds_closed_on_the_right(pixels, expected):
    assert stratum(pixels) == expected


def test_each_stratum_gives_a_tenth_and_at_least_one():
    subset = few_shot_subset(tiles((59, (9, 0)), (20, (5, 4)), (3, (0, 9))), 0.1, 234)
    assert Counter(tile.class_pixels for tile in subset) == {(9, 0): 5, (5, 4): 2, (0, 9): 1}


def test_the_count_is_not_lost_to_rounding():
    assert len(few_shot_subset(tiles((100, (1, 1))), 0.29, 0)) == 29


def test_subsets_nest_and_follow_the_seed_not_the_order():
    pool = tiles((70, (9, 0)), (30, (5, 4)))
    tenth, half = (names(few_shot_subset(pool, fraction, 1)) for fraction in (0.1, 0.5))
    assert tenth < half
    assert names(few_shot_subset(pool[::-1], 0.1, 1)) == tenth
    assert names(few_shot_subset(pool, 0.1, 2)) != tenth


def batches(number, batch_size, seed=0):
    """Each pixel holds 100 x its tile + 10 x its row + its column."""
    grid = 10 * np.arange(4)[:, None] + np.arange(5)
    patches = SimpleNamespace(read=lambda t: Pixels((100 * t + grid)[None], grid.astype(np.uint8)))
    inputs = Inputs(match_bands(None, ["x"]), Normalisation(mean=[0], std=[1]), (3, 3))
    spec = TrainingSpec.model_construct(
        data=DataSpec(train="", val="", statistics=""),
        optimisation=OptimisationSpec.model_construct(batch_size=batch_size, seed=seed, epochs=1),
    )
    return Batches(patches, range(number), inputs, spec)


def corners(epoch):
    return [int(value) for batch in epoch for value in batch.image[:, 0, 0, 0]]


def test_an_epoch_takes_each_tile_once_and_drops_a_partial_batch():
    seen = [corner // 100 for corner in corners(batches(11, 4).epoch(0))]
    assert len(seen) == len(set(seen)) == 8


def test_fewer_tiles_than_a_batch_fill_it():
    [batch] = batches(3, 8).epoch(0)
    assert sorted(Counter(batch.image[:, 0, 0, 0] // 100).values()) == [2, 3, 3]
    np.testing.assert_array_equal(batch.image[:, 0] % 100, batch.labels)


def test_crops_are_uniform_over_every_position():
    source = batches(8, 8)
    found = Counter(c % 100 for epoch in range(300) for c in corners(source.epoch(epoch)))
    assert set(found) == {0, 1, 2, 10, 11, 12}
    assert all(abs(number - 400) < 70 for number in found.values())


def test_an_epoch_depends_on_the_seed_and_can_start_anywhere():
    whole = corners(batches(12, 4).epoch(3))
    assert corners(batches(12, 4).epoch(3, first_step=1)) == whole[4:]
    assert corners(batches(12, 4, seed=1).epoch(3)) != whole
