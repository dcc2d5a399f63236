import csv
import io
from xml.etree import ElementTree

from markdown_it import MarkdownIt
from markupsafe import escape

from cryobench.render.tables import Shown, Table
from cryobench.report import drawing

AWKWARD = r"=a|b <i>*c*</i> _d_ [e](f) $x^2$ 5% & \input{g} #~`h`"


def files():
    table = Table("t", AWKWARD, ["name", "score"], [[AWKWARD, Shown(1.234, "†1.23")], ["b", None]])
    return {name.rpartition(".")[2]: text for name, text in table.files().items()}


def test_csv_has_values_and_no_formula():
    rows = list(csv.reader(io.StringIO(files()["csv"])))
    assert rows[1:] == [[f"'{AWKWARD}", "1.234"], ["b", ""]]


def test_markdown_renders_the_name_as_it_is():
    html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(files()["md"])
    assert f">{escape(AWKWARD)}</td>" in html
    assert html.count("</td>") == 4


def test_latex_by_hand():
    assert (
        r"=a\textbar{}b \textless{}i\textgreater{}{*}c{*}\textless{}/i\textgreater{} \_d\_ "
        r"{[}e](f) \$x\textasciicircum{}2\$ 5\% \& \textbackslash{}input\{g\} "
        r"\#\textasciitilde{}`h` & \dag{}1.23 \\"
    ) in files()["tex"].splitlines()


def test_figures_hold_the_name_as_text():
    for svg in (
        drawing.heat_map({AWKWARD: [1.0, None], "氷": [2.0, 3.0]}, ["x", "y"]),
        drawing.scatter({AWKWARD: (1, 2), "b": (30, 4)}, "x", "y"),
        drawing.curves({"x": {AWKWARD: {0.1: 1.0, 1: None}}}, "x", "y"),
    ):
        assert AWKWARD in ElementTree.fromstring(svg).itertext()
