"""Strict and safe loading, on the smallest of the official layouts."""

import hashlib
import os
import shutil
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from cryobench import Weights
from cryobench.experiment.study import Study
from cryobench.models.encoders.catalogue import BUILT_IN
from cryobench.models.encoders.checkpoints import read_checkpoint, to_be_loaded
from cryobench.models.weights import stored_weights
from tests.support.servers import serving_folder
from tests.support.stand_ins import nested, stand_in_state, write_stand_in

QKV = "blocks.3.attn.qkv.bias"


@pytest.fixture(scope="module")
def mae():
    return stand_in_state("ssl4eo_mae")


@pytest.fixture(scope="module")
def moco_file(tmp_path_factory):
    return write_stand_in("ssl4eo_moco", tmp_path_factory.mktemp("moco"))


@pytest.fixture
def fetch(study, cli, undrawn):
    def fetch(name, checkpoint, *arguments):
        path = study.folder / "given.pth"
        path.write_bytes(checkpoint) if isinstance(checkpoint, bytes) else torch.save(
            checkpoint, path
        )
        return cli("weights", "fetch", name, "--from", path, "--params", study.params, *arguments)

    return fetch


def in_store(study):
    return {path.parent.name for path in study.store.glob("weights/*/weights.json")}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda s: {k: v for k, v in s.items() if k != QKV}, f"missing: 1 (vit.{QKV})"),
        (lambda s: s | {QKV: torch.zeros(7)}, "is [7], not [1152]"),
        (lambda s: s | {"blocks.12.norm1.weight": torch.ones(384)}, "unknown: 1 (vit.blocks.12."),
        (lambda s: s | {QKV: torch.full([1152], torch.nan)}, "not finite: 1"),
        (lambda s: {f"net.{k}": v for k, v in s.items()}, "missing: 148"),
        (lambda s: {}, "no tensors under 'model'"),
    ],
)
def test_a_partly_matching_checkpoint_is_refused(study, fetch, mae, change, expected):
    outcome = fetch("s12_mae", nested("ssl4eo_mae", change(mae)))
    assert outcome.status == 2
    assert expected in outcome.err
    assert not in_store(study)


@pytest.mark.parametrize("name", sorted(n for n, encoder in BUILT_IN.items() if encoder.weights))
@pytest.mark.parametrize("content", [[1, 2], {"epoch": 3}])
def test_no_converter_accepts_a_file_without_its_tensors(study, fetch, name, content):
    assert f"is not a checkpoint of {name}" in fetch(name, content).err
    assert not in_store(study)


def test_another_models_file_is_refused_although_the_architecture_is_the_same(fetch, mae):
    assert "no tensors under 'teacher'" in fetch("s12_dino", nested("ssl4eo_mae", mae)).err


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"\n<!DOCTYPE html><title>Quota exceeded</title>", "is a web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"", "truncated or not a checkpoint"),
    ],
)
def test_what_is_saved_in_place_of_a_checkpoint(fetch, content, expected):
    assert expected in fetch("s12_moco", content).err


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:40_000_000] + bytes(64) + b[40_000_064:]]
)
def test_damaged_bytes_are_refused(moco_file, fetch, damage):
    content = damage(moco_file.read_bytes())
    assert "truncated or not a checkpoint" in fetch("s12_moco", content).err


def test_a_pickle_cannot_run_code(tmp_path, fetch):
    class MakesAFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "ran"),)

    outcome = fetch("s12_mae", {"model": {}, "args": MakesAFolder()})
    assert "holds a pickled os.makedirs" in outcome.err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("as_zip", [True, False])
def test_argparse_yacs_and_numpy_objects_are_read_in_both_of_torchs_formats(tmp_path, as_zip):
    path = tmp_path / "file.pth"
    torch.save(nested("gfmswin", {"w": torch.ones(2)}), path, _use_new_zipfile_serialization=as_zip)
    found = read_checkpoint(path)
    assert found["args"].lr == 1e-4
    assert found["config"] == {"MODEL": {"DEPTHS": [2, 2, 18, 2]}}
    assert found["optimizer"]["param_groups"][0]["lr"] == 1e-6


def test_paths_arrays_and_default_dicts_are_harmless(tmp_path):
    extras = {"out": tmp_path, "log": defaultdict(list, a=[1]), "done": np.bool_(True)}
    torch.save(extras | {"mean": np.arange(3.0)}, tmp_path / "file.pth")
    found = read_checkpoint(tmp_path / "file.pth")
    assert found.pop("mean").tolist() == [0, 1, 2]
    assert found == extras


def stored_tensors(study, name):
    return stored_weights(Study.from_file(study.params).store, BUILT_IN[name].forms()[0]).file


@pytest.mark.large
@pytest.mark.parametrize(
    ("layout", "name", "rewrite"),
    [
        ("ssl4eo_moco", "s12_moco", lambda key: key.removeprefix("module.base_encoder.")),
        ("ssl4eo_dino", "s12_dino", lambda key: key.removeprefix("backbone.")),
        (
            "prithvi",
            "prithvi",
            lambda key: ("decoder." if "decoder" in key or "mask" in key else "encoder.") + key,
        ),
    ],
)
def test_other_published_layouts_give_the_same_tensors(study, fetch, layout, name, rewrite):
    state = {k: v for k, v in stand_in_state(layout).items() if "predictor" not in k}
    assert fetch(name, nested(layout, state)).status == 0
    official = stored_tensors(study, name)
    assert fetch(name, {rewrite(key): tensor for key, tensor in state.items()}).status == 0
    assert stored_tensors(study, name) == official


def test_a_file_supplies_only_the_variants_that_it_holds(study, fetch):
    checkpoint = nested("ssl4eo_mae_sar", stand_in_state("ssl4eo_mae_sar"))
    assert "it is for 2 bands, not 13" in fetch("s12_mae", checkpoint, "--variant", "optical").err
    assert "s12_mae (optical): not in this file" in fetch("s12_mae", checkpoint).out
    assert in_store(study) == {"s12_mae.sar"}


def test_a_manual_download_says_where_and_the_other_cells_go_on(study):
    study.change(grid={"encoders": ["gfm_swin", "unet"]})
    study.run(status=1)
    failed, done = study.table()
    assert (failed["status"], failed["miou"], done["status"]) == ("failed", "", "done")
    assert "get gfm.pth from https://github.com/mmendiet/GFM" in failed["reason"]


@pytest.fixture
def publisher(study, moco_file, tmp_path, monkeypatch):
    """MoCo's file, on a loopback server."""
    study.change(grid={"encoders": ["unet", "s12_moco"]}, train={"epochs": 1, "batch_size": 2})
    for path in sorted(study.data.glob("*/*/*.tif")):
        if path.stem not in ("basin000", "basin001", "basin008", "basin010"):
            path.unlink()
    path = Path(shutil.copy(moco_file, tmp_path))
    with serving_folder(tmp_path) as address:
        weights = Weights(path.name, url=f"{address}/{path.name}", page="the makers' page")
        monkeypatch.setitem(BUILT_IN, "s12_moco", replace(BUILT_IN["s12_moco"], weights=weights))
        yield path


def test_run_fetches_before_it_trains_and_then_needs_no_source(study, publisher):
    sha256 = hashlib.sha256(publisher.read_bytes()).hexdigest()
    messages = study.run().err
    assert messages.index("fetching the weights") < messages.index("lakes/unet")
    assert study.table()[1]["weights_sha256"] == sha256
    assert not list(study.store.rglob("*.pth"))

    publisher.unlink()
    assert study.work_done_by("--set", "grid.seeds=[1]") == (2, 2)


def test_newly_declared_weights_are_not_served_the_old_ones(study, publisher, monkeypatch):
    study.run()
    moco = BUILT_IN["s12_moco"]
    monkeypatch.setitem(
        BUILT_IN,
        "s12_moco",
        replace(moco, weights=replace(moco.weights, url=moco.weights.url + ".v2")),
    )
    study.run(status=1)
    assert "HTTP 404" in study.table()[1]["reason"]


def test_a_page_served_in_its_place_gives_no_score_and_is_not_kept(study, publisher):
    content = publisher.read_bytes()
    publisher.write_text("<html>Sign in</html>")
    study.run(status=1)
    row = study.table()[1]
    assert (row["status"], row["miou"]) == ("failed", "")
    assert "is a web page" in row["reason"]
    assert "from the makers' page" in row["reason"]

    publisher.write_bytes(content)
    assert study.work_done_by() == (1, 1)


def test_stored_weights_that_were_altered_give_no_score(study):
    study.add_backbone()
    [path] = study.store.glob("weights/*/*.safetensors")
    path.write_bytes(path.read_bytes()[:-4] + b"\1\1\1\1")
    study.run(status=1)
    assert "absent or damaged" in study.table()[1]["reason"]


@pytest.mark.parametrize("name", ["s12_mae", "galileo_nano", "convnext_lite"])
def test_an_encoder_whose_weights_are_loaded_draws_none_and_is_the_same(name):
    encoder = BUILT_IN[name].forms()[0]
    drawn = encoder.build(config := encoder.trial_config()).eval()
    with to_be_loaded(encoder):
        blank = encoder.build(config).eval()
    assert not max(blank.parameters(), key=torch.numel).any()
    blank.load_state_dict(drawn.state_dict())
    torch.testing.assert_close(
        [*blank.parameters(), *blank.buffers()],
        [*drawn.parameters(), *drawn.buffers()],
        rtol=0,
        atol=0,
    )


def test_a_users_network_draws_as_it_always_did():
    theirs = replace(BUILT_IN["s12_mae"], package="theirs 1.0")
    with to_be_loaded(theirs):
        assert torch.nn.Linear(3, 3).weight.all()
