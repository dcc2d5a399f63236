import numpy as np
import pytest
from rasterio.transform import from_origin
from rasterio.warp import transform

from cryobench.core import tiling
from cryobench.datasets.inspection import InspectionCache
from cryobench.datasets.survey import survey
from tests.support.folders import UserFolder
from tests.support.studies import LAKES

SPLIT_FOLDERS = {"images": "{split}/images/*.tif", "masks": "{split}/masks/*.tif"}


@pytest.fixture
def folder(tmp_path):
    folder = UserFolder(tmp_path)
    for split in ("train", "val", "test"):
        folder.scenes([f"{split}{index}" for index in range(2)], prefix=f"{split}/")
    return folder


def findings(folder, **settings):
    dataset = folder.study(**SPLIT_FOLDERS | settings).datasets["own"]
    return {found.code: found for found in survey(dataset, folder.root, InspectionCache()).findings}


def test_clean_data_has_no_findings(folder):
    for split in ("train", "test"):
        folder.scenes(["1"], prefix=f"{split}/")
        folder.scenes(["blank"], image=np.full((8, 8), 200, np.uint8), prefix=f"{split}/")
    assert findings(folder) == {}


@pytest.mark.parametrize("shape", [(20, 31), (19, 66)], ids=["whole", "in tiles"])
@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("flipped", [False, True])
def test_a_copy_in_any_orientation(folder, monkeypatch, shape, turns, flipped):
    monkeypatch.setattr(tiling, "LARGEST_WHOLE_SIDE", 64)
    monkeypatch.setattr(tiling, "TILE_SIDE", 16)
    image = np.random.default_rng(1).integers(0, 255, shape, np.uint8)
    copy = np.rot90(image[::-1] if flipped else image, turns)
    folder.scenes(["original"], image=image, mask=image % 2, prefix="train/")
    folder.scenes(["renamed"], image=copy.astype(np.float32), mask=copy % 2, prefix="test/")
    [finding] = findings(folder).values()
    assert finding.code == ("flipped or rotated" if turns or flipped else "identical")
    assert finding.cases == ["test/images/renamed.tif = train/images/original.tif"]
    assert str(finding).startswith("leak: 1 of 3 test images")


def at(crs, x, y, metres=100):
    return {"crs": crs, "transform": from_origin(x, y, metres, metres)}


@pytest.mark.parametrize(
    ("crs", "x", "y"),
    [
        ("EPSG:32645", 4e5, 3e6),
        ("EPSG:3031", -400, 400),
        ("EPSG:3031", -400, -13e5),
        ("EPSG:3413", 0, 0),
    ],
    ids=["utm", "south pole", "antimeridian", "north pole"],
)
def test_half_overlap_is_a_leak_and_abutting_is_not(folder, crs, x, y):
    folder.scenes(["known"], prefix="train/", **at(crs, x, y))
    folder.scenes(["half"], prefix="test/", **at(crs, x + 400, y))
    folder.scenes(["beside"], prefix="test/", **at(crs, x - 800, y))
    folder.scenes(["corner"], prefix="test/", **at(crs, x + 800, y + 800))
    assert findings(folder)["overlap"].cases == [
        "test/images/half.tif and train/images/known.tif (50%)"
    ]


def test_overlap_across_projections_and_sizes(folder):
    [x], [y] = transform("EPSG:3413", "EPSG:32622", [-2e5 + 7e4], [-22e5 - 7e4])
    folder.scenes(["wide"], prefix="train/", **at("EPSG:3413", -2e5, -22e5, metres=10_000))
    for index in range(12):
        folder.scenes(
            [f"near{index}"], prefix="train/", **at("EPSG:32622", x + 1000 * (index + 1), y)
        )
    folder.scenes(["small"], prefix="test/", **at("EPSG:32622", x, y))
    assert findings(folder)["overlap"].cases == [
        "test/images/small.tif and train/images/wide.tif (100%)"
    ]


def test_the_same_glacier_on_another_date(folder):
    folder.scenes(["Jorum_2001"], prefix="train/")
    folder.scenes(["Jorum_2009"], prefix="test/")
    [finding] = findings(folder, group="^[^_]+").values()
    assert finding.cases == ["test/images/Jorum_2009.tif and train/images/Jorum_2001.tif (Jorum)"]
    assert (finding.code, finding.severity) == ("shared group", "misleading")


def test_a_repeated_place_is_noticed_with_no_group_declared(folder):
    for glacier, mask in [("A", np.tri(8, dtype=np.uint8)), ("B", np.tri(8, dtype=np.uint8).T)]:
        for split, years in [("train", range(3)), ("test", range(3, 6))]:
            folder.scenes([f"{glacier}_{year}" for year in years], mask=mask, prefix=f"{split}/")
    assert "scores about 100 mIoU without seeing the image" in str(findings(folder)["same place"])


def stack(folder, *bands):
    rng = np.random.default_rng(0)
    for path in folder.root.glob("*/images/*.tif"):
        planes = np.stack([rng.uniform(low, high, (8, 8)) for low, high in bands])
        planes[:, 0, :2] = bands
        folder.write(path, planes.astype(np.float32))


@pytest.mark.parametrize(
    ("settings", "second", "expected"),
    [
        (
            {"bands": ["B4", "B8"]},
            (4000, 6000),
            "band B8 runs from 4000 to 6000, while another optical",
        ),
        (
            {"bands": ["B4", "z"], "ranges": {"z": [0, 1]}},
            (4000, 6000),
            "but is declared as 0 to 1",
        ),
        ({"bands": ["B4", "B8"]}, (-25, -5), "band B8 runs from -25 to -5, mostly below zero"),
        ({"bands": ["B4", "slope"]}, (4000, 6000), "but can only be 0 to 1000"),
        ({"bands": ["B4", "z"]}, (3, 3), "tells a model nothing"),
    ],
)
def test_band_values_that_contradict_the_declaration(folder, settings, second, expected):
    stack(folder, (0, 1), second)
    assert expected in findings(folder, **settings)["band values"].message


def test_true_elevation_beside_reflectance_is_fine(folder):
    stack(folder, (0, 1), (4000, 6000))
    assert findings(folder, bands=["red", "DEM"]) == {}


def test_a_file_on_another_scale(folder):
    folder.write("test/images/test1.tif", np.random.default_rng(0).random((8, 8), np.float32))
    [case] = findings(folder)["band values"].cases
    assert case.startswith("test/images/test1.tif")


def test_a_class_hidden_by_nodata(folder):
    mask = np.tri(8, dtype=np.uint8)
    folder.scenes(["dark"], image=200 * (1 - mask), mask=mask, prefix="train/")
    assert "train/images/dark.tif" in findings(folder, nodata=0)["nodata"].cases


def test_a_leak_is_printed_kept_for_the_report_and_stops_nothing(study):
    for kind in ("images", "masks"):
        original = study.data / "train" / kind / "basin000.tif"
        (study.data / "test" / kind / "copy.tif").write_bytes(original.read_bytes())
    study.change(datasets={"lakes": LAKES | {"classes": {"land": 0, "lake": 1, "ice": 2}}})
    outcome = study.run()
    case = "data/lakes/test/images/copy.tif = data/lakes/train/images/basin000.tif"
    assert f"leak: 1 of 4 test images are identical to a train image: {case}" in outcome.err
    assert case in (study.store / "report/index.html").read_text()
    assert [row["kind"] for row in study.table("audit.csv")] == [
        "identical",
        "overlap",
        *["absent class"] * 3,
    ]
    [row] = study.table()
    assert row["status"] == "done"
    assert "class 'ice' is absent from test" in row["data_warnings"]
