"""Polygon files as inventories and Google Earth give them."""

import os
import re
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyogrio
import pyproj
import pytest
import rasterio
import shapely
from numpy.testing import assert_array_equal

from cryobench.core.errors import DataError
from cryobench.core.tiling import Box
from cryobench.geo.rasters import Grid
from cryobench.geo.vectors.features import matching, polygons_of, read_features
from cryobench.geo.vectors.placing import place
from tests.support.outlines import DEGREES, SHAPE, cells, labelled, painted
from tests.support.outlines import write_polygons as write

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
A, B, INNER = (2, 4, 10, 20), (14, 2, 20, 8), (4, 8, 6, 11)


def chosen(path, where):
    features = read_features(path, None)
    return polygons_of(features, np.flatnonzero(matching(features, where)))


def zipped(folder, path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in folder.rglob("*.*"):
            archive.write(file, name := file.relative_to(folder))
            archive.writestr(f"__MACOSX/{name.parent}/._{name.name}", "litter")
    return path


def placemark(box, **data):
    ring = " ".join(f"{x},{y},5300" for x, y in cells(*box).exterior.coords)
    values = "".join(f'<Data name="{k}"><value>{v}</value></Data>' for k, v in data.items())
    return (
        f"<Placemark><ExtendedData>{values}</ExtendedData><Polygon><outerBoundaryIs><LinearRing>"
        f"<coordinates>{ring}</coordinates></LinearRing></outerBoundaryIs></Polygon></Placemark>"
    )


def two_kinds(folder, suffix):
    path = folder / f"two.{suffix}"
    if suffix == "zip":
        return zipped(two_kinds(folder / "in", "shp").parent, path)
    if suffix not in ("kml", "kmz"):
        return write(path, [cells(*A), cells(*B)], kind=["lake", "bog"], year=[2000, 2010])
    text = (
        '<kml xmlns="http://www.opengis.net/kml/2.2"><Document>'
        f"<Folder><name>lake</name>{placemark(A, kind='lake', year=2000)}</Folder>"
        f"<Folder><name>bog</name>{placemark(B, kind='bog')}<Placemark><name>camp</name><Point>"
        "<coordinates>86.03,27.99</coordinates></Point></Placemark><GroundOverlay><Icon><href>"
        "a.png</href></Icon><LatLonBox><north>29</north><south>27</south><east>87</east><west>85"
        "</west></LatLonBox></GroundOverlay></Folder></Document></kml>"
    )
    if suffix == "kml":
        path.write_text(text)
    else:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("doc.kml", text)
    return path


FORMATS = pytest.mark.parametrize("suffix", ["shp", "gpkg", "geojson", "json", "zip", "kml", "kmz"])


@FORMATS
def test_every_format_takes_a_field_and_the_same_filter(tmp_path, suffix):
    path = two_kinds(tmp_path, suffix)
    assert_array_equal(labelled(path)[0], painted((*A, 1), (*B, 1)))
    by_field, _ = labelled(path, ("land", "lake", "bog"), field="kind")
    assert_array_equal(by_field, painted((*A, 1), (*B, 2)))
    for where in ("KIND = 'Lake'", "CAST(year AS integer) = 2000", "kind LIKE 'la%'"):
        assert_array_equal(labelled(path, where=where)[0], painted((*A, 1)))
    for where, message in [
        ("\"knd\" <> 'bog'", "unknown field 'knd'. Did you mean 'kind'"),
        ("kind = lake", "single quotes"),
        ("kind = ", r"not valid OGR SQL.*kind \(text\)"),
    ]:
        with pytest.raises(DataError, match=message):
            labelled(path, where=where)
    nothing = labelled(path, where="kind = 'pond'")[1]["nothing matches"]
    assert re.search(r"matches none of .* kind holds .*bog, lake", nothing.message)


@FORMATS
@pytest.mark.parametrize("share", [0, 0.6, 0.99])
def test_a_file_cut_short_is_refused_by_name(tmp_path, suffix, share):
    path = two_kinds(tmp_path, suffix)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(DataError, match=rf"two\.{suffix} .*cut short"):
        labelled(path)


@pytest.mark.parametrize("part", ["shp", "shx", "dbf"])
def test_a_part_that_was_cut_before_it_was_zipped(tmp_path, part):
    path = two_kinds(tmp_path / "in", "shp").with_suffix(f".{part}")
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(DataError, match=rf"two\.{part} in .*z\.zip is cut short"):
        labelled(zipped(path.parent, tmp_path / "z.zip"))


def test_gdal_prints_nothing_from_another_thread(tmp_path, capfd):
    with ThreadPoolExecutor(1) as pool, pytest.raises(DataError, match="unknown field"):
        pool.submit(labelled, two_kinds(tmp_path, "gpkg"), where="knd = 1").result()
    assert capfd.readouterr() == ("", "")
    assert pyogrio.get_gdal_config_option("CPL_LOG") == os.environ.get("CPL_LOG")


def test_the_layers_of_a_zip(tmp_path):
    write(tmp_path / "in/Écrins [1]/2000/lakes.shp", [cells(*A)])
    write(tmp_path / "in/camps.shp", [shapely.Point(86, 28)])
    assert_array_equal(labelled(zipped(tmp_path / "in", tmp_path / "a.ZIP"))[0], painted((*A, 1)))
    write(tmp_path / "in/2010/lakes.shp", [cells(*B)])
    path = zipped(tmp_path / "in", tmp_path / "b.zip")
    with pytest.raises(DataError, match="layers 2010/lakes, camps, Écrins"):
        labelled(path)
    assert_array_equal(labelled(path, layer="2010/lakes")[0], painted((*B, 1)))


def test_the_folders_of_a_kml(tmp_path):
    path = two_kinds(tmp_path, "kml")
    _, notes = labelled(path)
    assert notes["KML folders"].cases == ["lake", "bog"]
    assert notes["labels left out"].cases == ["feature 2 (folder bog, Name camp)"]
    assert_array_equal(labelled(path, layer="bog")[0], painted((*B, 1)))
    by_folder, _ = labelled(path, ("land", "bog", "lake"), field="folder")
    assert_array_equal(by_folder, painted((*A, 2), (*B, 1)))


DEBRIS, SUPRA, OLD = (2, 4, 4, 7), (7, 14, 9, 16), (2, 4, 12, 24)
ICE = [(*A, 1), (*INNER, 0)]


@pytest.mark.parametrize("suffix", ["shp", "geojson"])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"where": "src_date >= '2005-01-01'"}, ICE),
        ({"where": "src_date LIKE '2010%' AND line_type = 'glac_bound'"}, ICE),
        ({"where": "anlys_id = 1"}, [(*OLD, 1)]),
        ({}, [(*OLD, 1)]),
        ({"where": "line_type = 'pro_lake'"}, [(*B, 1)]),
        ({"where": "line_type = 'intrnl_rock'"}, [(*INNER, 1)]),
        (
            {"where": "anlys_id = 2", "field": "line_type"}
            | {"classes": ("land", "supra_lake", "debris_cov", "glac_bound")},
            [(*A, 3), (*INNER, 0), (*SUPRA, 1), (*DEBRIS, 2)],
        ),
    ],
)
def test_glims(tmp_path, suffix, settings, expected):
    path = write(
        tmp_path / f"glims.{suffix}",
        [cells(*box) for box in (OLD, INNER, A, DEBRIS, SUPRA, B)],
        line_type=[
            "glac_bound",
            "intrnl_rock",
            "glac_bound",
            "debris_cov",
            "supra_lake",
            "pro_lake",
        ],
        glac_id=["G1"] * 6,
        anlys_id=[1, 2, 2, 2, 2, 2],
        src_date=["1990-09-01T00:00:00"] + ["2010-09-01T00:00:00"] * 5,
    )
    labels, notes = labelled(path, **settings)
    assert_array_equal(labels, painted(*expected))
    dates = notes["several dates"].cases if "several dates" in notes else []
    assert dates == ([] if settings else ["G1 (1990-09-01, 2010-09-01)"])


def test_a_glacier_on_a_nunatak_stays(tmp_path):
    boxes = [(0, 0, 20, 30), A, INNER]
    types = ["glac_bound", "intrnl_rock", "glac_bound"]
    labels, _ = labelled(write(tmp_path / "a.gpkg", [cells(*b) for b in boxes], LINE_TYPE=types))
    assert_array_equal(labels, painted((*boxes[0], 1), (*A, 0), (*INNER, 1)))


def test_nested_polygons_name_the_field_that_tells_them_apart(tmp_path):
    shapes = [cells(*box) for box in (A, INNER, B)]
    path = write(tmp_path / "a.gpkg", shapes, code=[7, 8, 9], cover=["ice", "rock", "ice"])
    assert "field `cover`: 'rock' inside 'ice'" in labelled(path)[1]["nested labels"].fact
    settings = {"field": "cover", "outside": "rock"}
    assert (
        "List 'rock' later" in labelled(path, ("rock", "ice"), **settings)[1]["nested labels"].fact
    )
    labels, notes = labelled(path, ("ice", "rock"), **settings)
    assert_array_equal(1 - labels, painted(*ICE, (*B, 1)))
    assert not notes


def test_zones_are_numbered_on_a_grid(tmp_path):
    zones = chosen(two_kinds(tmp_path, "zip"), "year > 2005")
    placed = place(zones, Grid(zones.features.crs, DEGREES), SHAPE)
    index = placed.burn(Box(0, 0, *SHAPE), zones.rows, np.full(SHAPE, -1, np.int32))
    assert_array_equal(index, 2 * painted((*B, 1)).astype(int) - 1)
    assert zones.features.values("kind")[1] == "bog"


def spot(*pixels):
    places = [DEGREES @ (col, row) for row, col in pixels]
    return shapely.LineString(places) if places[1:] else shapely.Point(places[0])


@pytest.mark.parametrize("crs", [4326, 3857, 32645])
def test_a_point_labels_its_pixel_and_a_line_those_that_it_crosses(tmp_path, crs):
    pair = shapely.MultiPoint([spot((0.1, 0.9)), spot((23.9, 31.9))])
    shapes = [spot((5.2, 2.5), (6.6, 5.5)), spot((5.9, 2.1)), pair, spot((-3, 4)), spot((9, 9))]
    onto = pyproj.Transformer.from_crs(4326, crs, always_xy=True).transform
    shapes = shapely.transform(shapes, onto, interleaved=False)
    path = write(
        tmp_path / "a.gpkg", shapes, f"EPSG:{crs}", Label=["lake", "land", "1", "lake", ""]
    )
    expected = np.full(SHAPE, 255)
    # The line passes into row 6 at column 4.2.
    expected[5, 2:5] = expected[6, 4:6] = expected[0, 0] = expected[23, 31] = 1
    expected[5, 2] = 0
    assert_array_equal(labelled(path, role="only")[0], expected)
    with pytest.raises(DataError, match="holds lines or points"):
        labelled(path)


def test_points_lie_over_polygons_and_an_unnamed_polygon_is_no_background(tmp_path):
    shapes = [cells(*A), spot((3.5, 5.5)), cells(*B)]
    path = write(tmp_path / "a.geojson", shapes, **{"class": ["lake", "land", ""]})
    expected = painted((*A, 1), (3, 5, 4, 6, 0), (*B, 255))
    assert_array_equal(labelled(path, role="only")[0], expected)
    pins = labelled(two_kinds(tmp_path, "kml"), role="only")[0]
    assert_array_equal(pins, painted((*A, 1), (*B, 1)))


def test_a_line_goes_the_short_way_over_180_degrees(tmp_path):
    path = write(tmp_path / "a.gpkg", [shapely.LineString([(179.5, -77.5), (-178.5, -77.5)])])
    grid = "EPSG:4326", rasterio.transform.from_origin(177, -77, 1, 1)
    assert labelled(path, grid=grid, shape=(1, 6), role="only")[0].tolist() == [
        [255, 255, 1, 1, 1, 255]
    ]
