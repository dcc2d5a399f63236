"""The model for few labels, its estimate of the classes' shares, and what is said of it."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
import torch
from numpy.testing import assert_allclose, assert_array_equal
from rasterio.transform import from_origin
from scipy import ndimage, special
from sklearn.linear_model import LogisticRegression

import cryobench
from cryobench.datasets.synthetic import write_raster
from cryobench.models.encoders.families.convnext import ThreeStages
from cryobench.models.heads import Shapes
from cryobench.models.heads.baselines import Logistic
from cryobench.models.layers import resize
from cryobench.training import logistic, shares
from tests.support.maps import rows_of
from tests.support.outlines import write_polygons
from tests.support.studies import run_cli

CRS, GRID, SIDE = "EPSG:32645", from_origin(5e5, 3e6, 10, 10), 384
ON_MAP, BANDS = {"crs": CRS, "transform": GRID}, ("red", "green", "blue")
NAMES = np.array(["land", "lake"], object)


def test_the_regression_is_scikit_learns():
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 300, p=[0.6, 0.3, 0.1])
    features = (rng.normal(size=(300, 40)) + labels[:, None] * rng.random(40)).astype(np.float32)
    prior = np.log([0.6, 0.3, 0.1])
    ours = logistic.regression(features, labels, prior, 0.01)
    theirs = LogisticRegression(C=0.01, tol=1e-8).fit(features, labels)
    chances = special.softmax(ours(features).T + prior, axis=1)
    assert_allclose(chances, theirs.predict_proba(features), atol=3e-3)


def two_bells(rng, labels, apart):
    """Logits whose true strength is 2: the log of the ratio of two normal densities, halved."""
    values = rng.normal(apart * (labels - 0.5))
    return np.stack([0 * values, apart * values / 2])


@pytest.mark.parametrize(("share", "apart"), [(0.005, 8), (0.05, 4), (0.5, 2), (0.9, 3)])
def test_equal_labels_give_the_share_of_the_ground(share, apart):
    rng, labels = np.random.default_rng(0), np.arange(2000) % 2
    ground = two_bells(rng, np.arange(40_000) < 40_000 * share, apart)
    held, everywhere = two_bells(rng, labels, apart), np.ones(2000, bool)
    [factor], found = shares.from_held_out(held[None], labels, everywhere, ground[None])
    assert found[1] == pytest.approx(share, rel=0.1)
    assert apart > 4 or factor == pytest.approx(2, rel=0.15)
    assert shares.from_ground_alone(2 * ground)[1] == pytest.approx(share, rel=0.1)
    moved = ground + shares.offsets_for(factor * ground, found)[:, None] / factor
    assert moved.argmax(axis=0).mean() == pytest.approx(share, rel=0.12)


def test_corrections_where_it_doubts_do_not_move_the_share():
    rng, truth = np.random.default_rng(0), (np.arange(40_000) < 2000).astype(int)
    ground = two_bells(rng, truth, 3)
    doubtful = np.argsort(np.abs(2 * ground[1] + np.log(0.05 / 0.95)))[:600]
    picked = np.r_[np.arange(1900, 2100), doubtful]
    by_class = np.arange(800) < 200
    found = shares.from_held_out(ground[None, :, picked], truth[picked], by_class, ground[None])
    assert found[1][1] == pytest.approx(0.05, rel=0.1)


def test_a_shift_is_eased_into_a_gap_between_classes_and_nowhere_else():
    """The offsets cut the rare class in half."""
    rng, truth = np.random.default_rng(0), np.arange(40_000) < 2000
    for apart, share in (10, 0.05), (1, None):
        values = rng.normal(apart * (truth - 0.5))
        logits = np.stack([0 * values, values])
        offsets = shares.eased(logits, shares.offsets_for(8 * logits, np.array([0.975, 0.025])) / 8)
        mapped = (logits + offsets[:, None]).argmax(axis=0).mean()
        assert mapped == pytest.approx(share or 0.025, rel=0.06)


def test_the_head_is_linear_in_the_features_that_are_fitted():
    torch.manual_seed(0)
    image, maps = torch.randn(1, 2, 32, 64), [torch.randn(1, 3, 32 // n, 64 // n) for n in (4, 8)]
    head = Logistic(Shapes(image.shape[1:], [own.shape[1:] for own in maps]), 0, 3)
    torch.nn.init.normal_(head.weight)
    features = torch.cat([resize(own, (32, 64)) for own in head.features(maps, image)], 1)
    expected = torch.einsum("nfyx,fc->ncyx", features, head.weight)
    torch.testing.assert_close(head(maps, image), expected, atol=1e-4, rtol=0)


def test_the_score_holds_out_places_and_leaves_out_corrections():
    """Each place has a feature of its own, which tells the class only there."""
    place, classes = np.repeat(np.arange(5), 20), np.tile([0, 1], 50)
    is_correction = np.tile(np.arange(20) >= 16, 5)
    local = 20 * np.eye(5, dtype=np.float32)[place] * (2 * classes[:, None] - 1)

    def counts(features):
        labels = logistic.Labels(features, classes, *[np.arange(100)] * 2, place, is_correction)
        return list(logistic.curve(labels, features, 2, 1))

    learnt = counts(local.sum(axis=1, keepdims=True))
    assert [own.labels for own in learnt] == [20, 40, 80]
    assert learnt[-1].counts == [[40, 0], [0, 40]]
    assert np.trace(counts(local)[-1].counts) == 40


@pytest.fixture
def lakes(tmp_path, monkeypatch):
    """Synthetic lakes on 4 % of a noisy scene, whose ground varies. Gives their mask."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    field, ground = (ndimage.gaussian_filter(rng.normal(size=(SIDE, SIDE)), n) for n in (12, 5))
    truth = field > np.quantile(field, 0.96)
    image = 150 + 12 * ground / ground.std() - 45 * truth + rng.normal(0, 15, (3, SIDE, SIDE))
    write_raster(Path("scene.tif"), image.astype("f4"), BANDS, **ON_MAP)
    clicks = [rng.choice(np.argwhere(truth == index), 40, replace=False) for index in (0, 1)]
    click("points.gpkg", np.vstack(clicks), NAMES.repeat(40))
    return truth


def click(name, pixels, classes, radius=0):
    points = shapely.points(*GRID @ (pixels[:, 1] + 0.5, pixels[:, 0] + 0.5))
    shapes = shapely.buffer(points, radius) if radius else points
    write_polygons(Path(name), shapes, CRS, **{"class": classes})


def run(masks=("points.gpkg",), *more, **keys):
    own = {"images": "scene.tif", "masks": masks, "bands": ["red", "green", "blue"]} | keys
    own["classes"] = {"land": 0, "lake": 1}
    settings = {"recipe": "best", "device": "cpu", "grid": {"datasets": ["own"]}}
    Path("params.yaml").write_text(json.dumps(settings | {"datasets": {"own": own}}))
    changes = [word for change in more for word in ("--set", change)]
    ran = run_cli("run", *changes)
    exported = run_cli("export", "--dataset", "own", "-o", "model", *changes)
    assert (ran.status, exported.status) == (0, 0), ran.err + exported.err
    mapped = run_cli("predict", "model", "scene.tif", "-o", "maps", "--areas")
    with rasterio.open("maps/scene.tif") as file:
        return file.read(1), "".join(own.out + own.err for own in (ran, exported, mapped))


def assert_no_score_of_the_ground(said):
    pages = [Path(name).read_text() for name in ("model/README.md", "runs/report/index.html")]
    for text in said, *pages:
        assert not re.search(r"mIoU( of| is|:)? ‡?\d|bias:? [-+]\d", text)
        assert "cryobench assess" in text
    for row in rows_of(Path("runs/report/results.csv")):
        assert row["miou"] == row["val_miou"] == ""
        assert 50 < float(row["held_out_accuracy"]) <= 100
    assert {row["bias_percent"] for row in rows_of(Path("maps/areas.csv"))} == {""}


@pytest.mark.network
def test_points_give_a_map_and_corrections_change_it_from_kept_features(lakes, monkeypatch):
    first, said = run()
    assert "own: use Logistic Regression." in said
    [scored] = set(re.findall(r"of (\d+) held-out labels", said))
    # Points of a class that touch are one label.
    assert 75 <= int(scored) <= 80
    assert_no_score_of_the_ground(said)
    assert first.sum() == pytest.approx(lakes.sum(), rel=0.25)
    assert (first & lakes).sum() / (first | lakes).sum() > 0.7
    assert {row["split"] for row in rows_of(Path("runs/report/splits.csv"))} == {"all"}

    wrong = np.random.default_rng(0).choice(np.argwhere(first != lakes), 20, replace=False)
    click("fixes.gpkg", wrong, NAMES[lakes[*wrong.T].astype(int)])
    sides, forward = [], ThreeStages.forward
    monkeypatch.setattr(
        ThreeStages, "forward", lambda own, image: sides.append(image.shape) or forward(own, image)
    )
    second, said = run(["points.gpkg", "fixes.gpkg"])
    # Only a block that had no label before is new.
    assert sum(side[-1] > 32 for side in sides) <= 1
    assert f"of {scored} held-out labels" in said
    assert (second == lakes)[*wrong.T].mean() > 0.4
    assert_array_equal(cryobench.load_model("model").predict("scene.tif"), second)


@pytest.mark.network
def test_points_on_a_few_lakes_find_the_others(lakes):
    rng, (pieces, _) = np.random.default_rng(0), ndimage.label(lakes)
    clicked = np.isin(pieces, np.argsort(-np.bincount(pieces.ravel()))[2:5])
    clicks = [rng.choice(np.argwhere(own), 24) for own in (~lakes, clicked)]
    click("points.gpkg", np.vstack(clicks), NAMES.repeat(24))
    mapped, _ = run()
    assert mapped[lakes & ~clicked].mean() > 0.7
    assert mapped.sum() == pytest.approx(lakes.sum(), rel=0.3)


@pytest.mark.network
def test_a_class_in_one_spot_is_mapped_and_gets_no_score(lakes):
    rng, depth = np.random.default_rng(0), ndimage.distance_transform_edt(np.pad(lakes, 1))
    inside = np.add(divmod(depth[1:-1, 1:-1].argmax(), SIDE), [[0, 0], [0, 3], [3, 0]])
    click("points.gpkg", np.r_[rng.choice(np.argwhere(~lakes), 25), inside], NAMES.repeat([25, 3]))
    mapped, said = run()
    assert mapped[*inside.T].all()
    assert "It has no score" in said


@pytest.mark.network
def test_a_point_counts_once_on_many_dates_and_a_later_class_is_scored(lakes):
    for day in "2020-08-01", "2021-08-01", "2022-08-01":
        with rasterio.open("scene.tif") as file:
            image = file.read() + np.random.default_rng(int(day[:4])).normal(0, 5, (3, SIDE, SIDE))
        write_raster(Path(f"dates/{day}.tif"), image.astype("f4"), BANDS, **ON_MAP)
    spread = np.zeros_like(lakes)
    spread[::3, ::3], rng = True, np.random.default_rng(0)
    for name, own in zip(NAMES, (~lakes, lakes), strict=True):
        clicks = rng.choice(np.argwhere(own & spread), 20, replace=False)
        click(f"{name}.gpkg", clicks, np.full(20, name, object))
    said = run(["lake.gpkg", "land.gpkg"], images="dates/*.tif")[1]
    assert re.search(r"of 40 held-out labels.*land \d+ of 20 and lake \d+ of 20", said)
    assert run_cli("clean", "--delete").status == 0


@pytest.mark.network
def test_with_several_seeds_the_score_is_not_the_one_that_chose(lakes):
    said = run(["points.gpkg"], "grid.seeds=[0, 1]")[1]
    assert "held-out pixels" in said
    assert "refitted on all labels: the best on validation" in said


def test_dots_under_a_forest_give_no_miou_and_do_not_inflate_the_lakes(lakes):
    rng, inner = np.random.default_rng(0), (ndimage.binary_erosion(own) for own in (~lakes, lakes))
    dots = np.vstack([rng.choice(np.argwhere(own), 40) for own in inner])
    click("dots.gpkg", dots, NAMES.repeat(40), radius=12)
    mapped, said = run("dots.gpkg", "grid.encoders=forest", field="class", outside="ignore")
    assert_no_score_of_the_ground(said)
    assert mapped.sum() == pytest.approx(lakes.sum(), rel=0.25)


def test_a_network_learns_a_correction_that_validation_cannot_see(lakes):
    with rasterio.open("scene.tif", "r+") as file:
        file.write(np.full((3, 24, 24), 20, "f4"), window=((40, 64), (300, 324)))
    write_raster(Path("mask.tif"), lakes[None].astype("u1"), **ON_MAP)
    short = "grid.encoders=unet", "train.steps=80", "train.crop=64", "train.eval_interval=1"
    # Nowhere else is so dark, and she calls it the opposite of what the model does.
    shadow = np.s_[44:60, 304:320]
    was = round(run("mask.tif", *short)[0][shadow].mean())
    click("fix.gpkg", np.array([[52, 312]]), NAMES[[1 - was]], radius=110)
    assert round(run(["mask.tif", "fix.gpkg"], *short)[0][shadow].mean()) == 1 - was


@pytest.mark.parametrize(
    ("points", "expected"), [(80, ["logistic"]), (900, ["convnext_lite", "logistic"])]
)
def test_best_moves_on_to_fine_tuning_as_labels_grow(lakes, monkeypatch, points, expected):
    monkeypatch.setattr("cryobench.experiment.best.SPOTS_TO_FINETUNE", 300)
    pixels = np.random.default_rng(0).integers(0, SIDE, (points, 2))
    click("more.gpkg", pixels, NAMES[lakes[*pixels.T].astype(int)])
    own = {"images": "scene.tif", "masks": ["points.gpkg", "more.gpkg"], "bands": ["red", "blue"]}
    own["classes"] = {"land": 0, "lake": 1}
    settings = {"recipe": "best", "grid": {"datasets": ["own"]}, "datasets": {"own": own}}
    Path("params.yaml").write_text(json.dumps(settings))
    plan = json.loads(run_cli("plan", "--json").out)
    assert [shard["shard"] for shard in plan["shards"]] == [f"own/{name}" for name in expected]
