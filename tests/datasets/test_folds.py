"""How folds are cut. tests/stages/test_cross_validation.py trains on them."""

import shutil
from collections import Counter

import numpy as np
import pytest
from scipy.ndimage import binary_dilation

from cryobench.config import SplitSettings
from cryobench.core.errors import DataError
from cryobench.core.labels import IGNORED
from cryobench.core.tiling import Box
from cryobench.datasets.manifest import Tile
from cryobench.datasets.patches import Patches
from cryobench.datasets.splits import cut_folds
from cryobench.datasets.synthetic import write_lakes
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study
from tests.fakes import publishers
from tests.support.studies import LAKES, TinyStudy

FILLER = dict.fromkeys(["dtype", "image_hash", "label_hash"], "")


def tiles_of(sizes, has_lake=lambda group: True):
    return [
        Tile(
            **dict.fromkeys(["name", "scene", "sample"], f"{group}_{number}"),
            group=f"g{group}",
            split="train",
            found_in="train",
            box=Box(0, 0, 8, 8),
            class_pixels=(60, 4 * has_lake(group)),
            **FILLER,
        )
        for group, size in enumerate(sizes)
        for number in range(size)
    ]


def manifest_of(study, dataset="lakes"):
    opened = Study.from_file(study.params)
    return opened.store, Ledger(opened).data(dataset).manifest


@pytest.mark.parametrize(("groups", "folds"), [(3, 3), (4, 2), (5, 2), (7, 3), (21, 5), (100, 10)])
def test_each_group_is_tested_once_and_is_whole_in_every_fold(groups, folds):
    sizes = np.random.default_rng(groups).integers(1, 9, groups)
    cut = cut_folds(tiles_of(sizes), SplitSettings(folds=folds), are_blocks=False)
    assert len(cut) == sizes.sum()
    roles = {(tile.group, tile.roles) for tile in cut}
    assert len(roles) == groups
    assert all(own.count("test") == 1 and own.count("val") <= 1 for _, own in roles)
    for fold in range(folds):
        found = Counter(own[fold] for _, own in roles)
        assert found["test"] in (groups // folds, -(-groups // folds))
        assert found["val"] == max(1, int(groups / 10 + 0.5))
        assert found["train"] >= 1


def test_the_seed_and_not_the_order_of_files_decides():
    def cut(tiles, seed):
        return cut_folds(tiles, SplitSettings(folds=3, seed=seed), are_blocks=False)

    tiles = tiles_of([1] * 12)
    assert cut(tiles, 0) == cut(tiles[::-1], 0) != cut(tiles, 1)


@pytest.mark.parametrize("seed", range(5))
def test_every_fold_validates_on_a_class_that_few_groups_have(seed):
    tiles = tiles_of([1] * 12, has_lake=lambda group: group < 7)
    cut = cut_folds(tiles, SplitSettings(folds=3, seed=seed), are_blocks=False)
    assert all(any(t.class_pixels[1] for t in cut if t.roles[f] == "val") for f in range(3))


@pytest.mark.parametrize(("groups", "folds", "fewest"), [(4, 5, 5), (3, 2, 4), (1, 3, 3)])
def test_too_few_groups(groups, folds, fewest):
    with pytest.raises(DataError, match=f"at least {fewest} groups with labels, and there are"):
        cut_folds(tiles_of([2] * groups), SplitSettings(folds=folds), are_blocks=False)


def test_a_scene_in_two_groups_is_refused():
    tiles = [tile.model_copy(update={"scene": "one"}) for tile in tiles_of([1] * 4)]
    with pytest.raises(DataError, match="scene one lies in the groups"):
        cut_folds(tiles, SplitSettings(folds=3), are_blocks=False)


@pytest.fixture
def lone(study):
    """One scene of 200 px, and so 16 blocks of 50."""
    shutil.rmtree(study.data)
    write_lakes(study.data, {"train": 1}, side=200)
    return study


@pytest.mark.parametrize(("folds", "gap", "used"), [(4, None, 12), (3, 20, 20), (5, 0, 0)])
def test_a_lone_scene_gives_no_label_within_the_gap_of_a_test_block(lone, folds, gap, used):
    lone.change(datasets={"lakes": LAKES | {"split": {"folds": folds, "gap": gap}}})
    assert "in every fold, train and test are neighbouring blocks" in lone.command("ingest").err
    lone.command("patch")
    store, manifest = manifest_of(lone)

    def labelled(view, *splits):
        found = np.zeros((200, 200), bool)
        for split in splits:
            patches = Patches(store, view, split)
            for tile in patches.tiles:
                found[tile.box.slices] = patches.read(tile).labels != IGNORED
        return found

    tests = [labelled(view, "test") for view in manifest.views]
    assert (np.sum(tests, axis=0) == 1).all()
    for view, test in zip(manifest.views, tests, strict=True):
        near = binary_dilation(test, np.ones((2 * used + 1,) * 2))
        assert (labelled(view, "train", "val") == ~near).all()
    # The gap of one fold does not stay in the patches.
    assert labelled(manifest.seen_as("all"), "train").all()
    if folds == 4:
        assert tests[1][50:100].all()


def test_another_gap_is_another_training(lone):
    def keys(gap):
        lone.change(datasets={"lakes": LAKES | {"split": {"folds": 4, "gap": gap}}})
        lone.command("ingest")
        return {job.key for job in lone.results()[0].candidates.values()}

    assert len(keys(0) | keys(5) | keys(6)) == 12


@pytest.mark.parametrize(
    ("split", "said"),
    [
        ({"folds": 1}, "split.folds: should be greater than or equal to 2"),
        ({"folds": 3, "test": "a"}, "remove `val` and `test`"),
        ({"gap": 3}, "set `folds` too"),
        ({"fold": 3}, "folds"),
        ({"folds": 17}, "17 folds take at least 17 blocks"),
        ({"folds": 4, "gap": 25}, "Use at most 24"),
    ],
)
def test_what_cannot_be_cut_is_explained(lone, split, said):
    lone.change(datasets={"lakes": LAKES | {"split": split}})
    assert said in lone.command("ingest", status=2).err


def test_a_copy_is_found_in_the_fold_that_it_leaks_into(study, monkeypatch):
    # As in a built-in dataset, whose cut is never repaired.
    monkeypatch.setattr("cryobench.datasets.repairs._crossing", lambda *_: [])
    for kind in ("images", "masks"):
        for number, path in enumerate(sorted((study.data / "train" / kind).iterdir())):
            shutil.copy(path, path.with_name(f"twin{number}.tif"))
    study.change(datasets={"lakes": LAKES | {"split": {"folds": 3}}})
    study.command("ingest")
    _, manifest = manifest_of(study)
    misleading = [found.message for found in manifest.diagnostics if found.severity == "misleading"]
    for number, view in enumerate(manifest.views, 1):
        trained = {tile.image_hash for tile in view.split("train")}
        copies = sum(tile.image_hash in trained for tile in view.split("test"))
        said = f"leak: {copies} of 7 test images are identical to a train image"
        [where] = [message.partition(said)[0] for message in misleading if said in message]
        assert str(number) in where or "every" in where


def test_a_built_in_dataset_takes_a_split_and_nothing_else(tmp_path):
    publishers.gsdd(tmp_path / "data" / "gsdd")
    study = TinyStudy(tmp_path)
    study.params.write_text("grid: {datasets: gsdd, encoders: unet}")
    assert "are cut anew" not in study.command("ingest").err
    said = study.command("ingest", "--set", "datasets.gsdd.split.folds=3").err
    assert "each tested once in 3 folds" in said
    assert "it is cross-validated" in said
    assert (
        "did you mean"
        in study.command("plan", "--set", "datasets.gsd.split.folds=3", status=2).err.lower()
    )
    said = study.command("plan", "--set", "datasets.gsdd.split.fold=3", status=2).err
    assert "datasets.gsdd.split: unknown key" in said


@pytest.mark.parametrize(("scenes", "is_warned"), [(4, True), (5, False)])
def test_thin_validation_is_warned_of(study, scenes, is_warned):
    shutil.rmtree(study.data)
    write_lakes(study.data, {"train": 4, "val": scenes, "test": 1}, side=32)
    warning = f"validation rests on {scenes} scenes"
    assert (warning in study.command("ingest").err) == is_warned
    assert (warning in study.command("plan").out) == is_warned
