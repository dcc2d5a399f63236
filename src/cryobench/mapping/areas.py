"""Add up each class's area in a map, as a whole and by zone."""

from dataclasses import dataclass

import numpy as np

from cryobench.core.boxes import Box
from cryobench.core.labels import NOT_PREDICTED
from cryobench.geo.surface import Surface
from cryobench.mapping.zoning import Zoning

# Of an area. Unseen ground that is smaller does not keep it from counting as whole.
NEGLIGIBLE = 0.01


@dataclass(frozen=True)
class ZoneArea:
    """`pixels` and `area_km2` are by class, and count only the share of the zone that was
    `observed`. `area_km2` is None if none was, or if the pixel size is not known."""

    pixels: dict[str, int]
    area_km2: dict[str, float] | None
    observed: float

    def whole_km2(self, name: str) -> float | None:
        """A class's area in all of the zone. None if the unseen ground could change it."""
        if not self.area_km2:
            return None
        unseen = sum(self.area_km2.values()) * (1 / self.observed - 1)
        return self.area_km2[name] if unseen <= NEGLIGIBLE * self.area_km2[name] else None


class Areas:
    """`pixels` and `sizes` have a row for each zone and a last one for the whole map. They have a
    column for each class and a last one for no data."""

    def __init__(self, surface: Surface, classes: tuple[str, ...], zoning: Zoning | None) -> None:
        self._surface, self._classes, self._zoning = surface, classes, zoning
        shape = (len(zoning.zones.names) if zoning else 0) + 1, len(classes) + 1
        self.pixels, self.sizes = np.zeros(shape, np.int64), np.zeros(shape)

    def add(self, box: Box, classes: np.ndarray) -> None:
        columns = len(self._classes) + 1
        values = np.where(classes == NOT_PREDICTED, np.uint8(columns - 1), classes)
        sizes = self._surface.pixel_areas(box)

        def tally(row: int, values: np.ndarray, sizes: np.ndarray) -> None:
            self.pixels[row] += np.bincount(values, minlength=columns)
            self.sizes[row] += np.bincount(values, sizes, columns)

        tally(-1, values.ravel(), sizes.ravel())
        for zone, slices, mask in self._zoning.members(box) if self._zoning else ():
            tally(zone, values[slices][mask], sizes[slices][mask])

    @property
    def whole(self) -> ZoneArea:
        """Its `observed` is a share of the whole grid."""
        return self._area(-1, 0)

    @property
    def by_zone(self) -> dict[str, ZoneArea]:
        if not (zoning := self._zoning):
            return {}
        return {name: self._area(n, zoning.beyond[n]) for n, name in enumerate(zoning.zones.names)}

    def _area(self, row: int, beyond: float) -> ZoneArea:
        *sizes, hidden = self.sizes[row].tolist()
        seen = sum(sizes)
        is_known = bool(self._surface.km2(seen))
        return ZoneArea(
            dict(zip(self._classes, self.pixels[row, :-1].tolist(), strict=True)),
            {n: s / 1e6 for n, s in zip(self._classes, sizes, strict=True)} if is_known else None,
            float(seen / (seen + hidden + beyond)) if seen else 0.0,
        )
