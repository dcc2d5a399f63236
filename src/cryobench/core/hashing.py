"""Content keys, and seeded orders that do not depend on a library's random stream."""

import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import xxhash

T = TypeVar("T")

KEY_LENGTH = 24


def content_key(*parts: object) -> str:
    """A short hash of JSON-like values. The order of a mapping's keys does not matter."""
    text = json.dumps(parts, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()[:KEY_LENGTH]


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_checksum(path: Path) -> str:
    """Only against accidents, and many times as quick as SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def seeded_order(items: Iterable[T], seed: int, name: Callable[[T], str] = str) -> list[T]:
    """Shuffle by a hash of the seed and each name, so one more item never reorders the rest."""
    return sorted(items, key=lambda item: content_key(seed, name(item)))
