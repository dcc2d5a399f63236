"""Keep two runs from spending GPUs on the same work."""

from collections.abc import Sequence

import kfp

from cryobench.core.errors import StoreError
from cryobench.core.progress import log
from cryobench.experiment.grid import cells, shards
from cryobench.experiment.heartbeats import SUBMISSIONS, activities, mark_over
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study
from cryobench.runtime.cleaning import Owner, add_claim, work_used
from cryobench.storage import Record

from .server import END_STATES, ClusterError, get_run, run_url

ADVICE = "Both would take on the same work. Wait for it or stop it, or give --force"


class SubmissionRecord(Record):
    """A run that was started for this store. `pipeline` is the name that its pods know it by."""

    run_id: str
    pipeline: str
    shards: list[str]


def note_run(study: Study, run_id: str, pipeline: str, given: Sequence[str]) -> None:
    record = SubmissionRecord(run_id=run_id, pipeline=pipeline, shards=list(given))
    store, own = study.store, set(shards(cells(study)))
    try:
        # One that was forced past, such as a run that this user may not see, would refuse for ever.
        for name in store.sizes(SUBMISSIONS):
            if (earlier := store.read_unless_damaged(name, SubmissionRecord)) and own >= {
                *earlier.shards
            }:
                store.delete(name)
        store.write(f"{SUBMISSIONS}/{pipeline}.json", record)
        add_claim(store, Owner.of(study), [], pipeline)
        # The pods may wait for hours, and the study's settings be edited meanwhile.
        add_claim(store, Owner.of_pipeline(pipeline), work_used(Ledger(study), cells(study)))
    except StoreError as error:
        log.warning("the run has started, but a later submit will not know of it: %s", error)


def refuse_if_live(study: Study, client: kfp.Client) -> None:
    """The server knows of a run whose pods are all waiting. The store knows of work on another
    cluster, from a pipeline that was uploaded by hand, or on someone's machine."""
    store, own = study.store, set(shards(cells(study)))
    for name in store.sizes(SUBMISSIONS):
        record = store.read_unless_damaged(name, SubmissionRecord)
        if record and own & set(record.shards):
            action = f"tell whether the earlier run {record.run_id} has ended (--force skips this)"
            run = get_run(client, record.run_id, action)
            if run and run.state not in END_STATES:
                raise ClusterError(
                    f"this study has a live run, {run_url(client, record.run_id)}. {ADVICE}"
                )
            if run:
                mark_over(store, record.pipeline)
    for activity in activities(store).values():
        if activity.is_alive and own & set(activity.shards):
            raise ClusterError(
                f"{activity.title} is at work on this study, and was last heard from on "
                f"{activity.last_heard}. {ADVICE}"
            )
