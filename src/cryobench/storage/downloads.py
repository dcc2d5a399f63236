"""Downloads that resume where they broke off, in this run or a later one."""

import shutil
import time
from http import HTTPStatus
from pathlib import Path

import requests
from filelock import FileLock

from cryobench.core.errors import CryobenchError
from cryobench.core.hashing import content_key
from cryobench.core.progress import log, task
from cryobench.storage.folder import free_bytes

CHUNK = 2**16
TIMEOUT_SECONDS = 60
# The waits before further tries. A try that gains bytes starts the count again.
RETRY_SECONDS = (1, 3)


class DownloadError(CryobenchError):
    """A file cannot be downloaded, or there is no room for it."""


def require_space(folder: Path, needed: int, purpose: str) -> None:
    if (free := free_bytes(folder)) < needed:
        raise DownloadError(
            f"{purpose} needs {needed / 1e9:.1f} GB in {folder}, and {free / 1e9:.1f} GB is free"
        )


def download(url: str, folder: Path, file: str) -> Path:
    """The whole file, in a sub-folder of its own. The caller checks it, and then discards it."""
    target = folder / content_key(url)[:12] / file
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{file}.partial")
    with FileLock(target.with_name("lock")):
        waits = iter(RETRY_SECONDS)
        while not target.exists():
            before = _size(partial)
            try:
                _continue(url, partial, file)
                partial.replace(target)
            except requests.RequestException as error:
                if _size(partial) > before:
                    waits = iter(RETRY_SECONDS)
                status = error.response.status_code if error.response is not None else None
                cause = f"HTTP {status}" if status else type(error).__name__
                wait = next(waits, None)
                if wait is None or (status and status < HTTPStatus.INTERNAL_SERVER_ERROR):
                    raise DownloadError(f"cannot download {url} ({cause})") from error
                log.warning("%s: %s; trying again", file, cause)
                time.sleep(wait)
    return target


def discard(downloaded: Path) -> None:
    shutil.rmtree(downloaded.parent, ignore_errors=True)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _continue(url: str, partial: Path, description: str) -> None:
    version = partial.with_name("version")
    headers = {"Accept-Encoding": "identity"}
    # Without If-Range, the start of an old file could be joined to the end of a new one.
    if _size(partial) and _size(version):
        headers |= {"Range": f"bytes={_size(partial)}-", "If-Range": version.read_text()}
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        is_past_the_end = response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
        if is_past_the_end and "Range" in headers:
            partial.unlink()
            return _continue(url, partial, description)
        response.raise_for_status()
        done = _size(partial) if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
        left = int(response.headers.get("Content-Length", 0))
        require_space(partial.parent, left, f"downloading {description}")
        with (
            partial.open("ab" if done else "wb") as output,
            task(f"download {description}", done + left, done) as advance,
        ):
            version.write_text(
                response.headers.get("ETag") or response.headers.get("Last-Modified", "")
            )
            for chunk in response.iter_content(CHUNK):
                output.write(chunk)
                advance(len(chunk))
    return None
