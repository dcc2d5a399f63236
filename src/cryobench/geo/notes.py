"""What a reader of labels or zones left out or doubted, for its caller to pass on."""

from collections.abc import Sequence

from pydantic import BaseModel

# Each image that a file labels keeps a copy of its notes.
MOST_NAMED = 25
UNREADABLE = "left out, with no geometry or with one that covers no ground"
UNCLOSED = "closed with a straight line, because a ring does not end where it starts"
NO_AREA = "left out, because a point or a line covers no area"
# The kind of a note whose `fact` is a whole message.
NOTHING_MATCHES = "nothing matches"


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
