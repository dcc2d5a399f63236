"""The methods behind a map's areas, as prose for a paper. The model's card has its own."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cryobench.core import __version__
from cryobench.geo.objects import is_temporary
from cryobench.metrics.stratified import FEWEST_IN_PART, SHOWN
from cryobench.predict.map_files import MODEL_NAME, MapFile
from cryobench.render.references import Citations
from cryobench.render.tables import markdown
from cryobench.render.words import distinct, listed, percent


def of_assessment(
    file: MapFile,
    rows: Sequence[Mapping[str, Any]],
    reference: Path | None,
    is_census: bool,
    is_zoned: bool,
    warnings: Sequence[str],
) -> bytes:
    """`rows` are by class. `reference` is the file of true classes, if there was one."""
    cited, total = Citations(), sum(row["points"] for row in rows)
    sentences = [maps_in_words([file], cited)]
    truth = reference.name if reference and not is_temporary(reference) else "a reference"
    if is_census:
        sentences.append(
            f"The map was compared with {truth} at all {total:,} pixels that "
            "have a class in both, so the areas and accuracies have no sampling error."
        )
    else:
        strata = listed([f"{row['points']:,} in {row['class']}" for row in rows])
        labelled = f" and labelled from {truth}" * bool(reference)
        sentences.append(
            f"The map was assessed at {total:,} points, taken as a random sample stratified by "
            f"mapped class ({strata}){labelled}. Areas and accuracies were estimated from the "
            f"error matrix, weighted by the mapped areas{cited.of('method:areas')}. The 95 % "
            "intervals of the areas combine each stratum's exact binomial interval"
            f"{cited.of('method:binomial')} in quadrature{cited.of('method:quadrature')}."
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
    return document(sentences, cited, warnings)


def maps_in_words(files: Sequence[MapFile], cited: Citations) -> str:
    """It says of their making only what all the maps record."""

    def of_all(text: str, facts: Sequence[str | None]) -> str:
        return text.format("; or ".join(distinct(facts))) * all(facts)

    name = f" {files[0].path.name}" * (not is_temporary(files[0].path))
    subject = f"The {len(files):,} maps were" if files[1:] else f"The map{name} was"
    return (
        f"{subject} analysed with cryobench {__version__}{cited.of('software')}."
        + of_all(" The model was {}.", [file.tags.get(MODEL_NAME) for file in files])
        + of_all(" Patches under {} had been removed.", [f.settings.get("min_area") for f in files])
    )


def document(sentences: Sequence[str], cited: Citations, warnings: Sequence[str]) -> bytes:
    """The warnings are for the author, and so stand apart from her text."""
    parts = [markdown(" ".join(sentences)), f"```bibtex\n{cited.bibtex()}```"]
    if warnings:
        items = "\n".join(f"- {markdown(warning)}." for warning in warnings)
        parts += ["Weigh these warnings before you publish:", items]
    return ("\n\n".join(parts) + "\n").encode()
