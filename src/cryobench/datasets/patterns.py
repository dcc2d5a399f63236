"""Find the files that a pattern such as `data/{split}/images/*.png` names.

This is not `glob`: brackets in a folder's name are text, and the stem and split are captured.
"""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PLACEHOLDER = re.compile(r"(\*|\{stem\}|\{split\})")

_SAME_FORMAT = {".tif": r"\.tiff?", ".tiff": r"\.tiff?", ".jpg": r"\.jpe?g", ".jpeg": r"\.jpe?g"}
# What GIS tools and file managers leave beside images. It matters for patterns with no suffix.
_STRAY = re.compile(
    r"\..*|__MACOSX|Thumbs\.db|desktop\.ini|.*(~|\.(xml|ovr|msk|prj|wld|tfw|pgw|jgw|j2w|txt|md))",
    re.IGNORECASE,
)


class Match(NamedTuple):
    """`stem` and `split` are None where the pattern does not capture them."""

    path: Path
    stem: str | None
    split: str | None


def find(pattern: str, root: Path, folders: bool = False) -> list[Match]:
    """Files, in a fixed order. Stray files are passed over, and extensions match in any case."""
    return [
        m for m in _matches(pattern, root) if folders or m.path.is_file() or not m.path.exists()
    ]


def is_same_format(suffix: str, other: str) -> bool:
    return bool(re.fullmatch(_SAME_FORMAT.get(suffix, re.escape(suffix)), other, re.IGNORECASE))


def first(pattern: str, root: Path) -> Path | None:
    """The first file or folder that matches, without looking for the rest."""
    return next((match.path for match in _matches(pattern, root)), None)


def split_folders(pattern: str, root: Path) -> list[Match]:
    """The folders that `{split}` matches, whether or not they hold a matching file."""
    parts = Path(pattern).parts
    depth = next((n for n, part in enumerate(parts[:-1], 1) if "{split}" in part), 0)
    found = _matches(str(Path(*parts[:depth])), root) if depth else ()
    return [match for match in found if match.path.is_dir()]


def _matches(pattern: str, root: Path) -> Iterator[Match]:
    anchor = Path(pattern).expanduser()
    if anchor.is_absolute():
        return _walk(Path(anchor.anchor), anchor.parts[1:], {})
    return _walk(root, anchor.parts, {})


def _walk(path: Path, parts: tuple[str, ...], captured: dict[str, str]) -> Iterator[Match]:
    if not parts:
        yield Match(path, captured.get("stem"), captured.get("split"))
        return
    part, rest = parts[0], parts[1:]
    if not PLACEHOLDER.search(part) and (path / part).exists():
        yield from _walk(path / part, rest, captured)
    elif path.is_dir():
        expression = _expression(part, captured, is_file=not rest)
        is_text = part.lower().endswith((".txt", ".xml"))
        # Names, because making and sorting paths would take most of the time.
        for name in sorted(os.listdir(path)):  # noqa: PTH208
            match = expression.fullmatch(_composed(name))
            if match and ((is_text and name[0] != ".") or not _STRAY.fullmatch(name)):
                yield from _walk(path / name, rest, captured | match.groupdict())


def _expression(part: str, captured: dict[str, str], is_file: bool) -> re.Pattern[str]:
    suffix = Path(part).suffix if is_file else ""
    if PLACEHOLDER.search(suffix):
        suffix = ""
    pieces: list[str] = []
    for piece in PLACEHOLDER.split(_composed(part.removesuffix(suffix))):
        name = {"*": "stem", "{stem}": "stem", "{split}": "split"}.get(piece)
        if name is None or name in captured:
            pieces.append(re.escape(captured[name] if name else piece))
        else:
            pieces.append(f"(?P={name})" if f"(?P<{name}>.+?)" in pieces else f"(?P<{name}>.+?)")
    ending = _SAME_FORMAT.get(suffix.lower(), re.escape(suffix))
    if is_file and part.endswith(("*", "{stem}")):
        ending = r"(\.[^.]+)?"
    return re.compile("".join(pieces) + f"(?i:{ending})")


def _composed(name: str) -> str:
    # macOS may store an accent as a separate character.
    return unicodedata.normalize("NFC", name)
