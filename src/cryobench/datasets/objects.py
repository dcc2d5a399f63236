"""Settings from Python whose datasets hold GeoDataFrames and xarray objects in place of paths.

Workers and later commands need files, so each object is saved, and a pattern takes its place.
"""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cryobench.config.values import as_list
from cryobench.core.errors import DataError
from cryobench.geo.cubes import Cube, cubes_of, is_xarray
from cryobench.geo.objects import Saved, is_frame, saving
from cryobench.geo.sensors import acquisition_in
from cryobench.storage.guard import RECORDS

FOLDER = Path(RECORDS, "objects")


def with_files(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Whatever else is wrong with them is left for the schema to say."""
    if not isinstance(blocks := settings.get("datasets"), Mapping):
        return settings
    saved = {
        n: _Block(own).saved() if isinstance(own, Mapping) else own for n, own in blocks.items()
    }
    return {**settings, "datasets": saved}


def _is_object(given: Any) -> bool:
    """Or a dict of them."""
    each = given.values() if _is_dict(given) else [given]
    return any(is_xarray(own) or is_frame(own) for own in each)


class _Block:
    """One dataset. `_scenes` has the names of each array's time steps, by the array's own name."""

    def __init__(self, block: Mapping[str, Any]) -> None:
        self._block, self._is_turned = dict(block), False
        self._scenes: dict[str, list[str]] = {}

    def saved(self) -> dict[str, Any]:
        block = self._block
        images, masks = (as_list(block.get(key)) for key in ("images", "masks"))
        if any(map(_is_object, images)):
            if len(images) > 1 and sum(map(_is_object, masks)) == len(images):
                raise DataError(
                    "in a list of `masks`, each corrects those before it, in every scene. To give "
                    "each scene its own, make `images` and `masks` dicts with the same keys"
                )
            block["images"] = self._images(images)
        if any(map(_is_object, masks)):
            block["masks"] = [self._beside(own, "masks") for own in masks]
        for key in block.keys() & {"labelled", "cloud_masks"}:
            block[key] = self._beside(block[key], key)
        if isinstance(layers := block.get("layers"), Mapping):
            block["layers"] = {name: self._beside(own, "layer") for name, own in layers.items()}
        return block

    def _images(self, given: list[Any]) -> str:
        named = [pair for own in given for pair in (own.items() if _is_dict(own) else [("", own)])]
        if strays := [own for _, own in named if not is_xarray(own)]:
            kind = type(strays[0]).__name__
            raise DataError(f"`images` takes paths or else xarray objects, and it has a {kind}")
        stems = [str(key) or cubes_of(array, None)[0].path.name for key, array in named]
        uses, bands = Counter(stems), list(map(str, as_list(self._block.get("bands", ()))))
        with saving(FOLDER) as saved:
            for number, (stem, (_, array)) in enumerate(zip(stems, named, strict=True)):
                stem = f"{stem}_{number}" if uses[stem] > 1 else stem
                self._scenes[stem] = []
                for cube in cubes_of(array, stem):
                    self._scenes[stem].append(name := _dated(cube))
                    layer = saved.add_raster(cube, name, bands)
                    is_scaled = bool(self._block.get("scale") or self._block.get("offset"))
                    layer.refuse_misreading(bands, needs_order=True, is_scaled=is_scaled)
        self._is_turned = saved.is_turned
        return f"{saved.folder.as_posix()}/*.tif"

    def _beside(self, given: Any, name: str) -> Any:
        """One object for all scenes, or a dict of them by scene."""
        if not _is_object(given):
            return given
        if is_xarray(given) and len(cubes_of(given, name)) > 1:
            given = dict.fromkeys(self._scenes or [cubes_of(given, None)[0].path.name], given)
        with saving(FOLDER) as saved:
            for key, own in given.items() if _is_dict(given) else [(name, given)]:
                scenes = self._scenes.get(str(key), [str(key)]) if _is_dict(given) else [name]
                _add(saved, own, str(key), scenes)
        if saved.lacks_grid and self._is_turned:
            raise DataError(
                f"the array for {name} has no coordinates, and the images' are not north-up, so "
                "its rows could lie either way. Give it their coordinates"
            )
        return f"{saved.folder.as_posix()}/{'*' if _is_dict(given) else name}{saved.suffix}"


def _is_dict(given: Any) -> bool:
    """A Dataset is a mapping too."""
    return isinstance(given, Mapping) and not is_xarray(given)


def _add(saved: Saved, given: Any, stem: str, scenes: list[str]) -> None:
    if is_frame(given):
        for scene in scenes:
            saved.add_frame(given, scene)
    elif not is_xarray(given):
        raise DataError(f"{stem} is a {type(given).__name__}, among objects. Open it first")
    elif len(steps := cubes_of(given, stem)) > 1:
        for cube in steps:
            saved.add_raster(cube, cube.name)
    else:
        for scene in scenes:
            saved.add_raster(steps[0], scene)


def _dated(cube: Cube) -> str:
    """A file has its date only in its name."""
    day = cube.taken.date
    return cube.name if day in (None, acquisition_in(cube.name).date) else f"{cube.name}_{day}"
