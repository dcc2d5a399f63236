"""examples/foundation_models, with its real weights and imagery, through the compiled pipeline."""

import json
import shutil

import pytest
from ruamel.yaml import YAML

from cryobench.experiment.study import Study
from cryobench.pipelines.submission import ready_shards
from tests.support import pods
from tests.support.kfp_executor import Executor
from tests.support.studies import REPOSITORY, TinyStudy, run_cli
from tests.support.teams import PINNED_IMAGE, SECRETS, add, table_in, use_remote

BRIEF = {"train": {"epochs": 1}, "grid": {"datasets": ["everest"], "seeds": [0]}}
BRIEF["grid"]["encoders"] = ["galileo_nano", "hf:facebook/dinov2-small"]
GALILEO = {"grid": {"encoders": ["galileo_nano", "galileo_control"], "seeds": [0]}}


def laid_out(folder, real_data, changes):
    study = TinyStudy(folder)
    shutil.copytree(real_data("everest_landsat_rgi"), folder / "data/everest")
    settings = YAML().load(REPOSITORY / "examples/foundation_models/params.yaml")
    study.params.write_text(json.dumps(settings))
    study.change(device="cpu", **changes)
    return study


def fetch_galileo(study, real_data):
    weights = real_data("galileo_nano") / "encoder.pt"
    fetched = run_cli(
        "weights", "fetch", "galileo_nano", "--from", weights, "--params", study.params
    )
    assert fetched.status == 0, fetched.err


@pytest.mark.parametrize("changes", [BRIEF, pytest.param(GALILEO, marks=pytest.mark.slow)])
def test_pods_with_no_internet_give_a_laptops_scores(changes, real_data, bucket, tmp_path):
    study = laid_out(tmp_path / "study", real_data, changes)
    use_remote(study.folder, bucket)
    add(study, "everest")
    add(study, "melt_ponds", "--from", real_data("sea_ice_tir"))
    fetch_galileo(study, real_data)
    study.run()
    expected = study.table()

    cluster = {"image": PINNED_IMAGE, "s3_secret": "bucket-keys", "gpu_count": 0}
    study.change(**bucket.store_settings(), cluster=cluster)
    fetch_galileo(study, real_data)
    # As `submit` does, this puts the other weights in the bucket.
    assert len(ready_shards(Study.from_file(study.params))) == len(expected)
    spec, kubernetes = study.compiled()

    def launch(pod):
        return pods.run(pod, tmp_path)

    assert Executor(spec, launch, tmp_path, kubernetes, SECRETS).run()
    assert table_in(bucket) == expected
    assert expected[0]["bands"] == "blue, green, red, nir"
