import json
import re
import shutil
from datetime import date, timedelta

import numpy as np
import pytest
import rasterio
import shapely
from pyogrio.raw import read
from rasterio import Affine
from rasterio.warp import calculate_default_transform, reproject

import cryobench
from cryobench.analysis.timeseries import areas as series_areas
from cryobench.analysis.timeseries import tables
from cryobench.datasets.synthetic import write_raster
from tests.support.maps import CRS, GRID, PLACE, block, on_grid, rows_of, write_classes
from tests.support.outlines import write_polygons

FJORD = ("rock", "ice", "sea")
LAKE = np.zeros((60, 100), np.uint8)
LAKE[10:40, 30:70] = 1


def lake_areas(found, zone="all"):
    own = [row for row in found.areas if (row["zone"], row["class"]) == (zone, "lake")]
    return [round(row["area_km2"], 2) if row["used"] else None for row in own]


def write_years(folder, maps, *classes, **tags):
    for year, values in enumerate(maps, 2001):
        write_classes(folder / f"a_{year}-08-01.tif", values, *classes, **tags)


def numbers(rows, column):
    return [round(float(row[column]), 2) if row[column] else None for row in rows]


def hidden(values, *where):
    values = values.copy()
    values[where] = 255
    return values


def fjord(front):
    """40 px wide. The ice reaches `front` px at its sides, and 6 px less in the middle."""
    rows, cols = np.mgrid[:60, :120] + 0.5
    values = np.where(cols < front - 6 * (1 - ((rows - 30) / 20) ** 2), 1, 2)
    values[:10] = values[50:] = 0
    values[28:33, 110:113] = 1
    return values.astype(np.uint8)


def test_gaps_never_pass_for_change(tmp_path, cli):
    clouded = LAKE.copy()
    clouded[45:, :40] = 1
    maps = LAKE, hidden(LAKE, np.s_[5::9]), hidden(LAKE, np.s_[:35]), LAKE, hidden(LAKE, ...)
    write_years(tmp_path, maps)
    write_classes(tmp_path / "a_2006-08-01.tif", clouded, UNFAMILIAR="0.1")
    write_raster(tmp_path / "imagery_2007-08-01.tif", np.zeros((3, 9, 9), np.uint8), **PLACE)
    outcome = cli("series", tmp_path)
    assert outcome.status == 0, outcome.err
    assert "Area of lake: 0 km2 a year" in outcome.out
    rows = [row for row in rows_of(tmp_path / "series.csv") if row["class"] == "lake"]
    assert list(rows[0])[:6] == ["date", "zone", "class", "area_km2", "observed", "used"]
    assert [row["used"] for row in rows] == ["true", "true", "false", "true", "false", "false"]
    assert numbers(rows, "area_km2") == [12, 12, None, 12, None, None]
    assert numbers(rows, "seen_km2") == [12, 10.8, 2, 12, None, 18]
    assert [float(row["observed"]) for row in rows] == pytest.approx([1, 53 / 60, 25 / 60, 1, 0, 1])
    assert float(rows[1]["filled_km2"]) == pytest.approx(3 * 0.4)
    page = (tmp_path / "series.html").read_text()
    assert page.count("<img") == 6
    assert "Not used: 41.7 % observed" in page
    assert "Not used: 10.0 % unlike any pixel in training" in page
    links = {*re.findall(r'(?:src|href)="(?!data:|#)(.+?)"', page)}
    written = {path.name for path in tmp_path.iterdir()}
    assert links >= {"series.csv", "series.trends.csv", "series.methods.md", "a_2006-08-01.tif"}
    assert links <= written
    assert lake_areas(cryobench.series(tmp_path, skip=["20010801"]))[:4] == [None, None, None, 12]


def test_a_zone_that_is_never_wholly_seen_has_no_whole_area(tmp_path, cli):
    write_years(tmp_path, [hidden(LAKE, np.s_[10:13])] * 3)
    zones = write_polygons(tmp_path / "z.gpkg", [block(10, 30, 40, 70)], CRS, name=["lake"])
    assert (
        "on the 90.0 % of it that was ever observed"
        in cli("series", tmp_path, "--zones", zones).out
    )
    rows = [r for r in rows_of(tmp_path / "series.csv") if r["zone"] == r["class"] == "lake"]
    assert (numbers(rows, "area_km2"), numbers(rows, "seen_km2")) == ([None] * 3, [10.8] * 3)


def test_each_zone_is_said_to_grow_or_shrink(tmp_path, cli):
    rng, maps = np.random.default_rng(0), np.zeros((12, 60, 100), np.uint8)
    for n, values in enumerate(maps):
        sizes = 2000 * 0.2 ** (n / 11), 500 + 100 * n, 1000 + rng.normal(0, 20)
        for zone, size in zip(values.reshape(3, -1), sizes, strict=True):
            zone[: round(size)] = 1
    write_years(tmp_path, maps)
    shapes = [block(top, 0, top + 20, 100) for top in (0, 20, 40)]
    zones = write_polygons(tmp_path / "z.gpkg", shapes, CRS, name=["a", "b", "c"])
    outcome, rows = (
        cli("series", tmp_path, "--zones", zones),
        rows_of(tmp_path / "series.trends.csv"),
    )
    assert [(row["direction"], row["shape"], row["dates"]) for row in rows[3::2]] == [
        ("shrinks", "not straight", "12"),
        ("grows", "", "12"),
        ("cannot be told", "", "12"),
    ]
    for text in outcome.out, (tmp_path / "series.html").read_text():
        for words in (
            "It shrinks. The change is not straight",
            "It grows",
            "direction cannot be told",
        ):
            assert words in text


def test_an_interval_is_not_rounded_to_zero_beside_a_direction():
    row = dict.fromkeys(tables.TREND_COLUMNS) | {"unit": "m a year", "direction": "advances"}
    assert "+0.04 to +199.96" in tables.rate_in_words(
        row | {"rate": 100, "low": 0.04, "high": 199.96}
    )


def test_the_warnings_of_maps_reach_their_series(tmp_path, cli):
    write_years(tmp_path, [LAKE] * 3, WARNINGS="the model is <unfit>")
    for year, metres in (2002, 10), (2003, 15):
        told = f"the model is <unfit>; resampled from {metres} m"
        write_classes(tmp_path / f"a_{year}-08-01.tif", LAKE, WARNINGS=told)
    found = cryobench.series(tmp_path)
    assert found.warnings == [
        "every date: the model is <unfit>",
        "2003-08-01, and likewise 2002-08-01: resampled from 15 m",
    ]
    assert [one.code for one in found.diagnostics] == ["of a map"] * 2
    assert found.trends[1]["warnings"] == "; ".join(found.warnings)
    assert rows_of(tmp_path / "series.csv")[-1]["warnings"] == told
    assert "Every date: the model is &lt;unfit&gt;" in found.page.read_text()
    with rasterio.open(found.change.path) as file:
        assert "2003-08-01: resampled from 15 m" in file.tags()["WARNINGS"]
    assert cli("series", tmp_path).err.count("<unfit>") == 1


@pytest.mark.parametrize("name", ["series.csv", "change_2001-08-01_2002-08-01.tif"])
def test_an_output_that_she_edited_is_hers(tmp_path, cli, name):
    write_years(tmp_path, [LAKE] * 2)
    cryobench.series(tmp_path)
    (tmp_path / name).write_bytes(hers := (tmp_path / name).read_bytes() + b"hers")
    assert f"{name} was edited" in cli("series", tmp_path).err
    assert (tmp_path / name).read_bytes() == hers
    assert cli("series", tmp_path, "--force").status == 0
    assert (tmp_path / "kept" / name).read_bytes() == hers != (tmp_path / name).read_bytes()


def test_a_series_with_no_record_is_kept_and_her_own_table_stops_it(tmp_path, cli):
    write_years(tmp_path, [LAKE] * 3)
    (tmp_path / "series.csv").write_text("my own")
    assert "is not from this command" in cli("series", tmp_path).err
    (tmp_path / "series.csv").unlink()
    cryobench.series(tmp_path, change=["2001-08-01", "2002-08-01"])
    before = cryobench.series(tmp_path).page.read_bytes()
    shutil.rmtree(tmp_path / ".cryobench")
    write_classes(tmp_path / "a_2003-08-01.tif", 1 - LAKE)
    assert cli("series", tmp_path).status == 0
    assert (tmp_path / "kept/series.html").read_bytes() == before
    assert len(list(tmp_path.glob("change_*.tif"))) == 2


def test_a_snout_that_is_never_seen_again_does_not_stand_still(tmp_path):
    for year, end in (2001, 95), (2002, 90), (2003, 85):
        values = np.zeros((60, 100), np.uint8)
        values[25:35, :end] = 1
        values[20:40, 82:] = values[20:40, 82:] if year == 2001 else 255
        write_classes(tmp_path / f"a_{year}-08-01.tif", values)
    found = cryobench.series(tmp_path)
    assert lake_areas(found) == [9.5, None, None]
    assert found.trends[1]["rate"] is None


def test_three_footprints_narrow_the_ground_and_one_odd_of_many_does_not(tmp_path):
    for year, left in (2001, 0), (2002, 10), (2003, 20):
        place = {"crs": CRS, "transform": GRID @ Affine.translation(left, 0)}
        write_classes(tmp_path / f"a_{year}.tif", LAKE[:, left : left + 60], place=place)
    assert lake_areas(cryobench.series(tmp_path)) == [9, 9, 9]
    for year in range(2002, 2008):
        write_classes(tmp_path / f"a_{year}.tif", LAKE)
    assert lake_areas(cryobench.series(tmp_path)) == [None] + [12] * 6


def test_a_front_that_leaves_a_part_of_its_box_is_not_filled_in(tmp_path):
    values = np.tile(np.where(np.arange(100) < 60, 1, 2), (60, 1))
    write_classes(tmp_path / "a_2001-08-01.tif", values, FJORD)
    values[20:25, 10:] = 2
    write_classes(tmp_path / "a_2002-08-01.tif", values, FJORD)
    box = write_polygons(tmp_path / "box.gpkg", [block(10, 20, 40, 90)], CRS)
    found = cryobench.series(tmp_path, box=box, front=["ice", "sea"])
    assert [row["position_m"] for row in found.fronts] == pytest.approx(
        [4000, 4000 * 25 / 30], abs=9
    )


def test_like_ground_is_compared_with_like(tmp_path, monkeypatch):
    monkeypatch.setattr(series_areas, "VALUES_AT_ONCE", 1)
    east = {"crs": CRS, "transform": GRID @ Affine.translation(50, 0)}
    write_classes(tmp_path / "a_2001.tif", LAKE[:, :80])
    write_classes(tmp_path / "a_2002.tif", LAKE[:, 50:], place=east)
    found = cryobench.series(tmp_path)
    assert lake_areas(found) == [6, 6]
    assert (found.change.pixels["loss"], found.change.observed) == (0, pytest.approx(0.3))
    assert "the 30.0 % of it" in "".join(found.warnings)

    # Two tiles of one day, and a scene in another projection.
    write_classes(tmp_path / "b_2002.tif", LAKE[:, :60])
    bounds = rasterio.transform.array_bounds(60, 100, GRID)
    grid, width, height = calculate_default_transform(
        CRS, "EPSG:3976", 100, 60, *bounds, resolution=97
    )
    warped = np.full((height, width), 255, np.uint8)
    reproject(
        LAKE, warped, GRID, src_crs=CRS, dst_transform=grid, dst_crs="EPSG:3976", dst_nodata=255
    )
    write_classes(tmp_path / "a_2003.tif", warped, place={"crs": "EPSG:3976", "transform": grid})
    assert lake_areas(cryobench.series(tmp_path)) == pytest.approx([12, 12, 12], rel=0.03)


@pytest.fixture(scope="module")
def retreat(tmp_path_factory):
    """400 m a year for 12 years. Most dates have a cloud, and the last one's lies on the front."""
    folder, rng = tmp_path_factory.mktemp("retreat"), np.random.default_rng(1)
    rows, cols = np.mgrid[:60, :120]
    for step in range(24):
        days = 183 * step + int(rng.integers(60))
        values = fjord(front := 100 - 4 * days / 365.25 + rng.normal(0, 0.4))
        row, col, radius = rng.uniform((0, 0, 0), (60, 120, 28)) if step < 23 else (30, front, 15)
        values[np.hypot(rows - row, cols - col) < radius] = 255
        name = f"fjord_{date(2000, 1, 1) + timedelta(days)}.tif"
        write_classes(folder / name, values, FJORD, FRONT=json.dumps(FJORD[1:]))
    # Drawn from the sea, and slanting, so that it is longer than the retreat by a known factor.
    line = on_grid(shapely.LineString([(118, 32), (18, 28)]))
    write_polygons(folder / "line.gpkg", [line], CRS, name=["<flow>"])
    write_polygons(folder / "box.gpkg", [block(5, 20, 55, 119)], CRS)
    return folder, cryobench.series(
        folder, centre_line=folder / "line.gpkg", box=folder / "box.gpkg"
    )


def test_a_known_retreat_under_cloud(retreat):
    _, found = retreat
    trends = {(row["zone"], row["class"]): row for row in found.trends}
    for key, rate in {
        ("all", "ice"): -0.4 * 4,
        ("<flow>", "front position"): -400,
        ("box", "front position"): -400,
    }.items():
        assert trends[key]["low"] < rate < trends[key]["high"]
        assert trends[key]["rate"] == pytest.approx(rate, rel=0.02)
        assert 10 < trends[key]["dates"] < 24
    assert "of the outlines hidden" in list(found.unused.values())[-1]
    for row in found.fronts:
        front = 10_000 - 400 * (row["date"] - date(2000, 1, 1)).days / 365.25
        start = {"<flow>": 1800 + 600, "box": 2000 + 400}[row["front"]]
        assert row["position_m"] == (pytest.approx(front - start, abs=170) if row["used"] else None)


def test_the_fronts_are_in_a_geopackage(retreat, cli):
    folder, found = retreat
    path = folder / "series.fronts.gpkg"
    *_, lines, (days, _) = read(path, layer="fronts")
    *_, points, (dates, names, metres) = read(path, layer="positions")
    assert metres.tolist() == pytest.approx(
        [r["position_m"] for r in found.fronts if r["used"]], abs=0.01
    )
    lines, points = shapely.from_wkb(lines), shapely.from_wkb(points)
    for day, point in zip(dates[names == "<flow>"], points[names == "<flow>"], strict=True):
        assert shapely.distance(lines[days == day], point).min() < 210
    page = found.page.read_text()
    assert "&lt;flow&gt;" in page
    assert "<flow>" not in page
    with path.open("ab") as file:
        file.write(b"edited")
    assert "was edited" in cli("series", folder).err


def test_gain_loss_and_unobserved(tmp_path, cli):
    later = hidden(np.roll(LAKE, 10, axis=1), np.s_[:15])
    for name, values in {"a_2001-08-01": LAKE, "a_2002-08-01": later, "a_2003-08-01": LAKE}.items():
        write_classes(tmp_path / f"{name}.tif", values)
    for _ in range(2):
        outcome = cli("series", tmp_path, "--change", "2002-08-01", "2001-08-01")
        assert "gain 2.500 km2, loss 2.500 km2; 75.0 % observed" in outcome.out
    with rasterio.open(tmp_path / "change_2001-08-01_2002-08-01.tif") as file:
        names = [file.tags().get(f"CLASS_{value}") for value in file.read(1)[20, [0, 35, 50, 75]]]
        assert (names, file.read(1)[12, 50]) == (["neither", "loss", "both", "gain"], 255)
    assert "nearest is of 2003-08-01" in cli("series", tmp_path, "--skip", "2003-08-02").err


@pytest.mark.usefixtures("any_pixel_size")
def test_a_series_takes_the_zones_of_its_maps(predict, scene, tmp_path):
    values = scene[0].astype(np.float32)
    clouded = np.where(np.arange(48) >= 30, np.nan, values)
    for year, own in enumerate([values, clouded, values], 2001):
        write_raster(tmp_path / f"a_{year}0801.tif", own, scene[1], **PLACE)
    shapes = [block(2, 2, 46, 10), block(2, 32, 46, 46)]
    zones = write_polygons(tmp_path / "z.gpkg", shapes, CRS, name=["west", "all"])
    predict(*tmp_path.glob("a_*"), "--zones", zones, "--buffer", 200, "--doubt")
    zones.unlink()
    found = cryobench.series(tmp_path / "maps")
    rows = [row for row in rows_of(tmp_path / "maps/zones.csv") if row["class"] == "lake"]
    rows.sort(key=lambda row: row["date"])
    west, east = (numbers(rows[n::2], "area_km2") for n in (0, 1))
    assert lake_areas(found, "west") == west
    assert lake_areas(found, "all (zone)") == [east[0], None, east[0]]
    assert found.areas[1]["bias_percent"] == float(rows[0]["bias_percent"])


def test_maps_with_no_place_are_followed_in_pixels(tmp_path):
    for year, front in (2001, 90), (2002, 80):
        write_classes(tmp_path / f"a_{year}-01-01.tif", fjord(front), FJORD, place={})
    for sign in (1, -1):
        line = shapely.LineString([(10, 30 * sign), (105, 30 * sign)])
        path = write_polygons(tmp_path / f"{sign}.geojson", [line])
        found = cryobench.series(tmp_path, centre_line=path, front=["ice", "sea"])
        assert [(r["position_m"], r["position_px"]) for r in found.fronts] == [
            (None, 74),
            (None, 64),
        ]
    assert [(r["area_km2"], r["pixels"]) for r in found.areas[::3]] == [(None, 2400)] * 2
    write_classes(tmp_path / "a_2003-01-01.tif", fjord(70)[1:], FJORD, place={})
    with pytest.raises(cryobench.CryobenchError, match="ground cannot be matched"):
        cryobench.series(tmp_path)


def test_what_could_pass_for_change_is_named(tmp_path, cli):
    write_classes(tmp_path / "a_2001-08-01.tif", LAKE, MODEL_SHA256="a")
    write_classes(tmp_path / "undated.tif", LAKE)
    assert "undated.tif: no date" in cli("series", tmp_path).err
    write_classes(tmp_path / "a_2002-08-01.tif", LAKE, MODEL_SHA256="a")
    write_classes(tmp_path / "a_2003-02-01.tif", LAKE, MODEL_SHA256="b")
    told = cli("series", tmp_path).err
    for words in (
        "lack of a date: undated.tif",
        "the model of a_2003-02-01.tif",
        "different seasons",
    ):
        assert words in told
    write_classes(tmp_path / "a_2002-08-01_corrected.tif", LAKE, UNFAMILIAR="0.025")
    write_raster(tmp_path / "a_2005-08-01.tif", LAKE[None], **PLACE)
    told = cli("series", tmp_path).err
    for words in ("corrected.tif show the same ground", "does: a_2005", "2002-08-01 (2.5 %)"):
        assert words in told
    assert "--front ice,water" in cli("series", tmp_path, "--box", "box.gpkg").err
    write_classes(tmp_path / "a_2004-08-01.tif", LAKE, ("lake", "land"))
    assert "a_2004-08-01.tif" in cli("series", tmp_path).err
