"""Cloud that no mask hid, in a series."""

import json
from datetime import date

import numpy as np
import pytest
import rasterio
import shapely

import cryobench
from cryobench.mapping.series.cloud import Screen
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


def test_cloud_on_a_front(tmp_path):
    fronts = 100, 96, 92, 60, 84, 100, 76, 72
    write_years(tmp_path, map(fjord, fronts), FJORD, FRONT=json.dumps(FJORD[1:]))
    line = on_grid(shapely.LineString([(18, 30), (108, 30)]))
    found = cryobench.series(tmp_path, centre_line=write_polygons(tmp_path / "a.gpkg", [line], CRS))
    assert [row["date"].year for row in found.fronts if not row["used"]] == [2004, 2006]
    assert found.trends[-1]["rate"] == pytest.approx(-400, rel=0.01)
    assert found.trends[-1]["direction"] == "retreats"
