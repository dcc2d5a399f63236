import numpy as np
import pytest
import torch
from torch import nn

from cryobench.core.bands import RGB, match_bands
from cryobench.core.errors import DivergedError
from cryobench.core.labels import IGNORED, NO_DATA, Pixels
from cryobench.core.tiling import window_offsets
from cryobench.inference.records import Normalisation
from cryobench.inference.windows import Inputs
from tests.support.toys import predictor_of, unchanged


def predict_tiles(head, tiles, inputs, batch_size):
    return predictor_of(head, inputs, batch_size).masks(tiles)


def tile(image):
    return Pixels(image.astype(np.float32), np.zeros(image.shape[1:], np.uint8))


@pytest.mark.parametrize(
    ("length", "size", "expected"),
    [
        (512, 224, [0, 144, 288]),
        (256, 224, [0, 32]),
        (1024, 224, [0, 200, 400, 600, 800]),
        (512, 120, [0, 98, 196, 294, 392]),
        (224, 224, [0]),
        (100, 224, [0]),
    ],
)
def test_offsets_are_the_papers(length, size, expected):
    assert window_offsets(length, size) == expected


def test_a_per_pixel_model_gives_its_untiled_output():
    rng = np.random.default_rng(0)
    tiles = [tile(rng.normal(size=(3, *shape))) for shape in [(1, 1), (100, 700), (513, 511)]]
    found = list(predict_tiles(nn.Identity(), tiles, unchanged(3, (64, 48)), 5))
    for given, (pixels, mask) in zip(tiles, found, strict=True):
        assert pixels is given
        np.testing.assert_array_equal(mask, given.image.argmax(axis=0))


def test_logits_are_averaged_not_probabilities_or_votes():
    # The second class's logit, by place in a window. Two opinions could not tell the rules apart.
    by_place = torch.tensor([[-2.0, -2], [-2, 9]])

    class ByPlace(nn.Module):
        def forward(self, images):
            return torch.stack([torch.zeros(2, 2), by_place]).expand(len(images), 2, 2, 2)

    # All four windows meet in the centre, which gets 9, -2, -2 and -2.
    opinions = by_place.ravel()
    assert opinions.mean() > 0
    assert opinions.sigmoid().mean() < 0.5
    assert (opinions > 0).float().mean() < 0.5
    [(_, mask)] = predict_tiles(ByPlace(), [tile(np.zeros((1, 3, 3)))], unchanged(1, (2, 2)), 1)
    assert mask.tolist() == [[0, 0, 0], [0, 1, 1], [0, 1, 1]]


def test_output_that_is_not_finite_never_becomes_a_mask():
    with pytest.raises(DivergedError):
        list(
            predict_tiles(
                nn.Identity(), [tile(np.full((2, 4, 4), np.nan))], unchanged(2, (4, 4)), 1
            )
        )


def test_inputs_by_hand():
    image = np.array([[[10, 20]], [[300, 999]]], np.uint16)
    pixels = Pixels(image, np.array([[1, NO_DATA]], np.uint8))
    inputs = Inputs(
        match_bands(RGB, ["B2", "B4"]), Normalisation(mean=[30, 100], std=[5, 50]), (1, 3)
    )
    found = Pixels(*(values[0] for values in inputs.batch([(pixels, (0, 0))])))
    assert found.image.tolist() == [[[4, 0, 0]], [[0, 0, 0]], [[-4, 0, 0]]]
    assert found.labels.tolist() == [[1, IGNORED, IGNORED]]
