import json

import numpy as np
import pytest
import rasterio
from sklearn.metrics import log_loss

import cryobench
from cryobench.exporting.held_out import carries_over
from tests.support.scoring import evaluate
from tests.support.studies import edit_raster, rewrite_record


def labelled(study, model, split):
    """Each pixel's probabilities and label."""
    chances, labels = [], []
    for path in sorted(study.data.glob(f"{split}/images/*")):
        chances.append(model.predict(path, probabilities=True).reshape(2, -1).T)
        with rasterio.open(study.data / split / "masks" / path.name) as file:
            labels.append(file.read(1).ravel())
    return np.concatenate(chances).astype(float), np.concatenate(labels)


def plain_error(chances, labels):
    confidence, right = chances.max(axis=1), chances.argmax(axis=1) == labels
    bins = np.digitize(confidence, np.linspace(0, 1, 16)[1:-1])
    gaps = (
        abs(confidence[own].mean() - right[own].mean()) * own.mean()
        for own in (bins == n for n in np.unique(bins))
    )
    return 100 * sum(gaps)


def test_calibration_and_bias_are_those_of_the_maps(learned, model):
    raw, calibrated = (cryobench.load_model(model, calibrated=flag) for flag in (False, True))
    fit, card = calibrated.record.calibration, (model / "README.md").read_text()
    chances, labels = labelled(learned, calibrated, "val")
    losses = [
        log_loss(labels, y_proba=chances**power / (chances**power).sum(axis=1, keepdims=True))
        for power in (0.9, 1, 1.1)
    ]
    assert np.argmin(losses) == 1

    (before, labels), (after, _) = (labelled(learned, own, "test") for own in (raw, calibrated))
    np.testing.assert_array_equal(before.argmax(axis=1), after.argmax(axis=1))
    assert fit.error_before == pytest.approx(plain_error(before, labels), abs=0.01)
    assert fit.error_after == pytest.approx(plain_error(after, labels), abs=0.01)
    assert f"by {fit.error_before:.1f} percentage points before calibration" in card
    bias = 100 * (after.argmax(axis=1).sum() / labels.sum() - 1)
    assert calibrated.record.area_bias.classes["lake"] == (
        pytest.approx(bias, abs=0.01),
        None,
        None,
    )
    assert f"{bias:+.1f} % |" in card
    assert list(calibrated.record.area_bias.classes) == ["lake"]


def test_test_labels_do_not_move_the_temperature(learned, model, tmp_path):
    for path in learned.data.glob("test/masks/*"):
        edit_raster(path, lambda values: np.subtract(1, values, out=values))
    evaluate(learned)
    again = cryobench.export(
        learned.params, "lakes", tmp_path / "again", encoder="unet", force=True
    )
    first, second = (cryobench.load_model(own).record.calibration for own in (model, again))
    assert first.temperature == second.temperature
    assert second.error_after > 50


@pytest.mark.parametrize(
    ("excess", "is_used"), [((3, 2), True), ((0.5, 2), False), ((1, 3), False)]
)
def test_a_temperature_is_used_only_if_it_helps_on_tiles_that_did_not_set_it(excess, is_used):
    rng = np.random.default_rng(0)
    odds = rng.normal(0, 2, 20_000)
    truth = (rng.logistic(size=len(odds)) < odds).astype(int)
    logits = np.column_stack([0 * odds, odds * np.repeat(excess, 10_000)])
    assert carries_over(logits, truth) == is_used


def test_doubt_is_the_chance_of_error(learned, predict, tmp_path):
    scene = min(learned.data.glob("test/images/*"))
    predict(scene, "--doubt", "--probabilities")
    with (
        rasterio.open(tmp_path / f"maps/{scene.stem}.doubt.tif") as doubt,
        rasterio.open(tmp_path / f"maps/{scene.stem}.probabilities.tif") as chances,
    ):
        np.testing.assert_allclose(doubt.read(1), chances.read().min(axis=0), atol=1e-6)


def test_a_model_with_neither_says_so(learned, model, predict):
    record = json.loads((model / "model.json").read_text())
    del record["calibration"], record["area_bias"]
    rewrite_record(model / "model.json", record)
    out = predict(min(learned.data.glob("test/images/*"))).out
    assert "100 % observed" in out
    assert "area bias was not measured" in out
