"""The words that messages share, and how they are kept short whatever they quote."""

import re
from collections.abc import Sequence

# In characters.
LONGEST_LINE, LONGEST_MESSAGE = 1_000, 8_000


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def few(names: Sequence[str], most: int = 5, between: str = ", ") -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return between.join(names[:most]) + more


def shortened(text: str, most: int) -> str:
    """Without its middle, if it is too long. A message starts with the file and ends in the fix."""
    return text if len(text) <= most else f"{text[: most * 2 // 3]} ... {text[5 - most // 3 :]}"


def bounded(message: str) -> str:
    """A message whose length does not grow with the input that it quotes."""
    lines = (shortened(line, LONGEST_LINE) for line in message.split("\n"))
    return shortened("\n".join(lines), LONGEST_MESSAGE)


def original_stem(stem: str) -> str:
    """As it was before Roboflow or Label Studio renamed its image."""
    is_date = r"(19|20)\d{6}|\d{4}(19|20)\d\d"
    stem = re.sub(r"(_[A-Za-z]{3,4})?\.rf\.[0-9A-Za-z]{20,}$", "", stem)
    return re.sub(rf"^(?!{is_date})[0-9a-f]{{8}}-", "", stem)
