import math

import pytest

from cryobench.core.tiling import Box
from cryobench.datasets.manifest import SampleRecord, pixel_sizes
from cryobench.geo.ground import Place, size_at

PIXEL = Box(0, 0, 1, 1)


def centred(crs, x, y, side):
    return Place(crs=crs, transform=(side, 0, x - side / 2, 0, -side, y + side / 2))


@pytest.mark.parametrize(
    ("place", "metres"),
    [
        # The published scale factors: UTM's on its meridian, and EPSG:3031's at 71 S and the pole.
        (centred("EPSG:32645", 500_000, 3_100_000, 30), 30 / 0.9996),
        (centred("EPSG:3031", 0, 2_082_760, 100), 100),
        (centred("EPSG:3031", 0, 0, 100), 100 / 0.97276901),
    ],
)
def test_projected_pixels_have_their_true_size(place, metres):
    assert size_at(place, PIXEL) == pytest.approx((metres, metres, metres**2), rel=1e-5)


@pytest.mark.parametrize("longitude", [10, 180])
def test_degrees_at_60_north(longitude):
    found = size_at(centred("EPSG:4326", longitude, 60, 0.001), PIXEL)
    assert found == pytest.approx((111.412, 55.800, 111.412 * 55.800), rel=1e-4)
    assert found.side == pytest.approx(math.sqrt(found.area))


def test_no_size_without_a_place_on_earth():
    local = 'LOCAL_CS["site",UNIT["metre",1]]'
    assert size_at(None, PIXEL) is size_at(centred(local, 0, 0, 1), PIXEL) is None


def test_the_sizes_of_many_files_are_each_ones_own():
    def source(crs=None, x=0.0, step=1.0, metres=None):
        place = crs and Place(crs=crs, transform=(step, 0, x, 0, -step, 70 * step))
        known = {"name": "", "found_in": "train", "file": "", "tags": {}, "front": None}
        return SampleRecord(shape=(20, 30), place=place, pixel_metres=metres, **known)

    sources = [
        *(source("EPSG:32645", x, 10) for x in (2e5, 5e5)),
        source(),
        source("EPSG:3413", 1e6, 30, metres=7),
        # One that is off the Earth takes no other's size away.
        source("EPSG:4326", step=9),
        source("EPSG:4326"),
    ]
    found = pixel_sizes(sources)
    assert found == [own.pixel_size() for own in sources]
    # On a zone's middle, UTM's scale is 0.9996. At 60 degrees, one of longitude is 55.8 km.
    expected = [10 / 0.9996, 0, 7, 0, 55_800]
    assert [own.width if own else 0 for own in found[1:]] == pytest.approx(expected, rel=1e-4)
