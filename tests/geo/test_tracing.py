import numpy as np
import pytest
import shapely
from rasterio.features import rasterize
from scipy import ndimage

from cryobench.geo.vectors import writing


def trace(values):
    batches = list(writing.traced(lambda box: values[box.slices], values.shape))
    return map(np.concatenate, zip(*batches, strict=True))


@pytest.mark.parametrize("rows", [1, 3, 7, 50])
@pytest.mark.parametrize("shares", [(0, 0.5, 0.5), (0.05, 0.75, 0.2), (0.35, 0.65, 0)])
def test_strips_give_the_patches_of_the_whole(monkeypatch, rows, shares):
    monkeypatch.setattr(writing, "PIXELS_AT_ONCE", 30 * rows)
    values = np.random.default_rng(rows).choice([-1, 0, 7], (40, 30), p=shares).astype(np.int32)
    polygons, found = trace(values)
    assert shapely.is_valid(polygons).all()
    burnt = rasterize(zip(polygons, found, strict=True), values.shape, fill=-1, dtype="int32")
    np.testing.assert_array_equal(burnt, values)
    for value in (0, 7):
        sizes = np.bincount(ndimage.label(values == value)[0].ravel())[1:]
        assert sorted(shapely.area(polygons[found == value])) == sorted(sizes)


def test_a_polygon_with_too_many_corners_is_written_in_parts(monkeypatch):
    monkeypatch.setattr(writing, "PIXELS_AT_ONCE", 100)
    monkeypatch.setattr(writing, "MOST_CORNERS", 200)
    values = np.zeros((100, 20), np.int32)
    values[1::3, 1::3] = 1
    polygons, found = trace(values)
    parts = polygons[found == 0]
    assert len(parts) > 2
    assert shapely.get_num_coordinates(parts).max() < 400
    assert shapely.area(parts).sum() == shapely.union_all(parts).area == (values == 0).sum()
