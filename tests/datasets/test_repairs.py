"""The splits that cryobench cuts keep copies and overlaps on one side."""

import json
from collections import defaultdict
from itertools import product

import numpy as np
import pytest
from rasterio.transform import from_origin

from cryobench.config import SplitSettings
from cryobench.core.errors import DataError
from cryobench.datasets.inspection import InspectionCache
from cryobench.datasets.splits import cut_splits
from cryobench.datasets.survey import survey
from cryobench.experiment.ledger import Ledger, change_in
from tests.support.folders import UserFolder
from tests.support.studies import rewrite_record


@pytest.fixture
def folder(tmp_path):
    return UserFolder(tmp_path)


def at(col, row=0):
    """In pixels, of which an image has 8 a side."""
    return {"crs": "EPSG:32645", "transform": from_origin(4e5 + 10 * col, 3e6 - 10 * row, 10, 10)}


def cut(folder, **settings):
    manifest = survey(folder.study(**settings).datasets["own"], folder.root, InspectionCache())
    sides = {tile.sample: tile.roles or tile.split for tile in manifest.tiles}
    return sides, {found.code: found.message for found in manifest.findings}


def gathered(sides, part):
    found = defaultdict(set)
    for name, side in sides.items():
        found[name.split("_")[part]].add(side)
    return found


def test_a_cut_with_no_leak_is_the_seeded_one(folder):
    for n in range(10):
        folder.scenes([f"s{n}"], **at(8 * n))
    assert cut(folder) == (cut_splits([f"s{n}" for n in range(10)], ["train"], SplitSettings()), {})


@pytest.mark.parametrize("split", [{}, {"seed": 1}, {"folds": 3}, {"test": "p0_a"}])
def test_copies_and_overlaps_move_together(folder, split):
    for n in range(8):
        image, mask = folder.scenes([f"p{n}_a"], **at(20 * n))[f"p{n}_a"]
        folder.scenes([f"p{n}_beside"], **at(20 * n + 6))
        folder.scenes([f"p{n}_turned"], np.rot90(image), np.rot90(mask), **at(20 * n, 50))
    sides, findings = cut(folder, split=split)
    assert {len(own) for own in gathered(sides, 0).values()} == {1}
    assert list(findings) == ["split"]
    assert "test" not in split or sides["p0_turned"] == "test"


@pytest.mark.parametrize("settings", [{}, {"group": "^[a-z]+"}, {"split": {"by": "date"}}])
def test_two_glaciers_are_cut_by_date(folder, settings):
    for name, col in ("imja", 0), ("rolpa", 99):
        folder.scenes([f"{name}_{year}-08-01" for year in range(2011, 2021)], **at(col))
    sides, findings = cut(folder, **settings)
    expected = ["train"] * 7 + ["val", "test", "test"]
    assert [own for _, own in sorted(gathered(sides, 1).items())] == [{s} for s in expected]
    assert list(findings) == ["known place"]
    assert "new dates of a known place" in findings["known place"]


def test_a_cut_by_date_needs_dates(folder):
    folder.scenes(["a_2019-08-01", "a_2020-08-01", "a_2021-08-01", "b"])
    with pytest.raises(DataError, match=r"b\.tif must have one date"):
        cut(folder, split={"by": "date"})


def test_a_test_folder_of_other_ground_is_not_called_known(folder):
    folder.scenes([f"a_{year}-08-01" for year in range(2011, 2016)], prefix="train/", **at(0))
    folder.scenes(["b_2012-08-01"], prefix="test/", **at(99))
    sides, findings = cut(folder, images="{split}/images/*.tif", masks="{split}/masks/*.tif")
    assert (sides["a_2015-08-01"], findings) == ("val", {})


@pytest.mark.parametrize("shape", [(2, 20), (8, 8)])
def test_overlapping_chips_are_cut_in_strips(folder, shape):
    corners = {f"c_{r}_{c}": (4 * c, 4 * r) for r, c in product(*map(range, shape))}
    for name, corner in corners.items():
        folder.scenes([name], **at(*corner))
    sides, findings = cut(folder)
    for one, other in product(sides, repeat=2):
        apart = np.abs(np.subtract(corners[one], corners[other])).max()
        assert apart >= 8 or sides[one] == sides[other]
    assert {*sides.values()} == {"train", "val", "test"}
    assert [*sides.values()].count("train") >= 0.4 * len(corners)
    assert list(findings) == ["split"]


def test_a_store_of_earlier_rules_says_why_its_splits_differ(folder, monkeypatch):
    folder.scenes([f"a_{year}-08-01" for year in range(2011, 2021)], **at(0))
    with monkeypatch.context() as earlier:
        earlier.setattr("cryobench.datasets.repairs._crossing", lambda *_: [])
        folder.manifest()
    [path] = folder.root.glob("*/manifests/*.json")
    rewrite_record(path, json.loads(path.read_text()) | {"reader_version": 2})
    ledger = Ledger(folder.study())
    assert "its splits differ, as the rules" in change_in(ledger, ledger.data("own"))
