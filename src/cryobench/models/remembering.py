"""Small facts about models, kept in this machine's cache: finding one out imports torch, and that
would add seconds to commands that run no model."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cryobench.core import __version__
from cryobench.core.errors import StoreError
from cryobench.core.hashing import content_key
from cryobench.storage import Record
from cryobench.storage.folder import FolderStore, cache_folder


@cache
def _code() -> tuple[str, float]:
    """What changes with timm, and with any edit or release of our own models."""
    return version("timm"), max(
        path.stat().st_mtime for path in Path(__file__).parent.rglob("*.py")
    )


class _Answer(Record):
    value: Any


def remembered(find: Callable[[], Any], *question: object) -> Any:
    """What `find` gives, as JSON gives it back. `question` is all that it depends on."""
    key = content_key(__version__, _code(), question)
    facts = FolderStore(cache_folder() / "facts")
    with suppress(StoreError):
        if known := facts.read(key, _Answer):
            return known.value
    if (value := json.loads(json.dumps(find()))) is not None:
        with suppress(StoreError):
            facts.write(key, _Answer(value=value))
    return value
