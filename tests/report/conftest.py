import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture
def page():
    """A browser's tab. An error in the page's scripts fails the test."""
    names = "chromium", "chromium-browser", "google-chrome"
    browser = next(filter(None, map(shutil.which, names)), None)
    if not (browser and shutil.which("pdftohtml")):
        reason = "chromium or poppler's pdftohtml is not on the path"
        assert not os.environ.get("CRYOBENCH_REQUIRE_BROWSER"), reason
        pytest.skip(reason)
    # No name resolves, so the browser's own services reach nothing either.
    arguments = [*QUIET, "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=browser, args=arguments).new_page()
        problems = []
        tab.on("console", lambda message: problems.append(message.text))
        tab.on("pageerror", lambda error: problems.append(error))
        yield tab
    assert problems == []
