"""Submit a study through a `kfp.Client`, and follow its run."""

import secrets
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import kfp

from cryobench.core.errors import StoreError
from cryobench.core.progress import count, log
from cryobench.experiment.heartbeats import mark_over
from cryobench.experiment.study import Study
from cryobench.stages import Summary, aggregate

from .benchmark import benchmark_pipeline
from .live_runs import note_run, refuse_if_live
from .pods import with_pin
from .preflight import check_bucket, check_study, ready_shards
from .server import (
    END_STATES,
    ClusterError,
    for_this_backend,
    get_run,
    run_url,
    start_run,
    troubles,
)

POLL_SECONDS = 15.0
# A run lasts for days, and a port-forward may drop for a few minutes.
MOST_FAILED_POLLS = 20
MOST_CAUSES = 5


@dataclass(frozen=True)
class Submission:
    """A run on the cluster, as `submit` returns it.

    Attributes:
        run_id: Kubeflow's name for it.
        url: Its page in Kubeflow's interface.
        shards: The unfinished work that it was given, each as DATASET/ENCODER.
    """

    client: kfp.Client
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
                if (run := get_run(self.client, self.run_id, action)) is None:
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
        return aggregate(replace(self.study, settings=with_pin(self.study)))

    def _note_the_end(self, state: str) -> None:
        found = [] if state == "SUCCEEDED" else troubles(self.client, self.run_id)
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
    study = Study.from_file(Path(params), overrides)
    check_study(study)
    check_bucket(study)
    study = for_this_backend(study, client)
    if not force:
        refuse_if_live(study, client)
    if not (shards := ready_shards(study)):
        return None
    name = secrets.token_hex(6)
    title = f"cryobench, {count(len(shards), 'shard')}, {time.strftime('%Y-%m-%d %H:%M')}"
    pipeline = benchmark_pipeline(study, shards, name)
    run_id = start_run(client, study, pipeline, title, experiment, namespace)
    note_run(study, run_id, name, shards)
    return Submission(client, run_id, run_url(client, run_id), tuple(shards), study, name)
