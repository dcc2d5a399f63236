import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture
def page():
    names = "chromium", "chromium-browser", "google-chrome"
    if not (browser := next(filter(None, map(shutil.which, names)), None)):
        assert not os.environ.get("CRYOBENCH_REQUIRE_BROWSER"), "chromium is not on the path"
        pytest.skip("chromium is not on the path")
    # No name resolves, so the browser's own services reach nothing either.
    arguments = [*QUIET, "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=browser, args=arguments).new_page()


def test_the_report_opens_alone_and_sorts(finished, page, tmp_path):
    alone = tmp_path / "alone.html"
    shutil.copy(finished.store / "report/index.html", alone)
    problems, requests = [], []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(alone.as_uri())

    table = page.locator("#provenance")
    page.get_by_text("Where each score comes from").click()
    expected = sorted(round(float(row["miou"]), 2) for row in finished.table())
    for order in (expected[::-1], expected):
        table.get_by_role("button", name="mIoU").click()
        assert list(map(float, table.locator("td:nth-child(4)").all_inner_texts())) == order
    table.get_by_role("button", name="protocol").click()
    protocols = table.locator("td:nth-child(3)").all_inner_texts()
    assert protocols == sorted(protocols)

    assert page.locator("figure.exhibit > svg").count() >= 8
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    assert problems == []
    assert [url for url in requests if not url.startswith("data:")] == [alone.as_uri()]
