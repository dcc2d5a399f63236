"""What a band measures, as far as its name says. That decides how it may be augmented."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Literal

from cryobench.core.bands import common

Kind = Literal["optical", "thermal", "radar", "terrain", "direction", "other"]

# What an instrument senses, and may sense brighter or darker on another day.
SENSED: tuple[Kind, ...] = ("optical", "thermal", "radar")

FLIPS_FALSIFY = "a band holds a direction, such as aspect, which a flip or a turn would falsify"

# The first that fits. A direction is anything whose values a flip or a turn would falsify.
_NAMES: dict[Kind, str] = {
    "direction": (
        r".*(ASPECT|AZIMUTH|DIRECTION|NORTHNESS|EASTNESS|HILLSHADE).*"
        r"|(V|VEL|VELOCITY|D|SLOPE|GRAD|GRADIENT)_?[XYEN]|[UV](10M?)?(_ROTATED)?"
    ),
    "terrain": r"ELEVATION|SLOPE|D[EST]M|HEIGHT|ALTITUDE|CURVATURE",
    "radar": r"(.*_)?(VV|VH|HH|HV|SAR|SIGMA0|GAMMA0|BACKSCATTER)(_?DB|_PRIMARY|_SECONDARY)?",
    "thermal": r"TIR\d?|LST",
    "optical": r"B\d\d?A?|PAN|GR[AE]Y|SWIR",
}


@cache
def band_kind(name: str) -> Kind:
    spelt = re.sub(r"[\s-]+", "_", common(name))
    return next((kind for kind, names in _NAMES.items() if re.fullmatch(names, spelt)), "other")


def may_flip(bands: Iterable[str]) -> bool:
    return "direction" not in map(band_kind, bands)


def may_scale(bands: Iterable[str]) -> bool:
    """Stretching the ground would change every slope, and no band would show it."""
    return {"terrain", "direction"}.isdisjoint(map(band_kind, bands))
