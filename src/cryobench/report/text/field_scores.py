"""A dataset's glaciological scores, as tables and in words."""

import re
from collections.abc import Iterator

from cryobench.evaluation.metrics import (
    ALL_FRONTS,
    ALL_LAKES,
    AREA_BIAS,
    BIAS_KM2,
    BOUNDARY_F1,
    FALSE_LAKES,
    FRONT_ERROR,
    LABELLED_KM2,
    LAKES_FOUND,
    MATCHED_LAKES,
    METRICS,
    MISSED_FRONTS,
    MeasureId,
    Measures,
    Metric,
    lakes_counted,
)
from cryobench.experiment.data import IngestedDataset
from cryobench.exporting.methods import pixel_size_in_words
from cryobench.metrics.shapes import TOLERANCE_PIXELS
from cryobench.render.tables import Shown, Table, Value, estimate, marked
from cryobench.render.words import listed, with_interval
from cryobench.report.stats.analysis import Analysis

BRACKETS = "Brackets hold the 95 % interval."
BETTER = {"highest": "Higher", "lowest": "Lower", "zero": "Nearer to zero"}
MOST_CLASSES_NAMED = 3

# A table's name, title, note and columns.
Layout = tuple[str, str, str, dict[str, MeasureId]]


def field_tables(analysis: Analysis, dataset: str) -> Iterator[Table]:
    data = analysis.data[dataset]
    means = {
        (board.title, name, row.entries[dataset].flagged): found
        for board in analysis.boards
        for name, row in board.rows.items()
        if (found := analysis.measures(*row.entries[dataset].results))
    }
    known = {key: value for found in means.values() for key, value in found.items()}
    for name, title, note, columns in (*_layouts(data, known), *_breakdowns(data)):
        shown = {header: key for header, key in columns.items() if key in known}
        rows: list[list[Value]] = [
            [
                board,
                marked(analysis.named(model), is_flagged),
                *(measure_cell(key, found) for key in shown.values()),
            ]
            for (board, model, is_flagged), found in means.items()
        ]
        best = {header: _metric(key).best for header, key in shown.items()}
        if shown:
            header = ["protocol", "encoder", *shown]
            yield Table(
                f"{dataset}-{name}", f"{dataset}: {title}", header, rows, note, 2, best=best
            )


def measure_cell(key: MeasureId, measures: Measures) -> Shown:
    metric, cell = _metric(key), estimate(None, "")
    if found := measures.get(key):
        form = metric.form or (",.0f" if float(found.value).is_integer() else ",.1f")
        cell = estimate(found, "+,.0f" if metric is BIAS_KM2 and abs(found.value) >= 100 else form)
        cell = cell._replace(more={}) if found.low is None else cell
    if not (note := note_on(key, measures)):
        return cell
    # The size of lakes is the same in every row, and the table's note or heading has it.
    text = f"{cell.text} [{note}]" if metric is FRONT_ERROR else cell.text
    return Shown(cell.value, text, {**cell.more, "remark": note})


def note_on(key: MeasureId, measures: Measures) -> str:
    """What a figure must not be given without: a front error's misses, or the lakes' size."""
    if key == LAKES_FOUND.key:
        return "of {:,.0f} lakes of {}".format(*lakes_counted(measures, ALL_LAKES))
    missed, every = (measures.get(MeasureId(m.name, *key[1:])) for m in (MISSED_FRONTS, ALL_FRONTS))
    if not (key.measure == FRONT_ERROR.name and missed and every):
        return ""
    return f"{round(missed.value, 1):g} of {every.value:,.0f} fronts missed"


def _metric(key: MeasureId) -> Metric:
    return next(metric for metric in METRICS if metric.name == key.measure)


def _layouts(data: IngestedDataset, known: Measures) -> Iterator[Layout]:
    """Some metrics share tables. Any other gets one of its own."""

    def parts(metric: Metric) -> dict[str, float]:
        own = {k.part: found for k, found in known.items() if k.measure == metric.name and not k.by}
        return {part: found.value if found else 0 for part, found in own.items()}

    wanted, areas, sizes = data.classes_of_interest, parts(LABELLED_KM2), parts(ALL_LAKES)
    yield (
        "edges",
        "boundaries, fronts and areas",
        "Boundary F1 says how much of the outlines is in the right place, within "
        f"{TOLERANCE_PIXELS} px, from 0 to 100; higher is better. "
        + _front_note(data, known)
        + "Area bias is the predicted area minus the labelled one. " * bool(areas)
        + BRACKETS,
        {metric.heading: metric.key for metric in (BOUNDARY_F1, FRONT_ERROR)}
        | {f"missed fronts, of {n:.0f}": MISSED_FRONTS.key for n in parts(ALL_FRONTS).values()}
        | {
            f"bias in {name}, km2 (of {area:,.4g})": MeasureId(BIAS_KM2.name, name)
            for name, area in areas.items()
            if name in wanted
        },
    )
    yield (
        "area-bias",
        "area bias, in per cent",
        "The predicted area minus the labelled one, as a share of the labelled one. Nearer to zero "
        f"is better. {BRACKETS}",
        {f"{name}, %": MeasureId(AREA_BIAS.name, name) for name in wanted},
    )
    is_found = "A lake is found if a predicted one overlaps it with an IoU over a half."
    yield (
        "lake-shares",
        "share of lakes found, by size",
        f"{is_found} Higher is better. {BRACKETS}",
        {"all {:,.0f} lakes of {}, %".format(*lakes_counted(known, ALL_LAKES)): LAKES_FOUND.key}
        | {f"{s} ({n:,.0f}), %": MeasureId(LAKES_FOUND.name, s) for s, n in sizes.items() if n},
    )
    yield (
        "lakes",
        "numbers of lakes found and false, by size",
        f"{is_found} A predicted lake that matches none is false. A lake that lies in two files "
        "counts in each.",
        {f"{s}: found, of {n:,.0f}": MeasureId(MATCHED_LAKES.name, s) for s, n in sizes.items()}
        | {f"{size}: false": MeasureId(FALSE_LAKES.name, size) for size in sizes},
    )
    for metric in METRICS:
        if not (
            metric.is_auxiliary or metric in (BOUNDARY_F1, FRONT_ERROR, AREA_BIAS, LAKES_FOUND)
        ):
            note = f"{metric.definition} {BETTER[metric.best]} is better. {BRACKETS}".strip()
            columns = {
                part or metric.heading: MeasureId(metric.name, part) for part in parts(metric)
            }
            yield metric.name, metric.heading, note, columns


def _breakdowns(data: IngestedDataset) -> Iterator[Layout]:
    subsets = data.test_subsets
    for number, tag in enumerate(dict.fromkeys(by for by, _ in subsets), 1):
        own = {value: len(scenes) for (by, value), scenes in subsets.items() if by == tag}
        name = tag if re.fullmatch("[a-z_]{1,32}", tag) else number
        for metric in (metric for metric in METRICS if metric.title):
            yield (
                f"{metric.name}-by-{name}",
                f"{metric.heading}{',' * bool(metric.unit)} by {tag}",
                f"A column's heading gives its number of scenes. {metric.definition}".strip(),
                {
                    f"{value} ({n})": MeasureId(metric.name, "", tag, value)
                    for value, n in own.items()
                },
            )


def _front_note(data: IngestedDataset, known: Measures) -> str:
    if BOUNDARY_F1.key in known and not any(key.measure == LABELLED_KM2.name for key in known):
        return "The pixel size is not known, so nothing is given in metres or km2. "
    pixel = f"A pixel is {size}. " if (size := pixel_size_in_words(data)) else ""
    if ALL_FRONTS.key not in known:
        return pixel
    drawn = all(source.front for source in data.manifest.sources_of("test").values())
    return (
        f"{pixel}Front error is the mean distance between the predicted and the labelled front; "
        "lower is better. It leaves out missed fronts, so read the two together. "
        + "Where no front line was drawn, it is taken from the labels. "
        * (not drawn)
    )


def errors_in_words(data: IngestedDataset, found: Measures) -> Iterator[tuple[str, str]]:
    """Each in a few words, and as a sentence."""
    if (fronts := found.get(ALL_FRONTS.key)) and fronts.value:
        if error := found[FRONT_ERROR.key]:
            missed = note_on(FRONT_ERROR.key, found)
            yield (
                f"fronts off by {error.value:,.0f} m, with {missed}",
                "Its front error, the mean distance from the labelled calving front, is "
                f"{with_interval(error, ',.0f', ' m')}, with {missed}; lower is better.",
            )
        else:
            yield "finds no front", f"It finds none of the {fronts.value:.0f} calving fronts."
    if LAKES_FOUND.key in found:
        lakes = "ponds" if "pond" in str(data.dataset.lakes).lower() else "lakes"
        (number, size), (false, _) = (lakes_counted(found, m) for m in (ALL_LAKES, FALSE_LAKES))
        if share := found[LAKES_FOUND.key]:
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
    if biases := AREA_BIAS.worst_first(found, data):
        each = [f"{with_interval(bias, '+.1f', ' %')} for {name}" for name, bias in biases]
        rest, pixel = len(each) > MOST_CLASSES_NAMED, pixel_size_in_words(data)
        yield (
            f"area bias {worst_figure(AREA_BIAS, data, found)}",
            f"Its area bias, mapped minus labelled, is {listed(each[:MOST_CLASSES_NAMED])}"
            f"{', and smaller for the rest' * rest}. "
            + (f"A pixel is {pixel}." if pixel else "The pixel size is not known."),
        )


def worst_figure(metric: Metric, data: IngestedDataset, found: Measures) -> str:
    """The one that `export --by` goes by, such as "+4.0 % for lake"."""
    if not (figures := metric.worst_first(found, data)):
        return "no front" if metric is FRONT_ERROR else "none"
    (part, figure), note = figures[0], note_on(metric.key, found)
    note = f"with {note}" if metric is FRONT_ERROR else note or f"for {part}" * bool(part)
    return " ".join(filter(None, [format(figure.value, metric.form or "g"), metric.unit, note]))
