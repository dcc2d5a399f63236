"""Submit a study through a `kfp.Client`, and follow its run.

Before a GPU is spent: the bucket must be usable, the data pushed, and no other run at work on it.
"""

import secrets
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import kfp

from cryobench.core.errors import CryobenchError, DataError, SettingsError, StoreError, bullets
from cryobench.core.progress import log
from cryobench.core.text import count
from cryobench.evaluation.results import result_of
from cryobench.experiment.grid import cells, shards
from cryobench.experiment.heartbeats import SUBMISSIONS, mark_over, read_heartbeats
from cryobench.experiment.ledger import Ledger, forget_own, ingested_from, write_ingested
from cryobench.experiment.study import Study
from cryobench.experiment.weights import provide_weights
from cryobench.models.weights import weights_key
from cryobench.runtime.cleaning import Owner, add_claim, claim, work_used
from cryobench.runtime.doctor import probe
from cryobench.stages import Summary, aggregate
from cryobench.storage import Record, in_bucket

from .benchmark import benchmark_pipeline
from .pods import as_pods_see, check_study, pushed_version, with_pin
from .server import END_STATES, ClusterError, Server

POLL_SECONDS = 15.0
# A run lasts for days, and a port-forward may drop for a few minutes.
MOST_FAILED_POLLS = 20
MOST_CAUSES = 5

NOT_SUBMITTED = "nothing was submitted"
ADVICE = "Both would take on the same work. Wait for it or stop it, or give --force"


@dataclass(frozen=True)
class Submission:
    """A run on the cluster, as `submit` returns it.

    Attributes:
        run_id: Kubeflow's name for it.
        url: Its page in Kubeflow's interface.
        shards: The unfinished work that it was given, each as DATASET/ENCODER.
    """

    server: Server
    run_id: str
    url: str
    shards: tuple[str, ...]
    study: Study
    pipeline: str

    def wait(self) -> str:
        """Follow the run to its end, and return SUCCEEDED, FAILED, CANCELED or SKIPPED.

        KFP's own wait misses a cancellation.
        """
        state, failures, pause = None, 0, POLL_SECONDS / 16
        action = f"follow {self.url}, which may go on"
        while True:
            try:
                if (run := self.server.run(self.run_id, action)) is None:
                    raise ClusterError(f"cannot {action}: the server no longer knows it")
                now, failures = run.state, 0
            except ClusterError:
                now, failures = state, failures + 1
                if failures == MOST_FAILED_POLLS:
                    raise
            if now != state:
                log.info("run %s: %s", self.run_id, state := now)
            if state in END_STATES:
                self._note_the_end(state)
                return str(state)
            time.sleep(pause := min(2 * pause, POLL_SECONDS))

    def report(self) -> Summary:
        """Write the report from here, for the data that the pods had. A lost pod may have kept the
        run from doing that."""
        return aggregate(with_pin(self.study))

    def _note_the_end(self, state: str) -> None:
        found = [] if state == "SUCCEEDED" else self.server.troubles(self.run_id)
        # A pod that never started has left nothing in the store.
        said = Counter((t.tasks[-2 if t.tasks[-1] == "executor" else -1], t.message) for t in found)
        for (task, message), pods in said.most_common(MOST_CAUSES):
            log.warning("Kubeflow says of %s: %s", count(pods, f"{task} pod"), message)
        causes = {trouble.number: trouble.message for trouble in found}
        try:
            mark_over(self.study.store, self.pipeline, causes)
        except StoreError as error:
            log.warning("%s", error)


def submit(
    params: str | Path,
    client: kfp.Client,
    *,
    experiment: str = "cryobench",
    namespace: str | None = None,
    overrides: Sequence[str] = (),
    force: bool = False,
) -> Submission | None:
    """Start a Kubeflow run for the unfinished work of a study, as `cryobench submit` does.

    It first checks the image's name, that the data here is the pinned data, the bucket, the
    server's version and the weights.

    Args:
        params: The study's settings file. Its store must be a bucket.
        client: A client that is signed in to your cluster.
        experiment: The Kubeflow experiment, which is made if it does not exist.
        namespace: Needed on a cluster with several users.
        overrides: Changes to the settings, as for `--set`, such as "train.epochs=5".
        force: Submit even if an earlier run is still at work on the study.

    Returns:
        The run, or None if nothing is left to do.

    Raises:
        CryobenchError: A check failed, and nothing was submitted. The message has the fix.

    Example:
        >>> run = cryobench.submit("params.yaml", client, namespace="ice")
        >>> if run and run.wait() != "SUCCEEDED":
        ...     print(run.report().report)
    """
    study, server = Study.from_file(Path(params), overrides), Server(client)
    check_study(study)
    if not in_bucket(study.settings.store) or study.settings.cluster.volume:
        raise SettingsError(
            "submit needs `store: s3://bucket/prefix` and no cluster.volume. For a volume, upload "
            "the file that `cryobench compile` writes"
        )
    probe(study.store)
    study = server.adapted(study)
    if not force:
        _refuse_if_live(study, server)
    if not (left := ready_shards(study)):
        return None
    name = secrets.token_hex(6)
    title = f"cryobench, {count(len(left), 'shard')}, {time.strftime('%Y-%m-%d %H:%M')}"
    pipeline = benchmark_pipeline(study, left, name)
    run_id = server.start(study, pipeline, title, experiment, namespace)
    _note_run(study, SubmissionRecord(run_id=run_id, pipeline=name, shards=left))
    return Submission(server, run_id, server.url(run_id), tuple(left), study, name)


def ready_shards(study: Study) -> list[str]:
    """The unfinished shards, once all that they need is in the bucket. Weights are fetched."""
    pinned, problems, known = as_pods_see(study), [], {}
    for name, dataset in study.datasets.items():
        try:
            known[name] = ingested_from(study, dataset, pushed_version(pinned, name))
        except DataError as error:
            problems.append(str(error))
    if problems:
        raise CryobenchError(bullets(NOT_SUBMITTED, problems))
    for name, dataset in study.datasets.items():
        forget_own(study, dataset)
        # The run may have no pod for this dataset, and aggregate still needs its manifest.
        if known[name].manifest:
            write_ingested(pinned, dataset, known[name])
    # A manifest that an older reader made is not among these, so its cells are left.
    ledger = Ledger(pinned, known)
    claimant, study = study, ledger.study
    left = [cell for cell in cells(study) if not result_of(ledger, cell).settled]
    claim(claimant, work_used(ledger, cells(study)))
    encoders = (study.encoder_of(cell.dataset, cell.encoder) for cell in left)
    for encoder in {weights_key(e): e for e in encoders if e.weights}.values():
        try:
            provide_weights(study.store, encoder)
        except StoreError:
            raise
        except CryobenchError as error:
            problems.append(str(error))
    if problems:
        raise CryobenchError(bullets(NOT_SUBMITTED, problems))
    return shards(left)


class SubmissionRecord(Record):
    """A run that was started for this store. `pipeline` is the name that its pods know it by."""

    run_id: str
    pipeline: str
    shards: list[str]


def _submissions(study: Study) -> dict[str, SubmissionRecord]:
    """By file."""
    names, read = study.store.sizes(SUBMISSIONS), study.store.read_unless_damaged
    return {name: record for name in names if (record := read(name, SubmissionRecord))}


def _own_shards(study: Study) -> set[str]:
    """Before its labels were seen, and since."""
    return set(shards([*cells(study), *cells(Ledger(study).study)]))


def _refuse_if_live(study: Study, server: Server) -> None:
    """The server knows of a run whose pods are all waiting. The store knows of work on another
    cluster, from a pipeline that was uploaded by hand, or on someone's machine."""
    store, own = study.store, _own_shards(study)
    for record in _submissions(study).values():
        if own & set(record.shards):
            action = f"tell whether the earlier run {record.run_id} has ended (--force skips this)"
            run = server.run(record.run_id, action)
            if run and run.state not in END_STATES:
                raise ClusterError(
                    f"this study has a live run, {server.url(record.run_id)}. {ADVICE}"
                )
            if run:
                mark_over(store, record.pipeline)
    for heartbeat in read_heartbeats(store).values():
        if heartbeat.is_alive and own & set(heartbeat.shards):
            raise ClusterError(
                f"{heartbeat.title} is at work on this study, and was last heard from on "
                f"{heartbeat.last_heard}. {ADVICE}"
            )


def _note_run(study: Study, record: SubmissionRecord) -> None:
    store, own, pipeline = study.store, _own_shards(study), record.pipeline
    try:
        # One that was forced past, such as a run that this user may not see, would refuse for ever.
        for name, earlier in _submissions(study).items():
            if own >= set(earlier.shards):
                store.delete(name)
        store.write(f"{SUBMISSIONS}/{pipeline}.json", record)
        add_claim(store, Owner.of(study), [], pipeline)
        # The pods may wait for hours, and the study's settings be edited meanwhile.
        ledger = Ledger(study)
        add_claim(store, Owner.of_pipeline(pipeline), work_used(ledger, cells(ledger.study)))
    except StoreError as error:
        log.warning("the run has started, but a later submit will not know of it: %s", error)
