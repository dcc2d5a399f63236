"""A series' dates, passes and places, from maps whose areas are known."""

import json
import re

import numpy as np
import pytest
from rasterio.transform import from_origin

import cryobench
from cryobench.core.errors import DataError, SettingsError
from tests.support.maps import CRS, block, rows_of, write_classes
from tests.support.outlines import write_polygons

RADAR = json.dumps({"is_radar": True})


def lake(columns):
    """Of 0.2 km2 a column."""
    values = np.zeros((40, 60), np.uint8)
    values[10:30, 5 : 5 + columns] = 1
    return values


def east(columns):
    return {"crs": CRS, "transform": from_origin(1000 + 100 * columns, 9000, 100, 100)}


def rates(found):
    return {r["zone"]: round(r["rate"], 2) for r in found.trends if r["class"] == "lake"}


def test_a_change_of_orbit_is_no_change(tmp_path, cli):
    for year in range(2015, 2023):
        clock, columns = ("001130", 30) if year < 2019 else ("121350", 20)
        write_classes(tmp_path / f"a_{year}0801T{clock}.tif", lake(columns), PASS=RADAR)
    assert "0 km2 a year, from 8 dates, within 2 passes" in cli("series", tmp_path).out
    rows = [row for row in rows_of(tmp_path / "series.csv") if row["class"] == "lake"]
    assert [row["pass"] for row in rows] == ["00:11 UTC"] * 4 + ["12:13 UTC"] * 4
    assert {row["used"] for row in rows} == {"true"}
    assert (tmp_path / "series.html").read_text().count("12:13 UTC") > 4
    assert [path.name for path in tmp_path.glob("change*tif")] == [
        "change_2015-08-01_2018-08-01.tif"
    ]
    step = np.polyfit(range(8), [6] * 4 + [4] * 4, 1)[0]
    assert rates(cryobench.series(tmp_path, passes="none")) == {"all": round(step, 2)}


@pytest.mark.parametrize(
    ("one", "other", "passes"),
    [
        ("LC08_L2SP_140041_{}0801_20240101_02_T1", "S2B_T45RVL_{}0801T044709_L2A", None),
        ("S1_asc_{}-08-01", "S1_desc_{}-08-01", None),
        ("S1A_IW_{}0801T001130_DVP_RTC20_G_gpufed_5E3C", "S1A_IW_{}0801T001940_DVP_RTC20", None),
        ("drone_{}-08-01", "plane_{}-08-01", "^[a-z]+"),
    ],
)
def test_growth_is_measured_within_passes(tmp_path, one, other, passes):
    for n in range(8):
        name, level = (one, 30) if n in (0, 1, 2, 4) else (other, 10)
        write_classes(tmp_path / f"{name.format(2015 + n)}.tif", lake(level + n))
    assert rates(cryobench.series(tmp_path, passes=passes)) == {"all": 0.2}
    with pytest.raises(SettingsError, match="finds nothing in"):
        cryobench.series(tmp_path, passes="kite")


def test_an_earlier_version_s_first_date_is_not_believed(tmp_path, cli):
    doubt = "it has no date. Choose with --date-format"
    for n in range(3):
        name = f"export_2023-01-1{n}_lake_{2019 + n}-08-30.tif"
        write_classes(tmp_path / name, lake(10 + 2 * n), DATE=f"2023-01-1{n}", WARNINGS=doubt)
    refusal = " ".join(cli("series", tmp_path).err.split())
    [written] = re.findall(r"'([^']+)' for 2019-08-30", refusal)
    outcome = cli("series", tmp_path, "--date-format", written)
    assert "+0.400 km2 a year" in outcome.out
    assert "--date-format" not in outcome.err


def test_a_map_that_was_dated_alone_settles_the_others(tmp_path):
    for name in "a_02-01-2021", "a_03-01-2022":
        write_classes(tmp_path / f"{name}.tif", lake(9), PASS='{"time": null}')
    with pytest.raises(DataError, match="2021-01-02 or 2021-02-01"):
        cryobench.series(tmp_path)
    write_classes(tmp_path / "a_15-01-2020.tif", lake(9), PASS='{"time": null}', DATE="2020-01-15")
    assert {row["date"].month for row in cryobench.series(tmp_path).areas} == {1}


def test_two_tiles_across_midnight_are_one_date(tmp_path):
    for n, second in enumerate(["0831T000004", "0830T235909", "0831T000004"]):
        first = "0830T235856" if n == 1 else "0830T235951"
        write_classes(tmp_path / f"a_{2019 + n}{first}.tif", lake(10 + n))
        write_classes(tmp_path / f"b_{2019 + n}{second}.tif", lake(10 + n), place=east(60))
    found = cryobench.series(tmp_path)
    assert (rates(found), found.trends[0]["dates"]) == ({"all": 0.4}, 3)


@pytest.mark.parametrize(("day", "total"), [("01", {"all": -0.2}), ("09", {})])
def test_each_place_has_its_series_though_their_padding_overlaps(tmp_path, cli, day, total):
    for n in range(4):
        for name, columns, left in ("01_imja", 10 + n, 0), (f"{day}_tsho_rolpa", 20 - 2 * n, 40):
            values = lake(columns)
            values[:, 30:] = 255
            write_classes(tmp_path / f"S_{2015 + n}08{name}.tif", values, place=east(left))
    write_classes(tmp_path / "S_stray_2016-08-01.tif", lake(5), place=east(900))
    write_polygons(tmp_path / "z.gpkg", [block(0, 0, 20, 30)], CRS, name=["north"])
    found = cryobench.series(tmp_path, zones=tmp_path / "z.gpkg", zone_field="name")
    assert rates(found) == {"imja": 0.2, "north": 0.1, "tsho_rolpa": -0.4} | total
    assert "no other date shows their ground: S_stray_2016-08-01.tif" in found.warnings[0]
    page = found.page.read_text()
    assert "show 2 separate places" in page
    assert all((tmp_path / link).is_file() for link in re.findall(r'<a href="(.+?)"', page))
    assert "  tsho_rolpa: -0.400 km2 a year" in cli("series", tmp_path).out


def test_the_wavering_edge_of_a_shadow_costs_no_date(tmp_path):
    for n in range(5):
        values = lake(10 + n)
        values[:, : 4 if n == 2 else 6] = 255
        write_classes(tmp_path / f"a_{2015 + n}-08-01.tif", values)
    found = cryobench.series(tmp_path)
    assert (rates(found), found.unused) == ({"all": 0.2}, {})
