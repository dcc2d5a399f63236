"""A table, and its text as CSV, Markdown and LaTeX. Users' names stay text in each."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Literal, NamedTuple

from cryobench.metrics.intervals import Interval
from cryobench.render.latex import latex_floats
from cryobench.render.words import with_interval


class Shown(NamedTuple):
    """Readers get the text, and sorting gets the value.

    `more` is whatever else the text says, by name. A CSV file gives each a column of its own.
    """

    value: float | str | None
    text: str
    more: Mapping[str, float | str | None] = MappingProxyType({})


Value = Shown | str | float | None
CsvRow = dict[str, object]

UNKNOWN = "–"


def shown(value: Value) -> Shown:
    if isinstance(value, Shown):
        return value
    if isinstance(value, float):
        return Shown(value, f"{value:.2f}")
    if isinstance(value, int):
        return Shown(value, f"{value:,}")
    return Shown(value, UNKNOWN if value is None else value)


def formatted(value: float | None, form: str) -> Shown:
    return Shown(value, UNKNOWN if value is None else format(value, form))


def estimate(found: Interval | None, form: str) -> Shown:
    if found is None:
        return shown(None)
    return Shown(found.value, with_interval(found, form), {"low": found.low, "high": found.high})


def marked(cell: Shown, is_flagged: bool) -> Shown:
    """With the dagger of a score that has a caution."""
    return Shown(cell.value, f"†{cell.text}", {**cell.more, "note": "†"}) if is_flagged else cell


@dataclass(frozen=True)
class Table:
    """A table that can be shown on a page, and written as CSV, Markdown and LaTeX.

    `name` is that of its files. The first `labels` columns are text, and `footer` holds rows that
    are not ranked. `best` has the columns in which the highest value is not the best. `cautions`
    go with it wherever it leaves the page, which lists them once for all its tables.
    """

    name: str
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Value]]
    note: str = ""
    labels: int = 1
    footer: Sequence[Sequence[Value]] = field(default_factory=list)
    best: Mapping[str, Literal["lowest", "zero"]] = field(default_factory=dict)
    cautions: Sequence[str] = ()

    @property
    def texts(self) -> list[list[str]]:
        return [[shown(value).text for value in row] for row in (*self.rows, *self.footer)]

    def files(self) -> dict[str, str]:
        note = " ".join(filter(None, (self.note, *self.cautions)))
        rows = [self.columns, *self.texts]
        return {
            f"tables/{self.name}.csv": self._csv(),
            f"tables/{self.name}.md": self._markdown(note),
            f"tables/{self.name}.tex": latex_floats(self.name, self.title, note, rows, self.labels),
        }

    def _csv(self) -> str:
        """The table's own columns come first, so that they keep their places."""
        rows = [[shown(value) for value in row] for row in (*self.rows, *self.footer)]
        further = {
            (place, name): f"{column} {name}"
            for place, column in enumerate(self.columns)
            for row in rows
            for name in row[place].more
        }
        lines = (
            [*(cell.value for cell in row), *(row[place].more.get(name) for place, name in further)]
            for row in rows
        )
        warnings = [" ".join(self.cautions)] * bool(self.cautions)
        header = [*self.columns, *further.values(), *["warnings"] * len(warnings)]
        return _csv_lines([header, *([*line, *warnings] for line in lines)])

    def _markdown(self, note: str) -> str:
        def line(cells: Iterable[str]) -> str:
            return f"| {' | '.join(cells)} |\n"

        rule = [":--"] * self.labels + ["--:"] * (len(self.columns) - self.labels)
        head, *body = (line(map(markdown, row)) for row in (self.columns, *self.texts))
        below = f"\n{markdown(note)}\n" if note else ""
        return f"**{markdown(self.title)}**\n\n{head}{line(rule)}{''.join(body)}{below}"


def markdown(text: str) -> str:
    # An underscore inside a word means nothing to Markdown.
    return re.sub(r"[\\`*\[\]<>|&~#$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def csv_text(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    """A value that is not known is empty, never 0."""
    return _csv_lines([columns, *([row.get(column) for column in columns] for row in rows)])


def _csv_lines(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(inert, row) for row in rows)
    return text.getvalue()


def inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value
