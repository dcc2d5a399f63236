import csv

import numpy as np
import pytest
from rasterio.transform import from_origin

from cryobench.datasets.inspection import InspectionCache
from cryobench.datasets.survey import survey
from tests.support.folders import UserFolder


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("cryobench.datasets.audit.shifted_labels", lambda *_: ())
    return UserFolder(tmp_path)


def named(folder, code, **settings):
    manifest = survey(folder.study(**settings).datasets["own"], folder.root, InspectionCache())
    cases = (case for found in manifest.findings if found.code == code for case in found.cases)
    return {case.split(".tif")[0].split("/")[-1]: case for case in cases}


def square(corner, side=12):
    mask = np.zeros((48, 48), np.uint8)
    mask[corner : corner + side, corner : corner + side] = 1
    return mask


def write(folder, name, lake, mask=None, place=0, depth=100):
    image = folder.rng.normal(150, 10, lake.shape) - depth * lake
    where = {"crs": "EPSG:32645", "transform": from_origin(4e5 + 1e4 * place, 3e6, 10, 10)}
    folder.scenes([name], image.astype(np.float32), lake if mask is None else mask, **where)


def test_a_mask_that_does_not_fit_its_image(folder):
    for n in range(8):
        write(folder, f"s{n}", square(n), square(30) if n == 3 else None, place=n)
    assert list(named(folder, "odd masks")) == ["s3"]


@pytest.mark.parametrize(("place", "odd"), [(0, []), (9, ["again", "s0"])])
def test_one_mask_may_serve_one_place_only(folder, place, odd):
    for n in range(4):
        write(folder, f"s{n}", square(n + 1), place=n, depth=0)
    write(folder, "again", square(1), place=place, depth=0)
    assert sorted(named(folder, "odd masks")) == odd


@pytest.mark.parametrize(
    ("sides", "odd"),
    [
        ([20, 20, 21, 10, 20, 21, 20, 20], ["a_2013-08-01"]),
        ([20, 20, 21, 20, 10, 10, 11, 10], []),
        ([6, 8, 11, 14, 18, 23, 29, 36], []),
    ],
    ids=["one date", "drains", "grows"],
)
def test_an_area_far_from_the_dates_on_both_sides(folder, sides, odd):
    for n, side in enumerate(sides):
        write(folder, f"a_{2010 + n}-08-01", square(n, side))
    found = named(folder, "odd masks")
    assert list(found) == odd
    assert all("100 px of 'lake', and 400 on dates near it" in case for case in found.values())


@pytest.mark.parametrize(
    ("added", "scale", "odd"),
    [
        ([0, 0, 1000, 0, 1000, 0], 1, ["s2", "s4"]),
        ([1000, 0, 1000, 1000, 1000, 1000], 1e-4, ["s1"]),
        ([0, 0, 0, -1000, 0, 0], 1, ["s3"]),
        ([1000] * 6, 1, []),
        ([0, 200, 400, 600, 800, 1000], 1, []),
        ([0, 0, 0, 0, 0, [4000, 4000, 1000]], 1, []),
    ],
    ids=["some", "most", "taken off twice", "all", "ever brighter", "snow"],
)
def test_an_offset_in_some_images_only(folder, added, scale, odd):
    for n, offset in enumerate(added):
        image = folder.rng.uniform(50, 3000, (3, 32, 32)) + np.reshape(offset, (-1, 1, 1))
        folder.scenes([f"s{n}"], (scale * image).astype(np.float32), square(n, 9)[:32, :32])
    assert list(named(folder, "band values", bands=["green", "red", "swir1"])) == odd


def real(real_data, name):
    root = real_data(name).resolve()
    with (root / "scenes.csv").open() as file:
        rows = list(csv.DictReader(file))
    return rows, {"images": f"{root}/images/*.tif", "masks": f"{root}/masks/*.tif"}


def test_the_real_lakes_suspect_masks(folder, real_data):
    rows, files = real(real_data, "glacial_lakes_s1_series")
    found, suspect = named(folder, "odd masks", **files), {r["stem"] for r in rows if r["suspect"]}
    assert "the same mask as tshorolpa" in found["gokyo_20230226T122231"]
    assert len(found.keys() & suspect) >= 11
    assert len(found.keys() - suspect) <= 1


def test_the_real_slumps_offset_and_split(folder, real_data):
    rows, files = real(real_data, "thaw_slumps_s1s2")
    files |= {"bands": ["blue", "green", "red", "nir", "VV", "VH"], "classes": {"a": 0, "b": 255}}
    plain = {row["stem"] for row in rows if int(row["blue_1st_percentile"]) < 500}
    assert named(folder, "band values", **files).keys() == plain
    assert not named(folder, "overlap", **files)
