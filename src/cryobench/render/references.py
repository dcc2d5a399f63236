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
_AUTHORS_AND_YEAR = re.compile(r"(.+?),? \((\d{4}[a-z]?)\)")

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

    def as_declared(self, *citations: str, is_own: bool = False) -> str:
        """The same for works that only a plug-in names, or the user, who needs no reminder to
        check her own. One that starts "Authors (year)" is cited by those."""
        found = []
        for citation in filter(None, citations):
            # BibTeX counts braces even where they are escaped.
            text, start = escaped(re.sub("[{}]", "", citation)), _AUTHORS_AND_YEAR.match(citation)
            found.append(", ".join(start.groups()) if start else citation)
            keys = {work["fields"].get("howpublished"): key for key, work in self._cited.items()}
            key = keys.get(text, f"declared{len(self._cited) + 1}")
            fields = {"key": key, "howpublished": text}
            work = {"cited_as": found[-1], "kind": "misc", "checked": is_own, "fields": fields}
            self._cited[key] = work
        return f" ({'; '.join(found)})" if found else ""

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
