"""What ingest says about labels: shifts, and what their readers left out."""

import json

import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio.transform import from_origin
from scipy import ndimage

from cryobench.core.errors import DataError
from cryobench.datasets import shifts
from cryobench.datasets.inspection import InspectionCache
from cryobench.datasets.survey import survey
from cryobench.storage.folder import FolderStore
from tests.support.folders import UserFolder
from tests.support.outlines import DEGREES, SHAPE, cells, write_json, write_polygons

UTM = {"crs": "EPSG:32645", "transform": from_origin(5e5, 3e6, 30, 30)}


@pytest.fixture
def folder(tmp_path):
    return UserFolder(tmp_path)


def surveyed(folder, cache=None, **settings):
    dataset = folder.study(**settings).datasets["own"]
    return survey(dataset, folder.root, cache or InspectionCache())


def warnings(folder, kind="shifted labels", **settings):
    return [str(found) for found in surveyed(folder, **settings).findings if found.code == kind]


def moved(mask, down, right):
    return ndimage.shift(mask, (down, right), order=0, cval=255)


def lakes(folder, moves, grow=0, **profile):
    for index, move in enumerate(moves):
        mask = ndimage.gaussian_filter(folder.rng.normal(size=(128, 128)), 6) > 0.03
        image = (100 - 40 * mask + folder.rng.normal(0, 15, mask.shape)).astype(np.float32)
        mask = ndimage.binary_dilation(mask, iterations=grow) if grow else mask
        folder.scenes([f"s{index}"], image, moved(mask.astype(np.uint8), *move), **profile)


@pytest.mark.parametrize(
    ("move", "profile", "expected"),
    [
        ((0, 6), UTM, "by 6 px right (180 m east)."),
        ((-2, 0), UTM, "by 2 px up (60 m north)."),
        ((12, -16), UTM, "by 20.0 px, 16 px left and 12 px down (600 m south-west)."),
        ((4, 0), {}, "by 4 px down."),
    ],
)
def test_a_shift_is_given_with_its_size_and_direction(folder, move, profile, expected):
    lakes(folder, [move] * 3, **profile)
    [warning] = warnings(folder, ignore=[255])
    assert expected in warning


@pytest.mark.parametrize(("move", "grow"), [((0, 0), 0), ((1, 1), 0), ((0, 0), 3)])
def test_labels_in_place_or_merely_generous_are_not_shifted(folder, move, grow):
    lakes(folder, [move] * 4, grow)
    assert warnings(folder, ignore=[255]) == []


def test_images_with_shifts_of_their_own_are_named(folder):
    lakes(folder, [(0, 0), (0, -5), (0, 0), (9, 0), (0, 0)])
    [warning] = warnings(folder, ignore=[255], pixel_size=10)
    assert warning.endswith(
        ": images/s1.tif by 5 px left (50 m); images/s3.tif by 9 px down (90 m)"
    )


def test_an_old_cache_is_measured_again_and_then_only_once(folder, monkeypatch):
    monkeypatch.setattr("cryobench.datasets.inspection.SETTLED_AFTER_NS", 0)
    lakes(folder, [(0, 6)] * 3)
    first = surveyed(folder, cache := InspectionCache(), ignore=[255])
    old = json.loads(cache.model_dump_json(exclude={"edge_fits"}))
    for entry in old["entries"].values():
        del entry["version"], entry["diagnostics"], entry["label_entry"]
    cache = InspectionCache.model_validate(old)
    assert not any(entry.is_current for entry in cache.entries.values())
    assert surveyed(folder, cache, ignore=[255]) == first
    monkeypatch.setattr(shifts, "_edge_fit", None)
    assert surveyed(folder, cache, ignore=[255]) == first


def test_a_cache_of_version_3_opens_and_is_not_trusted(folder, monkeypatch):
    monkeypatch.setattr("cryobench.datasets.inspection.SETTLED_AFTER_NS", 0)
    folder.scenes("abc")
    surveyed(folder, cache := InspectionCache())
    old = json.loads(cache.model_dump_json())
    for entry, notes in zip(old["entries"].values(), ([], [{"kind": "files"}], []), strict=True):
        del entry["diagnostics"]
        entry |= {"version": 3, "label_notes": notes}
    write_json(folder.root / "cache.json", old)
    cache = FolderStore(folder.root).read("cache.json", InspectionCache)
    assert [entry.is_current for entry in cache.entries.values()] == [False] * 3


def test_everest(folder, real_data):
    files = real_data("everest_landsat_rgi")
    images = [files / f"LE71400412000304SGS00_{part}.tif" for part in ("RGB", "B4")]
    settings = {"masks": str(files / "15_rgi60_glacier_outlines.gpkg"), "bands": list("rgbn")}
    found = surveyed(folder, images=list(map(str, images)), **settings).findings
    assert [finding.code for finding in found if "cloud" not in finding.message] == ["lone scene"]
    with rasterio.open(images[1]) as file:
        west = file.transform @ file.transform.translation(-4, 0)
        folder.write("nir.tif", file.read(), crs=file.crs, transform=west)
    [warning] = warnings(folder, images="nir.tif", masks=settings["masks"])
    assert "4 px right (120 m east)" in warning


@pytest.mark.parametrize("name", ["sea_ice_tir", "caffe_256"])
@pytest.mark.parametrize("down", [0, 5])
def test_real_images(folder, real_data, name, down):
    files = real_data(name)
    if name == "sea_ice_tir":
        stacks = (np.load(files / f"test_{kind}.npy")[:4] for kind in ("images", "masks"))
        pairs = [(x.squeeze(), y.squeeze().astype(np.uint8)) for x, y in zip(*stacks, strict=True)]
    else:
        zones = files / "zones_processed_256/train"
        pairs = [
            (np.array(Image.open(path)), np.array(Image.open(zones / f"{path.stem}_zones.png")))
            for path in sorted(files.glob("sar_256/train/*.png"))[::40]
        ]
    for index, (image, mask) in enumerate(pairs):
        folder.scenes([f"s{index}"], image, moved(mask, down, 0))
    found = warnings(folder, classes={str(value): value for value in range(5)}, ignore=[255])
    assert ["by 5 px down." in warning for warning in found] == [True] * bool(down)


def in_degrees(folder):
    image = folder.rng.integers(0, 255, SHAPE, np.uint8)
    folder.scenes("abc", image, crs="EPSG:4326", transform=DEGREES)


def test_a_file_s_lost_polygons_are_counted_once(folder):
    in_degrees(folder)
    write_polygons(folder.root / "a.gpkg", [cells(2, 4, 10, 20), None], name=["Imja", "Tsho"])
    assert warnings(folder, "unreadable labels", masks="a.gpkg") == [
        "a.gpkg: 1 polygon left out, with no geometry or with one that covers no ground: "
        "feature 2 (name Tsho)"
    ]


def test_the_lost_polygons_of_several_files_are_added_up(folder):
    in_degrees(folder)
    for name, lost in zip("abc", [30, 1, 0], strict=True):
        write_polygons(folder.root / f"{name}.gpkg", [cells(2, 4, 10, 20), *[None] * lost])
    [warning] = warnings(folder, "unreadable labels", masks="{stem}.gpkg")
    assert warning.startswith("2 label files: 31 polygons left out")
    assert "(the first 26): feature 2 in a.gpkg; " in warning


def test_a_filter_must_match_something_in_some_file(folder):
    in_degrees(folder)
    for name, kind in zip("abc", ["lake", "lake", "bog"], strict=True):
        write_polygons(folder.root / f"{name}.gpkg", [cells(2, 4, 10, 20)], kind=[kind])
    tiles = surveyed(folder, masks="{stem}.gpkg", where="kind = 'lake'").tiles
    assert {tile.name: tile.class_pixels[1] for tile in tiles} == {"a": 128, "b": 128, "c": 0}
    for masks in ("{stem}.gpkg", "a.gpkg"):
        with pytest.raises(DataError, match=r"matches none of .* kind holds lake"):
            surveyed(folder, masks=masks, where="kind = 'pond'")
    with pytest.raises(DataError, match="raster mask, which has no attributes"):
        surveyed(folder, where="kind = 'lake'")


def test_two_images_cannot_share_an_entry_of_a_coco_file(folder):
    for split in ("train", "test"):
        folder.scenes("a", prefix=f"{split}/")
    images = [{"id": 1, "file_name": "a.tif"}]
    write_json(folder.root / "coco.json", {"images": images, "annotations": [], "categories": []})
    with pytest.raises(DataError, match=r"would share the labels of 'a\.tif'"):
        surveyed(folder, images="{split}/images/*.tif", masks="coco.json")
