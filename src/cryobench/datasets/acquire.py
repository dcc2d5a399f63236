"""Put a built-in dataset under data/: from its publisher, an archive or a folder."""

import filecmp
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from cryobench.core.documents import parse_json
from cryobench.core.errors import DataError
from cryobench.core.progress import log, progress_bar
from cryobench.datasets.declaration import Card, Dataset, Download
from cryobench.datasets.survey import listed, refusal
from cryobench.storage.downloads import DownloadError, discard, download, require_space, unpack
from cryobench.storage.folder import FolderStore

# Beside data.dvc, and meant for git too.
CHECKSUM_FILE = "data.checksums.json"
HUB = "https://huggingface.co"
# The real archives hold imagery that barely compresses.
UNPACKED_PER_BYTE = 1.3


def acquire(dataset: Dataset, card: Card, root: Path, source: Path | None = None) -> None:
    """The folder appears whole or not at all, and one that is there is never overwritten."""
    folder = root / "data" / dataset.name
    if folder.exists() and (source is None or source.resolve() == folder.resolve()):
        _check_layout(dataset, root)
        log.info("%s is there already; to get it afresh, move it away", folder)
        return
    if source is not None and not source.exists():
        raise DataError(f"--from {source} does not exist")

    # On the study's disk: home folders are often small, and the last step must be a rename.
    work = root / ".cryobench"
    FolderStore(work).write_bytes(".gitignore", b"*\n")
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        staged = Path(scratch) / "data" / dataset.name
        staged.mkdir(parents=True)
        checksums = _Checksums(root, dataset.name, card)
        downloaded = _download(dataset.name, card, work, checksums) if source is None else []
        files = downloaded or _given_files(card, source or root)
        if files:
            for file in files if source else ():
                checksums.check_given(file)
            _place(files, staged)
        elif source:
            _copy_folder(source, staged)
        _check_layout(dataset, Path(scratch), source)
        _publish(staged, folder)
        checksums.save()
    for file in downloaded:
        discard(file)


class _Checksums:
    """Those that the card knows, and those recorded on first use where it knows none."""

    def __init__(self, root: Path, name: str, card: Card) -> None:
        self._path, self._name = root / CHECKSUM_FILE, name
        is_there = self._path.exists()
        self._recorded = parse_json(self._path.read_bytes(), self._path) if is_there else {}
        self._published = {wanted.file: wanted.checksum for wanted in card.downloads}
        self._seen: dict[str, str] = {}

    def mismatch(self, file: Path) -> str:
        """Empty if the file is as expected, or if nothing is expected."""
        key, published = f"{self._name}/{file.name}", self._published.get(file.name)
        expected = published or self._recorded.get(key, "")
        found = _checksum(file, expected.partition(":")[0] or "sha256")
        if found != published:
            self._seen[key] = found
        if expected in ("", found):
            return ""
        origin = "the published one" if published else f"the one in {CHECKSUM_FILE}"
        return f"{file} has the checksum {found}, but {origin} is {expected}"

    def check_given(self, file: Path) -> None:
        """An archive may have been packed anew, and has checks of its own, unlike a bare file."""
        if mismatch := self.mismatch(file):
            if not _is_archive(file):
                raise DataError(f"{mismatch}. It is incomplete or another version; get it again")
            log.warning("%s. It is used as given, so it may not be the benchmark's data", mismatch)

    def save(self) -> None:
        if self._seen:
            text = json.dumps(self._recorded | self._seen, indent=2, sort_keys=True) + "\n"
            FolderStore(self._path.parent).write_bytes(self._path.name, text.encode())
            log.info("recorded the checksum of %s in %s", ", ".join(self._seen), self._path)


def _checksum(path: Path, algorithm: str) -> str:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    with (
        path.open("rb") as file,
        progress_bar(f"verify {path.name}", path.stat().st_size) as advance,
    ):
        while chunk := file.read(2**22):
            digest.update(chunk)
            advance(len(chunk))
    return f"{algorithm}:{digest.hexdigest()}"


def _download(name: str, card: Card, work: Path, checksums: _Checksums) -> list[Path]:
    if not card.downloads:
        raise DataError(
            f"{name} cannot be downloaded automatically. Get it from {card.source}, and run "
            f"`cryobench data add {name} --from FOLDER`"
        )
    folder = work / "downloads" / name
    begun = sum(path.stat().st_size for path in folder.rglob("*"))
    require_space(work, int(1e9 * card.gigabytes * (1 + UNPACKED_PER_BYTE)) - begun, name)
    files = []
    for wanted in card.downloads:
        try:
            files.append(download(_url(wanted), folder, wanted.file))
        except DownloadError as error:
            raise DataError(f"{error}. Run this again to resume, or pass --from") from error
        if mismatch := checksums.mismatch(files[-1]):
            # Kept, since it may have taken hours, but out of the next attempt's way.
            kept = files.pop().replace(work / wanted.file)
            raise DataError(
                f"{mismatch}. Run this again to download it anew. If the publisher has changed "
                f"the file and you accept that, pass --from {kept}"
            )
    return files


def _url(wanted: Download) -> str:
    return wanted.url.replace(HUB, os.environ.get("HF_ENDPOINT", HUB).rstrip("/"), 1)


def _is_archive(path: Path) -> bool:
    return path.suffix.lower() != ".npy"


def _given_files(card: Card, source: Path) -> list[Path]:
    """The archive, or the publisher's files in a folder. Empty for an unpacked folder."""
    if source.is_file():
        return [source]
    files = [source / wanted.file for wanted in card.downloads]
    return files if all(file.is_file() for file in files) else []


def _place(files: Sequence[Path], staged: Path) -> None:
    require_space(staged, sum(file.stat().st_size for file in files), "unpacking")
    # `split` names the pieces of train.tar.gz with the endings aa, ab and so on.
    for _, run in groupby(files, lambda file: re.sub(r"(?<=\.gz)[a-z]{2}$", "", file.name)):
        parts = list(run)
        if _is_archive(parts[0]):
            unpack(parts, staged)
        else:
            shutil.copyfile(parts[0], staged / parts[0].name)


def _files_in(folder: Path) -> list[Path]:
    """Relative paths, through links, without what is hidden."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name).relative_to(folder) for name in names if name[0] != "."]
    return sorted(found)


def _copy_folder(source: Path, staged: Path) -> None:
    sizes = {name: (source / name).stat().st_size for name in _files_in(source)}
    require_space(staged, sum(sizes.values()), f"copying {source}")
    with progress_bar(f"copy {source.name}", sum(sizes.values())) as advance:
        for name, size in sizes.items():
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, staged / name)
            advance(size)


def _check_layout(dataset: Dataset, root: Path, source: Path | None = None) -> None:
    if problems := listed(dataset, root).problems:
        # The staging folder is about to vanish, and means nothing to the user.
        folder = str(root / "data" / dataset.name)
        raise refusal(dataset, [p.replace(folder, str(source or folder)) for p in problems])


def _publish(staged: Path, folder: Path) -> None:
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(staged, folder)
        return
    names = _files_in(staged)
    if names != _files_in(folder) or not all(
        filecmp.cmp(staged / n, folder / n, False) for n in names
    ):
        raise DataError(f"{folder} holds other files, and is left as it is. Move it away first")
