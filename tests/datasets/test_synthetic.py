import numpy as np
import pytest
import rasterio
from sklearn.metrics import jaccard_score
from sklearn.tree import DecisionTreeClassifier

from cryobench.datasets.synthetic import write_fronts, write_lakes


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}


def stacked(folder, band=1):
    planes = []
    for path in sorted(folder.iterdir()):
        with rasterio.open(path) as file:
            planes.append(file.read(band).ravel())
    return np.concatenate(planes)


@pytest.mark.parametrize("write", [write_lakes, write_fronts])
def test_a_seed_gives_the_same_bytes(tmp_path, write):
    for name, seed in [("a", 0), ("b", 0), ("c", 1)]:
        write(tmp_path / name, {"train": 2}, side=32, seed=seed)
    assert len(contents(tmp_path / "a")) == 4
    assert contents(tmp_path / "a") == contents(tmp_path / "b") != contents(tmp_path / "c")


def test_lakes_are_georeferenced_side_by_side(tmp_path):
    write_lakes(tmp_path, {"train": 2}, side=32)
    with (
        rasterio.open(tmp_path / "train/images/basin000.tif") as first,
        rasterio.open(tmp_path / "train/images/basin001.tif") as second,
    ):
        assert (first.crs.to_epsg(), first.res, first.count) == (32645, (10, 10), 6)
        assert first.bounds.right <= second.bounds.left


@pytest.mark.parametrize(
    ("write", "masks", "bands"), [(write_lakes, "masks", 6), (write_fronts, "zones", 1)]
)
def test_thresholds_on_one_band_do_not_solve_it(tmp_path, write, masks, bands):
    write(tmp_path, {"train": 12}, side=64)
    truth = stacked(tmp_path / "train" / masks)
    for band in range(1, bands + 1):
        values = stacked(tmp_path / "train/images", band)[:, None]
        guess = DecisionTreeClassifier(max_depth=3).fit(values, truth).predict(values)
        assert jaccard_score(truth, guess, average="macro") < 0.7
