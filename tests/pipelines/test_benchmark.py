import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.json_format import ParseDict
from kfp.pipeline_spec.pipeline_spec_pb2 import PipelineSpec

from cryobench.datasets.synthetic import write_fronts
from tests.support import pods
from tests.support.kfp_executor import Executor
from tests.support.studies import BACKBONE, LAKES, REPOSITORY, TinyStudy, run_cli
from tests.support.teams import PINNED_IMAGE


def local_twin(study):
    twin = TinyStudy(Path(shutil.copytree(study.folder, study.folder.with_name("twin"))))
    twin.run()
    return twin


def test_executing_the_yaml_gives_the_results_of_run(study, tmp_path):
    study.use_every_protocol()
    study.change(train={"epochs": 2})
    write_fronts(study.folder / "data/fronts", {"train": 10}, side=40)
    fronts = {
        "images": "data/fronts/train/images/*.png",
        "masks": "data/fronts/train/zones/{stem}_zones.png",
        "bands": ["VV"],
        "classes": {"{{workflow.name}}": 64, "$(HOME)": 127, "ocean": 254},
        "group": "^([^_]+)_",
    }
    study.change(grid={"datasets": ["lakes", "sea fronts"]}, datasets={"sea fronts": fronts})
    expected = local_twin(study)
    spec, _ = study.compiled()
    study.params.unlink()
    stages = []

    def launch(pod):
        stages.append(pod.stage)
        return pods.run(pod, tmp_path)

    assert Executor(spec, launch, tmp_path).run()
    assert stages == ["ingest", "patch"] * 2 + ["train", "evaluate"] * 4 + ["aggregate"]
    assert [row["status"] for row in study.table()] == ["done"] * 16
    assert study.table() == expected.table()
    assert study.table("classes.csv") == expected.table("classes.csv")


def test_kfp_local_agrees(study, tmp_path):
    expected = local_twin(study)
    study.compiled()
    subprocess.run(
        [sys.executable, REPOSITORY / "tests/support/kfp_local.py", study.folder / "pipeline.yaml"],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"},
        check=True,
    )
    assert study.table() == expected.table()


def test_bad_data_fails_only_aggregate_which_reports_the_rest(study):
    absent = LAKES | {"images": "data/nowhere/{split}/*.tif"}
    study.change(grid={"datasets": ["absent", "lakes"]}, datasets={"absent": absent})
    statuses = []

    def launch(pod):
        statuses.append(run_cli(*pod.words[1:]).status)
        return statuses[-1]

    assert not Executor(study.compiled()[0], launch, study.folder).run()
    assert statuses == [0] * 8 + [1]
    assert [row["status"] for row in study.table()] == ["failed", "done"]
    assert "no file matches images" in study.table()[0]["reason"]


def test_only_train_and_evaluate_get_gpus_and_node_selectors(study):
    cluster = {
        "image": PINNED_IMAGE,
        "node_selector": {"nvidia.com/gpu.present": True},
        "max_parallel": 3,
        "volume": {"claim": "ice"},
    }
    study.change(cluster=cluster)
    spec, kubernetes = study.compiled()
    ParseDict(spec, PipelineSpec())

    executors = spec["deploymentSpec"]["executors"]
    assert len(executors) == 5
    for name, executor in executors.items():
        container, on_gpu = executor["container"], name in ("exec-train", "exec-evaluate")
        gpu = container.get("resources", {}).get("accelerator", {})
        assert container["image"] == PINNED_IMAGE
        assert (gpu.get("resourceType"), gpu.get("resourceCount")) == (
            ("nvidia.com/gpu", "1") if on_gpu else (None, None)
        )
        assert kubernetes[name].get("nodeSelector") == (
            {"labels": {"nvidia.com/gpu.present": "true"}} if on_gpu else None
        )
        assert kubernetes[name]["pvcMount"][0]["mountPath"] == "/study"
    assert spec["root"]["inputDefinitions"]["parameters"]["root"]["defaultValue"] == "/study"

    dags = [c["dag"] for c in (spec["root"], *spec["components"].values()) if "dag" in c]
    for task in (task for dag in dags for task in dag["tasks"].values()):
        assert not task.get("cachingOptions", {}).get("enableCache")
        if "parameterIterator" in task:
            assert task["iteratorPolicy"] == {"parallelismLimit": 3}


@pytest.mark.parametrize(("image", "warns"), [("cryobench:1.0", True), (PINNED_IMAGE, False)])
def test_a_tag_draws_a_warning(study, image, warns):
    outcome = study.command(
        "compile", "-o", study.folder / "p.yaml", "--set", f"cluster.image={image}"
    )
    assert ("Pin it as name@sha256" in outcome.err) == warns


@pytest.mark.parametrize(
    "ending",
    [
        *("@sha256:...", "@<digest>", "@sha256:<digest>", "@sha256:", ":<tag>", ":sha256:..."),
        *(f"@sha256:{pattern}" for pattern in ("0" * 64, "deadbeef" * 8, "0123456789abcdef" * 4)),
        "@sha256:" + ("1234567890" * 7)[:64],
        "@" + PINNED_IMAGE.partition("@")[2][:-1],
    ],
)
def test_a_placeholder_for_the_image_is_refused_only_where_pods_need_it(study, ending):
    study.change(cluster={"image": f"localhost:5000/cryobench{ending}"})
    assert "placeholder" in study.command("compile", "-o", study.folder / "p.yaml", status=2).err
    assert not (study.folder / "p.yaml").exists()
    study.command("status")


def test_compile_replaces_its_own_file_and_not_an_edited_one(study):
    study.compiled()
    study.compiled("--set", "train.lr=3e-4")
    output = study.folder / "pipeline.yaml"
    output.write_text(edited := output.read_text() + "# mine\n")
    assert "was edited" in study.command("compile", "-o", output, status=2).err
    study.compiled("--force")
    assert (study.folder / "kept/pipeline.yaml").read_text() == edited


def test_compile_needs_no_data_or_weights_and_carries_overrides(study):
    shutil.rmtree(study.data)
    study.change(grid={"encoders": [BACKBONE]})
    spec, _ = study.compiled("--set", "train.lr=3e-4")
    parameters = spec["root"]["inputDefinitions"]["parameters"]
    assert json.loads(parameters["settings"]["defaultValue"])["train"]["lr"] == 0.0003
    assert parameters["shards"]["defaultValue"] == [f"lakes/{BACKBONE}"]
    assert not study.store.exists()


def test_a_path_outside_the_volume_is_refused(study):
    study.change(cluster={"volume": {"claim": "ice"}}, store="../runs")
    assert (
        "outside the volume"
        in study.command("compile", "-o", study.folder / "p.yaml", status=2).err
    )


def test_compile_never_overwrites_the_settings(study):
    before = study.params.read_text()
    study.command("compile", "-o", study.params, status=2)
    assert study.params.read_text() == before
