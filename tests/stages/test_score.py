"""Masks from another tool, for which every score can be worked out by hand."""

import json

import numpy as np
import pytest
from rasterio.transform import from_origin

from cryobench.datasets.synthetic import write_raster
from tests.support.studies import TinyStudy

GLACIER, OCEAN = 127, 254
SCENES = [f"{glacier}_{sensor}" for glacier in ("A", "B", "C") for sensor in ("ERS", "S1")]


def zones(front):
    return np.tile(np.where(np.arange(40) < front, GLACIER, OCEAN).astype(np.uint8), (1, 50, 1))


def write_fronts(folder):
    study, rng = TinyStudy(folder), np.random.default_rng(0)
    for split, names in {"train": ["D_S1", "E_S1"], "val": ["F_S1"], "test": SCENES}.items():
        for name in names:
            noise = rng.integers(0, 60, (1, 50, 40), np.uint8)
            write_raster(folder / split / "images" / f"{name}.png", zones(20) // 2 + noise)
            write_raster(folder / split / "zones" / f"{name}.png", zones(20))
    declaration = {
        "images": "{split}/images/*.png",
        "masks": "{split}/zones/*.png",
        "bands": ["VV"],
        "classes": {"glacier": GLACIER, "ocean": OCEAN},
        "tags": {"sensor": "_(.+)"},
        "pixel_size": 20,
    }
    settings = {
        "grid": {"datasets": ["fronts"], "encoders": ["unet"]},
        "train": {"epochs": 1, "batch_size": 2},
        "model": {"unet_width": 2},
        "datasets": {"fronts": declaration},
    }
    study.params.write_text(json.dumps(settings))
    return study


@pytest.fixture
def fronts(tmp_path):
    return write_fronts(tmp_path)


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    study = write_fronts(tmp_path_factory.mktemp("exact"))
    enter(study, "tool", [zones(20)] * 6)
    return study


def enter(study, name, masks, *arguments, status=0, suffix="png"):
    folder = study.folder / "masks" / str(len(list(study.folder.glob("masks/*"))))
    for scene, mask in zip(SCENES, masks, strict=False):
        write_raster(folder / f"{scene}.{suffix}", mask)
    options = "--dataset", "fronts", "--name", name, "--predictions", folder
    return study.command("score", *options, *arguments, status=status)


def measures(study, name):
    rows = (row for row in study.table("measures.csv") if row["encoder"] == name)
    return {
        (r["measure"], r["part"] or r["subset"]): r["value"] and float(r["value"]) for r in rows
    }


def test_every_score_by_hand(fronts):
    enter(fronts, "shifted", [zones(front) for front in (25, 22, 25, 22, 25, 40)])
    row = fronts.table()[-1]
    assert [row[k] for k in ("encoder", "protocol", "status", "seed")] == [
        *("shifted", "external", "done", "")
    ]
    assert float(row["miou"]) == pytest.approx(50 * (120 / 159 + 81 / 120))
    assert float(row["baseline_miou"]) == 25
    assert (float(row["front_error_m"]), row["missed_fronts"]) == (76, "1")
    found = measures(fronts, "shifted")
    assert found["area_bias_km2", "glacier"] == pytest.approx(39 * 50 * 400 / 1e6)
    assert found["labelled_km2", "ocean"] == pytest.approx(120 * 50 * 400 / 1e6)
    assert found["boundary_f1", ""] == pytest.approx(100 * 4 / 11)
    assert [found["front_error_m", sensor] for sensor in ("ERS", "S1")] == [100, 40]
    assert [found["missed_fronts", sensor] for sensor in ("ERS", "S1")] == [0, 1]
    assert found["miou", "ERS"] == pytest.approx(50 * (20 / 25 + 15 / 20))


def test_a_stripe_with_no_data_hides_no_part_of_the_front(fronts):
    for scene in SCENES:
        write_raster(
            fronts.folder / f"test/zones/{scene}.png", zones(20) * (np.arange(50) != 30)[:, None]
        )
    enter(fronts, "shifted", [zones(25)] * 6, "--set", "datasets.fronts.ignore=0")
    assert measures(fronts, "shifted")["front_error_m", ""] == 100


def test_chips_that_name_their_scene_are_resampled_as_one(fronts):
    enter(fronts, "exact", [zones(20)] * 6, "--set", "datasets.fronts.scene=^(.)_")
    assert fronts.table()[-1]["test_scenes"] == "3"
    assert fronts.table("tables/leaderboard-external.csv")[0]["low"] == ""


def test_no_metres_without_a_pixel_size_and_a_corrected_one_needs_no_model(fronts):
    unknown = "--set", "datasets.fronts.pixel_size=null"
    enter(fronts, "shifted", [zones(25)] * 6, *unknown)
    names = {name for name, _ in measures(fronts, "shifted")}
    assert names >= {"miou", "boundary_f1", "area_bias_percent"}
    assert names.isdisjoint(
        {"front_error_m", "missed_fronts", "fronts", "labelled_km2", "area_bias_km2"}
    )
    fronts.run(*unknown)
    assert "nothing is given in metres" in (fronts.store / "report/index.html").read_text()
    assert fronts.work_done_by("--set", "datasets.fronts.pixel_size=30") == (0, 0)
    assert measures(fronts, "shifted")["front_error_m", ""] == 150


def test_entered_masks_are_compared_with_each_other_and_with_every_model(fronts):
    fronts.run()
    enter(fronts, "exact", [zones(20)] * 6)
    enter(fronts, "same", [zones(20)] * 6, suffix="TIF")
    rows = {
        (r["protocol"], r["encoder_a"], r["encoder_b"]): r
        for r in fronts.table("comparisons.csv")
        if r["dataset"] == "fronts"
    }
    assert rows.keys() == {
        *(("external", "exact", "same"), ("frozen", "unet", "exact"), ("frozen", "unet", "same"))
    }
    itself, against = rows["external", "exact", "same"], rows["frozen", "unet", "exact"]
    assert [itself[key] for key in ("difference", "low", "high")] == ["0.0"] * 3
    assert float(against["difference"]) == pytest.approx(float(fronts.table()[0]["miou"]) - 100)
    assert (against["protocol_b"], against["covers"]) == ("external", "scenes")
    assert "rest on 6 scenes" in against["warnings"]
    page = (fronts.store / "report/index.html").read_text()
    assert (
        f"Against U-Net, the masks entered as exact score {-float(against['difference']):+.2f}"
        in page
    )
    assert "exact (masks) and same (masks) tie for the highest mIoU, 100.00." in page


def test_a_name_is_replaced_withdrawn_and_dropped_when_the_labels_change(fronts):
    enter(fronts, "tool", [zones(25)] * 6)
    enter(fronts, "tool", [zones(20)] * 6)
    assert [row["miou"] for row in fronts.table()] == ["", "100.0"]
    write_raster(fronts.folder / "test/zones/A_S1.png", zones(21))
    fronts.run()
    assert [row["encoder"] for row in fronts.table()] == ["unet"]
    assert "tool is left out of fronts" in (fronts.store / "report/index.html").read_text()
    fronts.command("score", "--dataset", "fronts", "--name", "tool", "--remove")
    assert "tool is left out" not in (fronts.store / "report/index.html").read_text()


@pytest.mark.parametrize(
    ("name", "last", "message"),
    [
        ("tool", [], "C_S1.png or C_S1.tif is absent"),
        ("tool", [zones(20)[:, 1:]], "is 40 x 49 px"),
        ("tool", [zones(20) // 127], "undeclared mask values"),
        ("unet", [zones(20)], "is an encoder's name"),
    ],
)
def test_bad_masks_are_refused_and_replace_nothing(exact, tmp_path, name, last, message):
    fronts = exact.copied_to(tmp_path / "study")
    assert message in enter(fronts, name, [zones(25)] * 5 + last, status=2).err
    fronts.command("aggregate", status=1)
    assert fronts.table()[-1]["miou"] == "100.0"


def test_a_mask_cannot_leave_out_hard_pixels(fronts):
    ignoring = "--set", "datasets.fronts.ignore=0"
    masks = [zones(20) * (np.arange(40) != 20)] * 6
    assert "gives no class to 50 labelled" in enter(fronts, "x", masks, *ignoring, status=2).err


def test_cutting_scenes_into_tiles_changes_no_interval(tmp_path, monkeypatch):
    rng, tables = np.random.default_rng(0), []
    for name in (*(f"test/{n}" for n in range(6)), "train/6", "val/7"):
        place = {"crs": "EPSG:3031", "transform": from_origin(1000 * int(name[-1]), 0, 10, 10)}
        labels = rng.integers(0, 2, (1, 32, 32), np.uint8)
        write_raster(tmp_path / f"images/{name}.tif", rng.random((1, 32, 32)), **place)
        for kind, wrong in {"masks": 0, "a": rng.uniform(0, 0.3), "b": rng.uniform(0, 0.3)}.items():
            write_raster(tmp_path / f"{kind}/{name}.tif", labels ^ (rng.random((32, 32)) < wrong))
    study = TinyStudy(tmp_path)
    for side in (32, 8):
        monkeypatch.setattr("cryobench.core.tiling.LARGEST_WHOLE_SIDE", side)
        monkeypatch.setattr("cryobench.core.tiling.TILE_SIDE", side)
        study.store = tmp_path / str(side)
        declaration = {"images": "images/{split}/*.tif", "masks": "masks/{split}/*.tif"}
        declaration |= {"bands": ["x"], "classes": {"land": 0, "lake": 1}}
        grid = {"datasets": ["d"], "encoders": ["unet"]}
        settings = {"store": str(side), "grid": grid, "datasets": {"d": declaration}}
        study.params.write_text(json.dumps(settings))
        for name in "ab":
            masks = tmp_path / name / "test"
            study.command("score", "--dataset", "d", "--name", name, "--predictions", masks)
        assert study.table("tables/d-splits.csv")[2]["tiles"] == str(6 * (32 // side) ** 2)
        tables.append((study.table("comparisons.csv"), study.table("measures.csv")))
    assert float(tables[0][0][0]["low"]) < float(tables[0][0][0]["high"])
    assert tables[0] == tables[1]
