import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import redirect_stderr
from functools import partial
from unittest.mock import ANY

import kfp
import pytest

import cryobench
from cryobench.core.progress import display
from cryobench.datasets.manifest import Ingested
from cryobench.experiment.grid import cells
from cryobench.experiment.heartbeats import HeartbeatRecord
from cryobench.experiment.study import Study
from cryobench.integrations.versioning.pins import Pin, object_name
from cryobench.pipelines import checkup, submission
from cryobench.pipelines.server import ClusterError, Server, connect
from cryobench.runtime.doctor import examine
from cryobench.runtime.heartbeat import Heartbeat
from tests.support import pods
from tests.support.buckets import CREDENTIALS, free_port
from tests.support.kfp_executor import VANISHED, Executor, executors_of
from tests.support.kfp_protos import NEWEST
from tests.support.kfp_server import kfp_backend
from tests.support.processes import die_at_step, hide_gpus
from tests.support.studies import BACKBONE, LAKES, TinyStudy, flip_one_label
from tests.support.teams import SECRETS, add, table_in

pytestmark = pytest.mark.filterwarnings("ignore:This client only works:FutureWarning")


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.setattr(submission, "POLL_SECONDS", 0.01)
    with kfp_backend() as backend:
        yield backend


def submit(study, backend, *arguments, status=0):
    return study.command("submit", "--host", backend.host, *arguments, status=status)


def submitted_shards(backend):
    parameters = backend.runs[-1]["pipeline_spec"]["pipeline_spec"]["root"]["inputDefinitions"]
    return parameters["parameters"]["shards"]["defaultValue"]


def test_the_whole_path_with_one_failed_cell_and_one_killed(
    cluster_study, bucket, backend, tmp_path
):
    study = cluster_study
    local = TinyStudy(shutil.copytree(study.folder, tmp_path / "local"))
    local.change(store="runs")
    for each in (study, local):
        each.add_backbone()
        each.change(
            grid={"encoders": ["unet", "unlucky", BACKBONE]},
            encoders={"unlucky": {"base": BACKBONE, "weights": "random"}},
            speed={"checkpoint_minutes": 1e-9},
            train={"epochs": 3},
            device="auto",
        )
    local.run("--set", "device=cpu")
    unlucky, killed, logs = "lakes/unlucky (random weights)", f"lakes/{BACKBONE}", []

    def launch(pod):
        is_first_training = len(backend.runs) == 1 and pod.stage == "train"
        pod.environment["CUDA_VISIBLE_DEVICES"] = ""
        if is_first_training and pod.item == unlucky:
            pod.environment["CRYOBENCH_NEEDS_GPU"] = "1"
        is_killed = is_first_training and pod.item == killed
        running = pods.start(pod, tmp_path, partial(die_at_step, 3) if is_killed else None)
        status = running.wait()
        logs.append(running.said)
        return VANISHED if status < 0 else status

    def states(request):
        spec = request["pipeline_spec"]
        yield "RUNNING"
        kubernetes = executors_of(spec["platform_spec"])
        executor = Executor(
            spec["pipeline_spec"], launch, tmp_path, kubernetes, SECRETS, "OnFailure"
        )
        # In the background, because a client gives up on a request that takes a minute.
        with ThreadPoolExecutor(1) as pool:
            run = pool.submit(executor.run)
            while wait([run], timeout=10).not_done:
                yield "RUNNING"
        yield "SUCCEEDED" if run.result() else "FAILED"

    backend.states, backend.version = states, "2.14.3"
    assert "ended as FAILED" in submit(study, backend, "--wait", status=1).out
    # The lost pod blocked aggregate, so this report was made by submit.
    assert not (tmp_path / "outputs").exists()
    assert "the train pod" in table_in(bucket)[2]["reason"]
    assert [row["status"] for row in table_in(bucket)] == ["done", "failed", "pending"]
    assert "asked for a GPU and torch finds none" in table_in(bucket)[1]["reason"]

    first_run, logs[:] = "".join(logs), []
    submit(study, backend, "--wait")
    assert submitted_shards(backend) == [unlucky, killed]
    assert "".join(logs).count("1 training to run") == 2
    assert "".join(logs).count("resuming at step") == 1
    assert table_in(bucket) == local.table()
    assert "Nothing is left to run" in submit(study, backend).out

    answer = json.loads((tmp_path / "outputs/answer").read_text())
    metrics = answer["artifacts"]["metrics"]["artifacts"][0]["metadata"]
    assert metrics["average mIoU, frozen, unet"] == round(float(local.table()[0]["miou"]), 2)
    assert "3 of 3 models done" in (tmp_path / "outputs/report").read_text()

    stored = [
        bucket.client.get_object(Bucket=bucket.name, Key=k)["Body"].read() for k in bucket.keys()
    ]
    for text in (json.dumps(backend.runs), first_run, *logs, *map(str, stored)):
        assert CREDENTIALS["AWS_SECRET_ACCESS_KEY"] not in text


def test_data_that_was_pinned_anew_is_unfinished_again(cluster_study, backend):
    cluster_study.run()
    assert "Nothing is left" in submit(cluster_study, backend).out
    flip_one_label(cluster_study.data / "test/masks/basin010.tif")
    add(cluster_study, "lakes")
    assert "not ingested yet" in cluster_study.command("aggregate", status=1).out
    assert f"1 shard: {backend.host}/#/runs/details/run-0" in submit(cluster_study, backend).out


@pytest.mark.parametrize(
    ("states", "status"),
    [
        (["PENDING", 503, "RUNNING", "SUCCEEDED"], 0),
        (["CANCELING", "CANCELED"], 1),
        ([503] * 10 + [200] * 10, 2),
    ],
)
def test_wait_follows_a_run_to_any_end(cluster_study, backend, states, status):
    remaining = iter(states)
    backend.states = lambda request: remaining
    submit(cluster_study, backend, "--wait", status=status)
    assert list(remaining) == []


@pytest.mark.parametrize(
    ("option", "header"),
    [
        (["--token", "s3cret"], {"Authorization": "Bearer s3cret"}),
        (["--cookie", "a=s3cret"], {"Cookie": "a=s3cret"}),
    ],
)
def test_authentication_namespace_and_service_account(cluster_study, backend, option, header):
    backend.credentials = header
    cluster_study.change(cluster={"service_account": "runner"})
    refused = submit(
        cluster_study, backend, option[0], option[1] + "-expired", "--namespace", "ice", status=2
    )
    assert "HTTP 401" in refused.err
    assert "s3cret" not in refused.err + refused.out

    submit(cluster_study, backend, *option, "--namespace", "ice", "--experiment", "trial")
    assert [(e["display_name"], e["namespace"]) for e in backend.experiments] == [("trial", "ice")]
    assert backend.runs[0]["service_account"] == "runner"


def test_a_laptops_edits_and_other_datasets_leave_the_clusters_results_alone(
    cluster_study, backend, bucket
):
    study = cluster_study
    study.run()
    expected = table_in(bucket)
    shutil.copytree(study.data, study.folder / "data/tarns")
    study.change(datasets={"tarns": json.loads(json.dumps(LAKES).replace("lakes", "tarns"))})
    add(study, "tarns")
    assert "Nothing is left" in submit(study, backend).out

    flip_one_label(study.data / "test/masks/basin010.tif")
    study.run()
    assert table_in(bucket) != expected
    study.change(pin=Pin.of_project(study.folder).as_settings().model_dump())
    study.command("aggregate")
    assert table_in(bucket) == expected


def test_from_python_with_ones_own_client(cluster_study, backend):
    run = cryobench.submit(cluster_study.params, kfp.Client(host=backend.host))
    assert (run.shards, run.wait()) == (("lakes/unet",), "SUCCEEDED")


def test_a_host_that_does_not_answer(cluster_study):
    outcome = cluster_study.command("submit", "--host", f"http://127.0.0.1:{free_port()}", status=2)
    assert "no answer" in outcome.err


def unpush(study, bucket):
    md5 = Pin.of_project(study.folder).entries()["data/lakes/val/masks/basin008.tif"]
    bucket.client.delete_object(Bucket=bucket.name, Key=f"dvc/{object_name(md5)}")


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (lambda study, bucket: study.change(store="runs"), "submit needs `store: s3://"),
        (lambda study, bucket: study.change(store="s3://absent-bucket"), "there is no bucket"),
        (lambda study, bucket: (study.folder / "data.dvc").unlink(), "cryobench data add"),
        (lambda study, bucket: study.change(grid={"datasets": ["caffe"]}), "no file in data/caffe"),
        (unpush, "the remote lacks data/lakes/val/masks/basin008.tif"),
        (lambda study, bucket: study.change(grid={"encoders": ["gfm_swin"]}), "downloaded by hand"),
        (lambda study, bucket: study.change(cluster={"image": "a@sha256:..."}), "a placeholder"),
    ],
)
def test_nothing_is_submitted_that_could_not_work(cluster_study, bucket, backend, fault, expected):
    fault(cluster_study, bucket)
    assert expected in submit(cluster_study, backend, status=2).err
    assert backend.runs == []


def test_two_pods_given_the_same_work_leave_one_sound_result(cluster_study, bucket, tmp_path):
    study = cluster_study
    study.change(train={"epochs": 21, "eval_interval": 7})
    study.run("--set", "store=runs")

    def twice(pod):
        rivals = [pods.start(pod, tmp_path) for _ in range(2)]
        return any([rival.wait() for rival in rivals])  # noqa: C419 (both must be waited for)

    spec, kubernetes = study.compiled()
    assert Executor(spec, twice, tmp_path, kubernetes, SECRETS).run()
    assert table_in(bucket) == study.table()
    assert len(bucket.keys("runs/trainings")) == 2


@pytest.mark.parametrize(
    ("version", "tag", "said", "is_optional"),
    [
        ("2.5.0", "v2.5.0", "retry_always is left out", False),
        ("2.14.3", None, "wandb-key must exist", False),
        ("2.14.3", "unknown", "the run is made for 2.5", False),
        ("2.17.0", "2.17.0-rc.1", "retry_always is left out", True),
        (NEWEST, None, f"Kubeflow Pipelines {NEWEST}", True),
    ],
)
def test_the_run_is_made_for_the_servers_version(
    cluster_study, backend, version, tag, said, is_optional
):
    backend.version, backend.tag = version, tag
    cluster_study.change(cluster={"wandb_secret": "wandb-key", "retry_always": True})
    assert said in submit(cluster_study, backend).err
    request = json.dumps(backend.runs[0])
    assert ('"optional": true' in request, "POLICY_ALWAYS" in request) == (
        is_optional,
        version == NEWEST,
    )


@pytest.mark.parametrize("path", ["", "/pipeline", "/pipeline/"])
def test_the_version_is_read_from_the_api_server_and_from_the_interface(study, backend, path):
    client = connect(backend.api + path, None, None, None, None)
    backend.tag, study = "2.17.0", Study.from_file(study.params)
    assert Server(client).adapted(study).settings.cluster.backend == "2.17.0"
    backend.tag = "2.2.0"
    with pytest.raises(ClusterError, match=r"2\.2\.0, and cryobench needs 2\.5"):
        Server(client).adapted(study)


def test_no_version_is_guessed_while_the_interface_cannot_reach_the_server(cluster_study, backend):
    backend.is_ready = False
    assert "cannot reach its API server" in submit(cluster_study, backend, status=2).err
    assert backend.runs == []


@pytest.mark.parametrize("server", [{}, {"compresses": True}, {"has_v1": False}])
def test_the_cause_of_each_failed_pod_is_shown_and_kept(cluster_study, backend, server):
    vars(backend).update(server)
    backend.states = lambda request: iter(["FAILED"])
    loop = "for-loop-2.iteration-iterations(0:0).iteration"
    killed = backend.add_pod(f"{loop}.train", "Failed", "main: OOMKilled (exit code 137)")
    backend.add_pod(f"{loop}.evaluate", "Error", "pod deleted")
    run = cryobench.submit(cluster_study.params, kfp.Client(host=backend.host))
    record = HeartbeatRecord(
        stage="train", shards=["lakes/unet"], pipeline=run.pipeline, host=killed, pid=1, born=0
    )
    run.study.store.write("activity/train.json", record)
    with redirect_stderr(io.StringIO()) as err, display():
        assert run.wait() == "FAILED"
    said = cluster_study.command("status").out
    cause = "Kubeflow says: main: OOMKilled (exit code 137). Raise cluster.memory"
    assert "stalled" in said
    assert (cause in said) == backend.has_v1
    assert ("of 1 evaluate pod: pod deleted" in err.getvalue()) == backend.has_v1
    assert "a child failed" not in said + err.getvalue()


def test_changes_that_are_not_pinned_stop_submit_compile_and_doctor(cluster_study, backend):
    study, output = cluster_study, cluster_study.folder / "pipeline.yaml"
    for name in (".DS_Store", "scratch.tmp"):
        (study.data / name).write_text("no part of the data")
    (study.folder / ".dvcignore").write_text("*.tmp\n")
    study.compiled()
    compiled = output.read_bytes()

    flip_one_label(study.data / "test/masks/basin010.tif")
    for kind in ("images", "masks"):
        (study.data / f"train/{kind}/basin000.tif").rename(study.data / f"train/{kind}/new.tif")
    for said in (
        submit(study, backend, status=2).err,
        study.command("compile", "-o", output, status=2).err,
        study.command("doctor", "--host", backend.host, status=1).out,
    ):
        assert "edited data/lakes/test/masks/basin010.tif\n" in said
        assert "added data/lakes/train/images/new.tif, data/lakes/train/masks/new.tif\n" in said
        assert "removed data/lakes/train/images/basin000.tif, data/lakes/train/masks/" in said
    assert [run["display_name"] for run in backend.runs] == ["cryobench doctor"]
    assert output.read_bytes() == compiled

    # Without DVC's cache, only the remote has the list of pinned files.
    shutil.rmtree(study.folder / ".dvc/cache")
    assert "could not be compared" in study.command("compile", "-o", output).err
    assert "edited data/lakes/test" in submit(study, backend, status=2).err

    shutil.rmtree(study.data)
    submit(study, backend)


def test_a_finished_grid_is_reported_for_the_pinned_data(cluster_study, backend, bucket):
    study, mask = cluster_study, cluster_study.data / "test/masks/basin010.tif"
    study.run()
    expected, original = table_in(bucket), mask.read_bytes()
    flip_one_label(mask)
    study.run()
    assert table_in(bucket) != expected
    # The cluster's results are in use, although this copy of the data is edited.
    study.command("clean", "--delete")
    mask.write_bytes(original)
    assert "Nothing is left" in submit(study, backend).out
    study.command("aggregate")
    assert table_in(bucket) == expected

    store = Study.from_file(study.params).store
    for name in store.sizes("manifests"):
        store.write(name, store.read(name, Ingested).model_copy(update={"reader_version": 0}))
    assert "Submitted 1 shard" in submit(study, backend).out


def test_a_submitted_runs_work_is_spared_until_it_ends(cluster_study, backend, bucket, monkeypatch):
    study = cluster_study
    run = cryobench.submit(study.params, kfp.Client(host=backend.host))
    with monkeypatch.context() as pod:
        pod.setenv("CRYOBENCH_PIPELINE", run.pipeline)
        for stage in ("ingest", "patch", "train"):
            study.command(stage)
    trained = bucket.keys("runs/trainings")
    study.change(grid={"seeds": [1]})
    assert "a Kubeflow run" in study.command("clean", "--delete", "--force").out
    assert bucket.keys("runs/trainings") == trained != []
    run.wait()
    study.command("clean", "--delete")
    assert bucket.keys("runs/trainings") == []


def test_a_study_with_a_live_run_is_refused_unless_forced(cluster_study, backend):
    state = ["PENDING"]
    backend.states = lambda request: iter(lambda: state[0], None)
    submit(cluster_study, backend)
    assert (
        f"live run, {backend.host}/#/runs/details/run-0"
        in submit(cluster_study, backend, status=2).err
    )
    submit(cluster_study, backend, "--set", "grid.encoders=vit")
    submit(cluster_study, backend, "--force")
    state[0] = "FAILED"
    submit(cluster_study, backend)
    assert len(backend.runs) == 4


def test_work_that_the_server_does_not_know_of_is_refused_too(cluster_study, backend):
    study = Study.from_file(cluster_study.params)
    with Heartbeat(study, "train", cells(study)):
        assert "is at work on this study" in submit(cluster_study, backend, status=2).err
    submit(cluster_study, backend)


def test_doctor_checks_one_pod_of_each_kind_from_inside(
    cluster_study, backend, bucket, tmp_path, monkeypatch
):
    monkeypatch.setattr(checkup, "POLL_SECONDS", 0.01)
    classes = {
        name: {"encoders": [encoder], "gpu_count": 1, "node_selector": {"pool": name}}
        for name, encoder in {"bare": "vit", "absent": "dofa", "cut_off": "croma"}.items()
    }
    classes["idle"] = {"encoders": ["terramind"]}
    cluster_study.change(
        device="auto",
        cluster={"gpu_classes": classes},
        grid={"encoders": ["unet", "vit", "dofa", "croma"]},
    )

    def states(request):
        spec, found = request["pipeline_spec"], []
        kubernetes = executors_of(spec["platform_spec"])
        assert kubernetes["exec-doctor-3"]["nodeSelector"] == {"labels": {"pool": "bare"}}
        Executor(
            spec["pipeline_spec"], lambda pod: found.append(pod) or 0, tmp_path, kubernetes, SECRETS
        ).run()
        found.sort(key=lambda pod: pod.words[-1])
        # The fourth is never scheduled, and the fifth cannot reach the bucket.
        running = [pods.forked(pod, prepare=hide_gpus) for pod in found[:3]]
        assert [pod.wait() for pod in running] == [0, 0, 1]
        backend.add_pod("doctor-4", "Pending", "Unschedulable: 0/3 nodes are available")
        backend.add_pod("doctor-5", "Failed", "Error (exit code 1)")
        yield "RUNNING"

    backend.states = states
    said = cluster_study.command("doctor", "--host", backend.host, "--timeout", 0, status=1).out
    places = dict(part.split(":\n", 1) for part in said.split("\nOn ")[1:])

    def verdicts(place):
        return {
            line[11:26].strip(): line[2:10].strip()
            for line in places[place].splitlines()
            if line[:2] == "  "
        }

    shared = {"image": "ok", "bucket": "ok", "DVC remote": "ok", "W&B": "skipped", "disk": ANY}
    assert verdicts("the CPU pod") == shared
    assert verdicts("the GPU pod") == shared | {"GPU": "skipped", "training step": "ok"}
    assert verdicts("the GPU pod of class bare")["GPU"] == "failed"
    assert "with the labels pool=absent" in places["the GPU pod of class absent"]
    assert "the keys in the Secret bucket-keys" in places["the GPU pod of class cut_off"]
    assert "Kubeflow says: Unschedulable: 0/3" in places["the GPU pod of class absent"]
    assert "Kubeflow says: Error (exit code 1)" in places["the GPU pod of class cut_off"]
    assert verdicts("the remote") == {"data": "ok"}
    assert "the GPU pod of class idle" not in places
    assert backend.terminated == ["run-0"]
    assert bucket.keys("runs") == []


def test_doctor_fails_for_data_that_pods_cannot_pull(cluster_study, backend, bucket):
    study, large = cluster_study, {"large": {"encoders": ["unet"]}}
    unpush(study, bucket)
    study.change(grid={"datasets": ["lakes", "caffe"]}, cluster={"gpu_classes": large})
    said = study.command("doctor", "--host", backend.host, status=1).out
    assert "failed   data           the remote lacks data/lakes/val/masks/basin008.tif" in said
    assert "failed   data           the pin has no file in data/caffe" in said
    assert "On the GPU pod of class large:" in said
    assert "On the GPU pod:" not in said


def test_doctor_fails_unless_the_data_is_here_or_can_be_pulled(cluster_study, bucket):
    def data_check(*arguments):
        found = examine(Study.from_file(cluster_study.params, arguments))
        return "{0.name} {0.verdict}: {0.found}".format(next(found))

    assert data_check() == "data ok: lakes has 13 images"
    assert "cryobench data add caffe" in data_check("grid.datasets=[lakes, caffe]")
    assert data_check("cluster.image=a@sha256:...").startswith("image failed")
    shutil.rmtree(cluster_study.data)
    shutil.rmtree(cluster_study.folder / ".dvc/cache")
    assert data_check() == "data ok: lakes will be pulled"
    unpush(cluster_study, bucket)
    assert data_check().startswith("data failed: the remote lacks")
    (cluster_study.folder / "data.dvc").unlink()
    assert data_check().startswith("data failed: lakes: no file matches")
