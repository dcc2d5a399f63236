"""Put a built-in dataset's files under data/, checked against their checksums."""

import shutil
from pathlib import Path

from cryobench.datasets.declaration import Card, Download
from cryobench.downloads import DownloadError, cache_folder, discard, download
from cryobench.errors import DataError, bullets
from cryobench.hashing import file_sha256
from cryobench.progress import log, task
from cryobench.store.folder import FolderStore


def acquire(card: Card, folder: Path, source: Path | None = None) -> None:
    """Download the files, or copy them from `source`. Files that are already right stay."""
    if source is not None:
        absent = [f"{source / d.file}" for d in card.downloads if not (source / d.file).is_file()]
        if absent:
            raise DataError(bullets("--from must be a folder that holds these files", absent))
    destination = FolderStore(folder)
    with task(f"add {folder.name}", len(card.downloads)) as advance:
        for wanted in card.downloads:
            target = folder / wanted.file
            if not (target.is_file() and file_sha256(target) == wanted.sha256):
                with destination.writing(wanted.file) as scratch:
                    _obtain(wanted, source, scratch)
                    _keep_aside(target)
            advance(1)


def _obtain(wanted: Download, source: Path | None, scratch: Path) -> None:
    origin = wanted.url if source is None else source / wanted.file
    if source is not None:
        shutil.copyfile(origin, scratch)
    else:
        try:
            downloaded = download(wanted.url, cache_folder() / "downloads", wanted.file)
        except DownloadError as error:
            raise DataError(f"{error}. If you have the files, pass --from their folder") from error
        shutil.move(downloaded, scratch)
        discard(downloaded)
    found = file_sha256(scratch)
    if found != wanted.sha256:
        raise DataError(
            f"{origin} has SHA-256 {found}, but the published file has {wanted.sha256}. "
            "It is incomplete or another version; get it again"
        )


def _keep_aside(target: Path) -> None:
    """A file that differs from the published one may hold the user's corrections."""
    if target.exists():
        kept = target.with_name(f"{target.name}.{file_sha256(target)[:8]}.replaced")
        target.replace(kept)
        log.warning("%s differed from the published file, and is kept as %s", target, kept.name)
