"""A map of where one class was gained and lost between two dates."""

from dataclasses import dataclass
from datetime import date
from pathlib import Path

import numpy as np

from cryobench.core.labels import NOT_PREDICTED
from cryobench.core.tiling import abutting
from cryobench.mapping import geotiffs, map_files
from cryobench.mapping.areas import Areas
from cryobench.mapping.series.stack import Stack
from cryobench.mapping.survey import Thumbnail

KINDS = {"neither": "#ffffff", "gain": "#0072b2", "loss": "#d55e00", "both": "#9fb3bf"}
PICTURE_SIDE = 700


@dataclass(frozen=True)
class Change:
    """`pixels` and `area_km2` are of "gain", "loss", "both" and "neither". `observed` is the share
    that both dates saw, of the ground that either did. The rest is no data in the map."""

    path: Path
    of_class: str
    dates: tuple[date, date]
    pixels: dict[str, int]
    area_km2: dict[str, float] | None
    observed: float


def write_change(
    stack: Stack, pair: tuple[int, int], name: str, folder: Path, scratch: Path, made: Path
) -> tuple[Change, np.ndarray]:
    """Writes in `made` what will lie in `folder`. Returns a small copy too."""
    surface, index = stack.surface, stack.classes.index(name)
    first, last = (stack.dates[at] for at in pair)
    areas, small = Areas(surface, tuple(KINDS), None), Thumbnail(surface.shape, 0, PICTURE_SIDE)
    draft, target, either = scratch / "change", made / f"change_{first}_{last}.tif", 0
    with geotiffs.drafting(draft, surface.shape, [f"change in {name}"], "uint8") as write:
        for box in abutting(*surface.shape, map_files.TILE):
            then, now = (stack.read(at, box) for at in pair)
            kinds = (2 * (then == index) + (now == index)).astype(np.uint8)
            kinds[np.maximum(then, now) == NOT_PREDICTED] = NOT_PREDICTED
            either += int(np.count_nonzero(np.minimum(then, now) != NOT_PREDICTED))
            write(box, kinds[None])
            areas.add(box, kinds)
            small.add_classes(box, kinds)
    found = areas.whole
    valid = sum(found.pixels.values())
    observed = valid / max(either, 1)
    tags = {map_files.CHANGE: f"{name}, {first} to {last}", map_files.OBSERVED: f"{observed:.6f}"}
    geotiffs.name_classes(draft, list(KINDS), list(KINDS.values()), tags)
    geotiffs.publish(draft, target, surface.where, "mode", valid)
    geotiffs.write_legend(target, list(KINDS))
    path = folder / target.name
    return Change(path, name, (first, last), found.pixels, found.area_km2, observed), small.classes
