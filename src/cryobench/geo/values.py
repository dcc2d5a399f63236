"""What is asked of a scene: its bands, how numbers become values, and the imagery's origin."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel

from cryobench.core.bands import band_labels


class ValueRules(BaseModel, frozen=True):
    """`nodata` adds to the files' own tags. `scale` and `offset` replace theirs."""

    nodata: tuple[float, ...] | None = None
    scale: tuple[float, ...] | None = None
    offset: tuple[float, ...] | None = None


Units = Literal["reflectance", "digital numbers"]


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
