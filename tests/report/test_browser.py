"""The page in a real browser: of a small study, and of one with the paper's size."""

import re
import shutil

import numpy as np
import pytest

from benchmarks.large_study import write_finished
from tests.support.latex import assert_compiles_and_fits
from tests.support.studies import BACKBONE, TinyStudy

SMALLEST_CHART_TEXT = """() => Math.min(...[...document.querySelectorAll(".chart text")].map(
    (text) => parseFloat(getComputedStyle(text).fontSize)
        * Math.hypot(text.getScreenCTM().a, text.getScreenCTM().b)))"""


def brightness(page, selector, colour):
    found = page.locator(selector).first.evaluate(f"e => getComputedStyle(e).{colour}")
    return np.mean(list(map(int, re.findall(r"\d+", found)[:3])))


def column(table, name):
    place = table.locator("th").all_text_contents().index(name) + 1
    return table.locator(f"tbody td:nth-child({place})").all_text_contents()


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

    page.locator(".answer .errors img").click()
    assert page.locator("dialog .errors img").bounding_box()["width"] > 300
    page.keyboard.press("Escape")
    shown = page.locator(".examples .prediction img").first
    before = shown.get_attribute("src")
    page.locator(".examples select").select_option(index=4)
    assert shown.get_attribute("src") != before
    chosen = page.locator(".examples select").input_value()
    assert (
        page.locator(".examples h4").nth(1).inner_text().startswith(f"The worst scene for {chosen}")
    )

    page.emulate_media(media="print")
    assert page.locator(".answer").is_visible()
    assert page.locator("#leaderboard-frozen").is_visible()
    assert not page.locator("#provenance").is_visible()
    page.emulate_media(media="screen")
    page.get_by_role("button", name="Open all sections").click()
    page.emulate_media(media="print")
    assert page.locator("#provenance").is_visible()
    assert page.locator("#by-dataset").is_visible()
    page.emulate_media(media="screen", color_scheme="dark")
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

    page.locator("#open-all").click()
    text = page.locator("body").inner_text()
    for once in ("test images are identical to a train", "the GPU ran out of memory"):
        assert text.count(once) == 1
    for shape in ("pruned at step", "fold 3: test", "as published in version 5", "shelves‡"):
        assert shape in text
    assert_suits_a_phone(page)
    assert_compiles_and_fits(tmp_path, sorted(study.store.glob("report/tables/*.tex")))
