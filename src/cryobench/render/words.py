"""Numbers, lists and areas as they are written in a sentence, with what must go with every area."""

import math
import re
from collections.abc import Iterable, Sequence

from cryobench.inference.exports import AreaBias, ModelRecord
from cryobench.metrics.intervals import Interval

_UNITS = ((1e-3, "ms"), (1, "s"), (60, "min"), (3600, "h"))

BIAS_COLUMNS = ("bias_percent", "bias_low_percent", "bias_high_percent", "bias_measured_on")
NOT_MEASURED = "not measured. For an area with an interval, use `cryobench sample` and `assess`"


def listed(names: Sequence[str], joint: str = "and", most: int | None = None) -> str:
    """Such as "a, b and c", or with `most=3`, "a, b and 4 more"."""
    if most and len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1:,} more"]
    return f"{', '.join(names[:-1])} {joint} {names[-1]}" if len(names) > 1 else names[0]


def distinct(texts: Iterable[str | None]) -> list[str]:
    """In the order in which they first come, without the empty ones."""
    return list(filter(None, dict.fromkeys(texts)))


def with_interval(found: Interval, form: str, unit: str = "") -> str:
    """Such as "182 m (150 to 220)"."""
    span = "" if found.low is None else f" ({found.low:{form}} to {found.high:{form}})"
    return f"{found.value:{form}}{unit}{span}"


def wrapped(text: str, length: int) -> list[str]:
    """Lines of at most this length. A long name is broken after its punctuation, if it has any."""
    lines = [""]
    for piece in re.findall(
        rf"\S{{1,{length}}}?(?:\s+|$|(?<=[:_/.-])(?=[^\W\d]))|\S{{1,{length}}}", text
    ):
        if len((lines[-1] + piece).rstrip()) > length:
            lines.append("")
        lines[-1] += piece
    return [line.rstrip() for line in lines]


def duration(seconds: float) -> str:
    """To about two figures, in a unit that suits it."""
    size, unit = max((pair for pair in _UNITS if seconds >= pair[0]), default=_UNITS[0])
    value = seconds / size
    return f"{value:.2g} {unit}" if value < 10 else f"{value:,.0f} {unit}"


def ordinal(number: int) -> str:
    ending = "" if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(number % 10)
    return f"{number}{ending or 'th'}"


def title_of(model: ModelRecord) -> str:
    """Such as "ResNet-18, fine-tuned for lakes". An early export has only its encoder."""
    facts = model.provenance
    return f"{facts.get('model') or facts['encoder']} for {facts['dataset']}"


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
