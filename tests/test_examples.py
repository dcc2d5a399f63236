import shutil
from statistics import fmean

import pytest

from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study
from tests.support.folders import patched, study_of
from tests.support.studies import REPOSITORY, TinyStudy

BRIEFLY = ["--set", "grid.encoders=unet", "--set", "grid.seeds=0", "--set", "train.epochs=1"]


def example(name, tmp_path):
    shutil.copy(REPOSITORY / "examples" / name / "params.yaml", tmp_path)
    (tmp_path / "data").mkdir()
    return TinyStudy(tmp_path)


@pytest.mark.large
def test_caffe_256_is_split_by_glacier(real_data, tmp_path):
    study = example("caffe_256", tmp_path)
    (tmp_path / "data/caffe_256").symlink_to(real_data("caffe_256").resolve())
    manifest = patched(Study.from_file(study.params))
    assert not [finding for finding in manifest.findings if "leak" in finding.message]
    tiles = manifest.tiles
    glaciers = {(tile.name.split("_")[0], tile.split) for tile in tiles}
    assert sorted(split for _, split in glaciers) == ["test", "train", "train", "val"]
    shares = [100 * sum(t.class_pixels[i] for t in tiles) / (490 * 256**2) for i in range(4)]
    assert shares == pytest.approx([8.13, 11.16, 58.97, 21.74], abs=0.005)


def test_liligo_runs_although_four_fifths_are_nan(real_data, tmp_path):
    study = example("liligo", tmp_path)
    (tmp_path / "data/liligo").symlink_to(real_data("liligo_debris").resolve())
    study.run(*BRIEFLY)
    chosen = study.results(*BRIEFLY)[0].chosen
    tiles = chosen.data.manifest.tiles
    clean, debris = (sum(tile.class_pixels[index] for tile in tiles) for index in (0, 1))
    assert 100 * (clean + debris) / (480 * 346) == pytest.approx(100 - 79.2, abs=0.05)
    assert 100 * debris / (clean + debris) == pytest.approx(10.2, abs=0.05)
    assert len({tile.scene for tile in tiles}) >= 16
    assert 256 < chosen.record.normalisation.mean[0] < 304


def test_the_melt_pond_stacks_read_as_a_users_dataset(real_data, tmp_path):
    folder = real_data("sea_ice_tir").resolve()
    declaration = {
        "images": f"{folder}/{{split}}_images.npy",
        "masks": f"{folder}/{{split}}_masks.npy",
        "bands": ["TIR"],
        "classes": {"pond": 0, "ice": 1, "water": 2},
    }
    manifest = patched(study_of(tmp_path, "ponds", declaration))
    assert manifest.class_shares("test") == pytest.approx([10.9, 64.8, 24.3], abs=0.05)


@pytest.mark.large
def test_a_random_split_of_caffe_256_is_called_a_leak(real_data, tmp_path):
    study = example("caffe_256", tmp_path)
    (tmp_path / "data/caffe_256").symlink_to(real_data("caffe_256").resolve())
    findings = patched(Study.from_file(study.params, ["datasets.caffe_256.group=null"])).findings
    assert "same place" in [finding.code for finding in findings]


@pytest.mark.slow
def test_melt_ponds_reaches_its_floors(real_data, tmp_path, cli):
    study = example("melt_ponds", tmp_path)
    cli("data", "add", "melt_ponds", "--from", real_data("sea_ice_tir"), "--params", study.params)
    study.run()
    for encoder, floor in [("unet", 48), ("timm:resnet18.a1_in1k", 60)]:
        assert fmean(float(r["miou"]) for r in study.table() if r["encoder"] == encoder) >= floor


def test_debris_with_and_without_terrain_is_a_pair_in_five_places(real_data, tmp_path):
    study = example("debris", tmp_path)
    (tmp_path / "data/debris").symlink_to(real_data("debris_glaciers_s2").resolve())
    study.command("ingest")
    without, terrain = map(Ledger(Study.from_file(study.params)).data, ("no_terrain", "terrain"))
    assert (len(without.manifest.bands), len(terrain.manifest.bands)) == (7, 9)
    assert len({tile.group for tile in terrain.manifest.tiles}) == 5
    assert without.has_labels_of(terrain)
