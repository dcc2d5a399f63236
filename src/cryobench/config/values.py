"""Value types for the schema: lenient about spelling, strict about meaning."""

import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from cryobench.core.errors import unknown

T = TypeVar("T")


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        str_strip_whitespace=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _empty_blocks_take_defaults(cls, data: Any) -> Any:
        """A block whose lines are all commented out reaches us as None."""
        if not isinstance(data, dict):
            return data
        blocks = {name for name, field in cls.model_fields.items() if field.default_factory}
        return {key: value for key, value in data.items() if value is not None or key not in blocks}


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, found {str(value).lower()}")
    return value


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _distinct(values: tuple[T, ...]) -> tuple[T, ...]:
    if not values:
        raise ValueError("the list is empty; give at least one value")
    for position, value in enumerate(values):
        if value in values[:position]:
            raise ValueError(f"{value} is listed twice")
    return values


def one_of(kind: str, valid: Iterable[str]) -> Callable[[str], str]:
    def check(name: str) -> str:
        if name not in valid:
            raise ValueError(unknown(kind, name, valid))
        return name

    return check


def _label_text(value: Any) -> Any:
    """Kubernetes labels are text, and YAML reads an unquoted `true` as a boolean."""
    return str(value).lower() if isinstance(value, bool) else value


def _without_password(address: str) -> str:
    # A user's name is no secret in ssh://, but a token may stand in its place elsewhere.
    if re.match(r"\w+://[^/@]*:[^/@]*@|https?://([^/]*@|.*\?)", address):
        raise ValueError("an address must not hold a password or token; use environment variables")
    return address


Integer = Annotated[int, BeforeValidator(_not_boolean)]
Number = Annotated[float, BeforeValidator(_not_boolean)]
Count = Annotated[Integer, Field(ge=1)]
Seed = Annotated[Integer, Field(ge=0, lt=2**32)]
Rate = Annotated[Number, Field(gt=0)]
Text = Annotated[str, Field(min_length=1)]
Address = Annotated[Text, AfterValidator(_without_password)]
Label = Annotated[str, BeforeValidator(_label_text)]
Several = Annotated[tuple[T, ...], BeforeValidator(as_list), AfterValidator(_distinct)]
