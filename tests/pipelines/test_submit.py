import json
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor, wait

import kfp
import pytest

import cryobench
from cryobench.integrations.versioning.pins import Pin, object_name
from cryobench.pipelines import submission
from tests.support import pods
from tests.support.buckets import CREDENTIALS, free_port
from tests.support.kfp_executor import Executor, executors_of
from tests.support.kfp_server import kfp_backend
from tests.support.studies import BACKBONE, LAKES, TinyStudy, flip_one_label
from tests.support.teams import SECRETS, add, move_to_cluster, table_in

pytestmark = pytest.mark.filterwarnings("ignore:This client only works:FutureWarning")


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.setattr(submission, "POLL_SECONDS", 0.01)
    with kfp_backend() as backend:
        yield backend


@pytest.fixture
def cluster_study(study, bucket):
    move_to_cluster(study, bucket)
    return study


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
            train={"epochs": 100, "eval_interval": 50},
            device="auto",
        )
    local.run("--set", "device=cpu")
    unlucky, killed, logs = "lakes/unlucky (random weights)", f"lakes/{BACKBONE}", []

    def launch(pod):
        is_first_training = len(backend.runs) == 1 and pod.stage == "train"
        pod.environment["CUDA_VISIBLE_DEVICES"] = ""
        if is_first_training and pod.item == unlucky:
            pod.environment["CRYOBENCH_NEEDS_GPU"] = "1"
        process, _ = pods.start(
            pod, tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        if is_first_training and pod.item == killed:
            while process.poll() is None and not any("checkpoint" in key for key in bucket.keys()):
                time.sleep(0.05)
            process.kill()
        logs.append(process.communicate()[0])
        return process.returncode

    def states(request):
        spec = request["pipeline_spec"]
        yield "RUNNING"
        kubernetes = executors_of(spec["platform_spec"])
        executor = Executor(spec["pipeline_spec"], launch, tmp_path, kubernetes, SECRETS)
        # In the background, because a client gives up on a request that takes a minute.
        with ThreadPoolExecutor(1) as pool:
            run = pool.submit(executor.run)
            while wait([run], timeout=10).not_done:
                yield "RUNNING"
        yield "SUCCEEDED" if run.result() else "FAILED"

    backend.states = states
    assert "ended as FAILED" in submit(study, backend, "--wait", status=1).out
    # The lost pod blocked aggregate, which still works from here.
    assert not bucket.keys("runs/report")
    study.command("aggregate", status=1)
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
    assert "3 of 3 cells done" in (tmp_path / "outputs/report").read_text()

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
    ],
)
def test_nothing_is_submitted_that_could_not_work(cluster_study, bucket, backend, fault, expected):
    fault(cluster_study, bucket)
    assert expected in submit(cluster_study, backend, status=2).err
    assert backend.runs == []


def test_two_pods_given_the_same_work_leave_one_sound_result(cluster_study, bucket, tmp_path):
    study = cluster_study
    study.change(train={"epochs": 60, "eval_interval": 20})
    study.run("--set", "store=runs")

    def twice(pod):
        rivals = [pods.start(pod, tmp_path)[0] for _ in range(2)]
        return any([rival.wait() for rival in rivals])  # noqa: C419 (both must be waited for)

    spec, kubernetes = study.compiled()
    assert Executor(spec, twice, tmp_path, kubernetes, SECRETS).run()
    assert table_in(bucket) == study.table()
    assert len(bucket.keys("runs/trainings")) == 2
