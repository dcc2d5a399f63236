"""What goes with every area, in words and as columns: the share observed, and the model's bias."""

import math
from collections.abc import Sequence

from cryobench.inference.exports import AreaBias

BIAS_COLUMNS = ("bias_percent", "bias_low_percent", "bias_high_percent", "bias_measured_on")
NOT_MEASURED = "not measured: export the model again once it is tested, or use `cryobench assess`"


def bias_columns(bias: AreaBias | None, name: str) -> dict[str, object]:
    if _is_background(bias, name):
        return {}
    if bias is None or name not in bias.classes:
        return {"bias_measured_on": "not measured"}
    numbers = (None if value is None else round(value, 1) for value in bias.classes[name])
    return dict(zip(BIAS_COLUMNS, (*numbers, bias.measured_on), strict=True))


def bias_of_class(bias: AreaBias | None, name: str) -> str:
    """Such as "+4.1 % (-2.0 to +10.5)"."""
    if _is_background(bias, name):
        return "–"
    if bias is None or name not in bias.classes:
        return "not measured"
    value, low, high = bias.classes[name]
    return f"{value:+.1f} %" + ("" if low is None else f" ({low:+.1f} to {high:+.1f})")


def bias_in_words(bias: AreaBias | None, classes: Sequence[str]) -> str:
    if bias is None:
        return f"The model's area bias was {NOT_MEASURED}."
    # Asked for the background alone, it gives that of the classes which take its ground.
    names = [name for name in classes if not _is_background(bias, name)] or list(bias.classes)
    each = ", ".join(f"{name} {bias_of_class(bias, name)}" for name in names) or "not measured"
    has_intervals = any(bias.classes[name][1] is not None for name in bias.classes.keys() & names)
    note = "Brackets are 95 % intervals" if has_intervals else "That holds for these places only"
    return f"Held-out area bias, on {bias.measured_on}: {each}. {note}."


def _is_background(bias: AreaBias | None, name: str) -> bool:
    return bool(bias and bias.background and name in bias.background)


def percent(share: float) -> str:
    """Never rounded up to 100 %."""
    return "100 %" if share >= 1 else f"{min(100 * share, 99.9):.1f} %"


def amount(km2: float | None, pixels: float) -> str:
    if km2 is None:
        return f"{pixels:,.0f} px"
    return f"{km2:,.{1 if abs(km2) >= 10 else 3}f} km2"


def significant_places(value: float) -> int:
    """The decimal places that show three figures."""
    return min(max(2 - math.floor(math.log10(value)), 0), 6) if value > 1e-9 else 0
