"""Find the files that a pattern such as `data/{split}/images/*.png` names.

This is not `glob`: brackets in a folder's name are text, and the stem and split are captured.
"""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_PLACEHOLDER = re.compile(r"(\*|\{stem\}|\{split\})")


class Match(NamedTuple):
    path: Path
    stem: str
    split: str | None


def find(pattern: str, root: Path) -> list[Match]:
    """Matches in a fixed order. Hidden files are passed over, and extensions match in any case."""
    anchor = Path(pattern).expanduser()
    if anchor.is_absolute():
        return list(_walk(Path(anchor.anchor), anchor.parts[1:], {}))
    return list(_walk(root, anchor.parts, {}))


def _walk(path: Path, parts: tuple[str, ...], captured: dict[str, str]) -> Iterator[Match]:
    if not parts:
        if path.is_file() or (path.is_symlink() and not path.exists()):
            yield Match(path, captured["stem"], captured.get("split"))
        return
    part, rest = parts[0], parts[1:]
    if rest and not _PLACEHOLDER.search(part):
        yield from _walk(path / part, rest, captured)
    elif path.is_dir():
        expression = _expression(part, captured, is_file=not rest)
        for child in sorted(path.iterdir()):
            match = expression.fullmatch(_composed(child.name))
            if match and not child.name.startswith("."):
                yield from _walk(child, rest, captured | match.groupdict())


def _expression(part: str, captured: dict[str, str], is_file: bool) -> re.Pattern[str]:
    suffix = Path(part).suffix if is_file else ""
    if _PLACEHOLDER.search(suffix):
        suffix = ""
    pieces = []
    for piece in _PLACEHOLDER.split(_composed(part.removesuffix(suffix))):
        if piece in ("*", "{stem}"):
            pieces.append("(?P<stem>.+)")
        elif piece == "{split}":
            known = captured.get("split")
            pieces.append(re.escape(known) if known else "(?P<split>.+?)")
        else:
            pieces.append(re.escape(piece))
    return re.compile("".join(pieces) + f"(?i:{re.escape(suffix)})")


def _composed(name: str) -> str:
    # macOS may store an accent as a separate character.
    return unicodedata.normalize("NFC", name)
