"""A table, and its text as CSV, Markdown and LaTeX. Users' names stay text in each."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Shown(NamedTuple):
    """Readers get the text. CSV files and sorting get the value."""

    value: float | str | None
    text: str


Value = Shown | str | float | None
CsvRow = dict[str, object]

UNKNOWN = "–"
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, these would be read as part of the line break before it.
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "†": r"\dag{}",
    "‡": r"\ddag{}",
    "–": "--",
}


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


@dataclass(frozen=True)
class Table:
    """A table that can be shown on a page, and written as CSV, Markdown and LaTeX.

    `name` is that of its files. The first `labels` columns are text, and `footer` holds rows that
    are not ranked.
    """

    name: str
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Value]]
    note: str = ""
    labels: int = 1
    footer: Sequence[Sequence[Value]] = field(default_factory=list)

    @property
    def texts(self) -> list[list[str]]:
        return [[shown(value).text for value in row] for row in (*self.rows, *self.footer)]

    def files(self) -> dict[str, str]:
        values = ([shown(value).value for value in row] for row in (*self.rows, *self.footer))
        return {
            f"tables/{self.name}.csv": _csv_lines([self.columns, *values]),
            f"tables/{self.name}.md": self._markdown(),
            f"tables/{self.name}.tex": self._latex(),
        }

    def _markdown(self) -> str:
        def line(cells: Iterable[str]) -> str:
            return f"| {' | '.join(cells)} |\n"

        rule = [":--"] * self.labels + ["--:"] * (len(self.columns) - self.labels)
        head, *body = (line(map(markdown, row)) for row in (self.columns, *self.texts))
        note = f"\n{markdown(self.note)}\n" if self.note else ""
        return f"**{markdown(self.title)}**\n\n{head}{line(rule)}{''.join(body)}{note}"

    def _latex(self) -> str:
        head, *body = (" & ".join(map(_latex, row)) + r" \\" for row in (self.columns, *self.texts))
        alignment = "l" * self.labels + "r" * (len(self.columns) - self.labels)
        lines = [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_latex(f'{self.title}. {self.note}'.strip())}}}",
            rf"\begin{{tabular}}{{{alignment}}}",
            *(r"\hline", head, r"\hline", *body, r"\hline"),
            r"\end{tabular}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"


def markdown(text: str) -> str:
    # An underscore inside a word means nothing to Markdown.
    return re.sub(r"[\\`*\[\]<>|&~#$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_LATEX))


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
