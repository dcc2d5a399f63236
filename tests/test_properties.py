"""What must hold for any sizes, names and settings. The examples are seeded."""

import math
from collections import Counter
from itertools import product
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cryobench.config import SplitSettings
from cryobench.core import tiling
from cryobench.core.hashing import content_key, seeded_order
from cryobench.core.labels import IGNORED, NO_DATA, Pixels
from cryobench.core.tiling import window_offsets
from cryobench.datasets.splits import cut_splits
from cryobench.inference import streaming
from cryobench.metrics.confusion import confusion
from tests.support.toys import predictor_of, unchanged

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
lengths, sides, seeds = st.integers(1, 70), st.integers(2, 24), st.integers(0, 2**32 - 1)
overlaps = st.sampled_from([0, 0.25, 0.75])


def cover(boxes, height, width):
    times = np.zeros((height, width), int)
    for box in boxes:
        assert 0 <= box.row < box.row + box.height <= height
        assert 0 <= box.col < box.col + box.width <= width
        times[box.slices] += 1
    return times


@seeded
@given(lengths, lengths, sides)
def test_tiles_cover_each_pixel_once(height, width, side):
    flush = tiling.flush_grid(height, width, side)
    assert cover(flush, height, width).min() >= 1
    for boxes in (
        tiling.abutting(height, width, side),
        tiling.blocks(height, width),
        tiling.without_overlaps(flush),
    ):
        assert (cover(boxes, height, width) == 1).all()


@seeded
@given(st.integers(1, 30_000), st.integers(32, 1024), overlaps)
def test_windows_reach_from_edge_to_edge_with_no_gap(length, size, overlap):
    offsets = window_offsets(length, size, overlap)
    assert (offsets[0], offsets[-1]) == (0, max(length - size, 0))
    assert all(0 < step <= math.ceil(size * (1 - overlap)) for step in np.diff(offsets))
    assert overlap or len(offsets) == math.ceil(length / size)


class WholeWindow(torch.nn.Module):
    """Each logit depends on all of its window and on its place there, so any seam would show."""

    def forward(self, images):
        return images.cumsum(2).cumsum(3).sin() + images.mean(dim=(2, 3), keepdim=True)


def random_scene(seed, height, width):
    rng = np.random.default_rng(seed)
    labels = rng.choice(np.array([0, 1, 2, IGNORED, NO_DATA], np.uint8), (height, width))
    labels[: rng.integers(height), : rng.integers(width)] = NO_DATA
    return Pixels(rng.normal(size=(3, height, width)).astype(np.float32), labels)


@seeded
@given(lengths, lengths, st.integers(4, 24), st.integers(4, 24), overlaps, st.integers(1, 9), seeds)
def test_a_streamed_map_is_the_mean_of_all_windows(height, width, rows, cols, overlap, batch, seed):
    image, labels = random_scene(seed, height, width)
    padded = np.pad(image * (labels != NO_DATA), [(0, 0), (0, rows), (0, cols)])
    total, times = np.zeros((2, *padded.shape))
    offsets = window_offsets(height, rows, overlap), window_offsets(width, cols, overlap)
    tents = ([min(i + 0.5, n - i - 0.5) for i in range(n)] for n in (rows, cols))
    weight = np.outer(*tents) if overlap else 1
    for top, left in product(*offsets):
        window = np.s_[:, top : top + rows, left : left + cols]
        total[window] += weight * WholeWindow()(torch.tensor(padded[window])[None])[0].numpy()
        times[window] += weight

    predictor, found = (
        predictor_of(WholeWindow(), unchanged(3, (rows, cols)), batch),
        image * np.nan,
    )
    with patch.multiple(streaming, VALUES_IN_A_STRIP=1, FEWEST_WINDOWS_ACROSS=2):
        strips = list(
            streaming.strips(
                predictor,
                lambda box: Pixels(image[:, *box.slices], labels[box.slices]),
                *((height, width), 3, overlap),
            )
        )
    assert (cover([strip.box for strip in strips], height, width) == 1).all()
    for strip in strips:
        found[:, *strip.box.slices] = strip.logits.numpy()
        np.testing.assert_array_equal(strip.classes == 255, labels[strip.box.slices] == NO_DATA)
    expected = total[:, :height, :width] / times[:, :height, :width]
    valid = labels != NO_DATA
    np.testing.assert_allclose(found[:, valid], expected[:, valid], atol=1e-4)


@seeded
@given(
    st.lists(st.tuples(lengths, lengths, seeds), min_size=1, max_size=4), sides, st.integers(1, 9)
)
def test_counts_on_the_device_and_the_host_are_those_of_the_scored_pixels(shapes, side, batch):
    scenes = [random_scene(seed, height, width) for height, width, seed in shapes]
    predictor = predictor_of(torch.nn.Identity(), unchanged(3, (side + 6, side + 6)), batch)
    pairs = Counter(
        pair
        for image, labels in scenes
        for pair in zip(labels.flat, image.argmax(0).flat, strict=True)
    )
    expected = [[pairs[truth, guess] for guess in range(3)] for truth in range(3)]
    assert predictor.counts(scenes, 3).tolist() == expected
    on_host = sum(confusion(pixels.labels, mask, 3) for pixels, mask in predictor.masks(scenes))
    assert on_host.tolist() == expected


@seeded
@given(st.lists(st.text(min_size=1), min_size=3, max_size=80, unique=True), seeds, st.randoms())
def test_a_cut_places_every_group_whatever_their_order(groups, seed, random):
    cut = cut_splits(groups, ["train"], SplitSettings(seed=seed))
    assert cut.keys() == set(groups)
    sizes = Counter(cut.values())
    assert len(sizes) == 3
    assert sizes["test"] == pytest.approx(max(1, len(groups) / 5), abs=0.5)
    assert sizes["val"] == pytest.approx(max(1, len(groups) / 10), abs=0.5)
    assert (
        cut_splits(random.sample(groups * 2, 2 * len(groups)), ["train"], SplitSettings(seed=seed))
        == cut
    )
    assert [g for g in seeded_order(groups, seed) if g != groups[0]] == seeded_order(
        groups[1:], seed
    )


values = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3)
    ),
    max_leaves=6,
)


@seeded
@given(
    st.dictionaries(st.text(), values, max_size=4), values, values, st.text(), st.text(min_size=1)
)
def test_keys_follow_values_and_nothing_else(mapping, first, second, head, tail):
    assert content_key(mapping) == content_key(dict(reversed(mapping.items())))
    assert (content_key(mapping, first) == content_key(mapping, second)) == (first == second)
    assert content_key(head, tail) != content_key(head + tail, "")
