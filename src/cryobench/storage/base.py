"""What every store offers: named files that appear whole, and versioned JSON records."""

import json
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from cryobench.core.errors import StoreError

FORMAT = 1


class Record(BaseModel):
    """A stored JSON document. It is written after the files that it describes."""

    format: int = FORMAT


R = TypeVar("R", bound=Record)


class Store(ABC):
    """Where a study keeps all that it computes: a folder or a bucket.

    Names are relative and use forward slashes.
    """

    if_damaged = "Delete it, and the next run redoes that work"

    @abstractmethod
    def address(self, name: str = "") -> str:
        """Where a user finds this file."""

    @abstractmethod
    def relative(self, folder: Path) -> str:
        """What tells a study's folder from that of another study which shares this store."""

    @abstractmethod
    def size(self, name: str) -> int | None:
        """The file's size in bytes, or None if it is absent."""

    @abstractmethod
    def sizes(self, folder: str) -> dict[str, int]:
        """Of every file under this folder, by name."""

    @abstractmethod
    def read_bytes(self, name: str) -> bytes | None:
        """The file's content, or None if it is absent."""

    @abstractmethod
    def local_path(self, name: str) -> Path:
        """A path on this machine at which the file can be memory-mapped. A copy is kept."""

    @abstractmethod
    def reading(self, name: str) -> AbstractContextManager[Path]:
        """A path for one reading, at which an absent file is absent too. No copy is kept."""

    @abstractmethod
    def writing(self, name: str) -> AbstractContextManager[Path]:
        """A scratch path, whose content becomes `name` only if the block ends without error."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove the file if it exists."""

    def prune(self, folder: str) -> None:  # noqa: B027 (a bucket has no folders)
        """Remove the folder if it is empty."""

    def snapshot(self) -> "Store":
        """A view for many quick questions, which may not see later writes."""
        return self

    def write_bytes(self, name: str, content: bytes) -> None:
        with self.writing(name) as scratch:
            scratch.write_bytes(content)

    def write(self, name: str, record: Record) -> None:
        self.write_bytes(name, record.model_dump_json().encode())

    def read(self, name: str, kind: type[R]) -> R | None:
        content = self.read_bytes(name)
        if content is None:
            return None
        try:
            data = json.loads(content)
            self.check_format(name, data["format"])
            return kind.model_validate(data)
        except (ValueError, KeyError, TypeError) as error:
            raise StoreError(f"{self.address(name)} is damaged. {self.if_damaged}") from error

    def check_format(self, name: str, version: int) -> None:
        if version > FORMAT:
            raise StoreError(
                f"{self.address(name)} has format {version}, and this cryobench reads formats up "
                f"to {FORMAT}. Upgrade cryobench"
            )
