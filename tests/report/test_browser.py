"""The page in a real browser: of a small study, and of one with the paper's size."""

import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from pyproj import Transformer
from rasterio.transform import from_origin

import cryobench
from benchmarks.large_study import write_finished
from tests.support.latex import assert_compiles_and_fits
from tests.support.maps import block, write_classes
from tests.support.outlines import write_polygons
from tests.support.studies import BACKBONE, TinyStudy

SMALLEST_CHART_TEXT = """() => Math.min(...[...document.querySelectorAll("svg text")].filter(
    (text) => text.getClientRects().length).map(
    (text) => parseFloat(getComputedStyle(text).fontSize)
        * Math.hypot(text.getScreenCTM().a, text.getScreenCTM().b)))"""


def brightness(page, selector, colour):
    found = page.locator(selector).first.evaluate(f"e => getComputedStyle(e).{colour}")
    return np.mean(list(map(int, re.findall(r"\d+", found)[:3])))


def column(table, name):
    place = table.locator("th").all_text_contents().index(name) + 1
    return table.locator(f"tbody td:nth-child({place})").all_text_contents()


def printed(page, folder):
    """The text of each page of Chromium's PDF, and the size of its smallest type in points."""
    page.pdf(path=folder / "page.pdf", format="A4")
    command = "pdftohtml", "-xml", "-i", "-zoom", "3", "-stdout", folder / "page.pdf"
    found = ElementTree.fromstring(subprocess.run(command, capture_output=True, check=True).stdout)
    texts = [" ".join(" ".join(own.itertext()).split()) for own in found.iter("page")]
    return texts, min(int(font.get("size")) for font in found.iter("fontspec")) / 3


def assert_suits_a_phone(page):
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.evaluate(SMALLEST_CHART_TEXT) > 10
    table = page.locator("#provenance .wide")
    table.evaluate("table => table.scrollLeft = 600")
    assert table.evaluate("table => table.scrollLeft") > 300
    assert 0 <= table.locator("tbody td").nth(1).bounding_box()["x"] < 30


def test_a_small_report_opens_alone_and_does_what_it_offers(finished, page, tmp_path):
    alone, requests = shutil.copy(finished.store / "report/index.html", tmp_path / "a.html"), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(alone.as_uri())
    for part in (".answer h2", ".answer .prediction img", ".answer .command >> nth=1"):
        box = page.locator(part).bounding_box()
        assert box["y"] + box["height"] < page.viewport_size["height"], part

    for where, kind in (".answer", "prediction"), ("dialog", "labels"):
        (clicked := page.locator(f"{where} .{kind} img")).click()
        large = page.locator("dialog img").first
        assert large.get_attribute("src") == clicked.get_attribute("src")
        assert large.bounding_box()["width"] > 400
    page.keyboard.press("Escape")
    shown = page.locator(".examples .prediction img").first
    before = shown.get_attribute("src")
    page.locator(".examples select").select_option(index=4)
    assert shown.get_attribute("src") != before
    chosen = page.locator(".examples select").input_value()
    first = page.locator(".examples option").first.inner_text()
    assert [text.partition(":")[0] for text in page.locator(".examples h4").all_inner_texts()] == [
        f"{chosen} on a typical scene for {first}",
        f"{chosen} on the worst scene",
        f"{chosen} on the best scene for {first}",
    ]

    page.get_by_text("Cost", exact=True).click()
    text = " ".join(printed(page, tmp_path)[0])
    for is_open in "To use it", "the worst scene", "Compare two", "Leaderboards", "latency":
        assert is_open in text
    assert "Where each score" not in text
    page.get_by_role("button", name="Open all sections").click()
    sheets, smallest = printed(page, tmp_path)
    assert smallest >= 7
    assert "cryobench, torch" in " ".join(sheets)
    assert not re.search("`|</?code>", " ".join(sheets))
    page.emulate_media(color_scheme="dark")
    assert brightness(page, "body", "backgroundColor") < 50
    assert brightness(page, ".chart text", "fill") > 200

    def first_click(name, heading):
        table = page.locator(f"#{name}")
        table.get_by_text(heading, exact=True).click()
        return [float(cell.lstrip("†").split()[0]) for cell in column(table, heading)]

    expected = sorted(round(float(row["miou"]), 2) for row in finished.table())
    assert first_click("provenance", "mIoU") == expected[::-1]
    assert first_click("provenance", "mIoU") == expected
    assert np.diff(first_click("lakes-models", "rank")).min() >= 0
    assert np.diff(np.abs(first_click("lakes-area-bias", "lake, %"))).min() >= 0

    page.locator("#model-a").select_option(label="test_resnet, frozen, 10 % of labels")
    page.locator("#model-b").select_option(label="U-Net, best rate")
    headings = page.locator("#pair-pictures h4").all_text_contents()
    assert [text[:8] for text in headings] == ["A. test_", "B. U-Net"] * 3
    by_cell = {(r.cell.encoder, r.cell.protocol.name): r for r in finished.results()}
    a, b = by_cell[BACKBONE, "few_shot"], by_cell["unet", "lr_search"]
    assert column(page.locator("#by-dataset"), "A minus B") == [
        f"{a.scores.miou - b.scores.miou:+.2f}"
    ]
    scenes = page.locator("#by-scene")
    found = dict(zip(column(scenes, "scene"), map(float, column(scenes, "mIoU of B")), strict=True))
    own = b.evaluation.scenes
    for name, ((land, false), (missed, lake)) in zip(own.names, own.counts, strict=True):
        by_hand = 50 * (land / (land + false + missed) + lake / (lake + false + missed))
        assert found[name] == pytest.approx(by_hand, abs=0.006)

    assert_suits_a_phone(page)
    assert [url for url in requests if not url.startswith("data:")] == [alone.as_uri()]


def test_a_report_of_the_papers_size(page, tmp_path):
    write_finished(tmp_path, test_scenes=12, side=24)
    study = TinyStudy(tmp_path)
    study.command("aggregate", "--set", "report.draws=1000", status=1)
    index = study.store / "report/index.html"
    assert index.stat().st_size < 15e6
    page.goto(index.as_uri())
    assert page.locator(".overview li").last.bounding_box()["y"] < page.viewport_size["height"]
    rows = [row for row in study.table() if row["val_miou"]]
    for card in page.locator(".answer").all():
        dataset = re.match(r"\w+", card.locator("h2").inner_text())[0]
        best = max((r for r in rows if r["dataset"] == dataset), key=lambda r: float(r["val_miou"]))
        options = "--encoder {encoder} --protocol {protocol} --seed {seed}".format_map(best)
        assert options + " -o" in card.inner_text()

    compared = [r for r in study.table("comparisons.csv") if r["protocol"] == "frozen"]
    row = next(r for r in compared if r["dataset"] == "lakes")
    models = {
        own.cell.encoder: own.cell.model for own in study.results() if own.cell.board == "frozen"
    }
    names = [models[row[side]] for side in ("encoder_a", "encoder_b")]
    ends = np.array([float(row[name]) for name in ("difference", "low", "high")])
    for order, expected in ((names, ends), (names[::-1], -ends[[0, 2, 1]])):
        for side, name in zip("ab", order, strict=True):
            page.locator(f"#model-{side}").select_option(label=name)
        shown = column(page.locator("#by-dataset"), "A minus B")[2]
        assert shown == "{:+.2f} ({:+.2f} to {:+.2f})".format(*expected)

    verdicts = column(page.locator("#by-dataset"), "verdict")
    assert verdicts[1].startswith("for these places only")
    assert (verdicts[2] == "could be chance") == (row["told_apart"] == "False")
    assert verdicts[5:] == ["withheld for a leak"] * 2

    card = page.locator(".answer").nth(2)
    [gap] = re.findall(
        r"minus that of (U-Net.*?), over all seeds, is (\S+)",
        card.locator("dd").nth(1).inner_text(),
    )
    own = [r for r in rows if r["dataset"] == "lakes"]
    chosen, unet = (
        max(among, key=lambda r: float(r["val_miou"]))
        for among in (own, [r for r in own if r["encoder"] == "unet"])
    )
    ours, theirs = (
        [float(r["miou"]) for r in own if all(r[k] == best[k] for k in ("encoder", "protocol"))]
        for best in (chosen, unet)
    )
    name = "U-Net" + ", best rate" * (unet["protocol"] == "lr_search")
    assert gap == (name, f"{np.mean(ours) - np.mean(theirs):+.1f}")

    page.get_by_text("Where each score comes from").click()
    sheets, smallest = printed(page, tmp_path)
    assert smallest >= 7
    continued = [text for text in sheets if len(re.findall(r"\b[0-9a-f]{8,}\b", text)) > 60]
    assert len(continued) > 10
    assert all("dataset encoder protocol" in text for text in continued)
    # Each row's last column is on some page.
    assert sum(text.count("synthetic") for text in sheets) > len(rows)

    page.locator("#open-all").click()
    text = page.locator("body").inner_text()
    assert not re.search("`|</?code>", text)
    for once in ("test images are identical to a train", "the GPU ran out of memory"):
        assert text.count(once) == 1
    for shape in ("pruned at step", "fold 3: test", "as published in version 5", "shelves‡"):
        assert shape in text
    assert_suits_a_phone(page)
    assert_compiles_and_fits(tmp_path, sorted(study.store.glob("report/tables/*.tex")))


def test_a_series_page_on_a_phone_and_on_paper(page, tmp_path):
    # By Everest, at 28 degrees north.
    grid, crs = from_origin(485_000, 3_102_000, 100, 100), "EPSG:32645"
    for year in range(6):
        lakes = np.zeros((90, 80), np.uint8)
        lakes[10:30, 10 : 20 + year] = lakes[60:80, 10 : 40 - 2 * year] = 1
        lakes[50:] |= 255 * np.uint8(year == 2)
        place = {"crs": crs, "transform": grid}
        write_classes(tmp_path / f"a #{2001 + year}-08-01.tif", lakes, place=place)
    # The last two run off the maps, by a tenth and by half.
    boxes = (0, 0, 40, 80), (50, 0, 90, 80), (10, -2, 20, 18), (10, 70, 20, 90)
    shapes, names = [block(*box, grid) for box in boxes], ["north <i>", "south", "edge", "half"]
    zones = write_polygons(tmp_path / "z.gpkg", shapes, crs, name=names)
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(cryobench.series(tmp_path, zones=zones, skip=["2005-08-01"]).page.as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.evaluate(SMALLEST_CHART_TEXT) > 11

    south, north, edge, half = page.locator("header li").all()
    assert re.fullmatch(r"0\.80\d km2 seen", edge.locator("small").inner_text())
    assert half.locator("small").inner_text() == "at most 50.0 % observed"
    assert [page.locator(f"#zone-{n} > svg").count() for n in (3, 4)] == [1, 0]
    assert re.search(r"(?s)^south.*-0\.400 km2 a year.*shrinks", south.inner_text())
    assert re.search(r"(?s)^north <i>.*\+0\.200 km2 a year.*grows", north.inner_text())
    assert page.evaluate("e => e.scrollWidth <= e.clientWidth", south.element_handle())
    assert north.bounding_box()["y"] < 600
    assert page.locator("#zone-1 .left-out").inner_text() == (
        "Left out: 2003-08-01: 0.0 % observed. 2005-08-01: skipped as asked."
    )
    assert "2003" not in page.locator("#zone-2 .left-out").inner_text()
    links = page.locator("a:not([href^='#'])").evaluate_all(
        "links => links.map((link) => decodeURIComponent(link.pathname))"
    )
    beside = (own for own in tmp_path.iterdir() if own.suffix in (".csv", ".tif", ".md"))
    assert {*links} == {*map(str, beside)}

    label = page.locator(".map text", has_text="28°N")
    assert label.bounding_box()["x"] >= page.locator(".map").bounding_box()["x"]
    _, row = ~grid @ Transformer.from_crs(4326, crs).transform(28, 86.85)
    share = float(label.get_attribute("y").removesuffix("%")) / 100
    assert 90 * share == pytest.approx(row, abs=0.1)

    page.get_by_text("Each map, with").click()
    sheets, smallest = printed(page, tmp_path)
    assert smallest >= 7
    assert all(part in " ".join(sheets) for part in ("28°N", "km2 a year", "Settings Warnings"))
