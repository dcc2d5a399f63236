"""The bands that a scene does not hold itself: further layers, indices, slope and decibels.

Each value follows from the scene's whole grid and never from the window that is read, so that
training and maps agree, with no seams.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from cryobench.core.bands import band_kind
from cryobench.core.errors import DataError
from cryobench.core.formulas import Formula
from cryobench.core.tiling import Box
from cryobench.geo.ground import ground_steps
from cryobench.geo.layers import ExtraLayer
from cryobench.geo.surface import Surface
from cryobench.geo.values import BACKSCATTER, Derivation, in_decibels

# A pixel's size is worked out this far apart.
LATTICE = 16
HIGHEST_RATIO = 100
WARN_SHARE_LACKING = 0.01

Read = Callable[[Box], tuple[np.ndarray, np.ndarray]]


class Deriver:
    """Makes a dataset's bands from those of a scene, which `read` gives under these `names`."""

    def __init__(
        self,
        derivation: Derivation,
        read: Read,
        names: Sequence[str],
        layers: Mapping[str, ExtraLayer],
        surface: Surface,
        scene: str,
    ) -> None:
        self._derivation, self._read, self._names = derivation, read, names
        self._layers, self._surface, self._scene = layers, surface, scene
        self._slopes = [own for own in derivation.formulas if own.kind == "slope"]
        if self._slopes and not surface.has_size:
            raise DataError(
                f"{scene} is not georeferenced, so its slope is not known. Give its pixel size, "
                "with `pixel_size` or --pixel-size"
            )
        self._observed, self._lacking = 0, dict.fromkeys(layers, 0)

    def values(self, box: Box) -> tuple[np.ndarray, np.ndarray]:
        """The bands, and where one of them has no data."""
        rim = 1 if self._slopes else 0
        wide = box.widened(rim)
        inside = wide.overlap(Box(0, 0, *self._surface.shape)) or box
        image, no_data = self._read(inside)
        planes = {name: layer.read(wide) for name, layer in self._layers.items()}
        for name, values in zip(self._names, image, strict=True):
            planes[name] = np.full(wide[2:], np.nan, np.float32)
            planes[name][inside.within(wide).slices] = np.where(no_data, np.nan, values)
        bands = {name: plane[box.within(wide).slices] for name, plane in planes.items()}
        no_data = no_data[box.within(inside).slices]
        self._observed += int((~no_data).sum())
        for name in self._layers:
            self._lacking[name] += int((np.isnan(bands[name]) & ~no_data).sum())

        self._refuse_decibels(bands)
        with np.errstate(all="ignore"):
            made = derived_bands(
                self._derivation, bands, lambda own: slope(planes[own.of[0]], self._metric(box))
            )
        image = np.stack(made, dtype=np.float32)
        # An omitted band's gaps count too, so that a dataset has the same labels without it.
        return image, no_data | ~np.isfinite([*bands.values(), *made]).all(axis=0)

    @property
    def gaps(self) -> str:
        """Once the scene has been read: how much of it each layer lacks. Empty if next to none."""
        shares = {name: own / max(self._observed, 1) for name, own in self._lacking.items()}
        return ", ".join(
            f"{name} lacks {100 * share:.0f} %"
            for name, share in shares.items()
            if share >= WARN_SHARE_LACKING
        )

    def _refuse_decibels(self, bands: Mapping[str, np.ndarray]) -> None:
        units = self._derivation.backscatter
        for name in _read_as_power(self._derivation) if units != "decibels" else ():
            if (bands[name] < -1).sum() > np.isfinite(bands[name]).sum() / 2:
                raise DataError(
                    f"{self._scene}: {name} is mostly negative, so it is in decibels already, and "
                    f"`derive` takes it for {units}. Give files of {units}, or train without it"
                )

    def _metric(self, box: Box) -> np.ndarray:
        """Each pixel's height and width in metres, and the cosine of the angle between them."""
        surface = self._surface
        if not surface.is_on_earth:
            return np.array([*surface.central_size[:2], 0]).reshape(3, 1, 1)
        # Between fixed pixels. Near a pole, a degree's width falls in a straight line too.
        rows, cols = (
            np.unique(
                np.arange(s.start // LATTICE * LATTICE, s.stop + LATTICE, LATTICE).clip(0, n - 1)
            )
            for s, n in zip(box.slices, surface.shape, strict=True)
        )
        where = surface.where
        steps = ground_steps(where.map_crs or "", where.to_map, rows[:, None] + 0.5, cols + 0.5)
        if steps is None:
            return np.full((3, 1, 1), np.nan)
        sides = np.linalg.norm(steps, axis=-1)
        nodes = np.stack([*sides, steps.prod(axis=0).sum(axis=-1) / sides.prod(axis=0)])
        for axis, (known, span) in enumerate(zip((rows, cols), box.slices, strict=True), 1):
            place = np.interp(np.arange(span.start, span.stop), known, np.arange(len(known)))
            before, after = (
                nodes.take(own(place).astype(int), axis) for own in (np.floor, np.ceil)
            )
            nodes = before + (after - before) * np.expand_dims(place % 1, 2 - axis)
        return nodes


def derived_bands(
    derivation: Derivation,
    given: Mapping[str, Any],
    slope_of: Callable[[Formula], Any],
    xp: Any = np,
) -> list[Any]:
    """A dataset's bands, in its order. `xp` is numpy, or torch for tensors."""
    names = *derivation.read, *derivation.layers
    own = {name: given[name] for name in names if name not in derivation.omitted}
    to_power = BACKSCATTER[derivation.backscatter][0]
    power = {name: to_power(given[name]) for name in _read_as_power(derivation)}
    made = []
    for formula in derivation.formulas:
        if formula.kind == "decibels":
            own |= {name: in_decibels(power[name], xp) for name in formula.of if name in own}
        elif formula.kind == "slope":
            made.append(slope_of(formula))
        else:
            made.append(_index(formula, {**given, **power}, xp))
    return [*own.values(), *made]


def _read_as_power(derivation: Derivation) -> list[str]:
    return [
        name
        for formula in derivation.formulas
        for name in formula.of
        if (
            name not in derivation.omitted
            if formula.kind == "decibels"
            else band_kind(name) == "radar"
        )
    ]


def _index(formula: Formula, bands: Mapping[str, Any], xp: Any) -> Any:
    first, second = (bands[name] for name in formula.of)
    # Noise takes dark water below zero, where either formula would give any number at all.
    if is_light := {*map(band_kind, formula.of)} <= {"optical", "radar"}:
        first, second = first.clip(min=0), second.clip(min=0)
    if formula.kind == "difference":
        return xp.where(first + second == 0, 0, (first - second) / (first + second))
    ratio = xp.where(first == second, 1, first / second)
    bounded = ratio.clip(-HIGHEST_RATIO, HIGHEST_RATIO)
    return bounded if is_light else xp.where(xp.isinf(ratio), bounded, ratio)


def slope(elevation: np.ndarray, metric: np.ndarray) -> np.ndarray:
    """In degrees, of all but the outer pixels, by Horn's method as GDAL has it. Beside a gap or an
    edge, the neighbours that there are stand in."""

    def rise(values: np.ndarray) -> np.ndarray:
        """From one column to the next."""
        left, here, right = values[:, :-2], values[:, 1:-1], values[:, 2:]
        steps = (right - left) / 2
        for one_sided in (right - here, here - left):
            steps = np.where(np.isnan(steps), one_sided, steps)
        known, steps = ~np.isnan(steps) * np.float32(1), np.nan_to_num(steps)
        total, weight = (own[:-2] + 2 * own[1:-1] + own[2:] for own in (steps, known))
        return total / np.maximum(weight, 1)

    height, width, cosine = metric
    down, across = rise(elevation.T).T / height, rise(elevation) / width
    steepness = np.sqrt((down**2 + across**2 - 2 * cosine * down * across) / (1 - cosine**2))
    return np.where(np.isnan(elevation[1:-1, 1:-1]), np.nan, np.degrees(np.arctan(steepness)))
