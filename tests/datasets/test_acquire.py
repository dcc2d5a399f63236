import io
import shutil
import tarfile
import zipfile
from types import SimpleNamespace

import pytest

from cryobench.core.errors import DataError
from cryobench.datasets.builtin import BUILT_IN
from cryobench.storage import downloads
from cryobench.storage.downloads import unpack
from tests.datasets.test_builtin import pack, point_at
from tests.fakes import publishers
from tests.support.servers import serving_folder


@pytest.fixture
def served(tmp_path, monkeypatch):
    """GLID's archive and CaFFe's, whose checksum is not known."""
    (tmp_path / "study").mkdir()
    monkeypatch.chdir(tmp_path / "study")
    with serving_folder(tmp_path) as address:
        for name, write in [
            ("glid", publishers.glid_authors),
            ("caffe", publishers.caffe_publisher),
        ]:
            write(tmp_path / f"{name} tree")
            pack(name, tmp_path / f"{name} tree", tmp_path / name)
            point_at(monkeypatch, name, tmp_path / name, f"{address}/{name}")
        yield tmp_path


def test_a_download_with_another_checksum_is_refused_but_kept(served, cli):
    (served / "glid tree/GLID/README").write_text("packed anew")
    shutil.make_archive(served / "glid/GLID", "gztar", served / "glid tree")
    outcome = cli("data", "add", "glid")
    assert (outcome.status, (served / "study/data").exists()) == (2, False)
    accepted = cli("data", "add", "glid", "--from", outcome.err.split("--from ")[1].strip())
    assert accepted.status == 0
    assert "may not be the benchmark's data" in accepted.err


def test_a_checksum_recorded_on_first_use_guards_the_next(served, cli):
    assert cli("data", "add", "caffe").status == 0
    shutil.rmtree("data")
    with zipfile.ZipFile(served / "caffe/data_raw.zip", "a") as archive:
        archive.writestr("new", "")
    assert "but the one in data.checksums.json is" in cli("data", "add", "caffe").err


def test_adding_again_changes_and_downloads_nothing(served, cli):
    archive = shutil.copy(served / "glid/GLID.tar.gz", served)
    assert cli("data", "add", "glid").status == 0
    (served / "glid/GLID.tar.gz").unlink()
    assert cli("data", "add", "glid").status == 0
    assert cli("data", "add", "glid", "--from", archive).status == 0


def test_free_disk_is_checked_before_the_download(served, cli, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    (served / "glid/GLID.tar.gz").unlink()
    assert "GB is free" in cli("data", "add", "glid").err


def test_another_datasets_files_are_refused(served, cli):
    outcome = cli("data", "add", "glid", "--from", served / "caffe/data_raw.zip")
    assert "these files are not glid, whose layout is" in outcome.err
    assert not (served / "study/data").exists()


def test_a_dataset_with_no_download_says_where_to_get_it(served, cli):
    assert BUILT_IN["shelf_bench"].card.source in cli("data", "add", "shelf_bench").err


def tar_of(path, name, content=b"x", **attributes):
    member = tarfile.TarInfo(name)
    member.size = len(content)
    for attribute, value in attributes.items():
        setattr(member, attribute, value)
    with tarfile.open(path, "w:gz") as archive:
        archive.addfile(member, io.BytesIO(content))


def zip_of(path, name, content=b"x"):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)


@pytest.mark.parametrize("write", [tar_of, zip_of])
@pytest.mark.parametrize(
    "name", ["../escaped", "a/../../escaped", "{outside}/escaped", "..\\escaped"]
)
def test_nothing_is_unpacked_outside_the_folder(tmp_path, write, name):
    write(tmp_path / "archive", name.format(outside=tmp_path))
    with pytest.raises(DataError, match="outside its folder"):
        unpack([tmp_path / "archive"], tmp_path / "target")
    assert [path.name for path in tmp_path.iterdir()] == ["archive"]


def test_links_are_refused(tmp_path):
    tar_of(tmp_path / "archive", "link", b"", type=tarfile.SYMTYPE, linkname="..")
    with pytest.raises(DataError, match="link or device"):
        unpack([tmp_path / "archive"], tmp_path / "target")


@pytest.mark.parametrize("write", [tar_of, zip_of])
def test_an_archive_that_expands_too_far_is_refused_before_it_is_written(
    tmp_path, monkeypatch, write
):
    monkeypatch.setattr(downloads, "ALWAYS_ALLOWED_BYTES", 10**6)
    write(tmp_path / "archive", "zeros", bytes(10**7))
    with pytest.raises(DataError, match="unpacks to more than"):
        unpack([tmp_path / "archive"], tmp_path / "target")
    assert not (tmp_path / "target").exists()


@pytest.mark.parametrize("file", ["glid/GLID.tar.gz", "caffe/data_raw.zip"])
@pytest.mark.parametrize("damage", [lambda b: b[:-3000], lambda b: b[:9000] + b"\0\1" + b[9002:]])
def test_a_damaged_archive_is_refused(served, file, damage):
    (served / file).write_bytes(damage((served / file).read_bytes()))
    with pytest.raises(DataError, match="not a whole ZIP or tar archive"):
        unpack([served / file], served / "target")
