"""What ingest leaves for later stages, so that they need not read every file again."""

import os
import shutil
from collections import Counter

import numpy as np
import pytest

from cryobench import stages
from cryobench.core.errors import DataError
from cryobench.datasets import inspection, pairs, spool
from cryobench.experiment import ledger
from cryobench.experiment.ledger import Ledger, change_in
from cryobench.runtime import cleaning
from tests.support.folders import UserFolder

ANY_FILES = {"images": "images/*", "masks": "masks/{stem}.tif"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(inspection, "SETTLED_AFTER_NS", 0)
    monkeypatch.setattr(spool, "LEAST_FREE_BYTES", 0)
    return UserFolder(tmp_path)


@pytest.fixture
def opened(monkeypatch):
    """How often each mask was."""
    found, real = Counter(), pairs.open_layer
    monkeypatch.setattr(pairs, "open_layer", lambda p, *x: found.update([p.stem]) or real(p, *x))
    return found


def spooled(study):
    return sorted(path for path in (study.store.folder / spool.SPOOLS).rglob("*") if path.is_file())


def assert_patched(folder, written):
    found = folder.pixels()
    assert found.keys() == written.keys()
    for name, (image, mask) in written.items():
        np.testing.assert_array_equal(found[name].image[0], image)
        np.testing.assert_array_equal(found[name].labels, mask)
    assert not spooled(folder.study())


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "float64"])
def test_each_file_is_decoded_once_by_ingest_its_audit_and_patch(folder, opened, dtype):
    mask = np.uint8(np.hypot(*np.ogrid[-32:32, -35:35]) < 20)
    written = {}
    for number, name in enumerate("abcd"):
        written |= folder.scenes(name, (1 + number + 9 * mask).astype(dtype), mask)
    assert_patched(folder, written)
    assert opened == dict.fromkeys("abcd", 1)


@pytest.mark.parametrize("damage", ["a byte", "cut", "empty", "gone"])
def test_a_damaged_tile_is_decoded_again(folder, opened, damage):
    written = folder.scenes("abcdef")
    stages.ingest(study := folder.study())
    content = (path := spooled(study)[2]).read_bytes()
    changed = bytes([content[0] ^ 1]) + content[1:]
    path.write_bytes({"a byte": changed, "cut": content[:-3]}.get(damage, b""))
    if damage == "gone":
        path.unlink()
    assert_patched(folder, written)
    assert set(opened.values()) == {1, 2}


@pytest.mark.parametrize("has_cache", [True, False])
def test_patch_refuses_a_file_that_was_edited_though_it_has_the_old_pixels(folder, has_cache):
    folder.scenes("abc")
    stages.ingest(study := folder.study())
    assert len(spooled(study)) == 3
    folder.scenes("b")
    if not has_cache:
        study.store.delete(inspection.cache_name(study.datasets["own"]))
    with pytest.raises(DataError, match="b has changed or gone since ingest"):
        stages.patch(study)


def test_nothing_is_left_that_patch_will_not_take(folder, monkeypatch):
    folder.scenes("abc")
    folder.manifest()
    (folder.root / "images/a.tif").touch()
    stages.ingest(study := folder.study())
    assert not spooled(study)

    folder.scenes("de")
    folder.write("masks/e.tif", np.full((8, 8), 7, np.uint8))
    with pytest.raises(DataError, match="undeclared"):
        stages.ingest(study)
    assert not spooled(study)

    folder.scenes("e")
    stages.ingest(study)
    assert spooled(study)
    cleaning.remove_unused(study, cleaning.usage(study))
    assert not spooled(study)

    monkeypatch.setattr(spool, "LEAST_FREE_BYTES", 10**18)
    folder.scenes("f")
    stages.ingest(study)
    assert not spooled(study)


def test_each_try_of_other_settings_replaces_the_last_ones_tiles(folder):
    folder.scenes("abc")
    for scale in 2, 3, 4:
        stages.ingest(study := folder.study(scale=scale))
    assert len(spooled(study)) == 3


def change(study):
    return change_in(own := Ledger(study), own.data("own"))


def test_files_that_are_as_they_were_need_no_survey(folder, monkeypatch):
    folder.scenes("abc")
    stages.ingest(study := folder.study())
    (folder.root / "notes.txt").write_text("elsewhere")
    monkeypatch.setattr(ledger, "survey", None)
    assert change(study) == ""


def backdated(folder):
    stat = (mask := folder.root / "train/masks/b.tif").stat()
    shutil.copyfile(folder.root / "train/masks/a.tif", mask)
    os.utime(mask, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def with_sidecar(folder):
    band = '<PAMRasterBand band="1"><NoDataValue>9</NoDataValue></PAMRasterBand>'
    (folder.root / "train/images/a.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (backdated, "in b"),
        (with_sidecar, "in a"),
        (lambda folder: folder.scenes("z", prefix="train/"), "in z"),
        (lambda folder: folder.scenes("y", prefix="test/"), "in y"),
        (
            lambda folder: folder.scenes("y", prefix="test/", suffix="png"),
            "it can no longer be read; `cryobench ingest` says why",
        ),
        (lambda folder: (folder.root / "train/images/c.tif").unlink(), "in c"),
    ],
)
def test_a_snapshot_hides_no_change(folder, edit, said):
    for number, name in enumerate("abcdef"):
        image = np.arange(64, dtype=np.uint8).reshape(8, 8) * (number + 1)
        folder.scenes(name, image, prefix="train/")
    study = folder.study(images="{split}/images/*.tif", masks="{split}/masks/*.tif")
    stages.ingest(study)
    assert Ledger(study).is_as_ingested("own")
    edit(folder)
    assert change(study) == said


def test_flags_that_come_to_the_next_folder_are_seen(folder):
    for name in "abc":
        folder.write(f"R10m/{name}_B03_10m.tif", folder.rng.integers(1, 999, (8, 8), np.uint16))
        folder.write(f"masks/{name}.tif", np.eye(8, dtype=np.uint8))
    stages.ingest(study := folder.study(images="R10m/*_B03_10m.tif", bands=["B3"]))
    assert Ledger(study).is_as_ingested("own")
    folder.write("R20m/b_SCL_20m.tif", np.uint8(np.where(np.tri(8), 4, 9)))
    assert change(study) == "in b"


def test_a_new_pin_needs_a_new_ingest(folder):
    folder.scenes("abc")
    stages.ingest(study := folder.study())
    (folder.root / "data.dvc").write_text("outs: [{path: data, hash: md5, md5: 0a.dir}]")
    assert not Ledger(study).is_as_ingested("own")


def test_a_change_behind_a_vrt_is_seen(folder):
    folder.scenes("abc")
    (folder.root / "images").rename(folder.root / "pixels")
    (folder.root / "images").mkdir()
    for name in "abc":
        (folder.root / f"images/{name}.vrt").write_text(
            '<VRTDataset rasterXSize="8" rasterYSize="8"><VRTRasterBand dataType="Byte" band="1">'
            f'<SimpleSource><SourceFilename relativeToVRT="1">../pixels/{name}.tif</SourceFilename>'
            "</SimpleSource></VRTRasterBand></VRTDataset>"
        )
    stages.ingest(study := folder.study(**ANY_FILES))
    folder.write("pixels/b.tif", np.full((8, 8), 3, np.uint8))
    assert change(study) == "in b"


def test_a_file_that_comes_during_ingest_is_seen(folder, monkeypatch):
    folder.scenes("abc")
    real = pairs.open_layer
    with monkeypatch.context() as patched:
        patched.setattr(pairs, "open_layer", lambda *x: folder.scenes([x[0].stem * 2]) and real(*x))
        stages.ingest(study := folder.study())
    assert change(study) == "in aa, bb, cc"


@pytest.mark.parametrize("offset", [0, 10**7])
def test_a_contrast_is_the_gap_of_two_means_over_their_pooled_deviation(offset):
    rng = np.random.default_rng(0)
    labels = rng.choice([0, 1, 2, 3, 255], 500, p=[0.4, 0.3, 0.19, 0.01, 0.1])
    values = np.float32(offset + rng.integers(0, 9, (2, 500)) + [[3], [-5]] * (labels == 1))
    found = inspection._contrasts(values, labels, 4)
    for index in range(3):
        inside = values[:, labels == index].astype(float)
        outside = values[:, (labels != index) & (labels < 4)].astype(float)
        spread = np.sqrt((inside.var(axis=1) + outside.var(axis=1)) / 2)
        gap = inside.mean(axis=1) - outside.mean(axis=1)
        assert found[index] == pytest.approx(gap / spread, abs=1e-3)
    assert found[3] is None
