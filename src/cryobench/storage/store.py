"""What every store offers: named files that appear whole, and records, of failures too.

A record is JSON, with a format version first and a checksum last.
"""

import hashlib
import json
import traceback
from abc import ABC, abstractmethod
from codecs import BOM_UTF8
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel
from pydantic_core import from_json

from cryobench.core.documents import TOO_DEEP, is_too_deep
from cryobench.core.errors import DamagedError, StoreError, reason_for
from cryobench.core.progress import log
from cryobench.storage.migrations import contradiction, up_to_date

FORMAT = 1
CHECKSUM = "checksum"
DIGITS = 16
_ENDING_LENGTH = len(f',"{CHECKSUM}":""}}') + DIGITS

Step = Literal["patch", "weights", "train", "evaluate", "measure"]


class Record(BaseModel):
    """A stored JSON document. It is written after the files that it describes."""

    format: int = FORMAT


def _compact(data: dict[str, Any]) -> bytes:
    return json.dumps(data, separators=(",", ":")).encode()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:DIGITS]


def with_checksum(record: Record, for_people: bool = False) -> bytes:
    data = json.loads(record.model_dump_json())
    data[CHECKSUM] = _digest(_compact(data))
    return json.dumps(data, indent=2, ensure_ascii=False).encode() if for_people else _compact(data)


def matches_checksum(content: bytes, data: dict[str, Any]) -> bool:
    """The checksum is of the values, so other indents or line endings do no harm."""
    # A grid has millions of counts, and most records are already in the compact form.
    if data[CHECKSUM] == _digest(content[:-_ENDING_LENGTH] + b"}"):
        return True
    return data[CHECKSUM] == _digest(_compact({k: v for k, v in data.items() if k != CHECKSUM}))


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
    def revision(self, name: str) -> str | None:
        """Something that changes whenever the file is written, or None if it is absent."""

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

    def drop_copy(self, name: str) -> bool:
        """Forget what `local_path` has kept of a file. Returns whether it keeps copies at all."""
        return False

    def snapshot(self) -> "Store":
        """A view for many quick questions, which may not see later writes."""
        return self

    def write_bytes(self, name: str, content: bytes) -> None:
        with self.writing(name) as scratch:
            scratch.write_bytes(content)

    def write(self, name: str, record: Record) -> None:
        self.write_bytes(name, with_checksum(record))

    def read(self, name: str, kind: type[R], check: Callable[[R], str] | None = None) -> R | None:
        """None if it is absent. A record that has no checksum is given to `check`, which returns
        what is wrong with it, if anything."""
        content = self.read_bytes(name)
        if content is None:
            return None
        if is_too_deep(content):
            raise self.damaged(name, f"it {TOO_DEEP}")
        try:
            data = from_json(content.removeprefix(BOM_UTF8))
            is_newer = CHECKSUM in data and data["format"] > FORMAT
            # The checksum tells a changed digit from the work of a later version.
            if is_newer and matches_checksum(b"", data | {"format": FORMAT}):
                sign = f"it {_too_new(data['format'])} if a later version wrote it"
                raise self.damaged(name, sign)
            self.check_format(name, data["format"])
            if CHECKSUM in data and not matches_checksum(content, data):
                raise self.damaged(name, "it has changed since it was written")
            record = kind.model_validate(up_to_date(kind.__name__, data))
            fault = CHECKSUM not in data and (contradiction(record) or (check and check(record)))
        except (ValueError, LookupError, TypeError, OverflowError) as error:
            raise self.damaged(name, "it cannot be parsed") from error
        if fault:
            raise self.damaged(name, fault)
        return record

    def read_unless_damaged(self, name: str, kind: type[R]) -> R | None:
        """For a record that is made again whenever it is absent."""
        try:
            return self.read(name, kind)
        except DamagedError:
            log.warning("%s is damaged, and is not used", self.address(name))
            return None

    def damaged(self, name: str, sign: str) -> DamagedError:
        return DamagedError(f"{self.address(name)} is damaged. {self.if_damaged} ({sign})")

    def check_format(self, name: str, version: int) -> None:
        if version > FORMAT:
            raise StoreError(f"{self.address(name)} {_too_new(version)}")


def _too_new(version: int) -> str:
    return (
        f"has format {version}, and this cryobench reads formats up to {FORMAT}. Upgrade cryobench"
    )


class Failure(Record):
    """Why one step of the work failed.

    It holds until the step is tried again, which the next run does.
    """

    reason: str
    traceback: str


def _failure_file(step: Step, key: str) -> str:
    return f"failures/{step}-{key}.json"


def record_failure(store: Store, step: Step, key: str, error: BaseException) -> None:
    trace = "".join(traceback.format_exception(error))
    store.write(_failure_file(step, key), Failure(reason=reason_for(error), traceback=trace))


def clear_failure(store: Store, step: Step, key: str) -> None:
    store.delete(_failure_file(step, key))


def failure_reason(store: Store, step: Step, key: str) -> str | None:
    failure = store.read_unless_damaged(_failure_file(step, key), Failure)
    return failure.reason if failure else None
