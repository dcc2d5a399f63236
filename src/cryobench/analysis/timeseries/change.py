"""A map of where one class was gained and lost between two dates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import numpy as np

from cryobench.analysis.timeseries.stack import Stack
from cryobench.core.labels import NOT_PREDICTED
from cryobench.core.tiling import Box, abutting
from cryobench.predict import map_files
from cryobench.predict.checks import Thumbnail
from cryobench.predict.map_files import staging
from cryobench.predict.zonal import Areas
from cryobench.render.areas import amount, percent
from cryobench.storage.guard import Guard

KINDS = {"neither": "#ffffff", "gain": "#0072b2", "loss": "#d55e00", "both": "#9fb3bf"}
PICTURE_SIDE = 700


@dataclass(frozen=True)
class Change:
    """`pixels` and `area_km2` are of "gain", "loss", "both" and "neither", on the share of the
    ground that both dates `observed`. The rest is no data in the map."""

    path: Path
    of_class: str
    dates: tuple[date, date]
    pixels: dict[str, int]
    area_km2: dict[str, float] | None
    observed: float
    warnings: list[str]

    def in_words(self) -> str:
        if not self.observed:
            return "no ground was observed on both dates"
        km2 = self.area_km2 or {}
        gain, loss = (amount(km2.get(kind), self.pixels[kind]) for kind in ("gain", "loss"))
        part = ", and these are of that part only" * (self.observed < 1)
        return f"gain {gain}, loss {loss}; {percent(self.observed)} observed{part}"


def change_name(stack: Stack, pair: Sequence[int]) -> str:
    return f"change_{stack.dates[pair[0]]}_{stack.dates[pair[1]]}.tif"


def write_change(
    stack: Stack,
    pair: Sequence[int],
    name: str,
    cloud: Callable[[Box], np.ndarray],
    most_observed: float,
    warnings: list[str],
    guard: Guard,
) -> tuple[Change, np.ndarray]:
    """`cloud` gives the pixels of a box that are not to be believed. Returns a small copy too."""
    surface, index = stack.surface, stack.classes.index(name)
    first, last = (stack.dates[at] for at in pair)
    areas, small = Areas(surface, tuple(KINDS), None), Thumbnail(surface.shape, 0, PICTURE_SIDE)
    path, either = guard.folder / change_name(stack, pair), 0
    with staging(guard) as (scratch, made):
        draft, target = scratch / "change", made / path.name
        with map_files.drafting(draft, surface.shape, [f"change in {name}"], "uint8") as write:
            for box in abutting(*surface.shape, map_files.TILE):
                then, now = (stack.read(at, box) for at in pair)
                kinds = (2 * (then == index) + (now == index)).astype(np.uint8)
                kinds[(np.maximum(then, now) == NOT_PREDICTED) | cloud(box)] = NOT_PREDICTED
                either += int(np.count_nonzero(np.minimum(then, now) != NOT_PREDICTED))
                write(box, kinds[None])
                areas.add(box, kinds)
                small.add_classes(box, kinds)
        pixels = areas.whole.pixels
        valid = sum(pixels.values())
        observed = min(valid / max(either, 1), most_observed)
        tags = {
            map_files.CHANGE: f"{name}, {first} to {last}",
            map_files.OBSERVED: f"{observed:.6f}",
            map_files.WARNINGS: "; ".join(warnings),
        }
        map_files.name_classes(draft, list(KINDS), list(KINDS.values()), tags)
        map_files.publish(draft, target, surface.where, "mode", valid)
        map_files.write_legend(target, list(KINDS))
    km2 = areas.whole.area_km2
    return Change(path, name, (first, last), pixels, km2, observed, warnings), small.classes
