"""A folder or an archive as a list of files, which are read where they lie."""

import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from cryobench.core.errors import DataError
from cryobench.geo.products.product import Asset

ARCHIVES = (".tar", ".tar.gz", ".tgz", ".zip")
MOST_METADATA_BYTES = 2**25


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVES)


class Package:
    """`names` are relative, with forward slashes. A folder's are those `depth` levels down."""

    def __init__(self, path: Path, depth: int = 1) -> None:
        self.path = path
        self._system = "" if path.is_dir() else "zip" if path.suffix.lower() == ".zip" else "tar"
        with self._explained():
            stored = {PurePosixPath(name).as_posix(): name for name in self._list(depth)}
        self._stored = {n: s for n, s in stored.items() if not n.rpartition("/")[2].startswith(".")}
        self.names = sorted(self._stored)

    def _list(self, depth: int) -> list[str]:
        if self._system == "zip":
            with zipfile.ZipFile(self.path) as zipped:
                return [entry.filename for entry in zipped.infolist() if not entry.is_dir()]
        if self._system == "tar":
            with tarfile.open(self.path) as tar:
                return [entry.name for entry in tar if entry.isfile()]
        found = (path for n in range(1, depth + 1) for path in self.path.glob("/".join("*" * n)))
        return [path.relative_to(self.path).as_posix() for path in found if path.is_file()]

    def asset(self, name: str) -> Asset:
        shown = self.path / name
        if not self._system:
            return Asset(str(shown.absolute()), str(shown), shown)
        return Asset(f"/vsi{self._system}/{self.path.absolute()}/{name}", str(shown), self.path)

    def file(self, name: str) -> Path:
        """What holds it on disk."""
        return self.path if self._system else self.path / name

    def read(self, name: str) -> bytes:
        """A file of metadata."""
        with self._explained():
            if self._system == "zip":
                with zipfile.ZipFile(self.path) as zipped, zipped.open(self._stored[name]) as file:
                    return file.read(MOST_METADATA_BYTES)
            if self._system == "tar":
                with tarfile.open(self.path) as tar:
                    member = tar.extractfile(self._stored[name])
                    return member.read(MOST_METADATA_BYTES) if member else b""
            return (self.path / name).read_bytes()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
            cause = str(error).splitlines()[0].rstrip(":")
            raise DataError(
                f"{self.path} cannot be read ({cause}). If it was cut short, download it again"
            ) from error
