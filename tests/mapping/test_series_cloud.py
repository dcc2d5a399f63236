"""Cloud that no mask hid, in a series."""

import json
from datetime import date

import numpy as np
import pytest
import rasterio
import shapely

import cryobench
from cryobench.analysis.timeseries.cloud import Screen
from tests.mapping.test_series import FJORD, LAKE, fjord, hidden, lake_areas, write_years
from tests.support.maps import CRS, block, on_grid, rows_of
from tests.support.outlines import write_polygons


def screened(values):
    count = values.shape[1]
    screen = Screen(365.0 * np.arange(count), np.zeros(count, bool))
    return screen(values, 0.02 * np.median(values, axis=1).clip(1))


# x marks a date that is left out, and ? one that is named.
@pytest.mark.parametrize(
    "series",
    [
        "10 10 5x 10 6x 10 10",
        "10 5x 10 5x 10",
        "10 5x 5x 10 10",
        "10 10 6x 4x 5x 3x 10 10 10 10",
        "10 10 15x 10 5x 10 10",
        "10 12 7x 16 10x 20 22",
        "5? 10 5x 10 10 10",
        "5? 10 10 10 10 16?",
        "10 12 14 16 18 20 12?",
        "10 10 10 5x 10 0 0 0 0",
        "10 10 10 10 0 6x 0 0 0",
        "10 10 10 10 0 0 0 0",
        "10 10 10 10 10 0? 0?",
        "10 20 30 40 0 0 0 0",
        "10 10 0x 10 10 10 0 0 0 0",
        "10 10 10 10 10 10 20 20 20 10x 20",
        "5? 10 10 10 10 5?",
        "10 10 10 10 5x 10 6?",
        "10 10 10 0? 2? 4? 6? 8? 10 10 10",
        "10 10 10 5 0 0 0",
        "1 3? 6? 10? 1 1 1 1",
        "0 0 5? 10? 0 0 0 0",
        "0 4? 8? 10? 0 0 0 0",
        "2 4? 7? 10? 2 2 2 2 2",
        "0 0 0 0 0 2? 7? 10? 6? 1? 0 0 0 0",
        "10 10 10 7x 3x 10 10 10",
        "10 10 10 8x 4x 2x 6x 10 10 10",
        "100 67 45 30 20",
        "63 79 94 112 133 154 175 201 229 253",
        "10 20 30 40 30 20 10",
    ],
)
def test_which_dates_stand_out(series):
    values = [float(word.rstrip("x?")) for word in series.split()]
    [cloudy], [doubtful] = screened(np.array([values]))
    found = (
        f"{v:g}{'x' * int(c)}{'?' * int(d)}"
        for v, c, d in zip(values, cloudy, doubtful, strict=True)
    )
    assert " ".join(found) == series


@pytest.mark.parametrize("count", [5, 12, 30])
def test_clear_dates_stay_and_cloudy_ones_go(count):
    rng = np.random.default_rng(0)
    assert not screened(rng.exponential(size=(300, count)).cumsum(axis=1)).cloudy.any()
    values = rng.normal(100, 3, (300, count))
    assert screened(values).cloudy.mean() < 0.005
    values[:, 2] /= 2
    assert screened(values).cloudy[:, 2].mean() > 0.9


def painted(values, value, *where):
    values = values.copy()
    values[where] = value
    return values


def test_cloud_is_left_out_for_its_zone_and_can_be_put_back(tmp_path, cli):
    lakes = painted(LAKE, 1, np.s_[50:55], np.s_[10:16])
    pond_halved = painted(lakes, 0, np.s_[50:55], np.s_[10:13])
    lake_grown = painted(lakes, 1, np.s_[40:45], np.s_[30:70])
    gap = hidden(lakes, np.s_[40:42], np.s_[30:40])
    write_years(tmp_path, [lakes, pond_halved, lakes, lake_grown, gap, lakes, lakes])
    shapes = [block(5, 25, 48, 75), block(49, 5, 58, 20)]
    zones = write_polygons(tmp_path / "z.gpkg", shapes, CRS, name=["lake", "pond"])
    found = cryobench.series(tmp_path, zones=zones, change=["2002-08-01", "2007-08-01"])
    # Neither cloud fills the gap of 2005, and the pond's does not count in the whole.
    assert lake_areas(found, "lake") == [12, 12, 12, None, 12, 12, 12]
    assert lake_areas(found, "pond") == [0.3, None, 0.3, 0.3, 0.3, 0.3, 0.3]
    assert lake_areas(found) == [12.3, 12.3, 12.3, None, 12.3, 12.3, 12.3]
    assert {row["direction"] for row in found.trends} == {"unchanged"}
    assert "2002-08-01 (pond), 2004-08-01 (the whole, lake)" in "".join(found.warnings)
    assert found.change.pixels["gain"] == 0
    assert found.change.observed < 1
    with rasterio.open(found.change.path) as file:
        assert file.read(1)[[52, 20], [11, 50]].tolist() == [255, 3]

    assert cli("series", tmp_path, "--zones", zones, "--keep", "2004-08-01").status == 0
    unused = {(r["date"], r["zone"]) for r in rows_of(tmp_path / "series.csv") if r["why_not_used"]}
    assert unused == {("2002-08-01", "pond")}
    assert lake_areas(cryobench.series(tmp_path, zones=zones, keep="all"), "pond")[1] == 0.15


def test_cloud_that_is_smaller_than_a_year_of_growth(tmp_path):
    maps = [painted(0 * LAKE, 1, np.s_[10:40], np.s_[: 20 + 10 * n]) for n in range(7)]
    maps[3][15:30, 5:15] = 0
    write_years(tmp_path, maps)
    assert list(cryobench.series(tmp_path).unused) == [date(2004, 8, 1)]


def test_an_odd_last_date_stays_and_the_trend_is_given_both_ways(tmp_path, cli):
    maps = [painted(0 * LAKE, 1, np.s_[10:20], np.s_[: 40 + 5 * n]) for n in range(6)]
    write_years(tmp_path, [*maps, 0 * LAKE])
    outcome, row = cli("series", tmp_path), rows_of(tmp_path / "series.trends.csv")[1]
    assert "real change or cloud that no mask hid: 2007-08-01" in outcome.err
    assert "the map of change rests on 2007-08-01" in outcome.err
    for text in outcome.out, (tmp_path / "series.html").read_text():
        assert "Without 2007-08-01, which may be cloud: +0.500 km2 a year" in text
    assert float(row["rate"]) == pytest.approx(-0.25, abs=0.001)
    assert float(row["rate_without"]) == pytest.approx(0.5, abs=0.001)
    assert (row["direction"], row["direction_without"]) == ("cannot be told", "grows")


def lake_of(columns):
    return painted(0 * LAKE, 1, np.s_[10:20], np.s_[:columns])


@pytest.mark.parametrize("is_nested", [True, False])
def test_a_lake_that_fills_and_drains_is_told_from_passing_patches(tmp_path, cli, is_nested):
    maps = [lake_of(10) for _ in range(8)]
    for n, columns in (1, 20), (2, 40), (3, 60):
        top = 10 if is_nested else 10 + 10 * n
        maps[n][top : top + 10, 10:columns] = 1
    write_years(tmp_path, maps)
    outcome, row = cli("series", tmp_path), rows_of(tmp_path / "series.trends.csv")[1]
    named = "2002-08-01, 2003-08-01, 2004-08-01"
    if is_nested:
        assert (row["dates"], row["doubtful_dates"], row["cloudy_dates"]) == ("8", named, "")
        rate = np.polyfit(range(8), [1, 2, 4, 6, 1, 1, 1, 1], 1)[0]
        assert float(row["rate"]) == pytest.approx(rate, rel=0.01)
    else:
        assert (row["dates"], row["doubtful_dates"], row["cloudy_dates"]) == ("5", "", named)
        assert named in row["warnings"]
        assert "0 km2 a year, from 5 dates. It is unchanged on those, with 3 dates" in outcome.out


def test_what_recurs_each_august_stays_and_other_cloud_goes():
    days = [date(2015 + year, month, 15).toordinal() for year in range(6) for month in (6, 7, 8, 9)]
    values = np.tile([3.0, 3, 8, 3], 6)
    values[12] = 0
    screen = Screen(np.array(days, float), np.zeros(24, bool))
    [cloudy], [doubtful] = screen(values[None], np.array([0.1]))
    assert np.flatnonzero(cloudy).tolist() == [12]
    assert np.flatnonzero(doubtful).tolist() == list(range(2, 24, 4))


@pytest.mark.parametrize("dates", [([1, 3, 5], [2, 4, 6]), ([1, 4, 6], [2, 5])])
def test_the_cloud_of_zones_puts_no_blame_on_the_clear_dates_of_the_whole(tmp_path, dates):
    maps = np.array([painted(lake_of(40), 1, np.s_[40:50], np.s_[:40])] * 8)
    maps[dates[0], 10:20, 15:] = maps[dates[1], 40:50, 15:] = 0
    write_years(tmp_path, maps)
    shapes = [block(0, 0, 30, 60), block(30, 0, 60, 60)]
    zones = write_polygons(tmp_path / "z.gpkg", shapes, CRS, name=["north", "south"])
    found = cryobench.series(tmp_path, zones=zones)
    assert {day.year - 2001 for day in found.unused} == {*dates[0], *dates[1]}
    assert not any(row["doubtful"] for row in found.areas)
    assert not [told for told in found.warnings if "map of change" in told]
    rows = {row["zone"]: row for row in found.trends}
    for zone, own in zip(("north", "south"), dates, strict=True):
        assert rows[zone]["cloudy_dates"] == ", ".join(f"{2001 + n}-08-01" for n in own)
        assert rows[zone]["cloudy_dates"] in rows[zone]["warnings"]


def test_two_doubtful_ends_give_one_warning_of_the_map_of_change(tmp_path):
    write_years(tmp_path, map(lake_of, (20, 40, 40, 40, 40, 64)))
    [told] = cryobench.series(tmp_path).change.warnings
    assert "2001-08-01 and 2006-08-01" in told


def test_cloud_on_a_front(tmp_path):
    fronts = 100, 96, 92, 60, 84, 100, 76, 72
    write_years(tmp_path, map(fjord, fronts), FJORD, FRONT=json.dumps(FJORD[1:]))
    line = on_grid(shapely.LineString([(18, 30), (108, 30)]))
    found = cryobench.series(tmp_path, centre_line=write_polygons(tmp_path / "a.gpkg", [line], CRS))
    assert [row["date"].year for row in found.fronts if not row["used"]] == [2004, 2006]
    assert found.trends[-1]["rate"] == pytest.approx(-400, rel=0.01)
    assert found.trends[-1]["direction"] == "retreats"
