"""Report an exception in a user's encoder as theirs, not as a bad weights file."""

import re
import traceback
from collections.abc import Callable
from typing import Any

from cryobench.core.errors import CryobenchError, reason_for

# The frames between the call and their code.
_NOT_THEIRS = re.compile(r"^<|/cryobench/models/|/torch/nn/|/importlib/")


class EncoderCodeError(CryobenchError):
    """The code of a user's encoder raised an exception."""


def as_theirs(function: Callable[..., Any], role: str, encoder: str) -> Callable[..., Any]:
    """`function`, with any exception but cryobench's own put down to it, by file and line."""

    def call(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except CryobenchError:
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            theirs = [frame for frame in frames if not _NOT_THEIRS.search(frame.filename)]
            # The deepest line in their own file, and not one inside a library that it calls.
            lines = [frame for frame in theirs if frame.filename == theirs[0].filename]
            place = f" at {lines[-1].filename}, line {lines[-1].lineno}" if lines else ""
            raise EncoderCodeError(
                f"the `{role}` function of {encoder} raised {reason_for(error)}{place}. "
                "That is the encoder's own code: look there first"
            ) from error

    return call
