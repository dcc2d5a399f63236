"""A broken feature is refused by name, in every form that GDAL would pass over."""

import json
import zipfile

import pytest
import shapely
from numpy.testing import assert_array_equal

from cryobench.core.errors import DataError
from cryobench.geo.vectors.features import read_features
from tests.support.outlines import cells, labelled, painted, write_json, write_polygons

A, B, HOLE = (2, 4, 10, 20), (14, 2, 20, 8), (4, 8, 6, 11)
WHOLE = painted((*A, 1), (*HOLE, 0), (*B, 1))


def ring(box, third=...):
    positions = [list(position) for position in cells(*box).exterior.coords]
    return positions if third is ... else [*positions[:2], third, *positions[3:]]


def lake(hole=None, part=...):
    parts = [[ring(A), hole or ring(HOLE)], [ring(B)] if part is ... else part]
    return {"type": "MultiPolygon", "coordinates": parts}


def feature(geometry, name="Imja", **members):
    return {"type": "Feature", "properties": {"name": name}, "geometry": geometry} | members


def collection(*features):
    return {"type": "FeatureCollection", "features": features}


def refusal(path):
    with pytest.raises(DataError) as caught:
        read_features(path, None, needs_crs=False)
    assert path.name in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    "position",
    [None, [None, 28], ["86", 28], [86], [True, 28], [[86, 28]], [86, 28, None], [1e999, 28], "ab"],
)
def test_a_broken_position_is_found_in_any_geometry(tmp_path, position):
    line = {"type": "MultiLineString", "coordinates": [ring(A), ring(B, position)]}
    for geometry, place in [
        (lake(hole=ring(HOLE, position)), "part 1, ring 2, position 3"),
        (lake(part=[ring(B, position)]), "part 2, ring 1, position 3"),
        (line, "part 2, position 3"),
        ({"type": "MultiPoint", "coordinates": ring(B, position)}, "point 3"),
        ({"type": "GeometryCollection", "geometries": [lake(), line]}, "in geometry 2, part 2"),
    ]:
        document = collection(feature(lake(), "Tsho"), feature(geometry))
        found = refusal(write_json(tmp_path / "a.geojson", document))
        assert f"1 broken feature: feature 1 (name Imja): {place}" in found


@pytest.mark.parametrize(
    ("broken", "fault"),
    [
        (feature(lake(part=None)), "part 2 is null"),
        (feature(lake(part=[])), "part 2 is []"),
        (feature(lake(part=ring(B))), "part 2, ring 1, position 1 is 86."),
        (feature(lake(part=[[ring(B)]])), "part 2, ring 1, position 1 is [["),
        (feature(lake(hole=ring(HOLE)[:3])), "ring 2 has 3 positions, and needs 4"),
        (feature(lake() | {"type": "Multipoligon"}), '`type` is "Multipoligon"'),
        (feature({"coordinates": [ring(A)]}), "`type` is missing"),
        (feature({"type": "Polygon", "coords": [ring(A)]}), "no list of `coordinates`"),
        (feature({"type": "GeometryCollection", "geometries": [None]}), "null is not a geometry"),
        (feature(lake(), type="feature"), '(name Imja): its `type` is "feature"'),
        ({"geometry": lake(), "id": "G1"}, "(id G1): its `type` is missing"),
        ({"type": "Feature", "geom": lake(), "id": 7}, "feature 7: its `geometry` is missing"),
        (collection(feature(lake())), '`type` is "FeatureCollection"'),
        (None, "feature 1: it is null"),
    ],
)
def test_a_broken_structure_is_named(tmp_path, broken, fault):
    assert fault in refusal(write_json(tmp_path / "a.json", collection(feature(lake()), broken)))


def esri(geometry):
    shell, hole, other = [found for part in geometry["coordinates"] for found in part]
    features = [{"attributes": {}, "geometry": {"rings": [shell[::-1], hole, other[::-1]]}}]
    system = {"spatialReference": {"wkid": 4326}}
    return {"geometryType": "esriGeometryPolygon", "fields": [], "features": features} | system


def topology(geometry, last=2):
    return {
        "type": "Topology",
        "crs": {"type": "name", "properties": {"name": "EPSG:4326"}},
        "arcs": [found for part in geometry["coordinates"] for found in part],
        "objects": {"lakes": {"type": "MultiPolygon", "arcs": [[[0], [~1]], [[last]]]}},
    }


def kml(geometry):
    def boundary(tag, positions):
        text = " ".join(",".join(map(str, position)) for position in positions)
        return f"<{tag}><LinearRing><coordinates>{text}</coordinates></LinearRing></{tag}>"

    polygons = "".join(
        f"<Polygon>{boundary('outerBoundaryIs', shell)}"
        f"{''.join(boundary('innerBoundaryIs', hole) for hole in holes)}</Polygon>"
        for shell, *holes in geometry["coordinates"]
    )
    return (
        '<kml xmlns="http://www.opengis.net/kml/2.2"><Document><Placemark><name>Imja</name>'
        f"<gx:undeclared/><MultiGeometry>{polygons}</MultiGeometry></Placemark></Document></kml>"
    )


FORMS = {
    "bare.geojson": json.dumps,
    "feature.geojson": lambda g: json.dumps(feature(g)),
    "lines.geojson": lambda g: f"{json.dumps(feature(lake()))}\n{json.dumps(feature(g))}\n",
    "records.geojsons": lambda g: f"\x1e{json.dumps(feature(g))}\n" * 2,
    "lines.json": lambda g: f"\x1e{json.dumps(feature(g))}\n" * 2,
    "shapes.json": lambda g: json.dumps(collection(feature(g, properties={"shapes": [1]}))),
    "bom.txt": lambda g: "\ufeff" + json.dumps(collection(feature(g))),
    "twins.geojson": lambda g: json.dumps(collection(feature(None, id=1), feature(g, id=1))),
    "a.geojson.zip": lambda g: json.dumps(collection(feature(g))),
    "esri.json": lambda g: json.dumps(esri(g)),
    "topology.json": lambda g: json.dumps(topology(g)),
    "a.kml": kml,
    "doc.kml.kmz": kml,
}


def written(path, text):
    if path.suffix in (".zip", ".kmz"):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(path.stem, text)
    else:
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


@pytest.mark.parametrize("name", FORMS)
def test_every_form_is_read_whole_or_refused(tmp_path, name):
    path = written(tmp_path / name, FORMS[name](lake()))
    assert_array_equal(labelled(path)[0], WHOLE)
    for broken in (lake(hole=ring(HOLE, [None, 28])), lake(part=[ring(B, [86])])):
        assert "position 3 is [" in refusal(written(path, FORMS[name](broken)))


def test_what_valid_files_hold_is_no_fault(tmp_path):
    raised = [[[[*xy, 5300, None] for xy in found] for found in p] for p in lake()["coordinates"]]
    rim = {"type": "LinearRing", "coordinates": ring(A)}
    members = [{"type": "multipolygon", "geodesic": False, "coordinates": raised}, rim]
    document = collection(
        feature({"type": "GeometryCollection", "geometries": members}, id="00000000000000000001"),
        feature(None, "Tsho", properties={"name": "Tsho", "at": {"coordinates": "unknown"}}),
        feature({"type": "MultiPoint", "coordinates": []}, "Dig"),
    )
    labels, notes = labelled(write_json(tmp_path / "a.geojson", document))
    assert_array_equal(labels, WHOLE)
    assert notes["unreadable labels"].cases == ["feature 1 (name Tsho)", "feature 2 (name Dig)"]
    assert not labelled(write_json(tmp_path / "none.geojson", collection()))[0].any()


@pytest.mark.parametrize("name", ["feature.geojson", "a.kml"])
def test_a_ring_that_is_not_closed_is_closed_and_named(tmp_path, name):
    labels, notes = labelled(written(tmp_path / name, FORMS[name](lake(hole=ring(HOLE)[:-1]))))
    assert_array_equal(labels, WHOLE)
    assert "does not end where it starts" in notes["unreadable labels"].fact
    assert "Imja" in notes["unreadable labels"].cases[0]


SOUTH = json.dumps(feature(lake(), "Süd"), ensure_ascii=False, indent=1)
TWO_HOLES = kml(lake()).replace("</LinearRing></inner", "</LinearRing>@</inner")


@pytest.mark.parametrize(
    ("name", "content", "fault"),
    [
        ("a.geojson", SOUTH.encode("cp1252"), "line 4: not UTF-8 text"),
        ("a.geojson.zip", SOUTH.encode("utf-16"), "not UTF-8 text"),
        ("a.geojson", SOUTH * 2, "holds 2 features, but reads as 1"),
        ("a.geojson", json.dumps({"features": [feature(lake())]}), "`type` is missing"),
        ("a.json", json.dumps(topology(lake(), last=3)), "3, which leads to no arc"),
        ("a.kml", kml(lake()).replace("Polygon>", "polygon>", 2), "<polygon> is not a geometry"),
        (
            "a.kml",
            TWO_HOLES.replace("@", "<LinearRing><coordinates>1,1</coordinates></LinearRing>"),
            "an <innerBoundaryIs> for each hole",
        ),
        ("a.csv", 'WKT,name\n"POLYGON((0 0,1 x,1 1,0 0))",Imja\n', "(name Imja): its geometry"),
    ],
    ids=range(8),
)
def test_other_faults_of_text(tmp_path, name, content, fault):
    assert fault in refusal(written(tmp_path / name, content))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_faults_of_the_formats_that_a_gis_writes(tmp_path):
    gml = write_polygons(tmp_path / "a.gml", [shapely.box(1, 2, 3, 77)], "EPSG:32645")
    gml.write_text(gml.read_text().replace("3 77 1 77", "3 x 1 77"))
    assert '"x" is not a number' in refusal(gml)
    torn = shapely.MultiPolygon([cells(*A), shapely.Polygon(ring(B, [float("nan"), 28]))])
    path = write_polygons(tmp_path / "a.gpkg", [torn], name=["Imja"])
    assert "feature 1 (name Imja): a coordinate is not a number" in refusal(path)
    path = write_polygons(tmp_path / "a.shp", [cells(*A)], name=["Süd"])
    table = path.with_suffix(".dbf")
    table.write_bytes(table.read_bytes().replace("ü".encode(), b"\xfc "))
    assert "not UTF-8" in refusal(path)
