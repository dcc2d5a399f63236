"""A notebook's GeoDataFrames and xarray objects, saved as files.

They are then read and checked by the same code as any other input. Neither library is imported
for those who pass no such object.
"""

import atexit
import filecmp
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from cryobench.core.errors import CryobenchError, DataError, File
from cryobench.core.hashing import content_key, file_checksum
from cryobench.geo.cubes import Cube, cubes_of, is_xarray
from cryobench.geo.vectors.sources import ogr
from cryobench.storage.folder import FolderStore

if TYPE_CHECKING:
    import geopandas
    import xarray

    from cryobench.geo.arrays import CubeLayer

Shapes: TypeAlias = "File | geopandas.GeoDataFrame"
Raster: TypeAlias = "File | xarray.DataArray"

# Not GDAL's `fid`, which many tables have as a column, and with repeats once they are joined.
_ROW = "cryobench_fid"


def is_frame(thing: object) -> bool:
    module = sys.modules.get("geopandas")
    return module is not None and isinstance(thing, module.GeoDataFrame | module.GeoSeries)


def as_file(given: Any, name: str) -> Path:
    """A path as it is, or a file called `name` that lasts as long as the process."""
    if isinstance(given, str | PathLike):
        return Path(given)
    with saving(_scratch()) as saved:
        if is_frame(given):
            saved.add_frame(given, name)
        elif not is_xarray(given):
            kind = type(given).__name__
            raise DataError(f"{name}: give a path, a GeoDataFrame or a DataArray, and not a {kind}")
        elif len(steps := cubes_of(given, name)) > 1:
            raise DataError(f"the {name} has {len(steps)} time steps. Select one")
        else:
            saved.add_raster(steps[0], name)
    return saved.folder / f"{name}{saved.suffix}"


def is_temporary(path: Path) -> bool:
    """Whether it is from `as_file`. Its folder is then named by its content."""
    return bool(_scratch.cache_info().currsize) and path.is_relative_to(_scratch())


@contextmanager
def naming_objects() -> Iterator[None]:
    """An error then speaks of the object that was given, and not of a file that nobody knows."""
    try:
        yield
    except CryobenchError as error:
        if _scratch.cache_info().currsize:
            saved, text = rf"{re.escape(str(_scratch()))}/\w+/(\w+)", str(error)
            text, frames = re.subn(rf"{saved}\.gpkg", r"the GeoDataFrame of \1", text)
            text = re.sub(r"Add its \.prj.*", "Call set_crs", text) if frames else text
            error.args = (re.sub(rf"{saved}\.tif", r"the array of the \1", text),)
        raise


@cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="cryobench-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


class Saved:
    """Files of one kind in `folder`. One `is_turned` if its rows or columns had to be reversed to
    put north at the top, and `lacks_grid` if it had no coordinates."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.suffix = folder, ""
        self.is_turned = self.lacks_grid = False

    def add_frame(self, frame: Any, name: str) -> None:
        """Features keep the numbers of the index, so that a message leads to their rows."""
        import geopandas

        frame = frame.to_frame("geometry") if isinstance(frame, geopandas.GeoSeries) else frame
        if frame.active_geometry_name not in frame.columns:
            raise DataError(f"the GeoDataFrame of {name} has no geometry. Call set_geometry")
        index, others = frame.index, frame.select_dtypes("geometry").columns
        table = frame.drop(columns=others.drop(frame.active_geometry_name))
        # After `dissolve` or `set_index`, the names are in the index.
        if index.name is None and index.inferred_type == "string":
            table = table.rename_axis("name")
        names, fields = ({str(n).lower() for n in own if n} for own in (table.index.names, table))
        table = table.reset_index(drop=not names or bool(names & fields))
        # A file is read in the order of its numbers, which must stay that of the rows.
        is_rising = index.dtype.kind in "iu" and index.is_unique and index.is_monotonic_increasing
        table[_ROW] = index if is_rising and (index >= 0).all() else table.index
        with ogr() as pyogrio, tempfile.TemporaryDirectory() as scratch:
            # Or the same table would give other bytes each time.
            pyogrio.set_gdal_config_options({"OGR_CURRENT_DATE": "2000-01-01T00:00:00.000Z"})
            try:
                # pyogrio would take a ! in the user's path for the end of an archive's name.
                made = Path(scratch, "plain.gpkg")
                pyogrio.write_dataframe(
                    table, made, layer="features", promote_to_multi=False, FID=_ROW
                )
            except (RuntimeError, ValueError, NotImplementedError) as error:
                raise DataError(
                    f"the GeoDataFrame of {name} cannot be saved ({error}). Keep only the columns "
                    "that are needed"
                ) from error
            finally:
                pyogrio.set_gdal_config_options({"OGR_CURRENT_DATE": None})
            shutil.move(made, self._path(name, ".gpkg"))

    def add_raster(self, cube: Cube, name: str, bands: Sequence[str] = ()) -> "CubeLayer":
        """With `bands`, other variables are left out."""
        from cryobench.geo.arrays import open_cube

        with open_cube(cube, bands, bands) as layer:
            layer.save(self._path(name, ".tif"))
        self.is_turned |= layer.is_turned
        self.lacks_grid |= layer.grid is None
        return layer

    def _path(self, name: str, suffix: str) -> Path:
        path = self.folder / f"{name}{suffix}"
        if path.parent != self.folder or name.startswith(".") or path.exists():
            raise DataError(
                f"'{name}' cannot name a scene. Use distinct names that a file can have"
            )
        if self.suffix not in ("", suffix):
            raise DataError(f"{name} is of another kind than the rest. Give one kind in each dict")
        self.suffix = suffix
        return path


@contextmanager
def saving(parent: Path) -> Iterator[Saved]:
    """Afterwards its folder is named by its content. So the same objects always have one path, and
    changed ones never replace what a study was made from."""
    with FolderStore(parent).explained("write in", ""):
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent) as scratch:
            (made := Path(scratch, "made")).mkdir()
            yield (saved := Saved(made))
            key = content_key({path.name: file_checksum(path) for path in made.iterdir()})
            saved.folder = parent / key
            saved.folder.mkdir(exist_ok=True)
            for path in made.iterdir():
                kept = saved.folder / path.name
                # One that is the same stays, so that ingest need not read it again.
                if not (kept.exists() and filecmp.cmp(path, kept, shallow=False)):
                    path.replace(kept)
