"""Parse the JSON and XML that users give, and the limits on what a small file may turn into."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from cryobench.core.errors import DataError

# GDAL reads no GeoJSON feature that is much deeper. A MultiPolygon in a collection needs 8.
MOST_LEVELS = 30
TOO_DEEP = f"is nested more than {MOST_LEVELS} levels deep, which is the limit"
# Of an archive, over its own size.
MOST_EXPANSION = 200

_BRACES_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


def most_unpacked(size: int, always: int, never_above: int) -> int:
    """The bytes to which an archive of this size may unpack."""
    return min(never_above, max(always, MOST_EXPANSION * size))


def is_too_deep(content: bytes) -> bool:
    """Whether JSON is past the limit. It is not parsed, because the parser recurses."""
    marks = re.sub(rb"\\.", b"", content) if b"\\" in content else content
    marks = marks.translate(_BRACES_AS_BRACKETS, _NOT_STRUCTURE).replace(b'""', b"")
    brackets, run = b"".join(marks.split(b'"')[::2]), b"[" * (MOST_LEVELS + 1)
    for _ in range(MOST_LEVELS):
        if run in brackets or b"[]" not in brackets:
            break
        # Each pass takes away the innermost level.
        brackets = brackets.replace(b"[]", b"")
    return run in brackets or b"[]" in brackets


@contextmanager
def parsing_json(content: bytes, shown: object) -> Iterator[None]:
    """Refuse JSON that is too deep, and explain a failure to decode or parse it in the block."""
    if is_too_deep(content):
        raise DataError(f"{shown} {TOO_DEEP}. Check that it is the right file")
    try:
        yield
    except UnicodeDecodeError as error:
        raise DataError(not_utf8(shown, error)) from None
    except ValueError as error:
        raise DataError(f"{shown} is cut short, or is not JSON ({error}). Replace it") from None


def parse_json(content: bytes, shown: object) -> Any:
    """`shown` names the document in an error."""
    with parsing_json(content, shown):
        return json.loads(content)


def json_keys(content: bytes, shown: object) -> set[str]:
    """Those at the top of the first document. Its values would take many times its size."""
    decoder = json.JSONDecoder(object_hook=set, parse_float=bool, strict=False)
    with parsing_json(content, shown):
        found, _ = decoder.raw_decode(decoded(content).lstrip())
    return found if isinstance(found, set) else set()


def decoded(content: bytes) -> str:
    """UTF-8 or UTF-16, as `json.loads` reads them."""
    return content.decode(json.detect_encoding(content))


def not_utf8(shown: object, error: UnicodeDecodeError) -> str:
    line = error.object.count(b"\n", 0, error.start) + 1
    return f"{shown}, line {line}: not UTF-8 text. Save it as UTF-8"


def parse_xml(content: bytes, shown: object) -> Element:
    """Tags lose their prefixes. Like GDAL, this takes a prefix that was never declared."""
    builder, parser, depth = TreeBuilder(), expat.ParserCreate(), 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth
        if (depth := depth + 1) > MOST_LEVELS:
            raise DataError(f"{shown} {TOO_DEEP}. Check that it is the right file")
        builder.start(tag.rpartition(":")[2], attributes)

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag.rpartition(":")[2])

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler, parser.buffer_text = builder.data, True
    try:
        parser.Parse(content, True)
    except (expat.ExpatError, LookupError, ValueError) as error:
        raise DataError(
            f"{shown} is cut short, or is not XML in UTF-8 ({error}). Replace it"
        ) from None
    return builder.close()
