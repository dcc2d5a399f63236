"""The pipeline's containers in the built image. `make test-image` builds it and runs this."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.kfp_executor import Executor
from tests.support.teams import SECRETS, table_in

pytestmark = pytest.mark.image


@pytest.fixture
def container():
    command = ["buildah", "from", "--pull-never", os.environ["CRYOBENCH_IMAGE"]]
    name = subprocess.check_output(command, text=True).strip()
    yield name
    subprocess.run(["buildah", "rm", name], check=True)


def inside(container, words, *options):
    return ["buildah", "run", "--isolation", "chroot", *options, container, "--", *words]


def test_the_user_is_numeric_and_not_root(container):
    assert subprocess.check_output(inside(container, ["id", "-u"]), text=True).strip() == "10001"


def test_the_pipeline_in_the_image_gives_the_local_results(
    container, cluster_study, bucket, tmp_path
):
    study = cluster_study
    study.add_backbone()
    study.change(
        wandb={"project": "ice", "mode": "offline"}, grid={"protocols": ["frozen", "finetune"]}
    )
    logged = []

    def launch(pod):
        scratch = Path(tempfile.mkdtemp(dir=tmp_path))
        pod.outputs.mkdir(exist_ok=True)
        for folder in (scratch, pod.outputs):
            folder.chmod(0o777)
        passed = [
            "OMP_NUM_THREADS",
            "AWS_EC2_METADATA_DISABLED",
            "WANDB_MODE",
            "WANDB_ERROR_REPORTING",
        ]
        environment = {name: os.environ[name] for name in passed} | pod.environment
        options = [f"--env={name}={value}" for name, value in environment.items()]
        options += [f"--volume={scratch}:/scratch", f"--volume={pod.outputs}:/outputs"]
        # A cluster may force an id that the image does not know.
        options += ["--user=54321"] if pod.stage == "train" else []
        words = [word.replace(str(pod.outputs), "/outputs") for word in pod.words]
        status = subprocess.run(inside(container, words, *options)).returncode
        logged.extend(scratch.glob("wandb/offline-run-*"))
        return status

    spec, kubernetes = study.compiled()
    assert Executor(spec, launch, tmp_path, kubernetes, SECRETS).run()
    assert len(logged) == 3 + 3 + 1
    assert "4 of 4 models done" in (tmp_path / "outputs/report").read_text()

    study.change(store="runs", wandb={"project": None})
    study.add_backbone()
    study.run()
    assert table_in(bucket) == study.table()
