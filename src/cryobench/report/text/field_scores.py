"""A dataset's glaciological scores, as tables and in words."""

import re
from collections.abc import Iterator
from typing import Literal

from cryobench.evaluation.criteria import FRONT_ERROR, LAKES_FOUND, Criterion
from cryobench.experiment.data import Data
from cryobench.exporting.methods import pixel_size_in_words
from cryobench.metrics.intervals import Interval
from cryobench.metrics.objects import TOLERANCE_PIXELS
from cryobench.render.tables import Shown, Table, Value, estimate, marked
from cryobench.render.words import listed, with_interval
from cryobench.report.stats.analysis import Analysis
from cryobench.report.stats.glaciology import Glaciology, Key, Measures, lakes_counted, note_on

BROKEN_DOWN = {"miou": "mIoU", "front_error_m": "front error, m,", "missed_fronts": "missed fronts"}
FORMS = {
    "miou": ".2f",
    "boundary_f1": ".2f",
    "front_error_m": ",.0f",
    "area_bias_km2": "+,.3g",
    "area_bias_percent": "+.1f",
    "lakes_found_percent": ".0f",
}
BEST: dict[str, Literal["lowest", "zero"]] = {
    "front_error_m": "lowest",
    "missed_fronts": "lowest",
    "false_lakes": "lowest",
    "area_bias_km2": "zero",
    "area_bias_percent": "zero",
}
BRACKETS = "Brackets hold the 95 % interval."

# A table's name, title, note and columns.
Layout = tuple[str, str, str, dict[str, Key]]

MOST_CLASSES_NAMED = 3
FRONT, LAKES = Key("front_error_m"), Key("lakes_found_percent")


def field_tables(analysis: Analysis, glaciology: Glaciology, dataset: str) -> Iterator[Table]:
    means = {
        (board.title, name, row.entries[dataset].flagged): found
        for board in analysis.boards
        for name, row in board.rows.items()
        if (found := glaciology.over_seeds(row.entries[dataset]))
    }
    known = {key: value for found in means.values() for key, value in found.items()}
    layouts = (*_layouts(analysis, dataset, known), *_breakdowns(glaciology, dataset))
    for name, title, note, columns in layouts:
        shown = {header: key for header, key in columns.items() if key in known}
        rows: list[list[Value]] = [
            [
                board,
                marked(Shown(model, model), is_flagged),
                *(measure_cell(key, found) for key in shown.values()),
            ]
            for (board, model, is_flagged), found in means.items()
        ]
        best = {header: BEST[key.measure] for header, key in shown.items() if key.measure in BEST}
        if shown:
            header = ["protocol", "encoder", *shown]
            yield Table(
                f"{dataset}-{name}", f"{dataset}: {title}", header, rows, note, 2, best=best
            )


def measure_cell(key: Key, measures: Measures) -> Shown:
    cell = _estimate(key, measures.get(key))
    if not (note := note_on(key, measures)):
        return cell
    # The size of lakes is the same in every row, and the table's note or heading has it.
    text = f"{cell.text} [{note}]" if key.measure == "front_error_m" else cell.text
    return Shown(cell.value, text, {**cell.more, "remark": note})


def _estimate(key: Key, found: Interval | None) -> Shown:
    if found is None:
        return estimate(None, "")
    form = FORMS.get(key.measure, ",.0f" if float(found.value).is_integer() else ",.1f")
    is_large = key.measure == "area_bias_km2" and abs(found.value) >= 100
    cell = estimate(found, "+,.0f" if is_large else form)
    return cell._replace(more={}) if found.low is None else cell


def _layouts(analysis: Analysis, dataset: str, known: Measures) -> Iterator[Layout]:
    def parts(measure: str) -> dict[str, float]:
        own = {k.part: found for k, found in known.items() if k.measure == measure and not k.by}
        return {part: found.value for part, found in own.items() if found and found.value}

    wanted, fronts = analysis.data[dataset].classes_of_interest, parts("fronts").get("", 0)
    yield (
        "edges",
        "boundaries, fronts and areas",
        "Boundary F1 says how much of the outlines is in the right place, within "
        f"{TOLERANCE_PIXELS} px, from 0 to 100; higher is better. "
        + _front_note(analysis, dataset, known)
        + "Area bias is the predicted area minus the labelled one. " * bool(parts("labelled_km2"))
        + BRACKETS,
        {
            "boundary F1": Key("boundary_f1"),
            "front error, m": Key("front_error_m"),
            f"missed fronts, of {fronts:.0f}": Key("missed_fronts"),
        }
        | {
            f"bias in {key.part}, km2 (of {area.value:,.4g})": Key("area_bias_km2", key.part)
            for key, area in known.items()
            if key.measure == "labelled_km2" and area and key.part in wanted
        },
    )
    yield (
        "area-bias",
        "area bias, in per cent",
        "The predicted area minus the labelled one, as a share of the labelled one. Nearer to zero "
        f"is better. {BRACKETS}",
        {f"{n}, %": Key("area_bias_percent", n) for n in wanted},
    )
    is_found = "A lake is found if a predicted one overlaps it with an IoU over a half."
    sizes = {
        key.part: found.value for key, found in known.items() if key.measure == "lakes" and found
    }
    yield (
        "lake-shares",
        "share of lakes found, by size",
        f"{is_found} Higher is better. {BRACKETS}",
        {"all {:,.0f} lakes of {}, %".format(*lakes_counted(known)): Key("lakes_found_percent")}
        | {f"{s} ({n:,.0f}), %": Key("lakes_found_percent", s) for s, n in parts("lakes").items()},
    )
    yield (
        "lakes",
        "numbers of lakes found and false, by size",
        f"{is_found} A predicted lake that matches none is false. A lake that lies in two files "
        "counts in each.",
        {f"{size}: found, of {n:,.0f}": Key("lakes_found", size) for size, n in sizes.items()}
        | {f"{size}: false": Key("false_lakes", size) for size in sizes},
    )


def _breakdowns(glaciology: Glaciology, dataset: str) -> Iterator[Layout]:
    subsets = glaciology.subsets[dataset]
    for number, tag in enumerate(dict.fromkeys(by for by, _ in subsets), 1):
        own = {value: len(scenes) for (by, value), scenes in subsets.items() if by == tag}
        name = tag if re.fullmatch("[a-z_]{1,32}", tag) else number
        for measure, title in BROKEN_DOWN.items():
            yield (
                f"{measure}-by-{name}",
                f"{title} by {tag}",
                "A column's heading gives its number of scenes."
                + " Each mean is over the classes that its scenes have." * (measure == "miou"),
                {f"{value} ({n})": Key(measure, "", tag, value) for value, n in own.items()},
            )


def _front_note(analysis: Analysis, dataset: str, known: Measures) -> str:
    data = analysis.data[dataset]
    if Key("boundary_f1") in known and not any(key.measure == "labelled_km2" for key in known):
        return "The pixel size is not known, so nothing is given in metres or km2. "
    pixel = f"A pixel is {size}. " if (size := pixel_size_in_words(data)) else ""
    if Key("fronts") not in known:
        return pixel
    drawn = all(source.front for source in data.manifest.sources_of("test").values())
    return (
        f"{pixel}Front error is the mean distance between the predicted and the labelled front; "
        "lower is better. It leaves out missed fronts, so read the two together. "
        + "Where no front line was drawn, it is taken from the labels. "
        * (not drawn)
    )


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
