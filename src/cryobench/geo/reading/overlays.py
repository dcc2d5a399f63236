"""A layer seen through what the user or a file's name adds to it."""

from collections.abc import Sequence

import numpy as np

from cryobench.core.boxes import Box
from cryobench.core.errors import DataError
from cryobench.geo.products.names import as_landsats, landsat_of
from cryobench.geo.reading.layers import Layer
from cryobench.geo.reading.regrid import on_grid_of


class CloudMasked(Layer):
    """A layer that is hidden wherever the user's mask is not 0, or does not reach."""

    def __init__(self, layer: Layer, mask: Layer) -> None:
        if mask.count != 1:
            raise DataError(
                f"{mask.path} has {mask.count} bands. A cloud mask has one, which is 0 if clear"
            )
        vars(self).update(vars(layer))
        self._clear, self._mask = layer, on_grid_of(layer, mask)
        self.files = [*layer.files, *mask.files]

    def read(self, bands: Sequence[int], box: Box) -> tuple[np.ndarray, np.ndarray]:
        values, hidden = self._clear.read(bands, box)
        [cloud], unknown = self._mask.read([0], box)
        return values, hidden | unknown | (cloud != 0)


def landsat_band_names(layer: Layer) -> list[str | None]:
    """Its bands' names, with common names for Landsat's numbers if it is named after a Landsat."""
    sensor = landsat_of(layer.path.name)
    if sensor is None:
        return list(layer.names)
    return [name or None for name in as_landsats(sensor, [name or "" for name in layer.names])]
