"""What an export keeps of its labelled pixels, so that `suggest` can ask for others: how they look
and where they lie. It has neither their classes nor their files' names."""

import base64
import zlib
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from affine import Affine
from pydantic import BaseModel

from cryobench.core.labels import NO_DATA, Pixels
from cryobench.core.tiling import Box
from cryobench.inference.records import Normalisation
from cryobench.models.spec import TrainingSpec

# A change of these makes the looks in older exports incomparable.
RADII = 1, 4, 12
# In deviations. A stray value must not outweigh all else.
FURTHEST = 10
WITNESSES = 8
# In pixels, between two grids that are the same.
MOST_SHIFT = 0.01


class Looks:
    """Describes pixels by the bands that a model takes, standardised, and by each one's mean and
    deviation in squares of `RADII`. Only pixels that are at hand and have data count in those."""

    def __init__(self, spec: TrainingSpec, normalisation: Normalisation) -> None:
        channels = spec.model.encoder.channels
        self._bands = sorted({own.index for own in channels if own.index is not None})
        self._mean = np.take(normalisation.mean, self._bands).astype(np.float32)
        self._std = np.take(normalisation.std, self._bands).astype(np.float32)
        self.length = len(self._bands) * (1 + 2 * len(RADII))

    def values(self, pixels: Pixels, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """With the bands along a last axis."""
        found = pixels.image[self._bands, rows[..., None], cols[..., None]]
        return np.clip((found - self._mean) / self._std, -FURTHEST, FURTHEST)

    def of(self, pixels: Pixels, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """A row for each of these pixels, which must have data."""
        (height, width), parts = pixels.labels.shape, [self.values(pixels, rows, cols)]
        for radius in RADII:
            steps = np.mgrid[-radius : radius + 1, -radius : radius + 1].reshape(2, -1)
            down, across = rows[:, None] + steps[0], cols[:, None] + steps[1]
            inside = down.clip(0, height - 1), across.clip(0, width - 1)
            counts = (inside[0] == down) & (inside[1] == across)
            counts = (counts & (pixels.labels[inside] != NO_DATA))[..., None]
            values = np.where(counts, self.values(pixels, *inside), 0)
            parts += [values.mean(axis=1, where=counts), values.std(axis=1, where=counts)]
        return np.hstack(parts, dtype=np.float32)

    def roughness(self, described: np.ndarray) -> np.ndarray:
        """The variance among each pixel's nearest neighbours, over all bands."""
        return np.square(described[:, 2 * len(self._bands) : 3 * len(self._bands)]).sum(axis=1)


class LabelledTile(BaseModel, frozen=True):
    """`mask` has a bit for each pixel. `witnesses` are values of some that are labelled, by which
    their scene is told from another date of the same ground."""

    transform: tuple[float, ...]
    shape: tuple[int, int]
    mask: str
    witnesses: str

    @classmethod
    def of(cls, pixels: Pixels, transform: Affine, looks: Looks) -> Self:
        mask = pixels.labels < NO_DATA
        return cls(
            transform=transform[:6],
            shape=mask.shape,
            mask=_packed(np.packbits(mask)),
            witnesses=_packed(looks.values(pixels, *_witnesses(mask)).astype("<f2")),
        )

    def is_labelled(self) -> np.ndarray:
        bits = np.unpackbits(_unpacked(self.mask, "u1"), count=self.shape[0] * self.shape[1])
        return bits.reshape(self.shape).view(bool)

    def box_in(
        self, transform: Affine, shape: tuple[int, int], read: Callable[[Box], Pixels], looks: Looks
    ) -> Box | None:
        """Where it lies in a scene, if it was cut from that. It may reach over the edge."""
        onto = ~transform @ Affine(*self.transform)
        box = Box(round(onto.f), round(onto.c), *self.shape)
        far = np.subtract(onto @ self.shape[::-1], (box.col + box.width, box.row + box.height))
        is_on_grid = np.abs([onto.c - box.col, onto.f - box.row, *far]).max() < MOST_SHIFT
        if not (is_on_grid and box.overlap(Box(0, 0, *shape))):
            return None
        places = np.column_stack(_witnesses(self.is_labelled())) + box[:2]
        noted, first = _unpacked(self.witnesses, "<f2").reshape(len(places), -1), np.zeros(1, int)
        for (row, col), values in zip(places.tolist(), noted, strict=True):
            if 0 <= row < shape[0] and 0 <= col < shape[1]:
                pixel = read(Box(row, col, 1, 1))
                is_alike = np.allclose(looks.values(pixel, first, first), values, atol=0.01)
                if not is_alike and pixel.labels.item() != NO_DATA:
                    return None
        return box


class LabelledPixels(BaseModel, frozen=True):
    """`looks` are of some that were trained on. `tiles` are of every split, if georeferenced."""

    looks: str
    tiles: tuple[LabelledTile, ...]

    @classmethod
    def of(cls, looks: np.ndarray, tiles: Sequence[LabelledTile]) -> Self:
        return cls(looks=_packed(looks.astype("<f2")), tiles=tuple(tiles))

    def described(self, looks: Looks) -> np.ndarray:
        return _unpacked(self.looks, "<f2").reshape(-1, looks.length).astype(np.float32)


def _witnesses(mask: np.ndarray) -> tuple[np.ndarray, ...]:
    found = np.flatnonzero(mask)
    return np.unravel_index(found[:: -(-len(found) // WITNESSES)], mask.shape)


def _packed(values: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(values.tobytes())).decode()


def _unpacked(text: str, dtype: str) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype)
