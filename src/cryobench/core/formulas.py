"""Derived bands: how `derive` spells them, and which bands each is made from."""

import re
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel

from cryobench.core.bands import band_kind, canonical, common, in_words
from cryobench.core.errors import unknown

_BAND = r"([^\W\d]\w*)"
_RATIO = re.compile(rf"{_BAND}/{_BAND}")
_DIFFERENCE = re.compile(rf"(?i)nd\({_BAND},{_BAND}\)|\({_BAND}-{_BAND}\)/\({_BAND}\+{_BAND}\)")
_SPELLINGS = (
    "Or name a ratio or a normalised difference, as in {ice: red / swir1} or "
    "{water: (blue - red) / (blue + red)}"
)


class Formula(BaseModel, frozen=True):
    """The band called `name`. Decibels take the place of the bands that they are `of`."""

    name: str
    kind: Literal["difference", "ratio", "slope", "decibels"]
    of: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.kind == "decibels":
            return f"{' and '.join(self.of) or 'radar'} in decibels"
        spelt = {
            "difference": "({0} - {1}) / ({0} + {1})",
            "ratio": "{0} / {1}",
            "slope": "the slope of {0} in degrees",
        }
        return f"{self.name} = {spelt[self.kind].format(*self.of)}"

    def among(self, bands: Sequence[str], meanings: Sequence[str]) -> "Formula":
        """With the dataset's own names for its bands. Raises ValueError if one is lacking."""
        by_meaning = dict(zip(map(common, meanings), bands, strict=True))
        by_meaning = {"B8": by_meaning.get("B8A", "")} | by_meaning
        if self.kind == "decibels" and not self.of:
            radar = tuple(band for band in bands if band_kind(band) == "radar")
            if not radar:
                raise ValueError("decibels are of radar bands, such as VV, and `bands` has none")
            return self.model_copy(update={"of": radar})
        as_typed = {band.lower(): band for band in bands}
        found = [as_typed.get(name.lower()) or by_meaning.get(common(name), "") for name in self.of]
        if self.kind == "slope" and not found[0]:
            found = [b for b in bands if canonical(b) in ("DSM", "DTM", "HEIGHT", "ALTITUDE")][:1]
        if not (found and all(found)):
            lacking = next(n for n, own in zip(self.of, found or [""], strict=True) if not own)
            raise ValueError(
                f"{self.name} needs {in_words(lacking)}. Add it to `bands` or `layers`"
            )
        return self.model_copy(update={"of": tuple(found)})


NAMED = {
    formula.name: formula
    for formula in (
        Formula(name="ndwi", kind="difference", of=("green", "nir")),
        Formula(name="mndwi", kind="difference", of=("green", "swir1")),
        Formula(name="ndsi", kind="difference", of=("green", "swir1")),
        Formula(name="ndvi", kind="difference", of=("nir", "red")),
        Formula(name="slope", kind="slope", of=("elevation",)),
        Formula(name="decibels", kind="decibels"),
    )
}


def parse_formula(text: str, name: str = "") -> Formula:
    """Raises ValueError. With no `name`, it is called after its bands."""
    bare = re.sub(r"\s+", "", text).replace("\N{MINUS SIGN}", "-").replace("–", "-")
    if known := NAMED.get("decibels" if bare.lower() == "db" else bare.lower()):
        return known.model_copy(update={"name": name or known.name})
    if ratio := _RATIO.fullmatch(bare):
        return Formula(name=name or "_over_".join(ratio.groups()), kind="ratio", of=ratio.groups())
    if difference := _DIFFERENCE.fullmatch(bare):
        first, second, *again = filter(None, difference.groups())
        if not again or {*map(canonical, again)} == {canonical(first), canonical(second)}:
            return Formula(
                name=name or f"nd_{first}_{second}", kind="difference", of=(first, second)
            )
    if radar := re.fullmatch(r"(?i)([hv]{2})_?db", bare):
        return Formula(name=name or bare, kind="decibels", of=radar.groups())
    raise ValueError(f"{unknown('formula', text, NAMED)}. {_SPELLINGS}")
