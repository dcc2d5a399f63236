"""The manual's site, opened as files in the browser that reads the reports."""

import subprocess
import sys

from tests.support.studies import REPOSITORY


def test_the_site_is_searched_with_no_server_and_loads_only_its_own_files(page, tmp_path):
    build = [sys.executable, "-m", "mkdocs", "build", "--quiet", "--site-dir", tmp_path]
    subprocess.run(build, cwd=REPOSITORY, check=True)
    loaded = []
    page.on("request", lambda request: loaded.append(request.url))
    page.goto((tmp_path / "index.html").as_uri())
    page.locator("article a[href='imagery-to-map.html']").first.click()
    page.wait_for_url("**/imagery-to-map.html")
    for typed, name in (("checkpoint_minutes", "settings"), ("--max-unfamiliar", "commands")):
        (box := page.get_by_role("textbox", name="Search")).fill(typed)
        # The search starts when a key is let go.
        box.press("End")
        page.locator(f".md-search-result a[href*='reference/{name}.html']").first.click()
        page.wait_for_url(f"**/reference/{name}.html*")
        assert typed in page.locator("article").inner_text()
    assert [url for url in loaded if not url.startswith(tmp_path.as_uri())] == []
