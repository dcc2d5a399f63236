"""A map of where one class was gained and lost between two dates."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path

import numpy as np

from cryobench.analysis.timeseries.areas import WHOLE, AreasThroughTime, zone_name
from cryobench.analysis.timeseries.cloud import CLOUDY
from cryobench.analysis.timeseries.stack import Stack
from cryobench.core.diagnostics import Diagnosed, Diagnostic
from cryobench.core.labels import NOT_PREDICTED
from cryobench.predict import map_files
from cryobench.predict.map_files import Draft, Thumbnail, staging
from cryobench.predict.zonal import Areas, Zoning
from cryobench.render.words import amount, percent
from cryobench.storage.guard import OverwriteGuard
from cryobench.storage.migrations import unnoted

KINDS = {"neither": "#ffffff", "gain": "#0072b2", "loss": "#d55e00", "both": "#9fb3bf"}
PICTURE_SIDE = 700


@dataclass(frozen=True)
class Change(Diagnosed):
    """`pixels` and `area_km2` are of "gain", "loss", "both" and "neither", on the share of the
    ground that both dates `observed`. The rest is no data in the map, of which `picture` is a small
    copy."""

    path: Path
    of_class: str
    dates: tuple[date, date]
    pixels: dict[str, int]
    area_km2: dict[str, float] | None
    observed: float
    diagnostics: list[Diagnostic]
    picture: np.ndarray = field(repr=False, compare=False)

    def in_words(self) -> str:
        if not self.observed:
            return "no ground was observed on both dates"
        km2 = self.area_km2 or {}
        gain, loss = (amount(km2.get(kind), self.pixels[kind]) for kind in ("gain", "loss"))
        part = ", and these are of that part only" * (self.observed < 1)
        return f"gain {gain}, loss {loss}; {percent(self.observed)} observed{part}"


def write_change(
    stack: Stack,
    pair: Sequence[int],
    of_class: str,
    zoning: Zoning | None,
    zones: Mapping[str, AreasThroughTime],
    of_dates: Sequence[Diagnostic],
    force: bool,
) -> Change:
    """Each map of change is a set of outputs of its own, so that those of other dates stay."""
    surface, index, whole = stack.surface, stack.classes.index(of_class), zones[WHOLE]
    first, last = (stack.dates[n] for n in pair)
    name = f"change_{first}_{last}.tif"
    earlier = unnoted([name]) if name in stack.changes else None
    guard = OverwriteGuard(stack.folder, name, force, unrecorded=lambda: earlier)
    # She may ask for a date on which the whole is cloudy, and then gets all of it with a warning.
    dates = [n for n in pair if whole.reasons[n] != CLOUDY]
    parts = (zones.get(zone_name(name)) for name in (zoning.zones.names if zoning else ()))
    is_cloudy = [bool(own and any(own.reasons[n] == CLOUDY for n in dates)) for own in parts]
    diagnostics = [*of_dates, *stack.differences, *stack.map_diagnostics(pair)]
    areas, small, either = Areas(surface, [*KINDS]), Thumbnail(surface.shape, 0, PICTURE_SIDE), 0
    with (
        staging(guard) as (scratch, made),
        closing(Draft(scratch / name, surface, [f"change in {of_class}"], KINDS)) as draft,
    ):
        for box in map_files.tiles(surface.shape):
            then, now = (stack.read(n, box) for n in pair)
            kinds = (2 * (then == index) + (now == index)).astype(np.uint8)
            kinds[np.maximum(then, now) == NOT_PREDICTED] = NOT_PREDICTED
            for zone, slices, mask in zoning.members(box) if zoning and any(is_cloudy) else ():
                kinds[slices][mask & is_cloudy[zone]] = NOT_PREDICTED
            either += int(np.count_nonzero(np.minimum(then, now) != NOT_PREDICTED))
            draft.write(box, kinds[None])
            areas.add(box, kinds)
            small.add_classes(box, kinds)
        pixels, km2 = areas.whole.pixels, areas.whole.area_km2
        observed = min(sum(pixels.values()) / max(either, 1), float(whole.observed[pair].min()))
        tags = {
            map_files.CHANGE: f"{of_class}, {first} to {last}",
            map_files.OBSERVED: f"{observed:.6f}",
            map_files.WARNINGS: map_files.in_one_line(diagnostics),
        }
        draft.publish(made / name, tags)
    path = stack.folder / name
    return Change(path, of_class, (first, last), pixels, km2, observed, diagnostics, small.classes)
