"""Write a set of files so that none appears until all are made."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioError

from cryobench.core.errors import StoreError
from cryobench.mapping.map_files import GDAL_CACHE_BYTES


@contextmanager
def staging(folder: Path) -> Iterator[tuple[Path, Path]]:
    """A folder for scratch, and one whose files move to `folder` if the block ends well."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(".partial", ".", folder) as scratch,
            rasterio.Env(GDAL_CACHEMAX=GDAL_CACHE_BYTES),
        ):
            (made := Path(scratch) / "made").mkdir()
            yield Path(scratch), made
            for file in made.iterdir():
                # A GIS would go on showing the old raster from these.
                for ending in (".ovr", ".aux.xml") if file.suffix == ".tif" else ():
                    (folder / f"{file.name}{ending}").unlink(missing_ok=True)
            for file in made.iterdir():
                file.replace(folder / file.name)
    except (OSError, RasterioError, CPLE_BaseError) as error:
        cause = getattr(error, "strerror", None) or error.__cause__ or error
        raise StoreError(f"cannot write in {folder}: {cause}") from error
