import hashlib
import json
import shutil
import tarfile
from dataclasses import replace

import numpy as np
import pytest
from sklearn.model_selection import train_test_split

from cryobench.core.bands import describe
from cryobench.core.tiling import flush_grid
from cryobench.datasets.builtin import BUILT_IN
from cryobench.datasets.builtin.layouts import tenth_for_validation
from cryobench.datasets.patches import Patches
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study
from tests.fakes import publishers
from tests.support.servers import serving_folder
from tests.support.studies import REPOSITORY, TinyStudy

# The layout; its tiles in train, val and test; whether it is what the dataset's download holds.
LAYOUTS = [
    ("gsdd", publishers.gsdd, [4, 1, 2], True),
    ("glid", publishers.glid_authors, [4, 1, 2], True),
    ("glid", publishers.glid_publisher, [9, 1, 2], False),
    ("glb", publishers.glb_authors, [4, 1, 2], True),
    ("glb", publishers.glb_publisher, [4, 1, 2], False),
    ("sicd", publishers.sicd_publisher, [4, 2, 4], True),
    ("sicd", publishers.sicd_authors, [4, 2, 4], False),
    ("caffe", publishers.caffe_publisher, [4, 2, 4], True),
    ("caffe", publishers.caffe_authors, [4, 2, 4], False),
    ("shelf_bench", publishers.shelf_bench_publisher, [3, 3, 3], False),
    ("shelf_bench", publishers.shelf_bench_authors, [4, 1, 2], False),
]


def pack(name, tree, served):
    """The archives of the dataset's download, under their real names."""
    served.mkdir()
    if name == "caffe":
        shutil.make_archive(served / "data_raw", "zip", tree)
    elif name == "sicd":
        for split in ("train", "test"):
            with tarfile.open(served / f"{split}.tar.gz", "w:gz") as archive:
                archive.add(tree / split, split)
        whole = (served / "train.tar.gz").read_bytes()
        (served / "train.tar.gzaa").write_bytes(whole[:100_000])
        (served / "train.tar.gzab").write_bytes(whole[100_000:])
    else:
        shutil.make_archive(served / name.upper(), "gztar", tree)


def point_at(monkeypatch, name, served, address):
    def local(wanted):
        algorithm = wanted.checksum.partition(":")[0]
        content = (served / wanted.file).read_bytes()
        checksum = algorithm and f"{algorithm}:{hashlib.new(algorithm, content).hexdigest()}"
        return replace(wanted, url=f"{address}/{wanted.file}", checksum=checksum)

    dataset = BUILT_IN[name]
    card = replace(
        dataset.card, downloads=tuple(map(local, dataset.card.downloads)), gigabytes=0.01
    )
    monkeypatch.setitem(BUILT_IN, name, replace(dataset, card=card))


def new_study(folder, name):
    folder.mkdir()
    settings = {
        "grid": {"datasets": [name], "encoders": ["unet"]},
        "train": {"epochs": 1, "batch_size": 2, "crop": 64},
        "model": {"unet_width": 2},
    }
    (folder / "params.yaml").write_text(json.dumps(settings))
    return TinyStudy(folder)


@pytest.fixture
def add(tmp_path, cli, monkeypatch):
    def add(name, write, is_download, then="run"):
        expected, study = write(tmp_path / "tree"), new_study(tmp_path / "study", name)
        command = ["data", "add", name, "--params", study.params]
        if is_download:
            pack(name, tmp_path / "tree", tmp_path / "served")
            with serving_folder(tmp_path / "served") as address:
                point_at(monkeypatch, name, tmp_path / "served", address)
                outcome = cli(*command)
        else:
            outcome = cli(*command, "--from", tmp_path / "tree")
        assert outcome.status == 0, outcome.err
        study.command(then)
        return study, expected

    return add


@pytest.mark.parametrize(
    ("name", "write", "sizes", "is_download"),
    LAYOUTS,
    ids=[layout[1].__name__ for layout in LAYOUTS],
)
def test_from_data_add_to_a_report(add, name, write, sizes, is_download):
    study, expected = add(name, write, is_download)
    [result], [row] = study.results(), study.table()
    manifest = result.chosen.data.manifest
    assert [len(manifest.split(split)) for split in ("train", "val", "test")] == sizes

    patches, pixels = Patches(Study.from_file(study.params).store, manifest, "test"), 0
    for tile in patches.tiles:
        image, labels = expected["test", tile.sample]
        np.testing.assert_array_equal(patches.read(tile).image, image[:, *tile.box.slices])
        np.testing.assert_array_equal(patches.read(tile).labels, labels[tile.box.slices])
        pixels += np.bincount(labels[tile.box.slices].ravel(), minlength=256)
    scored = [int(by_class["pixels"]) for by_class in study.table("classes.csv")]
    assert scored == pixels[: len(manifest.classes)].tolist()
    assert (row["status"], row["normalisation"]) == ("done", "published")
    is_our_split = any(word in row["data_warnings"] for word in ("our", "Zenodo"))
    assert is_our_split == ("publisher" in write.__name__)
    # A fake is never the whole dataset.
    assert (f"it has {len(expected)} images of" in row["data_warnings"]) == (name != "shelf_bench")
    assert "not directly comparable with the paper" in row["data_warnings"]
    own_statistics = [c.name for c in result.chosen.spec.model.encoder.channels if c.std is None]
    assert own_statistics == (["INCIDENCE"] if write is publishers.sicd_publisher else [])
    assert not list((study.folder / ".cryobench").rglob("*.gz*"))


def test_caffe_keeps_fronts_boxes_and_pixel_sizes(add):
    study, _ = add("caffe", publishers.caffe_publisher, True, then="ingest")
    source = Ledger(Study.from_file(study.params)).data("caffe").manifest.sources[-1]
    assert (source.front.rows, source.front.cols) == ([7, 7, 7], [3, 4, 5])
    # Corners round half to even; a negative one becomes 0, and one past the edge the width - 1.
    assert source.front.box == (2, 0, 898, 35)
    assert (source.pixel_metres, source.tags) == (20, {"glacier": "COL", "sensor": "ERS"})
    recorded = json.loads((study.folder / "data.checksums.json").read_text())
    archive = (study.folder.parent / "served/data_raw.zip").read_bytes()
    assert recorded == {"caffe/data_raw.zip": f"sha256:{hashlib.sha256(archive).hexdigest()}"}


def test_glbs_shared_scenes_are_a_leak(add):
    study, _ = add("glb", publishers.glb_authors, False)
    assert "leak: 1 of 2 test images share a scene with train" in study.table()[0]["data_warnings"]


def test_counts_are_kept_by_scene_not_by_patch(add):
    study, _ = add("shelf_bench", publishers.shelf_bench_authors, False)
    scenes = study.results()[0].evaluation.scenes
    assert (scenes.names, scenes.counts.sum()) == (("ENV_20080825_VV_074349",), 2 * 40 * 48)


def test_caffes_validation_split_is_the_official_one():
    names = [f"{index:03d}" for index in range(559)]
    held_out = tenth_for_validation(names, seed=1)
    assert len(held_out) == 56
    assert held_out >= {"440", "530", "346"}
    assert tenth_for_validation(names, 42) == set(
        train_test_split(names, test_size=0.1, random_state=42)[1]
    )


def test_the_papers_grid_counts_eleven_per_cent_twice():
    boxes = flush_grid(5200, 5000, 512)
    assert sorted({box.row for box in boxes})[-2:] == [4608, 4688]
    assert len(boxes) * 512**2 / (5200 * 5000) == pytest.approx(1.11, abs=0.005)


@pytest.fixture(scope="module")
def paper():
    return Study.from_file(REPOSITORY / "params.yaml")


@pytest.mark.parametrize(
    ("dataset", "encoder", "expected"),
    [
        ("caffe", "unet", "B4 (from SAR), B3 (from SAR), B2 (from SAR)"),
        ("caffe", "dofa", "VV (from SAR) at 3.75 um"),
        ("caffe", "s12_mae", "VV (from SAR), VH (zeros)"),
        ("shelf_bench", "remoteclip", "B4 (zeros), B3 (zeros), B2 (from SAR)"),
        ("shelf_bench", "unet", "B2 (from SAR), VV (from SAR)"),
        ("shelf_bench", "dofa", "B2 (from SAR) at 0.49 um, VV (from SAR) at 3.75 um"),
        ("sicd", "unet", "HH, HV, INCIDENCE"),
        ("sicd", "croma", "VV (from HH), VH (from HV)"),
        ("sicd", "scale_mae", "B4 (from HH), B3 (from HV), B2 (from INCIDENCE)"),
        ("gsdd", "prithvi", "B2, B3, B4, B8A (from NDRI), B11 (zeros), B12 (zeros)"),
        ("glb", "prithvi", "B2, B3, B4, B8A (zeros), B11 (zeros), B12 (zeros)"),
    ],
)
def test_encoders_see_what_they_saw_in_the_paper(paper, dataset, encoder, expected):
    assert describe(paper.setups[dataset, encoder].channels) == expected


def test_variants_and_statistics_are_the_papers(paper):
    variants = [paper.setups[name, "terramind"].encoder.variant for name in paper.datasets]
    assert variants == ["optical", "optical", "joint", "sar", "sar", "sar"]
    assert paper.setups["sicd", "s12_mae"].encoder.variant == "optical"
    blue = paper.setups["glid", "gfm_swin"].channels[2]
    assert (blue.index, blue.mean, blue.std) == (2, 123.139730, 76.547071)
    assert paper.diagnostics == []


def test_the_whole_grid_is_planned_without_data(tmp_path):
    shutil.copy(REPOSITORY / "params.yaml", tmp_path)
    plan = TinyStudy(tmp_path).plan()
    assert plan["cells"]["total"] == 6 * 15 * 4
    assert plan["trainings"]["total"] == 6 * (13 * 6 + 2 * 5)


def test_a_shelf_bench_scene_with_no_mask_is_left_out(tmp_path):
    root = tmp_path / "shelf_bench"
    publishers.shelf_bench_publisher(root)
    scene = min(root.glob("ERS/scenes/*"))
    shutil.copy(scene, scene.with_stem("ERS_20090101_VV_074349"))
    study = new_study(tmp_path / "study", "shelf_bench")
    shutil.copytree(root, study.folder / "data" / "shelf_bench")
    said = study.command("ingest").err
    assert "ERS_20090101_VV_074349.tif has no mask, and is left out" in said
    assert "train 3 tiles in 3 scenes" in said
