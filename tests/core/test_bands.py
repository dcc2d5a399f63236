import pytest

from cryobench.core.bands import RGB, canonical, describe, match_bands


@pytest.mark.parametrize(
    ("name", "expected"),
    [("B02", "B2"), ("b2", "B2"), ("b08a", "B8A"), ("B10", "B10"), ("Red", "B4"), ("vv", "VV")],
)
def test_spellings(name, expected):
    assert canonical(name) == expected


def test_bands_are_found_by_name_and_absent_ones_are_zeros():
    channels = match_bands(RGB, ["b02", "slope", "B04"])
    assert [channel.index for channel in channels] == [2, None, 0]
    assert describe(channels) == "B4, B3 (zeros), B2"


def test_a_single_band_is_repeated_for_an_rgb_encoder_only():
    assert describe(match_bands(RGB, ["TIR"])) == "B4 (from TIR), B3 (from TIR), B2 (from TIR)"
    assert [c.index for c in match_bands(["B2", "B3", "B4", "B8"], ["TIR"])] == [None] * 4


def test_a_band_map_wins_over_names():
    channels = match_bands(RGB, ["B4", "B3", "B2", "B8"], {"red": "b08"})
    assert [channel.index for channel in channels] == [3, 1, 2]
    assert channels[0].how == "substituted"


def test_a_model_without_bands_of_its_own_takes_the_datasets():
    channels = match_bands(None, ["B4", "B8"], {"B4": "B8"})
    assert [(c.index, c.how) for c in channels] == [(0, "matched"), (1, "matched")]
