"""Write a set of files so that none appears until all are made."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioError, RasterioIOError

from cryobench.core.errors import StoreError
from cryobench.mapping.map_files import GDAL_CACHE_BYTES
from cryobench.storage.guard import Guard

FULL_BELOW_BYTES = 10**6


@contextmanager
def staging(guard: Guard) -> Iterator[tuple[Path, Path]]:
    """`Guard.replacing` for files that GDAL writes, whose failures need explaining."""
    try:
        with guard.replacing() as (scratch, made), rasterio.Env(GDAL_CACHEMAX=GDAL_CACHE_BYTES):
            try:
                yield scratch, made
            except Exception as error:
                _blame_the_disk(error, scratch)
                raise
    except (OSError, RasterioError, CPLE_BaseError) as error:
        cause = getattr(error, "strerror", None) or error.__cause__ or error
        raise StoreError(f"cannot write in {guard.folder}: {cause}") from error


def _blame_the_disk(error: Exception, scratch: Path) -> None:
    """GDAL loses a write without a word, and then fails in some way on reading it back."""
    free = shutil.disk_usage(scratch).free
    if free < FULL_BELOW_BYTES:
        cause = "the disk is full. Free some space, or name a folder on another disk"
    elif isinstance(error, RasterioIOError | CPLE_BaseError):
        cause = (
            "a part of a file was lost. The disk is most likely full, or a quota or a limit on "
            "the size of files is reached"
        )
    else:
        return
    raise StoreError(f"cannot write in {scratch.parent}: {cause}") from error
