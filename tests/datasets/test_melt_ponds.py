import hashlib
from dataclasses import replace

import numpy as np
import pytest

from cryobench.datasets import registry
from cryobench.datasets.builtin.melt_ponds import DATASET as MELT_PONDS
from cryobench.datasets.declaration import Download
from tests.support.folders import all_pixels, patched, study_of
from tests.support.servers import serving_folder


@pytest.fixture
def publisher(tmp_path, monkeypatch):
    """Stacks in the publisher's layout, served from loopback in place of the real ones."""
    folder = tmp_path / "publisher"
    folder.mkdir()
    rng = np.random.default_rng(0)
    for split, number in [("train", 4), ("test", 2)]:
        np.save(folder / f"{split}_images.npy", rng.integers(0, 256, (number, 6, 6), np.uint8))
        np.save(folder / f"{split}_masks.npy", rng.integers(0, 3, (number, 6, 6), np.uint8))
    monkeypatch.chdir(tmp_path)
    with serving_folder(folder) as address:
        downloads = tuple(
            Download(
                path.name,
                f"{address}/{path.name}",
                "sha256:" + hashlib.sha256(path.read_bytes()).hexdigest(),
            )
            for path in sorted(folder.iterdir())
        )
        fake = replace(MELT_PONDS, card=replace(MELT_PONDS.card, downloads=downloads))
        monkeypatch.setitem(registry.BUILT_IN, "melt_ponds", fake)
        yield folder


@pytest.mark.parametrize("source", [[], ["--from", "publisher"]])
def test_add_then_read(publisher, tmp_path, cli, source):
    assert cli("data", "add", "melt_ponds", *source).status == 0
    pixels = all_pixels(study_of(tmp_path, "melt_ponds"))["test_01"]
    np.testing.assert_array_equal(pixels.image[0], np.load(publisher / "test_images.npy")[1])
    np.testing.assert_array_equal(pixels.labels, np.load(publisher / "test_masks.npy")[1])


@pytest.mark.parametrize("source", [[], ["--from", "publisher"]])
def test_a_wrong_checksum_is_refused_and_nothing_of_it_stays(publisher, tmp_path, cli, source):
    (publisher / "test_images.npy").write_text("<html>Sign in</html>")
    outcome = cli("data", "add", "melt_ponds", *source)
    assert outcome.status == 2
    assert "test_images.npy has the checksum" in outcome.err
    assert not (tmp_path / "data/melt_ponds").exists()


def test_a_failed_download_suggests_from(publisher, cli):
    (publisher / "test_masks.npy").unlink()
    assert "pass --from" in cli("data", "add", "melt_ponds").err


def test_a_file_that_the_user_edited_is_kept(publisher, tmp_path, cli):
    cli("data", "add", "melt_ponds")
    (tmp_path / "data/melt_ponds/train_masks.npy").write_text("my corrections")
    assert "Move it away first" in cli("data", "add", "melt_ponds", "--from", publisher).err
    assert (tmp_path / "data/melt_ponds/train_masks.npy").read_text() == "my corrections"


def test_the_real_files_have_the_class_shares_of_their_source(
    real_data, tmp_path, cli, monkeypatch
):
    source = real_data("sea_ice_tir").resolve()
    monkeypatch.chdir(tmp_path)
    assert cli("data", "add", "melt_ponds", "--from", source).status == 0
    manifest = patched(study_of(tmp_path, "melt_ponds"))
    assert [len(manifest.split(split)) for split in ("train", "val", "test")] == [10, 1, 10]
    pixels = np.sum([tile.class_pixels for tile in manifest.split("test")], axis=0)
    assert 100 * pixels / pixels.sum() == pytest.approx([10.9, 64.8, 24.3], abs=0.05)
