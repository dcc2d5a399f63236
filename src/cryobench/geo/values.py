"""How the numbers in an image file become the values that a model sees."""

from typing import Literal

from pydantic import BaseModel


class ValueRules(BaseModel, frozen=True):
    """`nodata` adds to the files' own tags. `scale` and `offset` replace theirs."""

    nodata: tuple[float, ...] | None = None
    scale: tuple[float, ...] | None = None
    offset: tuple[float, ...] | None = None


Units = Literal["reflectance", "digital numbers"]


class Origin(BaseModel, frozen=True):
    """What a dataset's files say of the imagery, so that a model can tell when a scene differs.

    `units` are None unless a product or its files' names give them. `meanings` are the bands'
    common names if some are numbered as Landsat does, and `own_names` are what the products call
    them. `clouds` are the flags that the user chose, if she did.
    """

    sensors: tuple[str, ...] = ()
    levels: tuple[int, ...] = ()
    units: Units | None = None
    meanings: tuple[str, ...] = ()
    own_names: tuple[str, ...] = ()
    clouds: tuple[str, ...] | None = None
    own_cloud_masks: bool = False
