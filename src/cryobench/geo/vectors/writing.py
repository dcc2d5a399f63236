"""Write GeoPackages."""

import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import shapely

from cryobench.geo.vectors.sources import ogr


class GeoPackage:
    """One that is being written. `path` is its scratch file."""

    def __init__(self, path: Path, crs: str | None) -> None:
        self.path, self._crs, self._begun = path, crs, set[str]()

    def add(
        self,
        layer: str,
        kind: str,
        shapes: np.ndarray,
        fields: Mapping[str, np.ndarray],
        description: str = "",
    ) -> None:
        """Make the layer, or go on with it. A GIS shows `description` as its comment."""
        is_new = layer not in self._begun
        self._begun.add(layer)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "'crs' was not provided")
            try:
                ogr().raw.write(
                    str(self.path),
                    shapely.to_wkb(shapes),
                    list(fields.values()),
                    list(fields),
                    layer=layer,
                    driver="GPKG",
                    geometry_type=kind,
                    crs=self._crs,
                    append=not is_new,
                    layer_options={"DESCRIPTION": description} if is_new else None,
                    # QGIS's long-term releases warn of anything newer.
                    dataset_options={"VERSION": "1.3"},
                )
            except RuntimeError as error:
                raise OSError(str(error)) from error


@contextmanager
def writing_geopackage(target: Path, crs: str | None) -> Iterator[GeoPackage]:
    with tempfile.TemporaryDirectory() as scratch:
        # pyogrio would take a ! in the user's path for the end of an archive's name.
        package = GeoPackage(Path(scratch) / "plain.gpkg", crs)
        yield package
        shutil.move(package.path, target)
