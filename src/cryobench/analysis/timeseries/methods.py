"""The methods of a series, as prose for a paper."""

from collections.abc import Sequence
from datetime import date

from cryobench.analysis.methods import document, maps_in_words
from cryobench.analysis.timeseries.grouping import Dated
from cryobench.analysis.timeseries.tables import Series
from cryobench.core.text import count
from cryobench.metrics.trends import FEWEST_SEASONS
from cryobench.render.references import Citations
from cryobench.render.words import listed


def of_series(
    maps: Sequence[Dated],
    found: Series,
    least_observed: float,
    most_unfamiliar: float,
    kept: Sequence[date] | None,
) -> bytes:
    """The dates that are `kept` were not screened for cloud. None stands for all."""
    cited, files, dates = Citations(), [own.file for own in maps], {own.date for own in maps}
    but = f", except {listed(list(map(str, kept)))}" if kept else ""
    unused = [
        f"{day}{f' at {name}' * bool(name)} ({why})"
        for name, own in (found.places or {"": found}).items()
        for day, why in own.unused.items()
    ]
    sentences = [
        maps_in_words(files, cited),
        f"The maps are of {count(len(dates), 'date')} from {min(dates)} to {max(dates)}, and were "
        "compared on the same ground. A date was used only if it observed at least "
        f"{100 * least_observed:g} % of the ground and of the outlines between classes, and if its "
        f"share of pixels unlike those of training was at most {100 * most_unfamiliar:g} points "
        "above the dates' lower quartile.",
        f"Any date that stood out from the others, as under unmasked cloud, was left out{but}."
        * (kept is not None),
        f"The whole area leaves out {listed(unused)}." if unused else "",
        "Any hidden pixels were filled in time from the nearest dates that saw them.",
        "The areas are as mapped, and were not corrected for the model's errors.",
        "A front was placed where a line along the flow had the most ice before it and the most "
        "water after it, and in a box at the mean over parallel lines." * bool(found.fronts),
        "A trend is the slope of a least-squares line, through the seasons' means if there were "
        f"{FEWEST_SEASONS} or more. Its 95 % interval weighs straight, curved and stepped fits "
        "with independent, correlated and seasonal errors. It does not cover a shared bias.",
        "Trends were taken within each sensor and orbit, and averaged with least-squares weights."
        * any("; " in row["passes"] for row in found.trends),
    ]
    return document(sentences, cited, found.warnings)
