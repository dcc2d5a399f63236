"""The overwrite guard, on files that are known byte for byte."""

import errno

import pytest

from cryobench.config import S3Settings
from cryobench.core.errors import DataError, StoreError
from cryobench.storage.bucket import BucketStore
from cryobench.storage.folder import FolderStore
from cryobench.storage.guard import OverwriteGuard, write_views


def contents(files, folder=""):
    names = (name.removeprefix(folder) for name in files.sizes(folder.rstrip("/")))
    return {n: files.read_bytes(folder + n).decode() for n in names if not n.startswith(".")}


def write(folder, texts, force=False, source=""):
    guard = OverwriteGuard(folder, "set", force, source=source, of_another="of another map")
    with guard.replacing() as (_, made):
        for name, text in texts.items():
            (made / name).write_text(text)
    return contents(FolderStore(folder))


def test_only_what_it_wrote_from_the_same_source_is_replaced(tmp_path):
    write(tmp_path, {"a.txt": "1"})
    assert write(tmp_path, {"a.txt": "2"}) == {"a.txt": "2"}
    with pytest.raises(DataError, match="is of another map"):
        write(tmp_path, {"a.txt": "3"}, source="other")
    (tmp_path / "b.txt").write_text("hers")
    with pytest.raises(DataError, match=r"b\.txt exists, and is not from this command"):
        write(tmp_path, {"a.txt": "3", "b.txt": "3"})
    assert contents(FolderStore(tmp_path)) == {"a.txt": "2", "b.txt": "hers"}


def test_force_keeps_each_version_of_hers(tmp_path):
    write(tmp_path, {"a.txt": "1"})
    for text in ("first", "second", "first"):
        (tmp_path / "a.txt").write_text(text)
        with pytest.raises(DataError, match="was edited"):
            write(tmp_path, {"a.txt": "2"})
        found = write(tmp_path, {"a.txt": "2"}, force=True)
    assert found == {"a.txt": "2", "kept/a.txt": "first", "kept/a.2.txt": "second"}


def test_what_a_new_set_lacks_is_neither_lost_nor_left_to_mislead(tmp_path):
    write(tmp_path, {"a.txt": "1", "b.txt": "1", "c.txt": "1"})
    (tmp_path / "c.txt").write_text("hers")
    assert write(tmp_path, {"a.txt": "2"}) == {"a.txt": "2", "kept/b.txt": "1", "c.txt": "hers"}


def test_a_file_that_appears_during_the_work_is_not_replaced(tmp_path):
    def race():
        with OverwriteGuard(tmp_path, "set").replacing() as (_, made):
            (made / "a.txt").write_text("ours")
            (tmp_path / "a.txt").write_text("hers")

    with pytest.raises(DataError, match="exists"):
        race()
    assert contents(FolderStore(tmp_path)) == {"a.txt": "hers"}


def test_a_failed_write_names_the_folder_and_the_reason_and_loses_nothing(tmp_path):
    def fail():
        with OverwriteGuard(tmp_path, "set").replacing() as (_, made):
            (made / "a.txt").write_text("2")
            raise OSError(errno.ENOSPC, "No space left on device")

    write(tmp_path, {"a.txt": "1"})
    with pytest.raises(StoreError) as raised:
        fail()
    assert str(raised.value) == f"cannot write in {tmp_path}: No space left on device"
    assert contents(FolderStore(tmp_path)) == {"a.txt": "1"}


@pytest.mark.parametrize("kind", ["folder", "bucket"])
def test_a_report_replaces_and_removes_only_its_own_files(kind, tmp_path, request):
    store = FolderStore(tmp_path)
    if kind == "bucket":
        bucket = request.getfixturevalue("bucket")
        store = BucketStore(f"s3://{bucket.name}/runs", S3Settings(endpoint=bucket.endpoint))
    names = "methods.md", "results.csv", "figures/old.svg", "figures/retouched.svg"
    write_views(store, "report/", dict.fromkeys(names, b"1"))
    for name in ("methods.md", "figures/retouched.svg", "figures/mine.png"):
        store.write_bytes(f"report/{name}", b"hers")
    for _ in range(2):
        write_views(store, "report/", dict.fromkeys(names[:2], b"2"))
    assert contents(store, "report/") == {
        **dict.fromkeys(("methods.md", "results.csv"), "2"),
        **dict.fromkeys(("kept/methods.md", "figures/retouched.svg", "figures/mine.png"), "hers"),
    }
