"""The methods of an assessment or a series, as prose for a paper. The model's card has its own."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from cryobench.analysis.timeseries.grouping import Dated
from cryobench.analysis.timeseries.tables import Series
from cryobench.core import __version__
from cryobench.core.text import count
from cryobench.metrics.stratified import FEWEST_IN_PART, SHOWN
from cryobench.metrics.trends import FEWEST_SEASONS
from cryobench.predict.map_files import MODEL_NAME, MapFile
from cryobench.render.references import Citations
from cryobench.render.tables import markdown
from cryobench.render.words import distinct, listed, percent


def of_assessment(
    file: MapFile,
    rows: Sequence[Mapping[str, Any]],
    reference: str | None,
    is_census: bool,
    is_zoned: bool,
    warnings: Sequence[str],
) -> bytes:
    """`rows` are by class. `reference` names the file of true classes, if there was one."""
    cited, total = Citations(), sum(row["points"] for row in rows)
    sentences = [_made([file], cited)]
    if is_census:
        sentences.append(
            f"It was compared with {reference} at all {total:,} pixels that have a class in both, "
            "so the areas and accuracies have no sampling error."
        )
    else:
        strata = listed([f"{row['points']:,} in {row['class']}" for row in rows])
        sentences.append(
            f"It was assessed at {total:,} points, taken as a random sample that is stratified by "
            f"mapped class ({strata}){f' and labelled from {reference}' * bool(reference)}. Areas "
            "and accuracies were estimated from the error matrix, weighted by the mapped areas"
            f"{cited.of('method:areas')}. For the 95 % intervals of the areas, each stratum's "
            f"exact binomial interval{cited.of('method:binomial')} was found, and these were "
            f"combined in quadrature{cited.of('method:quadrature')}."
        )
    if is_zoned and not is_census:
        sentences.append(
            f"A zone's mapped area was corrected only where it had {FEWEST_IN_PART} points in each "
            f"of its main classes, and these showed the area to be wrong at p < {SHOWN:g}."
        )
    sentences.append(
        f"The figures are for the {percent(rows[0]['observed'])} of the scene that was observed, "
        f"and take the reference as true. {rows[0]['note']}."
    )
    return _document(sentences, cited, warnings)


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
        f"{_made(files, cited)} They are of {count(len(dates), 'date')} from {min(dates)} to "
        f"{max(dates)}, and were compared on the same ground. A date was used only if it observed "
        f"{100 * least_observed:g} % of the ground and of the outlines between classes, and if its "
        f"share of pixels unlike those of training was at most {100 * most_unfamiliar:g} points "
        "above the dates' lower quartile.",
        f"Dates that stood out from the others, as under unmasked cloud, were left out{but}."
        * (kept is not None),
        f"The whole area leaves out {listed(unused)}." if unused else "",
        "Hidden pixels were filled in time from the nearest dates that saw them.",
        "A front was placed where a line along the flow had the most ice before it and the most "
        "water after it, and in a box at the mean over parallel lines." * bool(found.fronts),
        "A trend is the slope of a least-squares line, through the seasons' means if there were "
        f"{FEWEST_SEASONS} or more. Its 95 % interval weighs straight, curved and stepped fits "
        "with independent, correlated and seasonal errors. It does not cover a shared bias.",
        "Trends were taken within each sensor and orbit, and averaged with least-squares weights."
        * any("; " in row["passes"] for row in found.trends),
    ]
    return _document(sentences, cited, found.warnings)


def _made(files: Sequence[MapFile], cited: Citations) -> str:
    models = distinct(file.tags.get(MODEL_NAME) for file in files)
    sieves = distinct(file.settings.get("min_area") for file in files)
    subject = f"The {len(files):,} maps were" if files[1:] else f"The map {files[0].path.name} was"
    return (
        f"{subject} analysed with cryobench {__version__}{cited.of('software')}."
        + f" The model was {'; or '.join(models)}." * bool(models)
        + (f" Patches under {listed(sieves, 'or')} had been removed." if sieves else "")
    )


def _document(sentences: Sequence[str], cited: Citations, warnings: Sequence[str]) -> bytes:
    """The warnings are for the author, and so stand apart from her text."""
    parts = [markdown(" ".join(sentences)), f"```bibtex\n{cited.bibtex()}```"]
    if warnings:
        items = "\n".join(f"- {markdown(warning)}." for warning in warnings)
        parts += ["Weigh these warnings before you publish:", items]
    return ("\n\n".join(parts) + "\n").encode()
