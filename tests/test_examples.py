import shutil
from statistics import fmean

import pytest

from cryobench.study import Study
from tests.support.folders import patched
from tests.support.studies import REPOSITORY, TinyStudy


def example(name, tmp_path):
    shutil.copy(REPOSITORY / "examples" / name / "params.yaml", tmp_path)
    (tmp_path / "data").mkdir()
    return TinyStudy(tmp_path)


def test_caffe_256_is_split_by_glacier(real_data, tmp_path):
    study = example("caffe_256", tmp_path)
    (tmp_path / "data/caffe_256").symlink_to(real_data("caffe_256").resolve())
    tiles = patched(Study.from_file(study.params)).tiles
    glaciers = {(tile.name.split("_")[0], tile.split) for tile in tiles}
    assert sorted(split for _, split in glaciers) == ["test", "train", "train", "val"]
    shares = [100 * sum(t.class_pixels[i] for t in tiles) / (490 * 256**2) for i in range(4)]
    assert shares == pytest.approx([8.13, 11.16, 58.97, 21.74], abs=0.005)


@pytest.mark.slow
def test_melt_ponds_reaches_its_floors(real_data, tmp_path, cli):
    study = example("melt_ponds", tmp_path)
    cli("data", "add", "melt_ponds", "--from", real_data("sea_ice_tir"), "--params", study.params)
    study.run()
    for encoder, floor in [("unet", 48), ("timm:resnet18.a1_in1k", 60)]:
        assert fmean(float(r["miou"]) for r in study.table() if r["encoder"] == encoder) >= floor
