"""Stand-in checkpoints go through `weights fetch`, and must give the reference's features."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from cryobench.experiment.study import Study
from cryobench.models.encoders.catalogue import BUILT_IN, CONVNEXT, GALILEO, LOGISTIC
from cryobench.models.weights import stored_weights
from cryobench.storage.tensors import read_tensors
from tests.support.stand_ins import LAYOUTS, ORACLES, filled, oracle, uniform, write_stand_in

LARGE = {"croma_joint", "croma_optical", "prithvi_eo_v2_300", "scalemae", "terramind_large"}
OTHER_MODELS = {"reference_without_qkv_bias", "quick_gelu"}


def test_the_fill_rule_gives_its_check_values():
    assert filled("blocks.0.attn.qkv.weight", (1152, 384))[0, :2] == pytest.approx(
        [0.033186, 0.029581], abs=1e-6
    )
    assert filled("blocks.0.norm1.weight", (384,))[0] == pytest.approx(0.801861, abs=1e-6)
    assert filled("cls_token", (384,))[0] == pytest.approx(-0.005228, abs=1e-6)


def test_every_pretrained_encoder_has_an_oracle():
    assert {path.name.split(".")[0] for path in ORACLES.glob("*.json")} == {
        *LAYOUTS,
        "galileo_nano",
    }
    # test_galileo.py and test_convnext.py have theirs, which are of real weights.
    pretrained = {name for name, encoder in BUILT_IN.items() if encoder.weights}
    assert {encoder for encoder, _ in LAYOUTS.values()} == pretrained - {
        encoder.name for encoder in (*GALILEO, CONVNEXT, LOGISTIC)
    }


def features(study, name, case):
    """The settings ask for the case's taps; the variant and wavelengths follow from its bands."""
    bands = [band for given in case["inputs"].values() for band in given["bands"]]
    settings = {"taps": [tap["layer"] for tap in case["taps"]]} if BUILT_IN[name].depth else {}
    if "input_res" in case["settings"]:
        settings["options"] = {"resolution": case["settings"]["input_res"]}
    study.change(grid={"encoders": [name]}, encoders={name: settings})
    loaded = Study.from_file(study.params, [f"datasets.lakes.bands={bands}"])
    setup = loaded.setups["lakes", name]
    wavelengths = tuple(c.wavelength for c in setup.channels if c.wavelength)
    assert list(wavelengths) == case["settings"].get("wavelengths_um", [])

    model = setup.encoder.build(replace(setup.encoder.trial_config(), wavelengths=wavelengths))
    model.load_state_dict(
        read_tensors(loaded.store, stored_weights(loaded.store, setup.encoder).file)
    )
    inputs = [uniform(f"input:{kind}", given["shape"]) for kind, given in case["inputs"].items()]
    assert inputs[0].shape[-1] == setup.encoder.input_size
    with torch.no_grad():
        return model.eval()(torch.tensor(np.concatenate(inputs, axis=1), dtype=torch.float32))


@pytest.mark.large
@pytest.mark.usefixtures("undrawn")
@pytest.mark.parametrize(
    "layout", [pytest.param(n, marks=[pytest.mark.slow] if n in LARGE else []) for n in LAYOUTS]
)
def test_features_match(layout, study, cli, record_property):
    name, errors = LAYOUTS[layout][0], []
    checkpoint = write_stand_in(layout, study.folder)
    outcome = cli("weights", "fetch", name, "--from", checkpoint, "--params", study.params)
    assert outcome.status == 0, outcome.err

    for case in oracle(layout, "golden")["cases"]:
        if case["case"] in OTHER_MODELS:
            continue
        for found, tap in zip(features(study, name, case), case["taps"], strict=True):
            assert list(found.shape) == tap["shape"]
            flat = found.double().numpy().ravel()
            ours = [flat.mean(), flat.std(), *flat[(1000003 * np.arange(64) + 17) % flat.size]]
            errors.append(
                np.abs(np.subtract(ours, [tap["mean"], tap["std"], *tap["values"]])).max()
            )
    record_property("largest_error", float(max(errors)))
    assert np.max(errors) <= 1e-3
