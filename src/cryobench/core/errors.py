"""Errors whose messages are written for the user: what was found, what was expected, the fix."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from os import PathLike

from cryobench.core.text import bounded

MOST_OF_A_KIND = 12

File = str | PathLike[str]


class CryobenchError(Exception):
    """Catch this for any problem with settings, data, weights or the store.

    It is the root of every error that cryobench raises on purpose. Its message names the file,
    what is wrong and the fix, so it can be shown to a user as it is.

    Example:
        try:
            model = cryobench.load_model("model")
        except cryobench.CryobenchError as error:
            print(error)
    """

    def __str__(self) -> str:
        return bounded(super().__str__())


class SettingsError(CryobenchError):
    """The settings or the command line cannot be used."""


class DataError(CryobenchError):
    """A dataset's files are absent or differ from its declaration."""


class WeightsError(CryobenchError):
    """An encoder's pretrained weights cannot be obtained or loaded in full."""


class StoreError(CryobenchError):
    """The store cannot be read or written."""


class DamagedError(StoreError):
    """A stored file is no longer what was written."""


class DivergedError(CryobenchError):
    """A model produced numbers that are not finite."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> str:
    """Say that a name is unknown, with the nearest valid one and the whole list."""
    names = list(valid)
    close = difflib.get_close_matches(str(name).lower(), names, n=1)
    hint = f" Did you mean '{close[0]}'?" if close else ""
    return f"unknown {kind} '{name}'.{hint} Valid {kind}s: {', '.join(names)}"


def bullets(heading: str, problems: Sequence[str]) -> str:
    """Put several problems in one message, so that they can be fixed in one go."""
    # Problems of one kind end in the same advice, and a flood of them must not hide the rest.
    kinds = defaultdict(list)
    for problem in dict.fromkeys(problems):
        kinds[problem[-30:]].append(problem)
    lines = [f"{heading}:"]
    for alike in kinds.values():
        lines += [f"  - {problem}" for problem in alike[:MOST_OF_A_KIND]]
        if len(alike) > MOST_OF_A_KIND:
            lines.append(f"    ... and {len(alike) - MOST_OF_A_KIND:,} more like these")
    return "\n".join(lines)


def reason_for(error: BaseException) -> str:
    """The text that a failure record keeps."""
    if isinstance(error, CryobenchError):
        return str(error)
    return bounded(f"{type(error).__name__}: {error}")
