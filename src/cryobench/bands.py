"""Match the bands that an encoder asks for to those that a dataset has."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

from pydantic import BaseModel

RGB = ("B4", "B3", "B2")

# Numbered bands are Sentinel-2's.
_ALIASES = {
    "R": "B4",
    "RED": "B4",
    "G": "B3",
    "GREEN": "B3",
    "B": "B2",
    "BLUE": "B2",
    "NIR": "B8",
    "SWIR1": "B11",
    "SWIR2": "B12",
}


class Channel(BaseModel, frozen=True):
    """One input channel of an encoder, and the dataset's band that fills it."""

    name: str
    how: Literal["matched", "substituted", "zero-filled"]
    source: str | None = None
    index: int | None = None


def canonical(name: str) -> str:
    """One spelling for each band: `b02`, `B2` and `Blue` all give `B2`."""
    upper = re.sub(r"^B0+(?=\d)", "B", name.strip().upper())
    return _ALIASES.get(upper, upper)


def match_bands(
    wanted: Sequence[str] | None,
    available: Sequence[str],
    band_map: Mapping[str, str] | None = None,
) -> tuple[Channel, ...]:
    """Fill each wanted channel from `available`. `wanted=None` takes the bands as they are.

    `band_map` gives, for an encoder's band, the dataset's band that the user chose for it.
    """
    if wanted is None:
        wanted, band_map = available, None
    position = {canonical(name): index for index, name in enumerate(available)}
    chosen = {canonical(slot): position[canonical(band)] for slot, band in (band_map or {}).items()}
    takes_rgb = {canonical(name) for name in wanted} == set(RGB)
    repeated = 0 if takes_rgb and len(available) == 1 else None

    def fill(name: str) -> Channel:
        slot = canonical(name)
        index = chosen.get(slot, position.get(slot, repeated))
        if index is None:
            return Channel(name=name, how="zero-filled")
        same = canonical(available[index]) == slot
        return Channel(
            name=name,
            how="matched" if same else "substituted",
            source=available[index],
            index=index,
        )

    return tuple(fill(name) for name in wanted)


def describe(channels: Sequence[Channel]) -> str:
    """What the encoder saw, such as `B4, B3 (from TIR), B2 (zeros)`."""
    notes = {"matched": "", "substituted": " (from {})", "zero-filled": " (zeros)"}
    return ", ".join(c.name + notes[c.how].format(c.source) for c in channels)
