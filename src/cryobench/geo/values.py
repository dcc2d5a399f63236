"""What is asked of a scene: its bands, how numbers become values, and the imagery's origin."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import BaseModel

from cryobench.core.bands import band_labels
from cryobench.core.formulas import Formula


class ValueRules(BaseModel, frozen=True):
    """`nodata` adds to the files' own tags. `scale` and `offset` replace theirs."""

    nodata: tuple[float, ...] | None = None
    scale: tuple[float, ...] | None = None
    offset: tuple[float, ...] | None = None


Units = Literal["reflectance", "digital numbers", "power", "amplitude", "decibels"]

# -50 dB, far below any radar's noise. Removing that noise can leave a power of zero or less.
LEAST_POWER = 1e-5
_Convert = Callable[[np.ndarray], np.ndarray]


def in_decibels(power: Any, xp: Any = np) -> Any:
    return 10 * xp.log10(power.clip(min=LEAST_POWER))


# To power, which is also done to tensors, and back.
BACKSCATTER: dict[Units | None, tuple[_Convert, _Convert]] = {
    "power": (lambda power: power, np.asarray),
    "amplitude": (lambda amplitude: amplitude**2, lambda power: np.sqrt(np.maximum(power, 0))),
    "decibels": (lambda decibels: 10 ** (decibels / 10), in_decibels),
}


class Derivation(BaseModel, frozen=True):
    """How a dataset's bands are made, where they are not simply those of a scene.

    A scene gives those that are `read`, which have these `meanings`. The `layers` are further
    files. The `formulas` are of both, and `omitted` ones serve for nothing else. Radar bands are
    read as `backscatter`.
    """

    read: tuple[str, ...]
    meanings: tuple[str, ...]
    layers: tuple[str, ...] = ()
    formulas: tuple[Formula, ...] = ()
    omitted: tuple[str, ...] = ()
    backscatter: Units = "power"

    @property
    def unused(self) -> set[str]:
        """A scene that is to be mapped need not have these."""
        return {*self.omitted} - {band for formula in self.formulas for band in formula.of}


class Origin(BaseModel, frozen=True):
    """What a dataset's files say of the imagery, so that a model can tell when a scene differs.

    `units` are None unless a product or its files' names give them. `meanings` are the bands'
    common names if some have a sensor's own numbers, and `own_names` are what the products call
    them. `clouds` are the flags that the user chose, if she did.
    """

    sensors: tuple[str, ...] = ()
    levels: tuple[int, ...] = ()
    units: Units | None = None
    meanings: tuple[str, ...] = ()
    own_names: tuple[str, ...] = ()
    clouds: tuple[str, ...] | None = None
    own_cloud_masks: bool = False
    derivation: Derivation | None = None


class BandsOfOrigin:
    """For a record that has a dataset's `bands` and their `origin`."""

    if TYPE_CHECKING:
        bands: tuple[str, ...]
        origin: Origin | None

    @property
    def meanings(self) -> tuple[str, ...]:
        """The bands, with common names in place of a sensor's own numbers."""
        return (self.origin and self.origin.meanings) or self.bands

    @property
    def band_labels(self) -> list[str]:
        return band_labels(self.bands, self.meanings, self.origin.own_names if self.origin else ())


@dataclass(frozen=True)
class Request:
    """What is wanted of a scene, by a dataset or by a model that was trained on one.

    Attributes:
        bands: As the dataset calls them.
        meanings: The same, with a common name for each number that is a sensor's own.
        values: How stored numbers become values.
        flags: The quality flags that hide a product's pixels.
        fill_advice: How the user can say that the value in `{}` is fill.
        in_order: Files that do not name their bands have just these, in this order. A dataset
            says so. For a model the order is never guessed.
        given: The names of the files' bands in their order, from --bands.
        as_written: Band numbers are matched as they are, whatever the files' sensor.
        trained_on: The sensor whose numbers `bands` are, where `meanings` differ from them.
        derivation: What is then made of those bands.
        pixel_size: In metres, for the slope of a scene with no georeferencing.
    """

    bands: Sequence[str]
    meanings: Sequence[str]
    values: ValueRules
    flags: Sequence[str]
    fill_advice: str
    in_order: bool = False
    given: Sequence[str] | None = None
    as_written: bool = False
    trained_on: str = ""
    derivation: Derivation | None = None
    pixel_size: float | None = None
