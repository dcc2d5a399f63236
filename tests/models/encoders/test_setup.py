import re

import numpy as np
import pytest

from cryobench.core.bands import describe
from cryobench.core.errors import DataError, SettingsError
from cryobench.core.labels import Pixels
from cryobench.experiment.study import Study
from cryobench.inference.records import Normalisation
from cryobench.inference.windows import Inputs, check_units
from cryobench.models.encoders.catalogue import S2_L2A
from tests.support.studies import BACKBONE, LAKES

GLB = ["B2", "B3", "B4", "B8", "B11", "B12", "NDWI", "SLOPE", "ELEVATION", "VV", "VH"]


@pytest.fixture
def set_up(study):
    def set_up(name, bands, dataset=(), **settings):
        own = LAKES | {"bands": list(bands)} | dict(dataset)
        study.change(grid={"encoders": [name]}, encoders={name: settings}, datasets={"lakes": own})
        [setup] = Study.from_file(study.params).setups.values()
        return setup

    return set_up


@pytest.mark.parametrize(
    ("name", "bands", "variant"),
    [
        ("croma", ["red", "green", "blue"], "optical"),
        ("croma", ["HH", "HV"], "sar"),
        ("croma", GLB, "joint"),
        ("terramind", GLB, "joint"),
        ("terramind", ["VV"], "sar"),
        ("s12_mae", GLB, "optical"),
        ("s12_mae", ["VV", "VH"], "sar"),
    ],
)
def test_the_variant_follows_the_bands(set_up, name, bands, variant):
    assert set_up(name, bands).encoder.variant == variant


def test_a_setting_names_the_variant(set_up):
    assert describe(set_up("terramind", GLB, variant="sar").channels) == "VV, VH"


def test_hh_and_hv_stand_in_and_that_is_recorded(set_up):
    assert describe(set_up("croma", ["hv", "hh"]).channels) == "VV (from hh), VH (from hv)"
    assert describe(set_up("croma", ["HH", "VV"]).channels) == "VV, VH (zeros)"


def test_the_papers_settings_are_kept_and_can_be_undone(set_up):
    def sources(name, **settings):
        return [channel.source for channel in set_up(name, S2_L2A, **settings).channels]

    assert sources("satlasnet") == ["B2", "B3", "B4", "B5", "B6", "B7", "B8", "B11", "B12"]
    assert sources("satlasnet", band_map={})[:3] == ["B4", "B3", "B2"]
    assert sources("prithvi") == ["B2", "B3", "B4", "B8A", None, None]
    assert sources("prithvi", band_map={}) == ["B2", "B3", "B4", "B8A", "B11", "B12"]
    assert sources("prithvi_v2") == ["B2", "B3", "B4", "B8", "B11", "B12"]
    assert (sources("terramind")[9], sources("terramind", band_map={})[9]) == (None, "B9")
    assert set_up("prithvi", S2_L2A).encoder.taps == (11,)
    assert set_up("croma", S2_L2A).encoder.taps == (3, 5, 7, 11)
    assert set_up("scale_mae", S2_L2A).encoder.options == {"resolution": 1.0}


def test_dofa_takes_every_band_by_wavelength(set_up):
    found = [channel.wavelength for channel in set_up("dofa", GLB).channels]
    assert found == [0.49, 0.56, 0.665, 0.832, 1.61, 2.2, 0.49, 0.49, 0.49, 3.75, 3.75]


def test_dofa_guesses_no_wavelength(set_up, study):
    setup = set_up("dofa", ["speed", "B02", "pan"], {"wavelengths": {"PAN": 0.59}})
    assert describe(setup.channels) == "B02 at 0.49 um, pan at 0.59 um"
    assert [channel.index for channel in setup.channels] == [1, 2]
    assert "dofa leaves out speed of lakes" in study.plan()["notes"][0]


@pytest.mark.parametrize(
    ("name", "bands", "settings", "expected"),
    [
        ("prithvi", ["VV", "VH"], {}, "prithvi would see only zeros on lakes"),
        ("croma", ["B4", "B3"], {"variant": "sar"}, "would see only zeros"),
        ("dofa", ["speed"], {}, "no wavelength is known for speed"),
        ("croma", GLB, {"variant": "radar"}, "Valid variants: optical, sar, joint"),
        ("dofa", GLB, {"variant": "sar"}, "dofa has no variants"),
        ("dofa", GLB, {"taps": [3, 12]}, "blocks 0 to 11"),
        ("dofa", GLB, {"taps": [5, 3]}, "in rising order"),
        ("satlasnet", GLB, {"taps": [1]}, "cannot be changed"),
        ("scale_mae", GLB, {"options": {"gsd": 10}}, "Valid options: resolution"),
        ("prithvi", GLB, {"band_map": {"B5": "B8"}}, "unknown band 'B5'"),
        ("croma", GLB, {"normalisation": "pretraining"}, "declares no pre-training statistics"),
        ("unet", GLB, {"base": "dofa"}, "another encoder's name"),
        ("mine", GLB, {"base": "dofo"}, "Did you mean 'dofa'"),
    ],
)
def test_what_cannot_work_is_refused_when_planned(set_up, name, bands, settings, expected):
    with pytest.raises(SettingsError, match=expected):
        set_up(name, bands, **settings)


def test_a_misspelt_band_map_is_not_ignored(set_up):
    with pytest.raises(SettingsError, match="band_map: unknown band 'B44'"):
        set_up("remoteclip", ["B2", "B3"], {"band_map": {"B44": "B2"}})


def test_a_misspelt_block_is_not_ignored(study):
    assert (
        "encoders.prithvy"
        in study.command("plan", "--set", "encoders.prithvy.taps=3", status=2).err
    )


def test_a_models_own_statistics_replace_the_datasets(set_up):
    channels = set_up("terramind", ["VH", "VV"], normalisation="pretraining").channels
    pixels = Pixels(
        np.array([[[-20.293 + 5.890]], [[-12.599 - 2 * 5.195]]]), np.zeros((1, 1), "u1")
    )
    inputs = Inputs(channels, Normalisation(mean=[9, 9], std=[9, 9]), (1, 1))
    assert inputs.batch([(pixels, (0, 0))]).image.ravel() == pytest.approx([-2, 1], abs=1e-5)


@pytest.mark.parametrize(("mean", "std"), [(0.4, 0.2), (5000, 3000)])
def test_data_in_other_units_than_the_statistics_is_refused(set_up, mean, std):
    channels = set_up("remoteclip", ["TIR"], normalisation="pretraining").channels
    check_units(channels, Normalisation(mean=[230], std=[12]), "0 to 255")
    with pytest.raises(DataError, match="band TIR has mean"):
        check_units(channels, Normalisation(mean=[mean], std=[std]), "0 to 255")


def test_random_weights_are_named_so_everywhere_and_stand_beside_the_pretrained(study):
    study.add_backbone()
    study.change(
        grid={"encoders": [BACKBONE, "control"]},
        encoders={"control": {"base": BACKBONE, "weights": "random"}},
    )
    printed = study.run().out
    pretrained, control = study.table()
    assert (control["encoder"], control["weights_sha256"]) == ("control (random weights)", "")
    assert control["training"] != pretrained["training"]
    assert all(result.chosen.spec.model.trained == "head" for result in study.results())
    # Its last section quotes the settings, where the entry has its bare name.
    page = (study.store / "report/index.html").read_text().partition('id="origins"')[0]
    page = re.sub(r"</text>\s*<text[^>]*>", " ", page)
    for text in (printed, page, str(study.table("classes.csv")), study.command("plan").out):
        assert 0 < text.count("control") == text.count("control (random weights)")


def test_set_reaches_an_encoder_whose_name_has_dots(study):
    study.change(grid={"encoders": [BACKBONE]})
    shards = study.plan("--set", f'encoders."{BACKBONE}".weights=random')["shards"]
    assert shards[0]["shard"] == f"lakes/{BACKBONE} (random weights)"
