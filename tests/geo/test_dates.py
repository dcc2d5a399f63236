import re
from datetime import date, time

import pytest

from cryobench.core.errors import SettingsError
from cryobench.geo.dates import formatted_moment, overpass_dates, rough_date, settled
from cryobench.geo.sensors import acquisition_in


def dates_of(*names, written=None):
    return [str(own.date) for own in settled(list(map(acquisition_in, names)), names, written)]


@pytest.mark.parametrize(
    "name",
    [
        *("a_2019-08-30", "a20190830b", "a_2019_08_30", "a 2019.8.30", "a_20190830043511"),
        *("a_30-08-2019", "a_08-30-2019", "a_30082019", "a 30.8.2019", "a_30Aug2019"),
        *("30th August 2019", "Aug 30, 2019", "2019-aug-30", "a_doy2019242", "2019_doy242"),
        *("MOD10A1.A2019242.h25v06.061.2020123456789", "a_20190830T235950_20190831T000015"),
        "AST_L1T_00308302019050112_20250822173005",
        "LC08_L2SP_140041_20190830_20200826_02_T1",
        "S2B_MSIL2A_20190830T044709_N0500_R076_T45RVL_20230601T101010",
    ],
)
def test_one_day_however_it_is_written(name):
    assert acquisition_in(name).date == date(2019, 8, 30)


@pytest.mark.parametrize("name", ["tile_12_7_2019", "a_20191345", "a_120190830", "a_30-08-19"])
def test_no_date_is_guessed(name):
    assert not acquisition_in(name).moments


@pytest.mark.parametrize(
    ("name", "middle"),
    [
        *(("a_2019", (7, 1)), ("a_2019-03", (3, 15)), ("a_Oct2019", (10, 15))),
        *(("a 2019 May", (5, 15)), ("marsh_2019", (7, 1)), ("a_2019_2020", None), ("a2019", None)),
    ],
)
def test_a_year_or_month_stands_at_its_middle(name, middle):
    assert rough_date(name) == (middle and date(2019, *middle))


@pytest.mark.parametrize(
    ("name", "other", "days"),
    [
        ("x_2023-01-15_a_2019-08-30", "x_2023-02-17_a_2020-09-01", ["2023-02-17", "2020-09-01"]),
        ("a_20190701_20190930", "a_20200702_20200929", ["2020-07-02", "2020-09-29"]),
        ("a_02-01-2021", "b_03-04-2022", ["2022-04-03", "2022-03-04"]),
        ("9%_1Jul2019 to 2 August 2020", "3Jun2021 to 4 May 2022", ["2021-06-03", "2022-05-04"]),
    ],
)
def test_each_format_that_is_offered_serves_names_of_its_kind(name, other, days):
    assert dates_of(name, other) == ["None", "None"]
    offers = re.findall(r"'(.+?)' for ([\d-]{10})", acquisition_in(name).doubt(name))
    for (written, own), day in zip(offers, days, strict=True):
        assert dates_of(name, other, written=written) == [own, day]


def test_one_name_settles_the_order_unless_another_contradicts_it():
    assert dates_of("a_02-01-2021", "a_15-10-2020")[0] == "2021-01-02"
    assert dates_of("a_02-01-2021", "a_10-15-2020")[0] == "2021-02-01"
    assert dates_of("a_02-01-2021", "a_15-10-2020", "a_10-15-2020")[0] == "None"


def test_a_format_takes_no_part_of_a_number():
    assert formatted_moment("a_30-08-2019", "%d-%m-%y") is None
    assert formatted_moment("a_30-08-19", "%d-%m-%y").date == date(2019, 8, 30)
    found = formatted_moment("t201911_20190830043511", "%Y%m%d")
    assert found[:2] == (date(2019, 8, 30), time(4, 35, 11))
    for written in "%d-%m", "%Y-%q", "b_%Y":
        with pytest.raises(SettingsError, match="--date-format"):
            dates_of("a_2019", written=written)


@pytest.mark.parametrize(
    ("later", "day"), [("31T000004", 30), ("31T000000", 30), ("31T013900", 31), ("31T235940", 31)]
)
def test_an_overpass_is_one_date_across_midnight(later, day):
    taken = map(acquisition_in, [f"b_201908{later}", "a_20190830T235951"])
    assert overpass_dates(list(taken)) == [date(2019, 8, day), date(2019, 8, 30)]
