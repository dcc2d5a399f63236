"""Bring what earlier versions stored up to date as it is read. No other module knows their forms.

Nothing is written back, so the version that made a store can still read it.
"""

from collections.abc import Callable
from typing import Any

Fields = dict[str, Any]

# By the name of the record's class. Each changes the fields in place, and leaves today's alone.
MIGRATIONS: dict[str, list[Callable[[Fields], None]]] = {}


def up_to_date(kind: str, fields: Fields) -> Fields:
    for migrate in MIGRATIONS.get(kind, ()):
        migrate(fields)
    return fields
