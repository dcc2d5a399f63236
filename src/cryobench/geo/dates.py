"""When a scene was taken and on which pass, and dates as people write them in names.

No date is guessed. A name that allows several keeps them all, until other names or the user choose.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta
from typing import NamedTuple

from cryobench.core.errors import SettingsError

# A satellite crosses a map's ground well within this, and takes longer to come round again.
LONGEST_OVERPASS = timedelta(minutes=30)
DAY_FIRST, MONTH_FIRST = "day first", "month first"

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_YEAR = r"(?P<Y>19[5-9]\d|20\d\d)"
_WORD = (
    r"(?<![a-z])(?P<b>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)(?![a-z])"
)
_DAY, _GAP = r"(?P<d>\d\d?)(?:st|nd|rd|th)?", r"[-_., ]{0,2}"
_CLOCK = (
    r"(?:(?:[T_ -]?(?P<hms>\d{6})(?:\.\d+)?|T(?P<hm>\d{4})"
    r"|[T_ ](?P<spaced>\d\d[:-]\d\d[:-]\d\d|\d\d:\d\d))(?!\d))?(?!\d)"
)
# The surer first, each with the order that it stands for if another is possible.
_FORMS = [
    (re.compile(rf"(?<!\d){form}{_CLOCK}", re.IGNORECASE), orders)
    for form, orders in (
        (rf"{_YEAR}(?P<gap>[-_. /]?)(?P<m>\d\d)(?P=gap)(?P<d>\d\d)", ()),
        (rf"{_DAY}{_GAP}{_WORD}{_GAP}{_YEAR}", ()),
        (rf"{_WORD}{_GAP}{_DAY}[-_., ]{{1,2}}{_YEAR}", ()),
        (rf"{_YEAR}{_GAP}{_WORD}{_GAP}{_DAY}", ()),
        (rf"(?P<d>\d\d)(?P<gap>[-_. ]?)(?P<m>\d\d)(?P=gap){_YEAR}", (DAY_FIRST, MONTH_FIRST)),
        # With single digits, underscores more often part a tile's row and column from a year.
        (rf"{_YEAR}(?P<gap>[-.])(?P<m>\d\d?)(?P=gap)(?P<d>\d\d?)", ()),
        (rf"(?P<d>\d\d?)(?P<gap>[-.])(?P<m>\d\d?)(?P=gap){_YEAR}", (DAY_FIRST, MONTH_FIRST)),
        (rf"(?:(?<![a-z])a|doy){_YEAR}(?P<j>\d{{3}})", ()),
        (rf"{_YEAR}[-_]?doy[-_]?(?P<j>\d{{3}})", ()),
    )
]
_CODES = {"Y": r"(?:19|20)\d\d", "y": r"\d\d", "j": r"\d{1,3}", "b": "[A-Za-z]{3}"}
_CODES |= {"B": "[A-Za-z]+"} | dict.fromkeys("mdHMS", r"\d\d?")
# Numbers that are written with nothing between them have all their digits.
_JOINED_CODES = _CODES | {"j": r"\d{3}"} | dict.fromkeys("mdHMS", r"\d\d")


class Moment(NamedTuple):
    """A day, with the time in UTC if that is known. `order` is how its numbers had to be read."""

    date: date
    time: "time | None" = None
    order: str = ""

    @classmethod
    def of(cls, when: datetime) -> "Moment":
        """Midnight exactly is how a day with no time is stored."""
        utc = when.replace(tzinfo=None) - (when.utcoffset() or timedelta())
        return cls(utc.date(), utc.time().replace(microsecond=0) if utc.time() != time() else None)


@dataclass(frozen=True)
class Acquisition:
    """`moments` are all that its name allows. `orbit` names the track, or its direction."""

    moments: tuple[Moment, ...] = ()
    sensor: str = ""
    orbit: str = ""
    is_radar: bool | None = None

    @property
    def moment(self) -> Moment | None:
        return self.moments[0] if len(self.moments) == 1 else None

    @property
    def date(self) -> date | None:
        return self.moment.date if self.moment else None

    def at(self, *moments: Moment) -> "Acquisition":
        return replace(self, moments=moments)

    def doubt(self, name: str) -> str:
        """If the name allows several dates: which, and how to choose."""
        if len(self.moments) < 2:
            return ""
        days = " or ".join(str(own.date) for own in self.moments)
        ways = " or ".join(f"{_format_of(name, own)!r} for {own.date}" for own in self.moments)
        return f"it could be of {days}. Choose with --date-format {ways}"


def moments_in(text: str) -> tuple[Moment, ...]:
    """The different days that it can be read to give. The end of an overpass is no second day."""
    found: list[Moment] = []
    for _, moment in sorted(_dates(text), key=lambda pair: pair[0].start()):
        if not any(moment.date == own.date or _are_close(moment, own) for own in found):
            found.append(moment)
    return tuple(found)


def rough_date(name: str) -> date | None:
    """The middle of the one year or month that it gives."""
    form = rf"(?<![a-z\d])(?:{_WORD}{_GAP})?{_YEAR}(?:[-_](?P<m>0[1-9]|1[0-2]))?(?![a-z\d])"
    name = re.sub(rf"(?i)(?<!\d){_YEAR}{_GAP}{_WORD}", r"_\g<b>_\g<Y>", name)
    if len(found := re.findall(form, name, re.IGNORECASE)) != 1:
        return None
    [(word, year, number)] = found
    month = MONTHS.index(word[:3].lower()) + 1 if word else int(number or 0)
    return date(int(year), month, 15) if month else date(int(year), 7, 1)


def without_dates(text: str) -> str:
    for match, _ in list(_dates(text)):
        text = text[: match.start()] + " " * len(match[0]) + text[match.end() :]
    return text


def _dates(text: str) -> Iterator[tuple[re.Match[str], Moment]]:
    for form, orders in _FORMS:
        for match in list(form.finditer(text)):
            readings = [own for order in orders or [""] if (own := _moment(match, order))]
            if len({own.date for own in readings}) < len(readings):
                readings = [readings[0]._replace(order="")]
            yield from ((match, own) for own in readings)
            if readings:
                text = text[: match.start()] + "\0" * len(match[0]) + text[match.end() :]


def _moment(match: re.Match[str], order: str) -> Moment | None:
    parts = defaultdict(str, match.groupdict(""))
    try:
        if parts["j"]:
            day = datetime.strptime(parts["Y"] + parts["j"], "%Y%j").date()
        else:
            month = int(parts["m"] or MONTHS.index(parts["b"][:3].lower()) + 1)
            numbers = (month, int(parts["d"]))[:: -1 if order == MONTH_FIRST else 1]
            day = date(int(parts["Y"]), *numbers)
    except ValueError:
        return None
    with suppress(ValueError):
        digits = re.sub(r"\D", "", parts["hms"] or parts["hm"] or parts["spaced"])
        return Moment.of(datetime.combine(day, time.fromisoformat(digits)))._replace(order=order)
    return Moment(day, None, order)


def _are_close(one: Moment, other: Moment) -> bool:
    """One of them may be at midnight exactly, and so have no time."""
    first, second = (datetime.combine(own.date, own.time or time()) for own in (one, other))
    return bool(one.time or other.time) and abs(first - second) <= LONGEST_OVERPASS


def _format_of(name: str, moment: Moment) -> str:
    """A --date-format that gives this date of a name, and if it can, that of names like it."""
    for match, own in _dates(name):
        if own == moment:
            codes = {"d": "m", "m": "d"} if moment.order == MONTH_FIRST else {}
            keys = [key for key in "Ymdbj" if match.groupdict().get(key)]
            written = name[: max(map(match.end, keys))]
            for key in sorted(keys, key=match.start, reverse=True):
                code = "B" if key == "b" and len(match[key]) > 3 else codes.get(key, key)
                written = f"{written[: match.start(key)]}%{code}{written[match.end(key) :]}"
            before, written = name[: match.start()], written[match.start() :]
            word = re.findall(r"[^\W\d_]+[-_. ]*$", before) * (not moment.order)
            for start in (*word, "", "*", before.rpartition("%")[2]):
                if (found := formatted_moment(name, start + written)) and found.date == own.date:
                    return start + written
    return "lake_%Y-%m-%d"


def formatted_moment(name: str, written: str) -> Moment | None:
    """The first part of a name that fits the user's format, such as `lake_%d-%m-%Y`. After a `*`,
    the last."""
    codes = re.findall("%(.?)", written)
    if not ({*codes} <= _CODES.keys() and {*codes} & {*"Yy"}) or len({*codes}) < len(codes):
        raise SettingsError(
            f"--date-format is like 'lake_%d-%m-%Y', and not '{written}'. It has the year, and no "
            f"code twice. The codes are {', '.join(f'%{code}' for code in _CODES)}"
        )
    form, known = (
        written.strip("*"),
        _JOINED_CODES if re.search("%[^bB]%[^bB]", written) else _CODES,
    )
    pattern = re.sub("%(.)", lambda code: known[code[1]], re.escape(form))
    # It takes no part of a number, unless the rest is a time of day.
    whole = rf"(?=((?:(?<!\d)|(?=\D)){pattern})(?:(?<!\d)|(?:\d{{4}}|\d{{6}})?(?!\d)))"
    for text in re.findall(whole, name)[:: -1 if written.startswith("*") else 1]:
        with suppress(ValueError):
            found = Moment.of(datetime.strptime(text, form))
            timed = (own for own in moments_in(name) if own.date == found.date and own.time)
            return found if found.time else next(timed, found)._replace(order="")
    return None


def settled(
    taken: Sequence[Acquisition], names: Sequence[str], written: str | None = None
) -> list[Acquisition]:
    """With the user's format, where it fits. Else one name that can only be read with the day
    first, or only with the month first, speaks for the others."""
    orders = {own.moment.order for own in taken if own.moment} - {""}

    def chosen(own: Acquisition, name: str) -> Acquisition:
        if written and (moment := formatted_moment(name, written)):
            return own.at(moment)
        if len(orders) == 1:
            return own.at(*(moment for moment in own.moments if moment.order in ("", *orders)))
        return own

    if written and not any(formatted_moment(name, written) for name in names):
        raise SettingsError(f"--date-format '{written}' fits no name, such as {names[0]}")
    return list(map(chosen, taken, names))


def overpass_dates(taken: Sequence[Acquisition]) -> list[date | None]:
    """The day on which each one's overpass began, so that midnight does not part its tiles."""
    by_day = defaultdict(list)
    for own in dict.fromkeys(taken):
        by_day[own.date].append(own)

    def follows(own: Acquisition, other: Acquisition) -> bool:
        assert own.moment
        assert other.moment
        if own.moment.time or other.moment.time:
            return _are_close(own.moment, other.moment)
        # No satellite flies one track on two days running.
        return (own.sensor, own.orbit) == (other.sensor, other.orbit) and own.orbit[-1:].isdigit()

    def began(own: Acquisition) -> date | None:
        eve = own.date and own.date - timedelta(1)
        return eve if eve and any(follows(own, other) for other in by_day[eve]) else own.date

    return list(map(began, taken))
