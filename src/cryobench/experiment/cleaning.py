"""What takes space in a store, and which of it a study may free."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from cryobench.config import load_settings
from cryobench.core.errors import CryobenchError, SettingsError
from cryobench.experiment.activity import SUBMISSIONS, activities
from cryobench.experiment.claims import (
    EARLIER,
    FOLDER,
    KINDS,
    Claim,
    Owner,
    add_claim,
    claims,
    piece_of,
    work_used,
)
from cryobench.experiment.external import external_records
from cryobench.experiment.grid import cells
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.manifests import pinned_ingested
from cryobench.experiment.study import Study
from cryobench.storage import Store, open_store

# These are only counted.
KEPT = (
    "manifests",
    "profiles",
    "external",
    "failures",
    "tracking",
    "cache",
    "report",
    "activity",
    SUBMISSIONS,
    FOLDER,
)
_FORMAT = re.compile(rb'\s*\{\s*"format":\s*(\d+)')


@dataclass
class Usage:
    """What takes space in a store, in bytes.

    `unused` are the files that may go. Of the rest that the study does not use, `others` are other
    studies', and `unclaimed` may be anyone's. Nothing may go while there are `obstacles`.
    `outdated` are the claims that one of `claimed` replaces.
    """

    claimed: set[str]
    total: dict[str, int]
    obstacles: list[str]
    outdated: list[str]
    unused: dict[str, int] = field(default_factory=dict)
    others: dict[Owner, int] = field(default_factory=lambda: defaultdict(int))
    unclaimed: int = 0


def usage(
    study: Study, keep: Sequence[Study] = (), forget: Sequence[str] = (), force: bool = False
) -> Usage:
    """The work of the studies to `forget` counts as this one's, and with `force` so does work
    whose study is not known."""
    store = study.store
    if other := next((s for s in keep if s.store.address() != store.address()), None):
        raise SettingsError(f"--keep: its store is {other.store.address()}, not {store.address()}")
    # Before the records are read, so that what is written meanwhile is not listed.
    sizes = {kind: store.sizes(kind) for kind in (*KINDS, *KEPT)}
    noted = claims(store)
    own = _own_ids(study, list(noted.values()), forget)
    found = Usage(
        claimed=_used_by(study),
        total={kind: sum(files.values()) for kind, files in sizes.items()},
        obstacles=[*(gap for one in (study, *keep) for gap in _gaps(one)), *_at_work(store, own)],
        outdated=[name for name, c in noted.items() if c.study in own and c.pipeline in {*own, ""}],
    )
    # No run could make masks that were entered by `score` again.
    spared = found.claimed | {record.folder for record in external_records(store)}
    earlier = store.read(EARLIER, Claim)
    made = {piece for name in found.outdated for piece in noted[name].work}
    made = made.difference(earlier.work) if earlier else set()

    users: dict[str, set[Owner]] = defaultdict(set)
    titles = {claim.study: claim.title for claim in noted.values()}
    named = {Owner.of(one): one for one in (*_neighbours(study), *keep)}
    if absent := set(forget) - titles.keys() - {owner.id for owner in named}:
        raise SettingsError(f"--forget: no study has the id {min(absent)}. `clean` lists them")
    for claim in (claim for claim in noted.values() if claim.study not in own):
        for piece in claim.work:
            users[piece].add(Owner(claim.study, titles[claim.study]))
    for owner, one in named.items():
        for piece in _used_by(one) if owner.id not in forget else ():
            users[piece].add(Owner(owner.id, titles.get(owner.id, owner.title)))
            # Or no one could free it later, if that study never runs.
            found.claimed |= {piece} & made

    for name, size in (file for kind in KINDS for file in sizes[kind].items()):
        if not (piece := piece_of(name) or "") or piece in spared:
            continue
        if piece in users:
            for owner in users[piece]:
                found.others[owner] += size
        elif not (force or piece in made):
            found.unclaimed += size
        elif not name.endswith(".json"):
            found.unused[name] = size
        elif start := _FORMAT.match(store.read_bytes(name) or b""):
            # Raises for a newer format, whose use this version cannot know.
            store.check_format(name, int(start[1]))
            found.unused[name] = size
    return found


def _own_ids(study: Study, noted: list[Claim], forget: Sequence[str]) -> set[str]:
    """Those of the study, and of the runs that it submitted and that have ended."""
    own, live = {Owner.of(study).id, *forget}, study.store.sizes(SUBMISSIONS)
    submitted = {claim.pipeline for claim in noted if claim.study in own and claim.pipeline}
    return own | {name for name in submitted if f"{SUBMISSIONS}/{name}.json" not in live}


def _used_by(study: Study) -> set[str]:
    """Also for the pinned data, which is what a cluster has while the copy here is edited."""
    views = [{}, *filter(None, [pinned_ingested(study)])]
    return {piece for view in views for piece in work_used(Ledger(study, view), cells(study))}


def _neighbours(study: Study) -> Iterator[Study]:
    """The other studies of this folder and store. A copy of the settings that was set aside has
    never run, and so has claimed nothing."""
    for path in sorted([*study.root.glob("*.yaml"), *study.root.glob("*.yml")]):
        if Owner.of_file(study.store, path).id == Owner.of(study).id:
            continue
        # Not every YAML file is a study.
        with suppress(CryobenchError):
            settings = load_settings(path, ())
            store = open_store(settings.store, study.root, settings.s3)
            if store.address() == study.store.address():
                yield Study.from_file(path)


def _gaps(study: Study) -> Iterator[str]:
    """Why some keys of its work are not known."""
    ledger, lacking = Ledger(study), "so what these settings use is not known. Run `cryobench run`"
    for (dataset, label), setup in study.setups.items():
        if not ledger.data(dataset):
            yield f"{dataset} is not ingested, {lacking}"
        elif setup.encoder.weights and not ledger.weights(setup.encoder):
            yield f"the weights of {label} are not fetched, {lacking}"


def _at_work(store: Store, own: set[str]) -> Iterator[str]:
    """A process keeps the settings that it started with. One that names no study may be anyone."""
    for activity in activities(store).values():
        if activity.is_alive and activity.study in {*own, ""}:
            yield f"{activity.title} is at work, perhaps with other settings. Wait for its end"


def remove_unused(study: Study, found: Usage) -> None:
    if found.obstacles:
        raise SettingsError(f"nothing is removed: {'; '.join(dict.fromkeys(found.obstacles))}")
    store = study.store
    current = add_claim(store, Owner.of(study), found.claimed)
    # Records first, so that an interruption leaves nothing that passes for finished.
    for name in sorted(found.unused, key=lambda name: not name.endswith(".json")):
        store.delete(name)
    for folder in {name.rpartition("/")[0] for name in found.unused}:
        store.prune(folder)
    if earlier := store.read(EARLIER, Claim):
        gone = set(map(piece_of, found.unused))
        store.write(EARLIER, Claim(work=[piece for piece in earlier.work if piece not in gone]))
    for name in set(found.outdated) - {current}:
        store.delete(name)
