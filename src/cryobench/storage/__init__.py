"""The store: the one record of a study. docs/formats.md gives its layout."""

from pathlib import Path

from cryobench.config import S3Settings
from cryobench.core.errors import SettingsError
from cryobench.storage.folder import FolderStore
from cryobench.storage.store import Record, Store

__all__ = ["Record", "Store", "in_bucket", "open_store"]


def in_bucket(location: str) -> bool:
    return location.startswith("s3://")


def open_store(location: str, root: Path, s3: S3Settings) -> Store:
    """Nothing is read or created until the store is used."""
    if in_bucket(location):
        from cryobench.storage.bucket import BucketStore

        return BucketStore(location, s3)
    if ":/" in location[2:]:
        raise SettingsError(f"store: '{location}' is neither a folder nor s3://bucket/prefix")
    return FolderStore(root / Path(location).expanduser())
