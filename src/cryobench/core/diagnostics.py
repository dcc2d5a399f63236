"""Diagnostics: what the user should know of a result that was nevertheless made."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

# A note only informs, and a warning asks for a look. A misleading one marks every number that it
# concerns. An error stops the work.
Severity = Literal["note", "warning", "misleading", "error"]
CASES_SHOWN = 5
# Each image that a file labels keeps a copy of its notes.
MOST_NAMED = 25
UNREADABLE = "left out, with no geometry or with one that covers no ground"
UNCLOSED = "closed with a straight line, because a ring does not end where it starts"
NO_AREA = "left out, because a point or a line covers no area"
# The kind of a note whose `fact` is a whole message.
NOTHING_MATCHES = "nothing matches"


@dataclass(frozen=True)
class Diagnostic:
    """One thing to know. Programs go by its `code`, and people by its `message`.

    `subject` is the file, scene, dataset or model that it concerns, or empty for the whole of the
    work. `cases` name the examples.
    """

    code: str
    message: str
    subject: str = ""
    severity: Severity = "warning"
    cases: Sequence[str] = ()

    def __str__(self) -> str:
        more = len(self.cases) - CASES_SHOWN
        cases = [*self.cases[:CASES_SHOWN], *([f"and {more:,} more"] if more > 0 else [])]
        return f"{self.message}: {'; '.join(cases)}" if cases else self.message


class FileNote(BaseModel, frozen=True):
    """Reads as "`number` `noun`s `fact`". `cases` name the first few of them."""

    file: str
    kind: str
    number: int
    noun: str
    fact: str
    cases: list[str]


def noted(file: object, kind: str, noun: str, fact: str, cases: Sequence[str]) -> list[FileNote]:
    """Nothing if there are no cases."""
    if not cases:
        return []
    named = list(cases[:MOST_NAMED])
    return [
        FileNote(file=str(file), kind=kind, number=len(cases), noun=noun, fact=fact, cases=named)
    ]
