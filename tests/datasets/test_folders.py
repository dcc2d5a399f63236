import os
import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from rasterio.transform import from_origin

from cryobench.core import parallel
from cryobench.core.errors import DataError
from cryobench.core.labels import IGNORED, NO_DATA
from cryobench.datasets import inspection, pairs, survey
from cryobench.datasets.synthetic import write_raster
from tests.support.folders import UserFolder

UTM = {"crs": "EPSG:32645", "transform": from_origin(4e5, 3e6, 10, 10)}


@pytest.fixture
def folder(tmp_path):
    return UserFolder(tmp_path / "ice [é] {x}")


def test_images_and_masks_pair_by_name_not_position(folder):
    expected = folder.scenes(["a", "a b", "a-1", "a_2", "10", "9"])
    folder.write("masks/0.tif", np.zeros((8, 8), np.uint8))
    (folder.root / "images/.DS_Store").write_text("")
    (folder.root / "images/._a.tif").write_text("")
    (folder.root / "images/9.tif").rename(folder.root / "images/9.TIF")
    found = folder.pixels()
    assert found.keys() == expected.keys()
    for name, (image, mask) in expected.items():
        np.testing.assert_array_equal(found[name].image[0], image)
        np.testing.assert_array_equal(found[name].labels, mask)
    assert "1 mask without an image" in str(folder.manifest().findings[0])


def test_masks_may_lie_beside_their_images(folder):
    for name in "abc":
        folder.write(f"{name}.png", 1 + ord(name) * np.eye(8, dtype=np.uint8))
        folder.write(f"{name}_mask.png", np.eye(8, dtype=np.uint8))
    manifest = folder.manifest(images="*.png", masks="{stem}_mask.png")
    assert sorted(tile.name for tile in manifest.tiles) == ["a", "b", "c"]
    assert manifest.findings == []


def test_mask_values_become_indices_in_the_declared_order(folder):
    mask = np.array([[0, 64, 127], [254, 200, 9]], np.uint8)
    folder.scenes("abc", image=mask, mask=mask)
    classes = {"ocean": [254, 200], "none": 0, "rock": 64, "glacier": 127}
    assert folder.pixels(classes=classes, ignore=9)["a"].labels.tolist() == [
        [1, 2, 3],
        [0, 0, IGNORED],
    ]


def test_a_range_of_values_takes_in_a_smoothed_edge(folder):
    mask = np.arange(256, dtype=np.uint8).reshape(16, 16)
    folder.scenes("abc", image=mask, mask=mask)
    found = folder.pixels(classes={"ice": [0, "1-99"], "lake": "128-255"}, ignore="100..127")
    assert found["a"].labels.ravel().tolist() == [0] * 100 + [IGNORED] * 28 + [1] * 128
    with pytest.raises(DataError, match=r"(?s)ice: 0-9, lake: 255.*A range such as 128-255"):
        folder.pixels(classes={"ice": "0-9", "lake": 255})
    for lake, message in (("255-128", "upwards"), ("99-255", "99 is in both")):
        with pytest.raises(ValueError, match=message):
            folder.study(classes={"ice": "0-99", "lake": lake})


def test_an_image_that_a_labelling_tool_renamed_finds_its_mask(folder):
    expected = folder.scenes("abc")
    renamed = {"a": f"a_png.rf.{'5f' * 16}", "b": "0c4fe21a-b", "c": "58204937-c"}
    for old, new in renamed.items():
        (folder.root / f"images/{old}.tif").rename(folder.root / f"images/{new}.tif")
    found = folder.pixels()
    for old, new in renamed.items():
        np.testing.assert_array_equal(found[new].labels, expected[old][1])
    # A date is part of the name.
    (folder.root / "images/58204937-c.tif").rename(folder.root / "images/20190801-c.tif")
    with pytest.raises(DataError, match="has no mask"):
        folder.pixels()


def test_groups_may_be_listed_by_name(folder):
    folder.scenes(["t1", "t10", "t11", "t2"])
    groups = {"west": "t1", "east": r"t1\d", "south": ["t2", "t3"]}
    found = {tile.name: tile.group for tile in folder.manifest(group=groups).tiles}
    assert found == {"t1": "west", "t10": "east", "t11": "east", "t2": "south"}
    with pytest.raises(DataError, match=r"(?s)'t10' under east and south.*'t2' under no name"):
        folder.manifest(group=groups | {"south": "t10"})


def test_a_palette_mask_is_read_as_its_indices(folder):
    expected = folder.scenes("abc")
    for name, (_, mask) in expected.items():
        picture = Image.fromarray(mask).convert("P")
        picture.putpalette([9, 9, 9, 200, 0, 0])
        picture.save(folder.root / f"masks/{name}.png")
    np.testing.assert_array_equal(folder.pixels(masks="masks/*.png")["b"].labels, expected["b"][1])


def test_a_class_value_tagged_as_nodata_is_still_that_class(folder):
    folder.scenes("abc")
    folder.write("masks/a.tif", np.eye(8, dtype=np.uint8), nodata=0)
    folder.write("masks/b.tif", 7 * np.eye(8, dtype=np.uint8), nodata=7)
    counts = {tile.name: tile.class_pixels for tile in folder.manifest().tiles}
    assert (counts["a"], counts["b"]) == ((56, 8), (56, 0))


def test_named_bands_are_taken_by_name(folder):
    folder.scenes("abc")
    planes = np.arange(1, 4, dtype=np.uint8)[:, None, None] * np.ones((8, 8), np.uint8)
    write_raster(folder.root / "images/a.tif", planes, ("B02", "B03", "B04"))
    write_raster(folder.root / "images/b.tif", planes[::-1], ("red", "green", "blue"))
    write_raster(folder.root / "images/c.tif", planes[::-1])
    for pixels in folder.pixels(bands=["B4", "B3", "B2"]).values():
        assert pixels.image[:, 0, 0].tolist() == [3, 2, 1]


def test_every_problem_is_reported_at_once(folder):
    folder.scenes("abcdefgh", **UTM)
    (folder.root / "masks/a.tif").unlink()
    folder.write("masks/b.tif", np.full((8, 8), 128, np.uint8))
    folder.write("masks/c.tif", np.zeros((8, 9), np.uint8))
    folder.write("images/d.tif", np.zeros((2, 8, 8), np.uint8))
    (folder.root / "images/e.tif").write_text("<html>")
    shifted = UTM | {"transform": from_origin(5e5, 3e6, 10, 10)}
    folder.write("masks/f.tif", np.zeros((8, 8), np.uint8), **shifted)
    with pytest.raises(DataError) as error:
        folder.manifest()
    for expected in [
        "has 6 problems",
        "a.tif has no mask at masks/a.tif",
        "b.tif holds undeclared mask values 128 (64 px)",
        "c.tif is 9 x 8 px",
        "d.tif has 2 bands, but `bands` lists 1",
        "e.tif cannot be read as an image",
        "f.tif is georeferenced to another place",
    ]:
        assert expected in str(error.value)


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg"])
def test_a_truncated_image_is_refused(folder, suffix):
    noise = np.random.default_rng(0).integers(0, 255, (200, 200), np.uint8)
    folder.scenes("abc", image=noise, mask=noise % 2, suffix=suffix)
    os.truncate(folder.root / f"images/b.{suffix}", 15_000)
    with pytest.raises(DataError, match=f"b.{suffix} cannot be read"):
        folder.manifest(images=f"images/*.{suffix}", masks=f"masks/*.{suffix}")


def test_statistics_are_of_valid_training_pixels_only(folder, monkeypatch):
    monkeypatch.setattr("cryobench.datasets.patches.PACK_VALUES", 100)
    rng = np.random.default_rng(0)
    valid = []
    for split, number in [("train", 5), ("val", 1), ("test", 1)]:
        for index in range(number):
            image = np.stack([rng.normal(1e4 + index, 3, (8, 8)), np.full((8, 8), 0.1)])
            image = image.astype(np.float32) + (split != "train") * 500
            if split == "train":
                valid.extend(image[0, 2:].ravel().tolist())
            image[0, 0], image[1, 1] = -9999, np.nan
            folder.write(f"{split}/images/{index}.tif", image, nodata=-9999)
            folder.write(f"{split}/masks/{index}.tif", np.eye(8, dtype=np.uint8))
    settings = {
        "images": "{split}/images/*.tif",
        "masks": "{split}/masks/*.tif",
        "bands": ["a", "b"],
    }
    found = folder.normalisation(**settings)
    assert found.mean == pytest.approx((np.mean(valid), 0.1))
    assert found.std == pytest.approx((np.std(valid), 1))
    pixels = folder.pixels(**settings)["4"]
    assert np.isfinite(pixels.image).all()
    assert np.count_nonzero(pixels.labels == NO_DATA) == 16


def test_worker_processes_give_the_same_manifest_and_errors(folder, tmp_path, monkeypatch):
    folder.scenes("abcdefgh", **UTM)
    twin = UserFolder(shutil.copytree(folder.root, tmp_path / "twin"))
    expected = twin.manifest(), twin.normalisation()
    monkeypatch.setattr(parallel, "FILES_WORTH_PROCESSES", 1)
    monkeypatch.setattr(parallel, "cores", lambda: 2)
    monkeypatch.setattr(survey, "cores", lambda: 2)
    assert (folder.manifest(), folder.normalisation()) == expected
    with pytest.raises(DataError, match="whole of these 8 masks holds undeclared mask values 1 "):
        folder.manifest(classes={"ice": 0, "lake": 2})


def test_numbered_files_of_two_splits_cannot_share_their_masks(folder):
    folder.scenes("012", prefix="train/")
    folder.scenes("01", prefix="test/")
    with pytest.raises(DataError, match="would share the mask"):
        folder.manifest(images="{split}/images/*.tif", masks="train/masks/*.tif")


def test_a_test_folder_in_another_format_is_never_replaced_by_a_cut(folder):
    folder.scenes("abcd", prefix="train/")
    folder.scenes("ef", prefix="test/", suffix="png")
    with pytest.raises(DataError, match="test holds no file that matches"):
        folder.manifest(images="{split}/images/*.tif", masks="{split}/masks/*.tif")
    manifest = folder.manifest(images="{split}/images/*", masks="{split}/masks/{stem}")
    assert [tile.name for tile in manifest.split("test")] == ["e", "f"]


def test_missing_splits_are_cut_by_group_and_follow_their_own_seed(folder):
    folder.scenes([f"g{glacier}_{year}" for glacier in range(20) for year in range(2)])

    def groups(**settings):
        tiles = folder.manifest(group="^([^_]+)_", **settings).tiles
        return {(tile.group, tile.split) for tile in tiles}

    assert Counter(split for _, split in groups()) == {"train": 14, "val": 2, "test": 4}
    assert groups(split={"seed": 1}) != groups()
    named = groups(split={"test": ["g3"]})
    assert [group for group, split in named if split == "test"] == ["g3"]


@pytest.mark.parametrize("seed", range(4))
def test_a_cut_gives_each_split_the_rare_class(folder, seed):
    folder.scenes("abcde", mask=np.zeros((8, 8), np.uint8))
    folder.scenes("vwxyz")
    tiles = folder.manifest(split={"seed": seed}).tiles
    assert {tile.split for tile in tiles if tile.class_pixels[1]} == {"train", "val", "test"}


def test_a_given_test_split_stays_and_validation_comes_from_train(folder):
    folder.scenes("abcd", prefix="Train/")
    folder.scenes("ab", prefix="test/")
    manifest = folder.manifest(images="{split}/images/*.tif", masks="{split}/masks/*.tif")
    assert Counter((t.found_in, t.split) for t in manifest.tiles) == {
        ("train", "train"): 3,
        ("train", "val"): 1,
        ("test", "test"): 2,
    }


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"group": "^(.)"}, "none is left to train on"),
        ({"group": "^(z)"}, "finds nothing in 'a1'"),
        ({"split": {"val": "a9"}}, "Valid groups: a1, a2, b1"),
        ({"images": "pictures/*.tif"}, "no file matches images"),
        ({"masks": "images/*.tif"}, "is its own mask"),
        ({"images": "{split}/*.tif"}, "'images' is not a split"),
    ],
)
def test_layouts_that_cannot_work_are_explained(folder, settings, expected):
    folder.scenes(["a1", "a2", "b1"])
    with pytest.raises(DataError, match=expected):
        folder.manifest(**settings)


def test_a_large_scene_is_tiled_with_each_pixel_once_and_stays_in_one_split(folder):
    folder.scenes("ab")
    image = np.random.default_rng(0).integers(0, 255, (600, 2100), np.uint8)
    folder.scenes(["big"], image=image, mask=image % 2)
    tiles = [tile for tile in folder.manifest().tiles if tile.scene == "big"]
    assert len(tiles) == 2 * 5
    assert len({tile.split for tile in tiles}) == 1
    stitched, pixels = np.zeros(image.shape, int), folder.pixels()
    for tile in tiles:
        stitched[tile.box.slices] += pixels[tile.name].image[0]
    np.testing.assert_array_equal(stitched, image)


def test_a_lone_scene_becomes_sixteen_blocks(folder):
    image = np.random.default_rng(0).integers(0, 255, (130, 201), np.uint8)
    folder.scenes(["only"], image=image, mask=image % 2)
    tiles = folder.manifest().tiles
    assert len({tile.scene for tile in tiles}) == 16
    assert Counter(tile.split for tile in tiles) == {"train": 11, "val": 2, "test": 3}
    assert sum(sum(tile.class_pixels) for tile in tiles) == 130 * 201
    misleading = (d for d in folder.manifest().diagnostics if d.severity == "misleading")
    assert "scores are optimistic" in next(misleading).message


def test_the_data_version_follows_values_not_formats(folder):
    for name, (image, mask) in folder.scenes("abc").items():
        folder.write(f"images/{name}.png", image)
        folder.write(f"masks/{name}.png", 255 * mask)
    as_png = {"images": "images/*.png", "masks": "masks/*.png", "classes": {"ice": 0, "lake": 255}}
    assert folder.manifest(**as_png).version == folder.manifest().version


def test_unchanged_files_are_not_decoded_again_and_a_backdated_edit_is_seen(folder, monkeypatch):
    monkeypatch.setattr(inspection, "SETTLED_AFTER_NS", 0)
    folder.scenes("abc")
    version = folder.manifest().version
    opened, real = [], pairs.open_layer
    monkeypatch.setattr(
        pairs, "open_layer", lambda p, *rest: opened.append(p.stem) or real(p, *rest)
    )
    assert (folder.manifest().version, opened) == (version, [])

    mask = folder.root / "masks/b.tif"
    stat = mask.stat()
    shutil.copyfile(folder.root / "masks/a.tif", mask)
    os.utime(mask, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert folder.manifest().version != version
    assert set(opened) == {"b"}
