"""A table, and its text as CSV, Markdown and LaTeX. Users' names stay text in each.

In LaTeX, long text is wrapped. A table that is still too wide is cut into blocks of columns, each
with the rows' names again, and one that is too long goes on in further floats.
"""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from types import MappingProxyType
from typing import Literal, NamedTuple, TextIO

from cryobench.metrics.intervals import Interval
from cryobench.render.words import with_interval, wrapped

UNKNOWN = "–"
FORMULA_STARTS = "=", "+", "-", "@", "\t", "\r"
# They mark a score, and a dataset's every score, that a diagnostic says may mislead.
OF_A_SCORE, OF_A_DATASET = "†", "‡"

# In ems of \footnotesize: the least that `article` gives on A4, at any of its three sizes.
WIDTH, LINES = 38.0, 43.0
PADDING = 0.8
CAPTION_CHARACTERS_A_LINE, CAPTION_LINE = 66, 1.3
FEWEST_LINES = 8
# Text is wrapped at the first of these lengths that gives the fewest blocks.
WRAPPINGS = (44, 28, 21, 14, 8)
MOST_NAMING_COLUMNS, SHORTEST_HEADING = 3, 10

_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, these would be read as part of the line break before it.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "†": r"\dag{}",
    "‡": r"\ddag{}",
    "–": "--",
}
# Computer Modern's widths in ems, rounded up. Other capitals take 0.78, and the rest 0.56.
_EMS = {
    character: ems
    for characters, ems in [
        ("il.,:;!'|[]", 0.28),
        ("fj -", 0.34),
        ("rst()I", 0.4),
        ("cez†‡", 0.45),
        ("0123456789ago/*–", 0.5),
        ("mw%+=±<>&#@", 0.84),
        ("MW", 1.03),
    ]
    for character in characters
}

CsvRow = dict[str, object]
# In LaTeX, each cell's lines.
Row = list[list[str]]


class Shown(NamedTuple):
    """Readers get the text, and sorting gets the value.

    `more` is whatever else the text says, by name. A CSV file gives each a column of its own.
    """

    value: float | str | None
    text: str
    more: Mapping[str, float | str | None] = MappingProxyType({})


Value = Shown | str | float | None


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
    """With the mark of a score that may mislead."""
    more = {**cell.more, "note": OF_A_SCORE}
    return Shown(cell.value, OF_A_SCORE + cell.text, more) if is_flagged else cell


@dataclass(frozen=True)
class Table:
    """A table that can be shown on a page, and written as CSV, Markdown and LaTeX.

    `name` is that of its files. The first `labels` columns are text, and `footer` holds rows that
    are not ranked. `best` says which value is best in a column, if not the highest. `footnotes`
    go with it wherever it leaves the page, which lists them once for all its tables.
    """

    name: str
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Value]]
    note: str = ""
    labels: int = 1
    footer: Sequence[Sequence[Value]] = field(default_factory=list)
    best: Mapping[str, Literal["highest", "lowest", "zero"]] = field(default_factory=dict)
    footnotes: Sequence[str] = ()

    @property
    def texts(self) -> list[list[str]]:
        return [[shown(value).text for value in row] for row in (*self.rows, *self.footer)]

    @property
    def blank(self) -> list[int]:
        """The places of the columns that say nothing, which a page leaves out."""
        return [n for n, texts in enumerate(zip(*self.texts, strict=True)) if not any(texts)]

    def files(self) -> dict[str, str]:
        note = " ".join(filter(None, (self.note, *self.footnotes)))
        rows = [self.columns, *self.texts]
        return {
            f"tables/{self.name}.csv": self._csv(),
            f"tables/{self.name}.md": self._markdown(note),
            f"tables/{self.name}.tex": _latex(self.name, self.title, note, rows, self.labels),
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
        warnings = [" ".join(self.footnotes)] * bool(self.footnotes)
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
    write_csv(text, rows)
    return text.getvalue()


def write_csv(file: TextIO, rows: Iterable[Iterable[object]]) -> None:
    """A spreadsheet would run text that starts like a formula, so that gets a quote."""
    csv.writer(file).writerows(
        [f"'{c}" if isinstance(c, str) and c.startswith(FORMULA_STARTS) else c for c in row]
        for row in rows
    )


def escaped(text: str) -> str:
    # Two hyphens would become a dash.
    return re.sub("-(?=-)", "-\0", " ".join(text.split())).translate(
        str.maketrans(_ESCAPES | {"\0": "{}"})
    )


def _latex(name: str, title: str, note: str, texts: Sequence[Sequence[str]], labels: int) -> str:
    """`texts` start with the header, and their first `labels` columns are set to the left."""
    rows, blocks = _laid_out(texts, labels)
    caption = f"{title}. {note}".strip()
    floats: list[str] = []
    first_room = LINES - CAPTION_LINE * math.ceil(len(caption) / CAPTION_CHARACTERS_A_LINE)
    for tabulars in _paged(rows, blocks, labels, max(first_room, FEWEST_LINES)):
        if floats:
            heading = [rf"Table~\ref{{{_label(name)}}}, continued.\par\smallskip"]
        else:
            long = re.sub(r"\S{24,}", lambda word: _breakable(word[0]), escaped(caption))
            heading = [
                rf"\caption[{escaped(title)}]{{{long}}}",
                rf"\label{{{_label(name)}}}\smallskip",
            ]
        lines = [
            *(r"\begin{table}[htbp]", r"\centering", *heading),
            *(r"\footnotesize", rf"\setlength{{\tabcolsep}}{{{PADDING / 2:g}em}}"),
            "\n\\par\\medskip\n".join(tabulars),
            r"\end{table}",
        ]
        floats.append("\n".join(lines) + "\n")
    # LaTeX holds only so many floats back.
    return "\\clearpage\n".join(floats)


def _laid_out(texts: Sequence[Sequence[str]], labels: int) -> tuple[list[Row], list[list[int]]]:
    fitting: list[tuple[list[Row], list[list[int]]]] = []
    for length in WRAPPINGS:
        rows = _wrapped(texts, labels, length)
        widths = [
            PADDING + max((_ems(line) for cell in column for line in cell), default=0)
            for column in zip(*rows, strict=True)
        ]
        blocks = _blocks(widths, labels)
        if all(sum(widths[column] for column in block) <= WIDTH for block in blocks):
            fitting.append((rows, blocks))
        # The last length breaks even short names, and is only for what would not fit otherwise.
        if fitting and (len(blocks) == 1 or length == WRAPPINGS[-2]):
            break
    return min(fitting, key=lambda layout: len(layout[1]), default=(rows, blocks))


def _label(name: str) -> str:
    """Names that differ keep labels that differ."""
    return "tab:" + re.sub(r"[^A-Za-z0-9_.-]", lambda other: f"+{ord(other[0]):x}", name)


def _breakable(word: str) -> str:
    return re.sub(r"(?<=[./:,_])(?=\w)", r"\\allowbreak{}", word)


@lru_cache(maxsize=4096)
def _lines(text: str, length: int) -> list[str]:
    return [text] if len(text) <= length else wrapped(text, length)


def _wrapped(texts: Sequence[Sequence[str]], labels: int, length: int) -> list[Row]:
    header, *body = texts
    rows = [
        [
            _lines(text, length if place < labels else max(length, 24))
            for place, text in enumerate(r)
        ]
        for r in body
    ]

    def heading(place: int, text: str) -> list[str]:
        below = max((len(line) for row in rows for line in row[place]), default=0)
        return _lines(text, max(below, length // 2, SHORTEST_HEADING))

    return [[heading(place, text) for place, text in enumerate(header)], *rows]


@lru_cache(maxsize=4096)
def _ems(line: str) -> float:
    # The small sizes are cut a little wider.
    return 1.07 * sum(_EMS.get(c, 0.56 if c.islower() or c == "_" else 0.78) for c in line)


def _blocks(widths: Sequence[float], labels: int) -> list[list[int]]:
    """The columns of each tabular."""
    naming = list(range(min(labels, MOST_NAMING_COLUMNS) if labels < len(widths) else 1))
    blocks = [list(naming)]
    for place in range(len(naming), len(widths)):
        taken = sum(widths[column] for column in blocks[-1])
        if taken + widths[place] > WIDTH and blocks[-1] != naming:
            blocks.append(list(naming))
        blocks[-1].append(place)
    return blocks


def _paged(
    rows: Sequence[Row], blocks: Sequence[list[int]], labels: int, room: float
) -> Iterator[list[str]]:
    """The tabulars of each float."""
    page: list[str] = []
    for columns in blocks:
        header, *body = ([row[column] for column in columns] for row in rows)
        alignment = "".join("l" if column < labels else "r" for column in columns)
        overhead, whole = _height(header) + 1.5, sum(map(_height, body))
        if page and overhead + whole > room:
            yield page
            page, room = [], LINES - 2
        held: list[Row] = []
        room -= overhead
        for row in body:
            if held and _height(row) > room:
                yield [*page, _tabular(alignment, header, held)]
                page, held, room = [], [], LINES - 2 - overhead
            held.append(row)
            room -= _height(row)
        page.append(_tabular(alignment, header, held))
    yield page


def _height(row: Row) -> int:
    return max(1, *map(len, row))


def _tabular(alignment: str, header: Row, body: Sequence[Row]) -> str:
    def cell(lines: list[str], side: str, anchor: str) -> str:
        text = r"\\".join(map(escaped, lines))
        if len(lines) < 2:
            return text
        return rf"\begin{{tabular}}[{anchor}]{{@{{}}{side}@{{}}}}{text}\end{{tabular}}"

    def line(row: Row, anchor: str = "t") -> str:
        return " & ".join(cell(*pair, anchor) for pair in zip(row, alignment, strict=True)) + r" \\"

    lines = [line(header, "b"), r"\hline", *map(line, body)]
    return "\n".join(
        [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", *lines, r"\hline", r"\end{tabular}"]
    )
