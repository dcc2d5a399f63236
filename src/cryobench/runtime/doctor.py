"""Check in a minute what would otherwise fail after hours: on this machine, or in a pod."""

import math
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from rich.filesize import decimal

from cryobench.config import Settings
from cryobench.config.cluster import image_fault
from cryobench.core import __version__
from cryobench.core.errors import CryobenchError, DataError, StoreError, reason_for
from cryobench.core.text import count, few
from cryobench.datasets.declaration import Dataset
from cryobench.datasets.survey import listed
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study
from cryobench.integrations.tracking.mirror import in_force
from cryobench.integrations.tracking.sender import sign_in
from cryobench.integrations.versioning.supply import Supply, pin_of, refuse_unpinned_changes
from cryobench.runtime.plan import Estimator
from cryobench.storage import Record, in_bucket
from cryobench.storage.bucket import PART_BYTES
from cryobench.storage.folder import cache_folder, free_bytes
from cryobench.storage.store import Store

Verdict = Literal["ok", "warning", "failed", "skipped"]
Outcome = tuple[Verdict, str]

# For weights, a checkpoint and the results, beside the patches.
SPARE_BYTES, LEAST_BYTES = 5 * 10**9, 10**8
WANDB_SECONDS = 30


@dataclass(frozen=True)
class Check:
    """How one check went. `found` says what was seen and, unless all is well, the fix."""

    name: str
    verdict: Verdict
    found: str


class PodChecks(Record):
    """What a pod has found so far. `underway` is the check that it is at, or died in."""

    version: str = __version__
    checks: list[Check]
    underway: str


def examine(study: Study | None, submits: bool = False) -> Iterator[Check]:
    """Without a study, only the machine is checked. One that `submits` to a cluster needs neither a
    GPU nor the data."""
    if study:
        if fault := image_fault(study.settings.cluster.image):
            yield Check("image", "failed", fault)
        yield checked("data", partial(_as_pinned if submits else _data, study))
    for name, check in _checks(study, not submits).items():
        yield checked(name, check)


def examine_pod(study: Study, trains: bool, file: str) -> Iterator[Check]:
    """Also leaves them in that file of the store as it goes, since a pod's log is hard to reach."""
    done: list[Check] = []

    def note(underway: str) -> None:
        with suppress(StoreError):
            study.store.write(file, PodChecks(checks=done, underway=underway))

    for name, check in _checks(study, trains).items():
        note(name)
        done.append(checked(name, check))
        yield done[-1]
    note("")


def _checks(study: Study | None, trains: bool) -> dict[str, Callable[[], Outcome]]:
    settings = study.settings if study else None
    checks: dict[str, Callable[[], Outcome]] = {}
    if study:
        checks = {
            "bucket" if in_bucket(study.settings.store) else "store": lambda: _store(study),
            "DVC remote": lambda: _remote(study),
            "W&B": lambda: _wandb(study),
        }
    checks["disk"] = lambda: _disk(study)
    if trains:
        checks |= {"GPU": lambda: _gpu(settings), "training step": lambda: _step(settings)}
    return checks


def checked(name: str, check: Callable[[], Outcome]) -> Check:
    try:
        return Check(name, *check())
    except Exception as error:
        return Check(name, "failed", reason_for(error))


def _store(study: Study) -> Outcome:
    # Large enough to go up in parts, as a checkpoint does.
    probe(study.store, PART_BYTES + 1)
    return "ok", f"{study.store.address()} gave back the {decimal(PART_BYTES)} that were written"


def _remote(study: Study) -> Outcome:
    pin = pin_of(study)
    if pin is None or not pin.remote:
        return "skipped", "there is no data.dvc with a remote, which only pods and colleagues need"
    entries = pin.entries()
    # One file shows that the keys work. `submit` looks for them all.
    if absent := pin.absent_from_remote(dict(list(entries.items())[:1])):
        return "failed", f"{pin.remote['url']} lacks {absent[0]}. Run `dvc push`"
    return "ok", f"{pin.remote['url']} has the pin of {len(entries):,} files"


def _wandb(study: Study) -> Outcome:
    if (settings := in_force(study.settings.wandb)) is None or settings.mode == "offline":
        return "skipped", "it is offline" if settings else "it is off"
    try:
        server = sign_in(study.root, min(WANDB_SECONDS, settings.timeout))
    except CryobenchError as error:
        return "failed", (
            f"{str(error).rstrip('.')}. Pods take their key from cluster.wandb_secret. If W&B "
            "cannot be reached, set wandb.mode: offline"
        )
    return "ok", f"{server} accepts the credentials"


def _data(study: Study) -> Outcome:
    """Without decoding any: `ingest` does that."""
    found, problems = [], []
    for name, dataset in study.datasets.items():
        try:
            found.append(f"{name} {_whereabouts(study, dataset)}")
        except DataError as error:
            problems.append(" ".join(str(error).split()))
    return ("failed", "; ".join(problems)) if problems else ("ok", "; ".join(found))


def _whereabouts(study: Study, dataset: Dataset) -> str:
    supply = Supply.of(study, dataset)
    if supply.pin and supply.absent:
        if not supply.pin.has_cached(supply.absent):
            supply.check_pushed()
        return "will be pulled"
    listing = listed(dataset, study.root)
    if listing.problems or not listing.samples:
        raise DataError(f"{dataset.name}: {few(listing.problems, 1) or 'it has no image'}")
    return f"has {count(len(listing.samples), 'image')}"


def _as_pinned(study: Study) -> Outcome:
    refuse_unpinned_changes(study)
    return "ok", "nothing here differs from the pin"


def _disk(study: Study | None) -> Outcome:
    folder, patches = cache_folder(), 0.0
    if study:
        folder = folder if in_bucket(study.settings.store) else Path(study.store.address())
        # The check of the store has said so if it cannot be read.
        with suppress(CryobenchError):
            patches = _patch_bytes(study)
    free, needed = free_bytes(folder), patches + SPARE_BYTES
    found = f"{decimal(free)} free at {folder}"
    if free >= needed:
        return "ok", found
    return "failed" if free < max(patches, LEAST_BYTES) else "warning", (
        f"{found}, and a study may need {decimal(int(needed))}. Free some space, move the store or "
        "CRYOBENCH_CACHE, or raise cluster.disk for pods"
    )


def _patch_bytes(study: Study) -> float:
    """Of those that are still to come to this disk. A pod holds one dataset's at a time."""
    estimator = Estimator(Ledger(study), [])
    sizes = [estimator.patch_bytes(name) or 0 for name in study.datasets]
    if in_bucket(study.settings.store):
        return max(sizes)
    return max(sum(sizes) - sum(study.store.sizes("patches").values()), 0)


def _gpu(settings: Settings | None) -> Outcome:
    import torch

    from cryobench.inference import devices

    setting = settings.device if settings else "auto"
    if setting == "auto" and (obstacle := devices.obstacle_to_cuda()):
        return "failed", obstacle
    device = devices.choose_device(setting)
    cuda = f" for CUDA {torch.version.cuda}" if torch.version.cuda else ""
    build = f"torch {torch.__version__}{cuda}"
    if device.type == "cuda":
        driver = "".join(f" with driver {gpu.driver}" for gpu in devices.installed_gpus()[:1])
        return "ok", f"{devices.describe_machine(device).device}{driver}; {build}"
    if device.type == "cpu":
        return "skipped", f"{'there is none' if setting == 'auto' else 'device is cpu'}; {build}"
    return "ok", f"{device.type}; {build}"


def _step(settings: Settings | None) -> Outcome:
    """Of a tiny network with a convolution and attention, in the study's precision."""
    import torch
    from torch import nn

    from cryobench.inference.devices import Arithmetic, choose_device, lack_of_compiler

    device = choose_device(settings.device if settings else "auto")
    if settings and settings.speed.compile and (lack := lack_of_compiler(device.type)):
        return "failed", lack
    arithmetic = Arithmetic(device, settings.train.precision if settings else "fp32")
    started = time.monotonic()
    with torch.random.fork_rng(devices=[]), arithmetic.in_force():
        torch.manual_seed(0)
        network = nn.Sequential(
            *(nn.Conv2d(3, 16, 4, 4), nn.BatchNorm2d(16), nn.Flatten(2)),
            nn.TransformerEncoderLayer(64, 2, 64, dropout=0, batch_first=True),
        ).to(device)
        images, targets = (arithmetic.put(torch.randn(s)) for s in ((4, 3, 32, 32), (4, 16, 64)))
        optimiser, losses = torch.optim.AdamW(network.parameters(), 1e-2, fused=True), []
        for _ in range(5):
            with arithmetic.autocast():
                loss = nn.functional.mse_loss(network(images).float(), targets)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
    where = f"on {device} in {arithmetic.precision}"
    found = f"the loss went from {losses[0]:.2f} to {losses[-1]:.2f} {where}"
    if not (math.isfinite(losses[-1]) and losses[-1] < losses[0]):
        fix = "Try train.precision: fp32, or another GPU"
        return "failed", f"{found}, and should have fallen. {fix}"
    return "ok", f"{found} ({time.monotonic() - started:.1f} s)"


def probe(store: Store, file_bytes: int = 2**17) -> None:
    """Write a record's worth and a file of random bytes, read each back, and remove them."""
    name = f"cache/probe-{uuid.uuid4().hex}"
    small, large = os.urandom(1000), os.urandom(file_bytes)
    store.write_bytes(name, small)
    try:
        _compare(store, small, store.read_bytes(name))
        with store.writing(name) as scratch:
            scratch.write_bytes(large)
        with store.reading(name) as path:
            _compare(store, large, path.read_bytes() if path.exists() else None)
    except StoreError:
        with suppress(StoreError):
            store.delete(name)
        raise
    store.delete(name)


def _compare(store: Store, written: bytes, read: bytes | None) -> None:
    if read != written:
        found = "nothing" if read is None else f"{len(read):,} other bytes"
        raise StoreError(
            f"{store.address()} was given {len(written):,} bytes, and gave back {found}. If it is "
            "a bucket, check that s3.endpoint is its server and not a proxy, and leave "
            "AWS_REQUEST_CHECKSUM_CALCULATION unset"
        )
