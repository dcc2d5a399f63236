"""`doctor --host`: one tiny pod of each kind, which checks the cluster from inside."""

import secrets
import time
from contextlib import suppress
from functools import partial
from typing import Any

import kfp
from kfp import dsl

from cryobench.components import doctor
from cryobench.config import settings_to_json
from cryobench.config.cluster import ClusterSettings, GpuPod
from cryobench.core import __version__
from cryobench.core.errors import SettingsError
from cryobench.core.progress import busy, log
from cryobench.experiment.grid import cells, shards
from cryobench.experiment.study import Study
from cryobench.runtime.doctor import Check, Outcome, PodChecks, checked
from cryobench.storage import in_bucket

from . import pods
from .benchmark import shards_by_class
from .server import END_STATES, ClusterError, Server, Trouble

POLL_SECONDS = 3.0


def check_cluster(
    study: Study, client: kfp.Client, experiment: str, namespace: str | None, seconds: float
) -> dict[str, list[Check]]:
    """The checks of the server, the data's remote and each kind of pod that the grid uses. A run
    that outlasts `seconds` is stopped."""
    if not in_bucket(study.settings.store) or study.settings.cluster.volume:
        raise SettingsError(
            "--host needs `store: s3://bucket/prefix` and no cluster.volume, since the pods leave "
            "their findings in the bucket"
        )
    server = Server(client)
    study = server.adapted(study)
    cluster, name = study.settings.cluster, secrets.token_hex(6)
    kinds: dict[str, GpuPod | None] = {"the CPU pod": None}
    used = shards_by_class(study, list(study.datasets), shards(cells(study)))
    for own in filter(used.__contains__, ("", *cluster.gpu_classes)):
        kinds[f"the GPU pod of class {own}" if own else "the GPU pod"] = cluster.pod(own)
    files = {title: f"cache/doctor-{name}-{number}.json" for number, title in enumerate(kinds)}
    pipeline = _pipeline(study, kinds, files)
    run_id = server.start(study, pipeline, "cryobench doctor", experiment, namespace)
    log.info("waiting for %d pods: %s", len(kinds), url := server.url(run_id))
    run, troubles = _ended_or_stopped(server, run_id, seconds)

    diagnostics = pods.cluster_diagnostics(pods.for_pods(study)[0])
    found = {
        "the server": [
            Check("version", "ok", f"the run was made for {cluster.backend}"),
            *(Check("settings", "warning", own.message) for own in diagnostics),
        ],
        "the remote": [checked("data", partial(_pushed, study, own)) for own in study.datasets],
    }
    for number, (title, file) in enumerate(files.items(), 1):
        left = study.store.read_unless_damaged(file, PodChecks)
        study.store.delete(file)
        has_ended, said = _fate(run, troubles, number)
        found[title] = _of_pod(left, kinds[title], cluster, has_ended, f".{said} See {url}")
    return found


def _pushed(study: Study, dataset: str) -> Outcome:
    pods.pushed_version(pods.as_pods_see(study), dataset)
    return "ok", f"pods can pull every file of {dataset}"


def _pipeline(study: Study, kinds: dict[str, GpuPod | None], files: dict[str, str]) -> Any:
    cluster, (pod_settings, pod_root) = study.settings.cluster, pods.for_pods(study)
    as_json = settings_to_json(pod_settings)

    @dsl.pipeline(name="cryobench-doctor")
    def pipeline(settings: str = as_json, root: str = pod_root) -> None:
        for title, pod in kinds.items():
            kind = "gpu" if pod else "cpu"
            task = doctor(settings=settings, root=root, findings=files[title], kind=kind)
            task.set_display_name(title)
            if pod:
                pods.on_gpu(task, cluster, pod, is_retried=False)
            else:
                pods.with_wandb(pods.on_cpu(task, cluster, is_retried=False), cluster)

    return pipeline


def _ended_or_stopped(server: Server, run_id: str, seconds: float) -> tuple[Any, list[Trouble]]:
    """The run as it last was, and what ailed its pods. They must not go on waiting for GPUs, also
    after Ctrl-C."""
    deadline, run = time.monotonic() + seconds, None
    try:
        with busy("waiting for the pods"):
            while True:
                run = server.run(run_id, "follow the run")
                if run is None or run.state in END_STATES or time.monotonic() > deadline:
                    return run, server.troubles(run_id)
                time.sleep(POLL_SECONDS)
    finally:
        if not run or run.state not in END_STATES:
            with suppress(ClusterError):
                server.stop(run_id)


def _fate(run: Any, said: list[Trouble], number: int) -> tuple[bool, str]:
    """Whether that pod's task has ended, and what the backend says of it."""
    # The SDK names the tasks of one component so.
    name = f"doctor-{number}" if number > 1 else "doctor"
    tasks = (run and run.run_details and run.run_details.task_details) or []
    own = [task for task in tasks if task.display_name == name]
    has_ended = any(each and each.state in END_STATES for each in (*own, run))
    # Without the root's driver, no task starts.
    messages = [t.message for t in said if name in t.tasks or t.tasks[-1] == "root"]
    return has_ended, "".join(f" Kubeflow says: {message}." for message in messages[-1:])


def _of_pod(
    left: PodChecks | None, pod: GpuPod | None, cluster: ClusterSettings, has_ended: bool, see: str
) -> list[Check]:
    """The checks that it `left` in the store, and why any are lacking. `see` ends such a reason."""
    if left is None:
        problem = _silent(cluster) if has_ended else _never_started(pod, cluster)
        return [Check("pod", "failed", problem + see)]
    is_same = left.version == __version__
    mismatch = f", and this is {__version__}. Build the image again" * (not is_same)
    found = f"it has cryobench {left.version}{mismatch}"
    checks = [Check("image", "ok" if is_same else "failed", found), *left.checks]
    if left.underway:
        setting = "cluster.memory" if pod else "cluster.cpu_pods.memory"
        memory = f"the pod died here. If it was killed for memory, raise {setting}"
        problem = memory if has_ended else "the pod was still at this. Give a longer --timeout"
        checks.append(Check(left.underway, "failed", problem + see))
    return checks


def _silent(cluster: ClusterSettings) -> str:
    keys = (
        f"the keys in the Secret {cluster.s3_secret}"
        if cluster.s3_secret
        else "cluster.s3_secret, which is not set"
    )
    return (
        f"it ended and left nothing in the bucket. Check {keys}, that pods can reach the bucket "
        "(cluster.s3_endpoint), and that the image has this version of cryobench"
    )


def _never_started(pod: GpuPod | None, cluster: ClusterSettings) -> str:
    named = filter(None, (cluster.s3_secret, cluster.wandb_secret, cluster.pull_secret))
    needs = [f"{cluster.image} can be pulled (cluster.pull_secret)"]
    needs += [f"the Secret {name} is in the namespace" for name in named]
    size = pod or cluster.cpu_pods
    node = f"a node has {size.cpu} CPUs and {size.memory} free"
    if pod and pod.gpu_count:
        node += f", and {pod.gpu_count} {pod.gpu_type}"
    if pod and pod.node_selector:
        node += ", with the labels " + ", ".join(f"{k}={v}" for k, v in pod.node_selector.items())
    needs.append(f"{node}, and no taint that the tolerations lack")
    return (
        f"it did not start in time. Check that {'; that '.join(needs)}. A new node may need a "
        "longer --timeout"
    )
