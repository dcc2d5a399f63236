"""Galileo with its real weights, against values from its authors' code."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from cryobench.experiment.study import Study
from cryobench.models.encoders.catalogue import BUILT_IN
from cryobench.models.encoders.checkpoints import load_strictly, read_checkpoint
from tests.support.folders import jobs_of
from tests.support.stand_ins import oracle, uniform

NANO = BUILT_IN["galileo_nano"]
CASES = oracle("galileo_nano", "golden")["cases"]


@pytest.fixture
def weights(real_data):
    return real_data("galileo_nano") / "encoder.pt"


def setup_for(study, bands, **settings):
    study.change(grid={"encoders": ["galileo_nano"]}, encoders={"galileo_nano": settings})
    loaded = Study.from_file(study.params, [f"datasets.lakes.bands={bands}"])
    return loaded.setups["lakes", "galileo_nano"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_features_match_the_authors(case, weights, study):
    options = {"patch": case["patch"], "month": case["month"], "resolution": case["pixel_size_m"]}
    setup = setup_for(study, case["bands"], options=options)
    config = replace(setup.encoder.trial_config(), bands=tuple(c.name for c in setup.channels))
    model = NANO.build(config)
    load_strictly(model, NANO.convert(read_checkpoint(weights), config))
    # The oracle's input is past the encoder's own scaling of z to z / 4 + 0.5.
    image = 4 * (uniform("input:galileo", case["input_shape"]) - 0.5)
    with torch.no_grad():
        maps = model.eval()(torch.tensor(image[:, [c.index for c in setup.channels]]).float())
    for found, tap in zip(maps, case["taps"], strict=True):
        assert list(found.shape) == tap["shape"]
        flat = found.double().numpy().ravel()
        ours = [flat.mean(), flat.std(), *flat[(1000003 * np.arange(64) + 17) % flat.size]]
        np.testing.assert_allclose(ours, [tap["mean"], tap["std"], *tap["values"]], atol=1e-4)


def test_a_copy_with_backbone_in_its_keys_loads_alike(weights):
    plain = read_checkpoint(weights)
    nested = {key.replace("blocks.0.", "blocks.0.backbone."): t for key, t in plain.items()}
    config = NANO.trial_config()
    torch.testing.assert_close(NANO.convert(nested, config), NANO.convert(plain, config))


def test_the_weights_of_one_size_are_refused_for_another(weights, study, cli):
    outcome = cli("weights", "fetch", "galileo_tiny", "--from", weights, "--params", study.params)
    assert (outcome.status, "not a checkpoint of galileo_tiny" in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("bands", "seen"),
    [
        (["red", "green", "blue", "nir"], "B2, B3, B4, B8"),
        (["B11", "B8", "DEM"], "B8, B11, B12 (zeros), ELEVATION, SLOPE (zeros)"),
        (["HH"], "VV (from HH), VH (zeros)"),
        (["nir"], "B8"),
        (["TIR"], "B2 (from TIR), B3 (from TIR), B4 (from TIR)"),
        (["green", "TIR"], "B2 (zeros), B3, B4 (zeros)"),
    ],
)
def test_absent_groups_are_left_out(study, bands, seen):
    assert setup_for(study, bands).seen == seen


def test_bands_that_it_does_not_know_are_refused(study):
    study.change(grid={"encoders": ["galileo_nano"]})
    outcome = study.command("plan", "--set", "datasets.lakes.bands=[day, night]", status=2)
    assert "would see only zeros" in outcome.err


def test_pretraining_statistics_follow_the_bands_that_are_there(study):
    setup = setup_for(study, ["nir", "VH"], normalisation="pretraining")
    assert [(c.name, c.mean) for c in setup.channels] == [
        ("VV", -11.7287),
        ("VH", -18.8556),
        ("B8", 2410.34),
    ]


def test_the_pixel_size_comes_from_the_data_under_any_recipe(study):
    study.change(grid={"encoders": ["galileo_nano"]})

    def resolution(*overrides):
        job = jobs_of(study, "datasets.lakes.pixel_size=30", *overrides)[1]["galileo_nano"]
        return job.spec.model.encoder.options["resolution"]

    assert resolution() == 30
    assert resolution("encoders.galileo_nano.options.resolution=20") == 20


@pytest.mark.parametrize("option", ["patch=9", "patch=2.5", "month=12", "resolution=0"])
def test_an_impossible_option_is_refused(study, option):
    study.change(grid={"encoders": ["galileo_nano"]})
    outcome = study.command("plan", "--set", f"encoders.galileo_nano.options.{option}", status=2)
    assert f"options.{option.partition('=')[0]} is a" in outcome.err
