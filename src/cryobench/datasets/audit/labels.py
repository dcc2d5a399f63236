"""What the readers of polygons, LabelMe and COCO left out or doubted, over a whole dataset."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from cryobench.core.progress import count
from cryobench.datasets.declaration import Sample
from cryobench.datasets.inspection import Inspection
from cryobench.datasets.manifest import Finding
from cryobench.geo.notes import NOTHING_MATCHES, FileNote


def refusals(samples: Sequence[Sample], inspections: Sequence[Inspection]) -> list[str]:
    """The faults of labels that no one image shows."""
    problems = []
    users: dict[str, Path] = {}
    for sample, found in zip(samples, inspections, strict=True):
        image = sample.files[0]
        if found.label_entry and (twin := users.setdefault(found.label_entry, image)) != image:
            problems.append(
                f"{twin} and {image} would share the labels of {found.label_entry}. List each "
                "there, with its folder in its `file_name`"
            )
    unmatched = {n.file: n.fact for i in inspections for n in i.label_notes if _is_unmatched(n)}
    # A file for each image need not hold every kind of polygon, but some file must.
    files = {sample.files[-1] for sample in samples}
    if unmatched and (len(unmatched) == len(files) or len(files) < len(samples)):
        problems += unmatched.values()
    return problems


def remarks(inspections: Sequence[Inspection], root: Path) -> list[Finding]:
    """One finding for each fact, however many files and images it concerns."""
    by_fact: dict[tuple[str, str, str], dict[object, FileNote]] = defaultdict(dict)
    for note in (note for found in inspections for note in found.label_notes):
        if not _is_unmatched(note):
            by_fact[note.kind, note.noun, note.fact][note.file, *note.cases] = note
    return [_finding(list(notes.values()), root) for notes in by_fact.values()]


def _is_unmatched(note: FileNote) -> bool:
    return note.kind == NOTHING_MATCHES


def _finding(notes: list[FileNote], root: Path) -> Finding:
    def shown(note: FileNote) -> str:
        path = Path(note.file)
        return str(path.relative_to(root) if path.is_relative_to(root) else path)

    first, files = notes[0], {note.file for note in notes}
    where = shown(first) if len(files) == 1 else count(len(files), "label file")
    number = count(sum(note.number for note in notes), first.noun)
    cases = [
        case if len(files) == 1 else f"{case} in {shown(note)}"
        for note in notes
        for case in note.cases
    ]
    are_all = len(cases) == sum(note.number for note in notes)
    summary = f"{where}: {number} {first.fact}{'' if are_all else f' (the first {len(cases):,})'}"
    return Finding(kind=first.kind, summary=summary, cases=cases)
