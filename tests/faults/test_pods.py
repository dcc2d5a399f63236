"""Pods get no signal before they die, and each backend retries another kind of death."""

import json
import time
from functools import partial

import pytest

from cryobench.experiment.grid import cells
from cryobench.experiment.heartbeats import STALLED_AFTER_SECONDS, HeartbeatRecord, Tries
from cryobench.experiment.study import Study
from cryobench.runtime import heartbeat
from cryobench.runtime.heartbeat import Heartbeat
from tests.support import pods
from tests.support.kfp_executor import VANISHED, Executor
from tests.support.processes import Running, die_at_step
from tests.support.studies import run_cli

KILLED_FOR_MEMORY = 137


def execute(study, policy, fault, monkeypatch):
    """`fault` gives, for each start of the train pod, how it dies and with what status, or None.
    Returns whether the run succeeded, the stages that were started, and the train pods' logs."""
    stages, logs = [], []

    def launch(pod):
        stages.append(pod.stage)
        if pod.stage == "train" and (planned := fault(stages.count("train"))):
            running = pods.forked(pod, planned[0])
            status = planned[1] if running.wait() else 0
            logs.append(running.said)
            return status
        with monkeypatch.context() as patched:
            for name, value in pod.environment.items():
                patched.setenv(name, value)
            outcome = run_cli(*pod.words[1:])
        logs.extend([outcome.err] * (pod.stage == "train"))
        return outcome.status

    executor = Executor(study.compiled()[0], launch, study.folder, default_policy=policy)
    return executor.run(), stages, logs


def status_of(study):
    found = json.loads(study.command("status", "--json").out)
    return {state: number for state, number in found["cells"].items() if number}


@pytest.mark.parametrize(
    ("policy", "death", "always"),
    [("OnError", VANISHED, False), ("OnFailure", KILLED_FOR_MEMORY, False), ("OnError", 137, True)],
)
def test_a_retry_goes_on_from_the_last_checkpoint(
    fresh, unbroken, monkeypatch, policy, death, always
):
    # So short that every step is saved.
    fresh.change(speed={"checkpoint_minutes": 1e-9}, cluster={"retry_always": always})
    deaths = {1: (partial(die_at_step, 5), death), 2: (partial(die_at_step, 13), death)}
    succeeded, _, logs = execute(fresh, policy, deaths.get, monkeypatch)
    assert succeeded
    assert "resuming at step 5 of" in logs[1]
    assert "resuming at step 13 of" in logs[2]
    assert fresh.table() == unbroken.table
    assert not list(fresh.store.glob("activity/*"))


@pytest.mark.parametrize(
    ("backend", "policy", "death", "limit", "cause"),
    [
        ("2.14", "OnFailure", VANISHED, 10**12, "most likely pre-empted"),
        ("2.16", "OnFailure", VANISHED, 10**12, "most likely pre-empted"),
        (
            "2.17",
            "OnError",
            KILLED_FOR_MEMORY,
            10**7,
            "killed for lack of more. Raise cluster.memory",
        ),
    ],
)
def test_a_pod_that_is_not_retried_is_named_with_its_likely_cause(
    fresh, monkeypatch, backend, policy, death, limit, cause
):
    fresh.change(grid={"seeds": [0, 1], "protocols": ["frozen"]}, cluster={"backend": backend})
    fatal = partial(die_at_step, 3, seed=1, memory_limit=limit)
    succeeded, stages, _ = execute(fresh, policy, lambda _: (fatal, death), monkeypatch)
    has_exit_handler = backend != "2.14"
    assert (succeeded, stages) == (
        False,
        ["ingest", "patch", "train", *["aggregate"] * has_exit_handler],
    )
    assert status_of(fresh) == {"stalled": 1, "waiting": 1}
    if not has_exit_handler:
        fresh.command("aggregate", status=1)
    trained, lost = fresh.table()
    assert trained["reason"] == "not evaluated yet"
    assert lost["reason"].startswith("the train pod")
    assert cause in lost["reason"]
    assert cause in (fresh.store / "report/index.html").read_text()


def test_deaths_are_counted_over_submissions_where_none_is_retried(fresh, monkeypatch):
    fresh.change(grid={"seeds": [0, 1], "protocols": ["frozen"]}, cluster={"backend": "2.17"})
    fatal = partial(die_at_step, 0), KILLED_FOR_MEMORY
    for _ in range(3):
        execute(fresh, "OnError", lambda _: fatal, monkeypatch)
    assert [row["status"] for row in fresh.table()] == ["failed", "done"]


def test_a_training_that_kills_every_pod_is_given_up_so_that_the_rest_is_reported(
    fresh, monkeypatch
):
    fresh.change(
        grid={"seeds": [0, 1], "protocols": ["frozen"]}, speed={"checkpoint_minutes": 1e-9}
    )
    # Its first pod gets as far as a checkpoint, and the next gets no further.
    fatal = partial(die_at_step, 5), KILLED_FOR_MEMORY
    succeeded, stages, _ = execute(fresh, "OnFailure", lambda _: fatal, monkeypatch)
    # Aggregate fails for the gap, and only once.
    assert (succeeded, stages[2:]) == (False, [*["train"] * 3, "evaluate", "aggregate"])
    assert [row["status"] for row in fresh.table()] == ["failed", "done"]
    assert "its pod died 2 times" in fresh.table()[0]["reason"]
    assert status_of(fresh) == {"done": 1, "failed": 1}
    assert execute(fresh, "OnFailure", lambda _: None, monkeypatch)[0]


def test_status_follows_a_run_on_this_machine(fresh):
    assert status_of(fresh) == {"waiting": 2}
    study = Study.from_file(fresh.params)
    with Heartbeat(study, "ingest", cells(study)):
        assert status_of(fresh) == {"running": 2}
    assert Running("run", fresh.params, prepare=partial(die_at_step, 3)).wait() == -9
    said = fresh.command("status").out
    assert "2 cells stalled (lakes/unet frozen, seed 0; " in said
    assert "): the train process on" in said
    fresh.run()
    assert status_of(fresh) == {"done": 2}


def test_status_does_not_count_an_evaluation_that_lost_its_masks(fresh, monkeypatch):
    # Nor does a disk that cannot be asked for its free space stop the run.
    monkeypatch.setattr(heartbeat, "free_bytes", lambda _: (fresh.folder / "absent").stat())
    fresh.run()
    for path in fresh.store.glob("evaluations/*/masks*.zip"):
        path.unlink()
    assert "done" not in status_of(fresh)


def test_another_hosts_process_is_judged_by_its_silence():
    def record(age, **more):
        facts = {"stage": "train", "shards": [], "pipeline": "run", "pid": 1, "born": 0}
        sizes = {"memory_bytes": 10**9, "memory_limit": 32 * 10**9, "free_disk_bytes": 10**11}
        return HeartbeatRecord(**facts | sizes | more, host="elsewhere", heard=time.time() - age)

    assert record(STALLED_AFTER_SECONDS - 10).is_alive
    assert not record(STALLED_AFTER_SECONDS + 10).is_alive
    assert not record(0, is_over=True).is_alive
    assert "Raise cluster.disk" in record(0, free_disk_bytes=1000).obituary
    assert "same point" in record(0, tries={"key": Tries(checkpoint=None, number=2)}).obituary
    assert "cpu_pods.memory" in record(0, stage="patch", memory_bytes=31 * 10**9).obituary
