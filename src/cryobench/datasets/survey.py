"""From a dataset's files to its manifest: check everything, split, and audit."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from cryobench.config import SplitSettings
from cryobench.core.diagnostics import Diagnostic
from cryobench.core.errors import DataError, bullets, reason_for
from cryobench.core.labels import UndeclaredValuesError
from cryobench.core.parallel import cores, map_on_cores
from cryobench.core.text import count
from cryobench.datasets.declaration import SPLITS, Dataset, Listing, Sample
from cryobench.datasets.imagery import nothing_clear
from cryobench.datasets.inspection import Blocks, Inspection, InspectionCache, cache_key, inspect
from cryobench.datasets.manifest import ENOUGH_TO_CHOOSE, Manifest, Tile, is_sparse
from cryobench.datasets.splits import cut_folds, cut_tiles, gap_between
from cryobench.datasets.spool import NO_SPOOL, Spool

if TYPE_CHECKING:
    from cryobench.datasets.repairs import Cut


def listed(dataset: Dataset, root: Path) -> Listing:
    try:
        return dataset.find(root)
    except (DataError, OSError) as error:
        return Listing(problems=[str(error)])


def refusal(dataset: Dataset, problems: list[str]) -> DataError:
    number = count(len(set(problems)), "problem")
    return DataError(bullets(f"dataset {dataset.name} has {number}", problems))


def survey(
    dataset: Dataset,
    root: Path,
    cache: InspectionCache,
    audits: bool = True,
    spool: Spool = NO_SPOOL,
) -> Manifest:
    """Raises one DataError that lists every problem. `cache` is brought up to date.

    The audit changes no key, so a manifest that will not be stored can do without it.
    """
    listing = listed(dataset, root)
    earlier, cache.entries = cache.entries, {}
    # A lone training scene is cut into blocks.
    in_blocks = _lone(listing.samples)
    inspections = _inspect_all(dataset, root, listing, earlier, cache, spool, in_blocks)
    if problems := _label_problems(listing.samples, inspections):
        raise refusal(dataset, problems)
    if not in_blocks and (in_blocks := _too_few_places(dataset, listing.samples, inspections)):
        inspections = _inspect_all(dataset, root, listing, earlier, cache, spool, in_blocks)
    for message in _on_no_image(inspections, root):
        listing.warn(message)
    cloudy = nothing_clear(listing, [bool(i.measures.ranges) for i in inspections])
    for message in cloudy:
        listing.warn(message)
    try:
        tiles, cut_by, of_cut = _split(dataset, listing, inspections, bool(in_blocks))
        has_gap = dataset.split.folds and len(in_blocks) == 1
        gap = gap_between(tiles, dataset.split.gap) if has_gap else 0
    except DataError as error:
        # Cloud, or labels that were left out, may be why.
        causes = [*cloudy, *map(str, _label_diagnostics(inspections, root))]
        causes += _on_no_image(inspections, root)
        raise refusal(dataset, [str(error), *causes]) from error

    if dataset.split.gap and not has_gap:
        listing.warn("split.gap is not used: it is for the blocks of a lone scene")
    by_band = zip(*filter(None, (found.measures.ranges for found in inspections)), strict=True)
    ranges = [(min(low for low, _ in band), max(high for _, high in band)) for band in by_band]
    diagnostics = [*listing.diagnostics, *_label_diagnostics(inspections, root), *of_cut]
    places = None
    if audits:
        from cryobench.datasets.audit import audit
        from cryobench.datasets.completeness import require_complete
        from cryobench.datasets.leaks import places_by_name

        require_complete(dataset, listing.samples, inspections, cache)
        surveyed = listing.samples, inspections, tiles, ranges
        diagnostics += audit(dataset, *surveyed, cache.edge_fits, spool, cut_by == "date")
        is_grouped = any(sample.group for sample in listing.samples)
        places = () if is_grouped else places_by_name(inspections, len(dataset.classes))
    return Manifest(
        bands=dataset.bands,
        classes=dataset.classes,
        tiles=tiles,
        sources=[
            found.source.model_copy(update={"date": sample.date})
            for found, sample in zip(inspections, listing.samples, strict=True)
        ],
        cut_by=cut_by,
        band_ranges=ranges,
        tile_side=dataset.tile_side,
        scenes_known=dataset.scenes_known,
        not_comparable=_not_comparable(dataset, listing),
        unpublished_bands=listing.unpublished_bands,
        origin=listing.origin,
        gap=gap,
        example=listing.example,
        findings=diagnostics,
        places_by_name=places,
    )


def _not_comparable(dataset: Dataset, listing: Listing) -> str:
    """Why its scores cannot stand beside the published ones, if so."""
    reasons = [listing.not_comparable]
    if dataset.published_samples not in (None, len(listing.samples)):
        reasons += [f"it has {len(listing.samples):,} images of {dataset.published_samples:,}"]
    if dataset.card and dataset.split != SplitSettings():
        reasons += ["it is cross-validated" if dataset.split.folds else "its splits are cut anew"]
    return "; ".join(filter(None, reasons))


def _inspect_all(
    dataset: Dataset,
    root: Path,
    listing: Listing,
    earlier: dict[str, Inspection],
    cache: InspectionCache,
    spool: Spool,
    in_blocks: Collection[str],
) -> list[Inspection]:
    """Decodes the samples that are not known from `earlier`, and adds them all to `cache`.
    `in_blocks` names training samples."""
    how: Blocks = "aligned" if len(in_blocks) > 1 else True
    cuts = [(s, s.split == "train" and s.name in in_blocks and how) for s in listing.samples]
    keys = [cache_key(dataset, *cut) for cut in cuts]
    known = {key: found for key in keys if (found := earlier.get(key)) and found.is_current}
    known |= cache.entries
    new = {key: cut for key, cut in zip(keys, cuts, strict=True) if key not in known}
    are_few = len(new) < 2 * cores()
    attempt, work = partial(_attempt, dataset, root, are_few, spool), list(new.values())
    if are_few:
        outcomes = list(map(attempt, work))
    else:
        outcomes = map_on_cores(attempt, work, f"ingest {dataset.name}", files=len(new))
    known |= {key: x for key, x in zip(new, outcomes, strict=True) if isinstance(x, Inspection)}
    cache.entries |= {key: known[key] for key in keys if key in known}
    problems = listing.problems + [str(error) for error in outcomes if isinstance(error, DataError)]
    # Only some of the files are listed, so their undeclared values are also given together.
    if len(strays := [error for error in outcomes if isinstance(error, UndeclaredValuesError)]) > 1:
        whole = Path(f"the whole of these {len(strays)} masks")
        problems.append(str(UndeclaredValuesError.added_up(whole, strays)).split(";")[0])
    if problems:
        raise refusal(dataset, problems)
    return [known[key] for key in keys]


def _attempt(
    dataset: Dataset, root: Path, spread: bool, spool: Spool, work: tuple[Sample, Blocks]
) -> Inspection | DataError:
    try:
        return inspect(dataset, root, *work, spread, spool)
    except DataError as error:
        # Its frames would keep the file's pixels alive.
        return error.with_traceback(None)
    except Exception as error:
        return DataError(f"{work[0].files[0]} cannot be read: {reason_for(error)}")


def _label_problems(samples: Sequence[Sample], inspections: Sequence[Inspection]) -> list[str]:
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
    told = (found for inspection in inspections for found in inspection.diagnostics)
    unmatched = {found.subject: found.message for found in told if found.severity == "error"}
    # A file for each image need not hold every kind of polygon, but some file must.
    files = {sample.files[-1] for sample in samples}
    if unmatched and (len(unmatched) == len(files) or len(files) < len(samples)):
        problems += unmatched.values()
    seen = [file for found in inspections for file in found.label_files]
    if not any(file.has_field for file in seen):
        problems += {file.lacks_field: None for file in seen if file.lacks_field}
    firsts = [file for found in inspections for file in found.label_files[:1]]
    if any(file.kind == "spots" for file in firsts):
        problems += [
            f"{file.path} is empty, which makes all its image background, while other files have "
            "only points or lines. Set `outside: ignore`"
            for file in firsts
            if file.kind == "empty" and file.is_presumed
        ]
    return problems


def _on_no_image(inspections: Sequence[Inspection], root: Path) -> list[str]:
    files, landed = {}, defaultdict[str, set[int]](set)
    for file in (file for found in inspections for file in found.label_files):
        files[file.path] = file
        landed[file.path].update(file.landed)
    return [
        path.removeprefix(f"{root}/")
        + (
            f": {lost:,} of its {file.spots:,} points and lines lie" * (file.kind != "raster")
            or " lies"
        )
        + " on no image. Check the coordinates, and the coordinate system"
        for path, file in files.items()
        if (lost := file.spots - len(landed[path]))
    ]


def _label_diagnostics(inspections: Sequence[Inspection], root: Path) -> list[Diagnostic]:
    """One for each fact, however many files and images it concerns."""
    by_fact: dict[object, dict[object, Diagnostic]] = defaultdict(dict)
    for found in (found for inspection in inspections for found in inspection.diagnostics):
        if found.severity != "error":
            by_fact[found.code, found.noun, found.fact][found.subject, *found.cases] = found
    return [_added_up(list(alike.values()), root) for alike in by_fact.values()]


def _added_up(alike: list[Diagnostic], root: Path) -> Diagnostic:
    first, number = alike[0], sum(found.number for found in alike)
    files = {x.subject: x.subject.removeprefix(f"{root}/") for x in alike}
    is_one = len(files) == 1
    where = files[first.subject] if is_one else count(len(files), "label file")
    cases = [case if is_one else f"{case} in {files[x.subject]}" for x in alike for case in x.cases]
    some = f" (the first {len(cases):,})" if len(cases) < number else ""
    message = f"{where}: {count(number, first.noun)} {first.fact}{some}"
    return Diagnostic(first.code, message, severity=first.severity, cases=cases)


def _split(
    dataset: Dataset, listing: Listing, inspections: Sequence[Inspection], are_blocks: bool
) -> "Cut":
    from cryobench.datasets.leaks import audited
    from cryobench.datasets.repairs import Cut, cut_without_leaks

    present = {sample.split for sample in listing.samples}
    if "train" not in present:
        raise DataError("it has no train split. Add a train folder, or drop {split} from the paths")
    tiles = _labelled(inspections)
    if empty := present - {tile.split for tile in tiles}:
        raise DataError(f"{min(empty)} has no labelled pixel: all are nodata or ignored")
    seen = [n for i, n in enumerate(dataset.classes) if any(t.class_pixels[i] for t in tiles)]
    if len(seen) == 1 and is_sparse(tiles):
        raise DataError(
            f"every labelled pixel is '{seen[0]}'. Label some of the other classes too. Points and "
            "lines take theirs from `field`, or from a field called `class`"
            + ". Check that `labelled` lies on the images"
            * dataset.is_partly_labelled
        )
    if len(seen) == 1:
        raise DataError(
            f"every labelled pixel is '{seen[0]}'. Check that the labels cover the images, and "
            "that `classes` has their values (a see-through background is `transparent`)"
        )

    to_cut = [s for s in listing.samples if dataset.split.folds or s.split == "train"]
    has_all = len(present) == len(SPLITS) and not dataset.split.folds
    # A benchmark's splits stay as they were published, and a lone scene is cut in blocks.
    if not (dataset.card or has_all or are_blocks) and len(to_cut) > 1:
        return cut_without_leaks(
            audited(listing.samples, inspections, tiles), present, dataset.split
        )
    if dataset.split.by == "date":
        raise DataError("split.by: there are no dates to cut, in one scene or in three folders")
    is_one = len({tile.sample for tile in tiles if tile.split == "train"}) == 1
    if are_blocks and not is_one:
        tiles = _grouped_by_ground(listing.samples, inspections, tiles)
    groups = {tile.group for tile in tiles if tile.split == "train"}
    if are_blocks and is_sparse(tiles) and len(groups) <= len(set(SPLITS) - present):
        raise DataError(
            f"its labels lie in only {count(len(groups), 'block')} of the images, so none can be "
            "held out. Label a few more places, further apart"
        )
    if dataset.split.folds:
        return Cut(cut_folds(tiles, dataset.split, are_blocks and is_one))
    return Cut(cut_tiles(tiles, present, dataset.split))


def _labelled(inspections: Sequence[Inspection]) -> list[Tile]:
    return [tile for found in inspections for tile in found.tiles if any(tile.class_pixels)]


def _to_cut(samples: Sequence[Sample]) -> list[Sample]:
    must_cut = {sample.split for sample in samples} != set(SPLITS)
    return [sample for sample in samples if sample.split == "train" and must_cut]


def _lone(samples: Sequence[Sample]) -> set[str]:
    """The name of the only training scene, if splits must be cut from it."""
    return {training[0].name} if len(training := _to_cut(samples)) == 1 else set()


def _too_few_places(
    dataset: Dataset, samples: Sequence[Sample], inspections: Sequence[Inspection]
) -> set[str]:
    """The training scenes to cut into blocks, because labels that are few lie in too few places.
    The dates of one place have the same points, and count once."""
    tiles, split = _labelled(inspections), dataset.split
    is_hers = dataset.card or split.val or split.test or split.by == "date"
    if is_hers or not (_to_cut(samples) and (dataset.is_partly_labelled or is_sparse(tiles))):
        return set()
    from cryobench.datasets.leaks import SAME_GROUND, audited, places_of

    own = [i for i in audited(samples, inspections, tiles) if i.tiles and i.sample.split == "train"]
    # Beside complete labels, extra ones are never held out.
    scored = [i for i in own if not all(tile.is_extra for tile in i.tiles)]
    scored = own if is_sparse(tiles) else scored
    places = places_of(scored, SAME_GROUND, lambda item: item.tiles[0].group)
    enough = len(SPLITS) if any(item.sample.group for item in own) else ENOUGH_TO_CHOOSE
    return {item.sample.name for item in own} if places.n_subsets < enough else set()


def _grouped_by_ground(
    samples: Sequence[Sample], inspections: Sequence[Inspection], tiles: Sequence[Tile]
) -> list[Tile]:
    """With one group for the blocks of several scenes that show the same ground."""
    from cryobench.datasets.leaks import audited, places_of

    items = audited(samples, inspections, [tile for tile in tiles if tile.split == "train"])
    blocks = [replace(item, tiles=[tile]) for item in items for tile in item.tiles]
    # Blocks in two coordinate systems overlap in a chain. The audit names what is not joined.
    places = places_of(blocks, 0.5, lambda block: block.tiles[0].name)
    return [
        tile.model_copy(update={"group": min(places.subset(tile.name))})
        if tile.split == "train"
        else tile
        for tile in tiles
    ]
