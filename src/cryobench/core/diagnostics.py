"""Diagnostics: what the user should know of a result that was nevertheless made."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from cryobench.core.text import count, few

# A note only informs, and a warning asks for a look. A misleading one marks every number that it
# concerns. An error stops the work.
Severity = Literal["note", "warning", "misleading", "error"]
CASES_SHOWN = 5
# Each image that a file labels keeps a copy of that file's diagnostics.
MOST_CASES_KEPT = 25
_FIGURE = re.compile(r"-?\b\d+(?:,\d{3})*(?:\.\d+)?")


@dataclass(frozen=True)
class Diagnostic:
    """One thing to know. Programs go by its `code`, and people by its `message`.

    `subject` is the file, scene, dataset or model that it concerns, or empty for the whole of the
    work. `cases` name the examples. One that is `counted` has their `number` and their `noun`.
    """

    code: str
    message: str
    subject: str = ""
    severity: Severity = "warning"
    cases: Sequence[str] = ()
    number: int = 0
    noun: str = ""

    @property
    def fact(self) -> str:
        """The message without its count, so that those of several subjects can be added up."""
        return self.message.removeprefix(f"{count(self.number, self.noun)} ")

    def __str__(self) -> str:
        more = len(self.cases) - CASES_SHOWN
        cases = [*self.cases[:CASES_SHOWN], *([f"and {more:,} more"] if more > 0 else [])]
        return f"{self.message}: {'; '.join(cases)}" if cases else self.message


class Diagnosed:
    """A result that has diagnostics. The public interface shows their messages as `warnings`."""

    diagnostics: list[Diagnostic]

    @property
    def warnings(self) -> list[str]:
        return [found.message for found in self.diagnostics]


def counted(
    subject: object, code: str, noun: str, fact: str, cases: Sequence[str]
) -> list[Diagnostic]:
    """One that reads like "3 polygons left out", or none if there are no cases."""
    message, kept = f"{count(len(cases), noun)} {fact}", list(cases[:MOST_CASES_KEPT])
    found = Diagnostic(code, message, str(subject), cases=kept, number=len(cases), noun=noun)
    return [found] if cases else []


def shared(told: Iterable[tuple[str, str]], everyone: int = 0, noun: str = "") -> Iterator[str]:
    """Each message once, after its subjects, or after "every `noun`" if `everyone` has it. Of
    messages that differ only in their figures, that with the largest speaks for the rest."""
    kinds: dict[str, list[tuple[str, str]]] = {}
    for subject, message in told:
        kinds.setdefault(_FIGURE.sub("0", message), []).append((subject, message))
    for alike in kinds.values():
        text = max(
            (message for _, message in alike),
            key=lambda own: [float(n.replace(",", "")) for n in _FIGURE.findall(own)],
        )
        same = [subject for subject, message in alike if message == text]
        others = [subject for subject in dict(alike) if subject not in same]
        who = f"every {noun}" if len(same) == everyone else few(same, 3)
        yield f"{who}{f', and likewise {few(others, 3)}' * bool(others)}: {text}"
