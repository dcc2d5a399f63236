"""The names of the quality flags that can hide a product's pixels."""

from collections.abc import Sequence

from cryobench.core.errors import unknown

FLAGS = ("cloud", "dilated", "cirrus", "shadow", "snow")
DEFAULT_FLAGS = ("cloud", "dilated", "cirrus", "shadow")


def parse_flags(given: object) -> tuple[str, ...] | None:
    """From a list, or from text such as `cloud,cirrus` or `none`. None is no choice."""
    if given is None or isinstance(given, bool):
        return () if given is False else None
    words = given if isinstance(given, list | tuple | set) else str(given).split(",")
    names = [str(word).strip().lower() for word in words]
    if names in (["none"], ["off"]):
        return ()
    for name in names:
        if name not in FLAGS:
            raise ValueError(f"{unknown('flag', name, FLAGS)}; or none")
    return tuple(flag for flag in FLAGS if flag in names)


def flags_in_force(chosen: Sequence[str] | None, has_own_mask: bool) -> tuple[str, ...]:
    """A mask of the user's replaces the flags, unless she chose some as well."""
    if chosen is None:
        return () if has_own_mask else DEFAULT_FLAGS
    return tuple(chosen)
