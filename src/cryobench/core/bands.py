"""Bands: their names, what each measures, how those that an encoder asks for meet those of a
dataset, and the flags of a quality band."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Literal, NamedTuple

from pydantic import BaseModel

from cryobench.core.errors import unknown


class _Band(NamedTuple):
    """Its common name, its wavelength in micrometres, and what else it is called."""

    word: str
    wavelength: float
    aliases: tuple[str, ...] = ()


# Whose band numbers are meant, unless a file is named after another sensor.
USUAL_NUMBERING = "Sentinel-2"
# Radar's 3.75 is the value that DOFA was trained with, not a true wavelength, and 0.49 for derived
# layers is the paper's choice. A band with no word is shown as the user spells it.
_BANDS = {
    "B1": _Band("coastal", 0.44),
    "B2": _Band("blue", 0.49, ("b",)),
    "B3": _Band("green", 0.56, ("g",)),
    "B4": _Band("red", 0.665, ("r",)),
    "B5": _Band("rededge1", 0.705),
    "B6": _Band("rededge2", 0.74),
    "B7": _Band("rededge3", 0.783),
    "B8": _Band("nir", 0.832),
    "B8A": _Band("nir08", 0.864),
    "B9": _Band("nir09", 0.945),
    "B10": _Band("cirrus", 1.373),
    "B11": _Band("swir1", 1.61, ("swir16",)),
    "B12": _Band("swir2", 2.2, ("swir22",)),
    "PAN": _Band("pan", 0.59),
    "TIR": _Band("", 10.9, ("thermal", "lwir", "lwir11")),
    "TIR2": _Band("", 12.0, ("lwir12",)),
    **dict.fromkeys(("VV", "VH", "HH", "HV", "SAR"), _Band("", 3.75)),
    **dict.fromkeys(("NDWI", "SLOPE"), _Band("", 0.49)),
    "ELEVATION": _Band("", 0.49, ("dem",)),
}
_CALLED = {n.upper(): key for key, band in _BANDS.items() for n in (band.word, *band.aliases) if n}
# The names by which encoders find their bands. They enter keys, so none may be added.
_IN_KEYS = {"R", "RED", "G", "GREEN", "B", "BLUE", "NIR", "SWIR1", "SWIR2", "DEM", "THERMAL"}
# Those that a name alone gives. The two others differ too much between sensors.
WAVELENGTHS = {key: band.wavelength for key, band in _BANDS.items() if key not in ("PAN", "TIR2")}

RGB = ("B4", "B3", "B2")
# Polar radar is mostly HH and HV, which play the parts of the VV and VH that models know.
_STAND_INS = {"VV": "HH", "VH": "HV"}

# What a product's quality band can flag.
FLAGS = ("cloud", "dilated", "cirrus", "shadow", "snow")
DEFAULT_FLAGS = ("cloud", "dilated", "cirrus", "shadow")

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


class Channel(BaseModel, frozen=True):
    """One input channel of an encoder, and the dataset's band that fills it.

    `mean` and `std` are set where published statistics replace those of the training split.
    """

    name: str
    how: Literal["matched", "substituted", "zero-filled"]
    source: str | None = None
    index: int | None = None
    wavelength: float | None = None
    mean: float | None = None
    std: float | None = None


def linear_for_decibels(channels: Iterable[Channel], means: Sequence[float]) -> str:
    """What to say if a band with these `means` is linear where published statistics are in
    decibels. Linear values lie too near 0 dB for their distance to tell."""
    for channel in channels:
        is_in_decibels = band_kind(channel.name) == "radar" and (channel.mean or 0) < 0
        if is_in_decibels and channel.index is not None and means[channel.index] >= 0:
            return (
                f"band {channel.source} has mean {means[channel.index]:.3g}, so it is not in "
                "decibels, as the encoder's own statistics are. If it is linear backscatter, add "
                "`derive: [decibels]` to the dataset. Or use `normalisation: dataset`"
            )
    return ""


@cache
def canonical(name: str) -> str:
    """One spelling for each band: `b02`, `B2` and `Blue` all give `B2`."""
    upper = re.sub(r"^B0+(?=\d)", "B", name.strip().upper())
    return _CALLED[upper] if upper in _IN_KEYS else upper


def common(name: str) -> str:
    """As `canonical`, and also for the names that only products use, such as `swir16`."""
    return _CALLED.get(canonical(name), canonical(name))


def covers(names: Iterable[str], wanted: Iterable[str]) -> bool:
    return {*map(canonical, wanted)} <= {*map(canonical, names)}


def renumbered(bands: Sequence[str], meanings: Sequence[str]) -> list[tuple[str, str]]:
    """The bands that the usual numbering would take for others, each with its meaning."""
    return [(b, m) for b, m in zip(bands, meanings, strict=True) if common(b) != common(m)]


def wavelength_of(name: str) -> float | None:
    return _BANDS[common(name)].wavelength if common(name) in _BANDS else None


def in_words(meaning: str, own: str = "") -> str:
    """A band as no reader can mistake it: its common name, then the file's, as in `red (B3)`."""
    band = _BANDS.get(common(meaning))
    word = (band and band.word) or meaning
    return word if own.lower() in ("", word.lower()) else f"{word} ({own})"


def band_labels(
    bands: Sequence[str], meanings: Sequence[str] = (), own_names: Sequence[str] = ()
) -> list[str]:
    """Each of a dataset's bands in words. Its own names do for whichever of the others is empty."""
    return list(map(in_words, meanings or bands, own_names or bands))


def match_bands(
    wanted: Sequence[str] | None,
    available: Sequence[str],
    band_map: Mapping[str, str | None] | None = None,
    rewiring: Mapping[str, str | None] | None = None,
) -> tuple[Channel, ...]:
    """Fill each wanted channel from `available`. `wanted=None` takes the bands as they are.

    `rewiring` is the encoder's: it makes a channel ask for another band, or for none.
    `band_map` is the dataset's: it says which of its bands answers to a name.
    """
    if wanted is None:
        wanted, band_map = available, None
    own = {canonical(name): index for index, name in enumerate(available)}
    offered: dict[str, int | None] = {
        n: own[other] for n, other in _STAND_INS.items() if other in own
    }
    offered |= own
    if len(available) == 1 and {canonical(name) for name in wanted} == set(RGB):
        offered.update(dict.fromkeys(RGB, 0))
    for name, band in (band_map or {}).items():
        offered[canonical(name)] = own[canonical(band)] if band else None
    asks = {canonical(slot): name for slot, name in (rewiring or {}).items()}

    def fill(name: str) -> Channel:
        asked = asks.get(canonical(name), name)
        index = offered.get(canonical(asked)) if asked else None
        if index is None:
            return Channel(name=name, how="zero-filled")
        same = canonical(available[index]) == canonical(name)
        return Channel(
            name=name,
            how="matched" if same else "substituted",
            source=available[index],
            index=index,
        )

    return tuple(fill(name) for name in wanted)


def match_groups(
    groups: Sequence[Sequence[str]],
    available: Sequence[str],
    band_map: Mapping[str, str | None] | None = None,
    rewiring: Mapping[str, str | None] | None = None,
) -> tuple[Channel, ...]:
    """As `match_bands`, for an encoder that leaves out each group of which the data has nothing.

    A lone band goes to the group that knows it. If none does, it fills red, green and blue.
    """
    wanted = [band for group in groups for band in group]
    found = {c.name: c for c in match_bands(wanted, available, band_map, rewiring)}
    filled = {name for name, channel in found.items() if channel.index is not None}
    if filled <= set(RGB) <= found.keys():
        found |= {c.name: c for c in match_bands(RGB, available, band_map, rewiring)}
    kept = [group for group in groups if any(found[band].index is not None for band in group)]
    return tuple(found[band] for group in kept for band in group)


def with_wavelengths(
    channels: Sequence[Channel], declared: Mapping[str, float]
) -> tuple[Channel, ...]:
    """Only the channels whose wavelength is declared or known: none is guessed."""
    known = WAVELENGTHS | {canonical(name): value for name, value in declared.items()}
    return tuple(
        channel.model_copy(update={"wavelength": known[canonical(channel.name)]})
        for channel in channels
        if canonical(channel.name) in known
    )


def describe_in_words(channels: Sequence[Channel], labels: Sequence[str]) -> str:
    """What the encoder saw, such as `red (B3), green from TIR, blue as zeros`, given the
    dataset's `band_labels`."""

    def told(channel: Channel) -> str:
        slot = in_words(channel.name)
        if channel.index is None:
            return f"{slot} as zeros"
        label = labels[channel.index]
        is_itself = channel.how == "matched" or label.partition(" (")[0] == slot
        return label if is_itself else f"{slot} from {label}"

    return ", ".join(
        told(c) + (f" at {c.wavelength:g} um" if c.wavelength else "") for c in channels
    )


def describe(channels: Sequence[Channel]) -> str:
    """What the encoder saw in its own terms, such as `B4, B3 (from TIR), B2 (zeros)`."""
    notes = {"matched": "", "substituted": " (from {})", "zero-filled": " (zeros)"}
    return ", ".join(
        c.name
        + notes[c.how].format(c.source)
        + (f" at {c.wavelength:g} um" if c.wavelength else "")
        for c in channels
    )


@cache
def band_kind(name: str) -> Kind:
    spelt = re.sub(r"[\s-]+", "_", common(name))
    return next((kind for kind, names in _NAMES.items() if re.fullmatch(names, spelt)), "other")


def may_flip(bands: Iterable[str]) -> bool:
    return "direction" not in map(band_kind, bands)


def may_scale(bands: Iterable[str]) -> bool:
    """Stretching the ground would change every slope, and no band would show it."""
    return {"terrain", "direction"}.isdisjoint(map(band_kind, bands))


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
