"""One model's glaciological scores, in words."""

from collections.abc import Iterator

from cryobench.experiment.criteria import FRONT_ERROR, LAKES_FOUND, Criterion
from cryobench.experiment.data import Data
from cryobench.metrics.intervals import Interval
from cryobench.render.methods import pixel_size_in_words
from cryobench.render.words import listed, with_interval
from cryobench.report.glaciology import Key, Measures, lakes_counted, note_on

MOST_CLASSES_NAMED = 3
FRONT, LAKES = Key("front_error_m"), Key("lakes_found_percent")


def errors_in_words(data: Data, found: Measures) -> Iterator[tuple[str, str]]:
    """Each in a few words, and as a sentence."""
    if (fronts := found.get(Key("fronts"))) and fronts.value:
        if error := found[FRONT]:
            missed = note_on(FRONT, found)
            yield (
                f"fronts off by {error.value:,.0f} m, with {missed}",
                "Its front error, the mean distance from the labelled calving front, is "
                f"{with_interval(error, ',.0f', ' m')}, with {missed}; lower is better.",
            )
        else:
            yield "finds no front", f"It finds none of the {fronts.value:.0f} calving fronts."
    if LAKES in found:
        lakes = "ponds" if "pond" in str(data.dataset.lakes).lower() else "lakes"
        (number, size), (false, _) = lakes_counted(found), lakes_counted(found, "false_lakes")
        if share := found[LAKES]:
            yield (
                f"finds {share.value:.0f} % of the {number:,.0f} {lakes} of {size}",
                f"It finds {with_interval(share, '.0f', ' %')} of the {number:,.0f} {lakes} of "
                f"{size}, and draws {false:,.0f} of that size that match none.",
            )
        else:
            yield (
                f"no {lakes} of {size} to find",
                f"The test has no {lakes} of {size}; the table by size counts the smaller ones.",
            )
    if biases := _biases(data, found):
        each = [f"{with_interval(bias, '+.1f', ' %')} for {name}" for name, bias in biases]
        rest, pixel = len(each) > MOST_CLASSES_NAMED, pixel_size_in_words(data)
        yield (
            f"area bias {biases[0][1].value:+.1f} % for {biases[0][0]}",
            f"Its area bias, mapped minus labelled, is {listed(each[:MOST_CLASSES_NAMED])}"
            f"{', and smaller for the rest' * rest}. "
            + (f"A pixel is {pixel}." if pixel else "The pixel size is not known."),
        )


def figure_for(criterion: Criterion, data: Data, found: Measures) -> str:
    if criterion is FRONT_ERROR:
        error = found[FRONT]
        return f"{error.value:,.0f} m with {note_on(FRONT, found)}" if error else "no front"
    if criterion is LAKES_FOUND and (share := found[LAKES]):
        return f"{share.value:.0f} % {note_on(LAKES, found)}"
    name, bias = _biases(data, found)[0]
    return f"{bias.value:+.1f} % for {name}"


def _biases(data: Data, found: Measures) -> list[tuple[str, Interval]]:
    """Of the classes of interest, the furthest off first."""
    classes = data.classes_of_interest
    own = [(name, bias) for name in classes if (bias := found.get(Key("area_bias_percent", name)))]
    return sorted(own, key=lambda pair: -abs(pair[1].value))
