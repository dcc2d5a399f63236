import json
import shutil
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import rasterio
import shapely
from pyogrio.raw import read, write
from pyproj import Transformer
from rasterio.features import rasterize
from rasterio.transform import from_origin

import cryobench
from cryobench.analysis.sampling import draw
from cryobench.core.tiling import Box
from cryobench.datasets.synthetic import write_raster
from cryobench.exporting.writing import outlines_of
from cryobench.geo.ground import Place
from cryobench.inference import trained_ground
from cryobench.metrics.stratified import Stratified
from cryobench.predict.map_files import open_map
from tests.mapping.test_predict import PLACES
from tests.support.maps import CRS, GRID, PLACE, block, rows_of, write_classes
from tests.support.outlines import write_polygons

TRUTH, MAPPED = np.zeros((2, 60, 100), np.uint8)
TRUTH[10:30, 10:50] = MAPPED[10:30, 20:70] = 1
MAPPED[50:] = 255


@pytest.fixture
def lakes(tmp_path):
    return write_classes(tmp_path / "lakes.tif", MAPPED)


@pytest.fixture
def points(lakes, tmp_path):
    return cryobench.sample(lakes, 200, tmp_path / "points.gpkg")


def pixels_of(points, grid=GRID):
    cols, rows = ~grid @ shapely.get_coordinates(shapely.from_wkb(read(points)[2])).T
    return rows.astype(int), cols.astype(int)


def label(points, names=("land", "lake"), change=lambda shapes, fields: shapes, to=None):
    facts, _, shapes, values = read(points)
    fields = dict(zip(facts["fields"], values, strict=True))
    fields["reference"] = np.array(names, object)[TRUTH[pixels_of(points)]]
    shapes = change(shapely.from_wkb(shapes), fields)
    return write_polygons(to or points.with_name("labelled.gpkg"), shapes, facts["crs"], **fields)


def test_points_tell_the_labeller_nothing(lakes, points, cli):
    facts, _, _, (numbers, labels, origins) = read(points)
    assert list(facts["fields"]) == ["point", "reference", "map"]
    assert (numbers.tolist(), {*labels}, len({*origins})) == (list(range(1, 201)), {None}, 1)
    mapped = MAPPED[pixels_of(points)]
    assert np.bincount(mapped).tolist() == [133, 67]
    assert len({*zip(*pixels_of(points), strict=True)}) == 200
    assert np.count_nonzero(np.diff(mapped)) > 60
    with closing(sqlite3.connect(points)) as database:
        listed = database.execute("SELECT value FROM gpkg_data_column_constraints").fetchall()
    assert listed == [("land",), ("lake",)]
    assert "may hold labels" in cli("sample", lakes, "-n", 50, "-o", points).err
    assert "too few" in cli("sample", lakes, "-n", 3, "-o", points.with_name("b.gpkg")).err


def test_all_ground_is_equally_likely_where_pixels_differ_in_size(tmp_path):
    place = {"crs": "EPSG:4326", "transform": from_origin(0, 90, 0.1, 0.05)}
    path = write_classes(tmp_path / "cap.tif", np.zeros((1200, 100)), place=place)
    rows, _ = pixels_of(cryobench.sample(path, 2000, tmp_path / "p.gpkg"), place["transform"])
    assert (rows < 600).mean() == pytest.approx((1 - np.sin(np.pi / 3)) / 0.5, abs=0.03)


@pytest.mark.parametrize("saved_as", ["labelled.gpkg", "labelled.shp", "labelled.geojson"])
def test_an_assessment_by_hand(lakes, points, tmp_path, cli, saved_as):
    labelled = label(points, ("Land ", "LAKE"), to=tmp_path / saved_as)
    outcome = cli("assess", lakes, labelled, "-o", tmp_path / "out")
    assert outcome.status == 0, outcome.err
    assert "83.3 % of the scene" in outcome.out
    mapped, true = MAPPED[pixels_of(points)], TRUTH[pixels_of(points)]
    missed, right = true[mapped == 0].mean(), true[mapped == 1].mean()
    land, lake = rows_of(tmp_path / "out/assessment.csv")
    assert list(lake)[:5] == ["class", "mapped_km2", "area_km2", "low_km2", "high_km2"]
    area = 40 * missed + 10 * right
    error = np.sqrt(40**2 * missed * (1 - missed) / 132 + 10**2 * right * (1 - right) / 66)
    keys = "mapped_km2", "area_km2", "standard_error_km2", "users_accuracy", "producers_accuracy"
    expected = 10, area, error, right, 10 * right / area
    assert [float(lake[key]) for key in keys] == pytest.approx(expected)
    assert float(lake["low_km2"]) < 8 < float(lake["high_km2"]) < area + 3 * error
    assert float(land["area_km2"]) == pytest.approx(50 - area)


def test_points_are_found_among_other_layers(lakes, points):
    alone = cryobench.assess(lakes, labelled := label(points)).classes
    outline = shapely.to_wkb([block(0, 0, 50, 50)])
    write(labelled, outline, [], [], layer="aoi", geometry_type="Polygon", crs=CRS)
    assert cryobench.assess(lakes, labelled).classes == alone
    assert cryobench.assess(lakes, cryobench.Reference(labelled, layer="aoi")).is_census


def test_what_is_wrong_with_the_points_is_named(lakes, points, tmp_path, cli):
    def refusal(change, path=lakes):
        outcome = cli("assess", path, label(points, change=change), "-o", tmp_path / "out")
        assert (outcome.status, (tmp_path / "out").exists()) == (2, False)
        (tmp_path / "labelled.gpkg").unlink()
        return outcome.err

    def setting(field, value):
        def change(shapes, fields):
            fields[field][[4, 8]] = value
            return shapes

        return change

    def moved(shapes, _):
        shapes[2] = shapely.transform(shapes[2], lambda xy: xy + np.array([40, 0]))
        return shapes

    def deleted(shapes, fields):
        fields |= {key: values[1:] for key, values in fields.items()}
        return shapes[1:]

    assert "2 points (5, 9): unknown label 'laek'. Did you mean 'lake'?" in refusal(
        setting("reference", "laek")
    )
    assert "2 points (5, 9) with no label" in refusal(setting("reference", None))
    assert "2 points (5, 9): added by hand" in refusal(setting("map", None))
    assert "1 point (3): moved" in refusal(moved)
    assert "1 deleted point (1)" in refusal(deleted)
    other = write_classes(tmp_path / "other.tif", TRUTH)
    assert "drawn from another map, lakes." in refusal(setting("reference", "lake"), other)

    blank = label(points, change=setting("reference", " "))
    found = cryobench.assess(lakes, blank, skip_unlabelled=True)
    assert sum(row["points"] for row in found.classes) == 198
    assert found.warnings[0].startswith("left out: 2 points (5, 9)")


def test_a_reference_labels_the_points_as_the_eye_would(lakes, points, tmp_path, cli):
    by_eye = cryobench.assess(lakes, label(points)).classes
    outlines = write_polygons(tmp_path / "o.shp", [block(10, 10, 30, 50)], CRS)
    around = write_polygons(
        tmp_path / "a.gpkg", [block(0, 0, 60, 100) - block(10, 10, 30, 50)], CRS
    )
    finer = {"crs": CRS, "transform": GRID @ rasterio.Affine.scale(0.5)}
    write_raster(raster := tmp_path / "r.tif", 255 * TRUTH.repeat(2, 0).repeat(2, 1)[None], **finer)
    for reference in (
        outlines,
        cryobench.Reference(around, inside="land"),
        cryobench.Reference(raster, values={"land": 0, "lake": 255}),
        write_classes(tmp_path / "swapped.tif", 1 - TRUTH, ("lake", "land")),
    ):
        assert cryobench.assess(lakes, points, reference=reference).classes == by_eye
    outcome = cli("assess", lakes, points, "--reference", raster, "-o", tmp_path)
    assert "--values land=0,lake=1" in outcome.err
    far = write_polygons(tmp_path / "far.gpkg", [block(500, 0, 510, 10)], CRS)
    assert "no polygon" in cli("assess", lakes, far, "-o", tmp_path).err


def test_a_reference_alone_is_compared_with_every_pixel(lakes, tmp_path, cli):
    outlines = write_polygons(tmp_path / "o.gpkg", [block(10, 10, 30, 50)], CRS)
    shapes = [block(0, 0, 50, 30), block(0, 0, 60, 30), block(50, 0, 60, 30)]
    zones = write_polygons(tmp_path / "z.gpkg", shapes, CRS, name=["west", "part", "cloud"])
    outcome = cli("assess", lakes, outlines, "--zones", zones, "-o", tmp_path)
    assert "no sampling error" in outcome.out
    keys = "mapped_km2", "area_km2", "low_km2", "high_km2", "observed"
    lake, west = (rows_of(tmp_path / f"assessment{end}.csv")[1] for end in ("", ".zones"))
    assert [float(lake[key]) for key in keys] == pytest.approx([10, 8, 8, 8, 5 / 6])
    assert (float(lake["users_accuracy"]), float(lake["producers_accuracy"])) == pytest.approx(
        (0.6, 0.75)
    )
    assert [float(west[key]) for key in keys] == pytest.approx([2, 4, 4, 4, 1])
    part, cloud = rows_of(tmp_path / "assessment.zones.csv")[3::2]
    assert {row[key] for row in (part, cloud) for key in keys[:4]} == {""}
    assert [float(part[key]) for key in ("seen_mapped_km2", "seen_km2")] == pytest.approx([2, 4])
    assert (part["note"], cloud["note"]) == ("only 83.3 % observed", "not observed")
    assert (cloud["seen_mapped_km2"], cloud["seen_km2"]) == ("", "")


def test_a_zone_is_corrected_only_where_its_own_points_show_an_error(lakes, points, tmp_path):
    shapes = [block(0, 0, 50, 40), block(0, 20, 50, 50), block(8, 8, 12, 22), block(90, 0, 99, 9)]
    names = ["west", "right", "speck", "far"]
    zones = write_polygons(tmp_path / "z.gpkg", shapes, CRS, name=names)
    found = cryobench.assess(lakes, label(points), zones=zones, zone_field="name")
    west, right, speck, far = found.zones[1::2]
    rows, cols = pixels_of(points)
    mapped, true = (values[rows, cols][cols < 40] for values in (MAPPED, TRUTH))
    assert west["area_km2"] == pytest.approx(16 * true[mapped == 0].mean() + 4)
    assert west["low_km2"] < 6 < west["high_km2"]
    assert (west["note"], west["seen_km2"]) == (None, west["area_km2"])
    assert (right["area_km2"], right["share"], speck["area_km2"]) == (None, None, None)
    assert right["low_km2"] < right["mapped_km2"] == pytest.approx(6)
    assert "do not show the mapped area to be wrong" in right["note"]
    assert "under 10 points where the map has land, lake" in speck["note"]
    assert (far["observed"], far["mapped_km2"], far["area_km2"]) == (0, None, None)


def tagged(path, **tags):
    with rasterio.open(path, "r+", IGNORE_COG_LAYOUT_BREAK="YES") as file:
        file.update_tags(**tags)


def trained_on(path, *boxes, place=PLACE, withheld=()):
    """Tag a map as `predict` does for a model whose training tiles were these boxes."""
    where = Place(crs=str(place["crs"]), transform=place["transform"][:6])
    source = SimpleNamespace(found_in="train", name="a", place=where)
    manifest = SimpleNamespace(sources=[source], withheld=lambda _: withheld)
    tiles = [SimpleNamespace(found_in="train", sample="a", box=Box(*box)) for box in boxes]
    model = SimpleNamespace(trained_on=outlines_of([(manifest, tiles)]))
    with open_map(path) as file:
        tag = trained_ground.trained_on_tag(model, file.surface)
    tagged(path, TRAINED_ON=tag)
    return tag


def test_accuracy_is_given_apart_for_the_ground_that_was_not_trained_on(lakes, points, cli):
    labelled, out = label(points), lakes.parent / "out"
    assert "trained on is not known" in cli("assess", lakes, labelled, "-o", out).out
    assert cryobench.assess(lakes, labelled).trained_on is None

    trained_on(lakes, (-20, 0, 50, 40), (30, 0, 90, 40))
    said = cli("assess", lakes, labelled, "-o", out).out
    assert "trained or validated on 40.0 % of this ground" in said
    rows, cols = pixels_of(points)
    right = TRUTH[rows, cols][(cols >= 40) & (MAPPED[rows, cols] == 1)]
    lake = rows_of(out / "assessment.csv")[1]
    keys = "trained_on", "untrained_points", "untrained_users_accuracy"
    assert [float(lake[key]) for key in keys] == pytest.approx([0.4, len(right), right.mean()])
    assert f"{100 * right.mean():.1f} (" in said.partition("not trained on")[2]
    facts = json.loads((out / "assessment.json").read_text())
    assert facts["untrained_overall_accuracy"][0] == pytest.approx((24 + 6 * right.mean()) / 30)
    census = cryobench.assess(lakes, write_classes(lakes.with_name("truth.tif"), TRUTH))
    assert census.classes[1]["untrained_users_accuracy"] == pytest.approx(1 / 3)

    trained_on(lakes, (0, 0, 60, 68))
    found = cryobench.assess(lakes, labelled)
    assert (found.untrained_overall, found.classes[1]["untrained_users_accuracy"]) == (None, None)
    assert "too few points" in found.classes[0]["note"]
    trained_on(lakes, (10, 10, 20, 50), withheld=[Box(0, 0, 20, 10), Box(0, 0, 10, 50)])
    assert cryobench.assess(lakes, labelled).trained_on == pytest.approx(400 / 5000)
    trained_on(lakes, (5000, 0, 60, 68))
    assert cryobench.assess(lakes, labelled).trained_on == 0


def test_trained_ground_is_found_from_another_system_and_its_tag_is_bounded(tmp_path, monkeypatch):
    arctic = {"crs": "EPSG:3413", "transform": from_origin(-1_650_000, 1_650_000, 200, 200)}
    path = write_classes(tmp_path / "a.tif", np.zeros((300, 300)), place=arctic)
    rows, cols = np.mgrid[:300, :300] + 0.5
    project = Transformer.from_crs(3413, 4326, always_xy=True).transform
    lon, lat = project(*arctic["transform"] @ (cols, rows))
    # A chessboard that runs across the date line.
    degrees = {"crs": "EPSG:4326", "transform": from_origin(179, 70, 0.01, 0.005)}
    boxes = [(10 * r, 10 * c, 10, 10) for r in range(50) for c in range(14) if (r + c) % 2]
    across, down = (lon % 360 - 179) // 0.1, (70 - lat) // 0.05
    share = np.mean((across >= 0) & (across < 14) & ((across + down) % 2 == 1))
    whole = trained_on(path, *boxes, place=degrees)
    assert 0.2 < cryobench.assess(path, path).trained_on == pytest.approx(share, abs=0.01)
    monkeypatch.setattr(trained_ground, "LONGEST_TAG", len(whole) - 50)
    assert len(trained_on(path, *boxes, place=degrees)) < len(whole)
    assert cryobench.assess(path, path).trained_on == pytest.approx(share, abs=0.03)

    tagged(cut := write_classes(tmp_path / "cut.tif", np.zeros((90, 300))), TRAINED_ON=whole)
    assert cryobench.assess(cut, cut).trained_on is None


def test_a_maps_warnings_are_passed_on(lakes, tmp_path, cli):
    tagged(lakes, WARNINGS=(warning := "the model is not fit for use: it fails"))
    points = tmp_path / "new/p.gpkg"
    assert warning in cli("sample", lakes, "-n", 90, "-o", points).err
    assert list(points.parent.iterdir()) == [points]
    zones = write_polygons(tmp_path / "z.gpkg", [block(0, 0, 50, 30)], CRS, name=["west"])
    said = cli("assess", lakes, label(points), "--zones", zones, "-o", out := tmp_path / "out")
    assert said.err.count(warning) == 1
    assert [warning in path.read_text() for path in out.glob("assessment*")] == [True] * 4
    assert cryobench.assess(lakes, lakes).warnings == [warning]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.*") if path.is_file()}


@pytest.mark.parametrize("is_of_release", [False, True])
@pytest.mark.parametrize("other", ["map", "same name", "points", "labeller", "reference"])
def test_another_assessment_is_not_replaced(lakes, points, tmp_path, cli, other, is_of_release):
    out, elsewhere = tmp_path / "out", tmp_path / "elsewhere"
    elsewhere.mkdir()
    truth = write_classes(tmp_path / "truth.tif", TRUTH)
    first = (lakes, label(points)) if other in ("points", "labeller") else (lakes, truth)
    cryobench.assess(*first, out)
    if is_of_release:
        shutil.rmtree(out / ".cryobench")
    second = {
        "map": lambda: (write_classes(tmp_path / "later.tif", MAPPED), truth),
        "same name": lambda: (write_classes(elsewhere / "lakes.tif", MAPPED[::-1]), truth),
        "points": lambda: (lakes, label(cryobench.sample(lakes, 90, tmp_path / "p.gpkg", seed=1))),
        "labeller": lambda: (lakes, label(points, ("lake",) * 2, to=elsewhere / "labelled.gpkg")),
        "reference": lambda: (lakes, write_classes(tmp_path / "survey.tif", TRUTH)),
    }[other]()
    before, outcome = contents(out), cli("assess", *second, "-o", out)
    assert (outcome.status, contents(out)) == (2, before)
    assert "is the assessment of another map" in outcome.err
    assert cli("assess", *second, "-o", out, "--force").status == 0
    assert contents(out / "kept")["assessment.json"] == before["assessment.json"]


@pytest.mark.parametrize("is_of_release", [False, True])
def test_more_labels_replace_an_assessment_but_not_her_edits(lakes, points, is_of_release):
    def half_done(shapes, fields):
        fields["reference"][100:] = None
        return shapes

    out = lakes.parent / "out"
    cryobench.assess(lakes, label(points, change=half_done), out, skip_unlabelled=True)
    if is_of_release:
        shutil.rmtree(out / ".cryobench")
    cryobench.assess(lakes, labelled := label(points), out)
    assert sum(int(row["points"]) for row in rows_of(out / "assessment.csv")) == 200
    assert (out / "kept").exists() == is_of_release
    (out / "assessment.csv").write_text("mine")
    with pytest.raises(cryobench.CryobenchError, match="was edited"):
        cryobench.assess(lakes, labelled, out)
    cryobench.assess(lakes, labelled, out, force=True)
    assert b"mine" in contents(out / "kept").values()


def test_a_table_by_zone_is_never_lost_nor_left_stale(lakes, points, tmp_path):
    out, table = tmp_path / "out", "assessment.zones.csv"
    west, east = (
        write_polygons(tmp_path / f"{col}.gpkg", [block(0, col, 50, col + 50)], CRS, name=[col])
        for col in (0, 50)
    )
    cryobench.assess(lakes, labelled := label(points), out, zones=west)
    of_west = contents(out)[table]
    for zones in None, west:
        cryobench.assess(lakes, labelled, out, zones=zones)
        assert (contents(out)[table], (out / "kept").exists()) == (of_west, False)
    cryobench.assess(lakes, labelled, out, zones=east)
    of_east = contents(out)[table]
    cryobench.assess(lakes, label(points, ("lake", "lake")), out)
    assert table not in contents(out)
    assert {*contents(out / "kept").values()} == {of_west, of_east}


@pytest.mark.parametrize("place", PLACES)
def test_points_come_back_to_their_pixels_however_the_map_is_placed(tmp_path, place):
    values = np.random.default_rng(0).integers(2, size=(48, 48))
    path = write_classes(tmp_path / "a.tif", values, place=PLACES[place])
    points = cryobench.sample(path, 80, tmp_path / "p.gpkg")
    found = cryobench.assess(path, points, reference=path)
    assert found.overall[0] == pytest.approx(1)
    assert found.classes[1]["share"] == pytest.approx(values.mean(), rel=1e-3)


def test_a_map_that_was_edited_in_a_gis(tmp_path, cli):
    values = np.where(MAPPED == 255, -9999, MAPPED.astype(np.float32))
    write_raster(path := tmp_path / "edited.tif", values[None], nodata=-9999, **PLACE)
    sample = "sample", path, "-n", 60, "-o", tmp_path / "p.gpkg"
    assert "--classes land,lake" in cli(*sample).err
    assert "holds the value 1" in cli(*sample, "--classes", "land").err
    assert cli(*sample, "--classes", "land, lake").status == 0
    assert set(MAPPED[pixels_of(tmp_path / "p.gpkg")]) == {0, 1}


def test_intervals_cover_the_glaciers_of_everest(real_data, tmp_path):
    """The map is a threshold of brightness, which takes snow for ice and misses debris."""
    folder = real_data("everest_landsat_rgi")
    outlines = next(folder.glob("*.gpkg"))
    with rasterio.open(next(folder.glob("*_RGB.tif"))) as file:
        mapped, place = (
            (file.read(3) > 200).astype(int),
            {"crs": file.crs, "transform": file.transform},
        )
    project = Transformer.from_crs(4326, place["crs"], always_xy=True).transform
    shapes = shapely.transform(shapely.from_wkb(read(outlines)[2]), project, interleaved=False)
    truth = rasterize(shapes, mapped.shape, transform=place["transform"])
    path = write_classes(tmp_path / "everest.tif", mapped, ("other", "glacier"), place)
    assert cryobench.assess(path, outlines).classes[1]["share"] == pytest.approx(
        truth.mean(), abs=1e-4
    )
    with open_map(path) as file:
        rows, cols, _ = draw(file, 40_000, np.random.default_rng(0))
    covered = []
    for own in np.split(np.arange(len(rows)), 200):
        counts = np.bincount((2 * mapped + truth)[rows[own], cols[own]], minlength=4).reshape(2, 2)
        _, low, high = Stratified(counts, np.bincount(mapped.ravel())).areas
        covered.append(low[1] < truth.sum() < high[1])
    assert np.mean(covered) >= 0.93
