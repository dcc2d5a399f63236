"""Read data.dvc, and fetch part of what it pins. No checkout is needed and no DVC lock is taken,
so any number of pods can do this at once."""

import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Self

from pydantic import ValidationError

from cryobench.config import PinSettings
from cryobench.core.errors import CryobenchError, DataError, StoreError, reason_for
from cryobench.core.parallel import map_on_cores
from cryobench.core.progress import log, progress_bar
from cryobench.core.text import count
from cryobench.datasets.manifest import PIN_FILE, pinned_md5
from cryobench.storage.bucket import checksum_settings
from cryobench.storage.folder import FolderStore

FILES_AT_ONCE = 256

# The MD5 of each file, by its path from the study's folder.
Entries = dict[str, str]


@contextmanager
def using_dvc(action: str, remote: Mapping[str, Any] | None = None) -> Iterator[None]:
    os.environ.setdefault("DVC_NO_ANALYTICS", "1")
    import dvc  # noqa: F401 (it sets up its logger on import)

    logging.getLogger("dvc").setLevel(logging.ERROR)
    # DVC has no setting for these.
    needed = checksum_settings((remote or {}).get("endpointurl") or os.getenv("AWS_ENDPOINT_URL"))
    os.environ.update(needed)
    try:
        yield
    except CryobenchError:
        raise
    # DVC passes on whatever its file systems raise.
    except Exception as error:
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise DataError(f"DVC cannot {action}: {reason_for(error)}{cause}") from error
    finally:
        for name in needed:
            os.environ.pop(name, None)


@contextmanager
def scratch_repo(**config: Any) -> Iterator[Any]:
    """An empty DVC project that leaves nothing behind."""
    from dvc.repo import Repo

    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / ".dvc").mkdir()
        config["core"] = {"no_scm": True, "site_cache_dir": folder}
        with Repo(os.path.realpath(folder), config=config) as repo:
            yield repo


def under(entries: Entries, folders: Sequence[str]) -> Entries:
    starts = tuple(f"{folder}/" for folder in folders)
    return {path: md5 for path, md5 in entries.items() if path.startswith(starts)}


def pinnable(root: Path, folders: Sequence[str]) -> set[Path]:
    """The files in these folders, but for hidden ones and those that .dvcignore names."""
    with using_dvc(f"list {', '.join(folders)}"):
        from dvc.fs import localfs
        from dvc.ignore import DvcIgnoreFilter

        ignore = DvcIgnoreFilter(localfs, str(root))
        found = (Path(name) for own in folders for name in ignore.find(localfs, str(root / own)))
        return {path for path in found if not path.name.startswith(".")}


def object_name(md5: str) -> str:
    return f"files/md5/{md5[:2]}/{md5[2:]}"


def file_md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


@dataclass(frozen=True)
class Pin:
    """One version of the data, and where its files can be had.

    `remote` is a DVC remote's configuration, empty if there is none.
    """

    md5: str
    remote: Mapping[str, Any]
    cache: Path | None = None

    @classmethod
    def of_project(cls, root: Path) -> Self | None:
        if (md5 := pinned_md5(root)) is None:
            return None
        if not (root / ".dvc").is_dir():
            return cls(md5, {})
        with using_dvc(f"read its settings in {root}"):
            from dvc.config import Config

            config = Config(str(root / ".dvc"))
        remote = config["remote"].get(config["core"].get("remote", "").lower(), {})
        return cls(md5, remote, Path(config["cache"].get("dir") or root / ".dvc" / "cache"))

    @classmethod
    def of_settings(cls, settings: PinSettings) -> Self:
        optional = {"endpointurl": settings.endpoint, "region": settings.region}
        return cls(
            settings.md5, {"url": settings.remote} | {k: v for k, v in optional.items() if v}
        )

    def as_settings(self) -> PinSettings:
        """Addresses only: a remote's credentials stay behind."""
        url, endpoint = self.remote["url"], self.remote.get("endpointurl")
        try:
            return PinSettings(
                md5=self.md5, remote=url, endpoint=endpoint, region=self.remote.get("region")
            )
        except ValidationError as error:
            # Its own text would quote the address.
            raise DataError(
                f"DVC's remote cannot be given to pods: {error.errors()[0]['msg']}"
            ) from None

    def _listing(self) -> bytes:
        with tempfile.TemporaryDirectory() as scratch:
            path = self._cached(self.md5) or Path(scratch) / "listing"
            if not path.exists():
                self._download({path: self.md5})
            if f"{file_md5(path)}.dir" != self.md5:
                raise DataError(f"the list of pinned files, {self.md5}, is damaged. Push it again")
            self._keep(path, self.md5)
            return path.read_bytes()

    def entries(self) -> Entries:
        found = {f"data/{entry['relpath']}": entry["md5"] for entry in json.loads(self._listing())}
        if any(".." in PurePosixPath(path).parts for path in found):
            raise DataError(f"{PIN_FILE} names files outside data/")
        return found

    def fetch(self, entries: Entries, root: Path) -> None:
        """Each file is checked, and a folder appears only when all of it has arrived."""
        log.info(
            "pulling %s from %s", count(len(entries), "file"), self.remote.get("url", "DVC's cache")
        )
        (root / "data").mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root, prefix=".pulling-") as scratch:
            targets = {Path(scratch) / path: md5 for path, md5 in entries.items()}
            for target, md5 in targets.items():
                target.parent.mkdir(parents=True, exist_ok=True)
                if cached := self._cached(md5):
                    shutil.copyfile(cached, target)
            self._download({path: md5 for path, md5 in targets.items() if not path.exists()})
            found = map_on_cores(file_md5, list(targets), "check the pulled files")
            for (path, md5), ours in zip(entries.items(), found, strict=True):
                if md5 != ours:
                    raise DataError(f"the remote's copy of {path} is damaged. Push it again")
            for target, md5 in targets.items():
                self._keep(target, md5)
            for part in (Path(scratch) / "data").iterdir():
                # Another process may have been quicker.
                if not (root / "data" / part.name).exists():
                    with suppress(OSError):
                        part.rename(root / "data" / part.name)

    def absent_from_remote(self, entries: Entries) -> list[str]:
        wanted = {PIN_FILE: self.md5} | entries
        with self._objects("list") as objects:
            present = set(objects.oids_exist(list(set(wanted.values()))))
        return [path for path, md5 in wanted.items() if md5 not in present]

    def has_cached(self, entries: Entries) -> bool:
        return all(map(self._cached, entries.values()))

    def _cached(self, md5: str) -> Path | None:
        path = self.cache and self.cache / object_name(md5)
        return path if path and path.exists() else None

    def _keep(self, file: Path, md5: str) -> None:
        """DVC extends a pin from its cache, and will not update files that it has no copy of."""
        if self.cache and not self._cached(md5):
            with suppress(StoreError), FolderStore(self.cache).writing(object_name(md5)) as scratch:
                shutil.copyfile(file, scratch)

    def _download(self, targets: Mapping[Path, str]) -> None:
        if not targets:
            return
        pairs = list(targets.items())
        with self._objects("read") as objects, progress_bar("pull", len(pairs)) as advance:
            for start in range(0, len(pairs), FILES_AT_ONCE):
                batch = pairs[start : start + FILES_AT_ONCE]
                sources = [objects.oid_to_path(md5) for _, md5 in batch]
                try:
                    objects.fs.get(sources, [str(path) for path, _ in batch])
                except FileNotFoundError as error:
                    raise DataError(
                        f"{self.remote['url']} lacks files that {PIN_FILE} pins. Whoever has them "
                        "must run `dvc push`"
                    ) from error
                advance(len(batch))

    @contextmanager
    def _objects(self, action: str) -> Iterator[Any]:
        if not self.remote:
            raise DataError(
                f"{PIN_FILE} pins files that are not here, and DVC has no default remote. "
                "Add one with `dvc remote add -d`"
            )
        with (
            using_dvc(f"{action} {self.remote['url']}", self.remote),
            scratch_repo(remote={"pinned": dict(self.remote)}) as repo,
        ):
            yield repo.cloud.get_remote_odb("pinned")
