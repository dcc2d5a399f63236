import csv
import io
import re
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from markupsafe import escape

from cryobench.metrics.intervals import Interval
from cryobench.render.charts import side_by_side
from cryobench.render.tables import Shown, Table, escaped, marked
from cryobench.render.words import duration, wrapped
from cryobench.report.html import drawing
from tests.support.latex import assert_compiles_and_fits

AWKWARD = r"=a|b <i>*c*</i> _d_ [e](f) $x^2$ 5% & \input{g} #~`h`"


def files():
    table = Table(
        "t",
        AWKWARD,
        ["name", "score"],
        [[AWKWARD, marked(Shown(1.234, "1.23 ± 0.5", {"sd": 0.5}), True)], ["b", None]],
    )
    return {name.rpartition(".")[2]: text for name, text in table.files().items()}


def test_csv_has_values_and_no_formula():
    rows = list(csv.reader(io.StringIO(files()["csv"])))
    assert rows == [
        ["name", "score", "score sd", "score note"],
        [f"'{AWKWARD}", "1.234", "0.5", "†"],
        ["b", "", "", ""],
    ]


def test_markdown_renders_the_name_as_it_is():
    html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(files()["md"])
    assert f">{escape(AWKWARD)}</td>" in html
    assert html.count("</td>") == 4


def test_latex_by_hand():
    assert escaped(f"{AWKWARD} --x") == (
        r"=a\textbar{}b \textless{}i\textgreater{}{*}c{*}\textless{}/i\textgreater{} \_d\_ "
        r"{[}e{]}(f) \$x\textasciicircum{}2\$ 5\% \& \textbackslash{}input\{g\} "
        r"\#\textasciitilde{}`h` -{}-x"
    )
    assert r" & \dag{}1.23 $\pm$ 0.5 \\" in files()["tex"]


@pytest.mark.parametrize("size", ["10pt", "11pt", "12pt"])
def test_any_table_compiles_and_fits_a4(tmp_path, size):
    names = [AWKWARD, "W" * 64, "hf:facebook/dinov2-small (random weights)", "Vatnajökull [2]"]
    number = Shown(1, "-1,234.56 (-2,345.67 to +3,456.78)")
    tables = [
        Table("a b", AWKWARD, ["name", "score"], [[AWKWARD, 1.0]], f"{AWKWARD} {'x_' * 60}"),
        Table("a+b", "wide", ["name", *names * 6], [[name, *[number] * 24] for name in names]),
        Table("long", "long", names, [[*names[:3], number]] * 90, "Some words. " * 120, labels=3),
        Table("text", "text", names * 2, [names * 2] * 3, labels=8),
    ]
    for table in tables:
        (tmp_path / f"{table.name}.tex").write_text(table.files()[f"tables/{table.name}.tex"])
    assert_compiles_and_fits(tmp_path, sorted(tmp_path.glob("*.tex")), size)
    assert (tmp_path / "long.tex").read_text().count("+3,456.78") == 90


def test_names_are_broken_where_a_reader_would():
    assert wrapped("timm:resnet18.a1_in1k (random)", 14) == [
        "timm:resnet18.",
        "a1_in1k",
        "(random)",
    ]
    assert wrapped("12.345 abcdefghijkl", 7) == ["12.345", "abcdefg", "hijkl"]
    assert list(map(duration, [0.0123, 1.25, 59, 150, 36_000])) == [
        *("12 ms", "1.2 s", "59 s", "2.5 min", "10 h")
    ]


def texts_of(panels):
    return list(ElementTree.fromstring(side_by_side(panels)).itertext())


def test_figures_hold_the_name_as_text():
    for panels in (
        drawing.heat_map({AWKWARD: [1.0, None], "氷": [2.0, 3.0]}, ["x", "y"], 20),
        drawing.scatter({AWKWARD: (1, Interval(2)), "b": (30, Interval(4, 3, 5))}, "x", "y"),
        drawing.curves({"x": {AWKWARD: {0.1: 1.0, 1: None}}}, "x", ["y"]),
    ):
        assert "".join(AWKWARD.split()) in "".join("".join(texts_of(panels)).split())


def test_a_tenth_of_a_point_does_not_fill_a_plot():
    for panels in (
        drawing.scatter({"a": (1000, Interval(80.0)), "b": (3000, Interval(80.1))}, "x", "mIoU"),
        drawing.curves({"x": {"a": {0.001: 80.0, 0.01: 80.1}}}, "x", ["mIoU"]),
        drawing.forest({"x": {"a": (Interval(0.1), False, None)}}, ["a"], "mIoU"),
    ):
        ticks = [float(t) for t in texts_of(panels) if re.fullmatch(r"-?\d{1,2}(\.\d)?", t)]
        assert max(ticks) - min(ticks) >= 5
