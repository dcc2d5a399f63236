"""MkDocs hooks that bring the pages beside docs/ into the site. Links are written for GitHub."""

import os
import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
# Each with its name in the site.
OUTSIDE = {
    ROOT / "README.md": "index.md",
    ROOT / "CHANGELOG.md": "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md": "CONTRIBUTING.md",
}


def on_files(files: Files, config: MkDocsConfig) -> None:
    for path, name in OUTSIDE.items():
        files.append(File.generated(config, name, abs_src_path=str(path)))


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    """A link to a file that the site lacks becomes plain text."""
    written_in = Path(page.file.abs_src_path or "").parent
    shown_in = (DOCS / page.file.src_uri).parent

    def relinked(link: re.Match[str]) -> str:
        target = (written_in / link["path"]).resolve()
        if not target.exists():
            # MkDocs reports it, unless it is an address or a piece of code.
            return link[0]
        target = DOCS / OUTSIDE.get(target, target)
        if not target.is_relative_to(DOCS) or target.is_dir():
            return link["text"]
        return f"[{link['text']}]({os.path.relpath(target, shown_in)}{link['anchor']})"

    return re.sub(
        r"\[(?P<text>[^][]*)\]\((?P<path>[^)#\s]+)(?P<anchor>[^)]*)\)", relinked, markdown
    )
