"""The works that a text cites, and their BibTeX."""

import re
import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

from cryobench.core import __version__
from cryobench.render.tables import escaped
from cryobench.render.words import listed

NOT_CHECKED = "Not checked against its source"

Work = dict[str, Any]


@cache
def known_works() -> dict[str, Work]:
    """By BibTeX key."""
    works = tomllib.loads((files("cryobench") / "templates/references.toml").read_text("utf-8"))
    works["cryobench"]["fields"]["note"] = f"Software, version {__version__}"
    return works


class Citations:
    """Keeps the works that it is asked for, in that order."""

    def __init__(self) -> None:
        self._cited: dict[str, Work] = {}

    def of(self, *subjects: str) -> str:
        """Such as " (Holm, 1979)", to follow a word. Empty if no work is about these."""
        found = {k: w for k, w in known_works().items() if set(subjects) & set(w["about"])}
        self._cited |= found
        return f" ({'; '.join(work['cited_as'] for work in found.values())})" if found else ""

    def once(self, subject: str) -> str:
        """The same, but empty if that has been cited."""
        is_cited = any(subject in work.get("about", ()) for work in self._cited.values())
        return "" if is_cited else self.of(subject)

    def as_declared(self, citation: str) -> str:
        """The same for a work that only a plug-in's declaration names."""
        if not citation:
            return ""
        keys = {work["cited_as"]: key for key, work in self._cited.items()}
        key = keys.get(citation, f"declared{len(self._cited) + 1}")
        # BibTeX counts braces even where they are escaped.
        fields = {"key": key, "howpublished": escaped(re.sub("[{}]", "", citation))}
        self._cited[key] = {
            "cited_as": citation,
            "kind": "misc",
            "checked": False,
            "fields": fields,
        }
        return f" ({citation})"

    def unchecked_note(self) -> str:
        names = [work["cited_as"] for work in self._cited.values() if not work["checked"]]
        return f"{NOT_CHECKED}, so look it up before you cite it: {listed(names)}." if names else ""

    def bibtex(self) -> str:
        return "\n".join(_entry(key, work) for key, work in self._cited.items())


def _entry(key: str, work: Work) -> str:
    fields = dict(work["fields"])
    if not work["checked"]:
        fields["note"] = ". ".join(filter(None, [fields.get("note"), NOT_CHECKED]))
    lines = "".join(f"  {name} = {{{value}}},\n" for name, value in fields.items())
    return f"@{work['kind']}{{{key},\n{lines}}}\n"
