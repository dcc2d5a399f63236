"""How the numbers in an image file become the values that a model sees."""

from pydantic import BaseModel


class ValueRules(BaseModel, frozen=True):
    """`nodata` adds to the files' own tags. `scale` and `offset` replace theirs."""

    nodata: tuple[float, ...] | None = None
    scale: tuple[float, ...] | None = None
    offset: tuple[float, ...] | None = None
