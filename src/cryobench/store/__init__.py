"""The store: the one record of a study. docs/architecture.md gives its layout."""

from pathlib import Path

from cryobench.errors import SettingsError
from cryobench.store.base import Record, Store
from cryobench.store.folder import FolderStore

__all__ = ["Record", "Store", "open_store"]


def open_store(location: str, root: Path) -> Store:
    """Nothing is read or created until the store is used."""
    if "://" in location:
        raise SettingsError(f"store: '{location}' is not a folder; this version supports no URLs")
    return FolderStore(root / Path(location).expanduser())
