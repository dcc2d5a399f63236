"""What takes space in a store, which study uses it, and which of it a study may free.

A stage adds a claim before it does its work. Claims are never edited, so any number of pods and
colleagues can add theirs at once.
"""

import os
import platform
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from cryobench.config import load_settings
from cryobench.config.cluster import PIPELINE
from cryobench.core.errors import CryobenchError, SettingsError, StoreError
from cryobench.core.hashing import KEY_LENGTH, content_key
from cryobench.datasets.patches import packs
from cryobench.datasets.spool import SPOOLS
from cryobench.evaluation.results import external_records, standing
from cryobench.experiment.grid import Cell, cells
from cryobench.experiment.heartbeats import SUBMISSIONS, read_heartbeats
from cryobench.experiment.ledger import Ledger, pinned_ingested
from cryobench.experiment.study import Study
from cryobench.models.encoders.declaration import Encoder
from cryobench.models.weights import StoredWeights, weights_record_name
from cryobench.storage import Record, Store, open_store

FOLDER = "studies"
# What was in the store before its first claim, and so may be anyone's.
EARLIER = f"{FOLDER}/earlier.json"
KINDS = ("patches", "weights", "trainings", "evaluations")
# These are only counted.
KEPT = ("manifests", "profiles", "external", "failures", "tracking", "cache", "report", "activity")
# They say where and how fast a study runs, and make it no other study.
CIRCUMSTANCES = {"device", "workers", "speed", "store", "s3", "wandb", "cluster", "pin"}

_KEY = rf"[0-9a-f]{{{KEY_LENGTH}}}"
_TENSORS = r"[0-9a-f]{64}\.safetensors"
_WORK = re.compile(
    rf"patches/{_KEY}/(images\.npy|labels\.npy|pack\.json)"
    rf"|trainings/{_KEY}/({_TENSORS}|checkpoint\.safetensors|(training|rungs|validation-{_KEY})\.json)"
    rf"|evaluations/{_KEY}/(masks(-[0-9a-f]{{8}})?\.zip|(evaluation|measures-{_KEY})\.json)"
    rf"|weights/[^/]+/(weights\.json|{_TENSORS})"
)
_SCRATCH = re.compile(r"/\.([^/]+)\.[0-9a-f]{12}\.partial$")
_FORMAT = re.compile(rb'\s*\{\s*"format":\s*(\d+)')


class Owner(NamedTuple):
    """A study as its store knows it. It stays the same when its settings file is edited."""

    id: str
    title: str

    @classmethod
    def of_file(cls, store: Store, params: Path, overrides: Sequence[str] = ()) -> Self:
        folder = params.parent.resolve()
        changes = [own for own in overrides if re.split("[.=]", own)[0] not in CIRCUMSTANCES]
        title = " --set ".join([f"{folder / params.name} on {platform.node()}", *changes])
        return cls(content_key(_place(store, folder), params.name, sorted(changes)), title)

    @classmethod
    def of_pipeline(cls, name: str) -> Self:
        return cls(name, "a Kubeflow run")

    @classmethod
    def of(cls, study: Study) -> Self:
        if pipeline := os.environ.get(PIPELINE):
            return cls.of_pipeline(pipeline)
        if study.params:
            return cls.of_file(study.store, study.root / study.params.name, study.overrides)
        settings = study.settings.model_dump(mode="json", exclude=CIRCUMSTANCES)
        title = f"settings that were given without a file, in {study.root} on {platform.node()}"
        return cls(content_key(_place(study.store, study.root), settings), title)


def _place(store: Store, folder: Path) -> str:
    """From the store if that is a folder, so that the two can be moved together."""
    return store.relative(folder) or f"{platform.node()}:{folder}"


class Claim(Record):
    """Pieces of work that a study uses or is about to make.

    With a `pipeline`, the study submitted that run, and what its pods claim is the study's.
    """

    study: str = ""
    title: str = ""
    work: list[str]
    pipeline: str = ""


def _piece_of(name: str) -> str | None:
    """The piece of work that a stored file is part of: its folder, or for weights the file.

    None for any file that cryobench did not write, since a store may hold the user's own.
    """
    if not _WORK.fullmatch(name := _SCRATCH.sub(r"/\1", name)):
        return None
    return name if name.startswith("weights/") else name.rpartition("/")[0]


def patches_used(ledger: Ledger, datasets: Iterable[str]) -> Iterator[str]:
    for data in filter(None, map(ledger.data, datasets)):
        yield from (pack.folder for pack in packs(data.manifest))


def weights_used(encoder: Encoder, stored: StoredWeights | None) -> list[str]:
    if encoder.weights is None:
        return []
    return [weights_record_name(encoder), *([stored.file] if stored else [])]


def work_used(ledger: Ledger, cells: Sequence[Cell]) -> set[str]:
    """As far as its keys are known yet, and whether or not it has been done."""
    used = set(patches_used(ledger, {cell.dataset for cell in cells}))
    for result in (standing(ledger, cell) for cell in cells):
        encoder = ledger.study.encoder_of(result.cell.dataset, result.cell.encoder)
        refit = ledger.refit(result.jobs)
        used.update(job.folder for job in (*result.candidates.values(), refit) if job)
        used.update([result.folder], weights_used(encoder, ledger.weights(encoder)))
    return used - {""}


def add_claim(store: Store, owner: Owner, work: Iterable[str], pipeline: str = "") -> str:
    """Returns its file."""
    record = Claim(study=owner.id, title=owner.title, work=sorted({*work}), pipeline=pipeline)
    name = f"{FOLDER}/{owner.id}-{content_key(record.work, pipeline)}.json"
    if store.size(EARLIER) is None:
        pieces = {_piece_of(file) for kind in KINDS for file in store.sizes(kind)}
        store.write(EARLIER, Claim(work=sorted(filter(None, pieces))))
    if store.size(name) is None:
        store.write(name, record)
    return name


def claim(study: Study, work: Iterable[str]) -> None:
    # Finished work can be read from a store that takes no writes.
    with suppress(StoreError):
        add_claim(study.store, Owner.of(study), work)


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
    sizes = {kind: store.sizes(kind) for kind in (*KINDS, *KEPT, SUBMISSIONS, FOLDER)}
    noted = _claims(store)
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
        if not (piece := _piece_of(name) or "") or piece in spared:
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
    found.unused |= {name: n for name, n in sizes["cache"].items() if name.startswith(SPOOLS)}
    return found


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
        gone = set(map(_piece_of, found.unused))
        store.write(EARLIER, Claim(work=[piece for piece in earlier.work if piece not in gone]))
    for name in set(found.outdated) - {current}:
        store.delete(name)


def _claims(store: Store) -> dict[str, Claim]:
    """By file. A damaged one raises, since the work in it would pass for unused."""
    names = [n for n in store.sizes(FOLDER) if re.fullmatch(rf"{FOLDER}/.+-{_KEY}\.json", n)]
    return {name: found for name in names if (found := store.read(name, Claim))}


def _own_ids(study: Study, noted: list[Claim], forget: Sequence[str]) -> set[str]:
    """Those of the study, and of the runs that it submitted and that have ended."""
    own, live = {Owner.of(study).id, *forget}, study.store.sizes(SUBMISSIONS)
    submitted = {claim.pipeline for claim in noted if claim.study in own and claim.pipeline}
    return own | {name for name in submitted if f"{SUBMISSIONS}/{name}.json" not in live}


def _used_by(study: Study) -> set[str]:
    """Also for the pinned data, which is what a cluster has while the copy here is edited."""
    views = [{}, *filter(None, [pinned_ingested(study)])]
    ledgers = (Ledger(study, view) for view in views)
    return {piece for own in ledgers for piece in work_used(own, cells(own.study))}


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
    for dataset, label in dict.fromkeys((c.dataset, c.encoder) for c in cells(ledger.study)):
        setup = ledger.study.setups[dataset, label]
        if not ledger.data(dataset):
            yield f"{dataset} is not ingested, {lacking}"
        elif setup.encoder.weights and not ledger.weights(setup.encoder):
            yield f"the weights of {label} are not fetched, {lacking}"


def _at_work(store: Store, own: set[str]) -> Iterator[str]:
    """A process keeps the settings that it started with. One that names no study may be anyone."""
    for heartbeat in read_heartbeats(store).values():
        if heartbeat.is_alive and heartbeat.study in {*own, ""}:
            yield f"{heartbeat.title} is at work, perhaps with other settings. Wait for its end"
