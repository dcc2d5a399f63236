from concurrent.futures import ThreadPoolExecutor

import pytest

from cryobench.core.errors import StoreError
from cryobench.storage import Record
from cryobench.storage.folder import FolderStore


def test_a_failed_write_leaves_the_old_file_and_no_scratch(tmp_path):
    store = FolderStore(tmp_path)
    store.write_bytes("a/file", b"old")

    def fail_midway():
        with store.writing("a/file") as scratch:
            scratch.write_bytes(b"ne")
            assert store.read_bytes("a/file") == b"old"
            raise OSError(28, "No space left on device")

    with pytest.raises(StoreError, match=r"cannot write .*file: No space left on device"):
        fail_midway()
    assert [(p.name, p.read_bytes()) for p in (tmp_path / "a").iterdir()] == [("file", b"old")]


def test_racing_writers_leave_one_whole_file(tmp_path):
    store, contents = FolderStore(tmp_path), [bytes([n]) * 500_000 for n in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda content: store.write_bytes("file", content), contents))
    assert store.read_bytes("file") in contents


@pytest.mark.parametrize("content", [b'{"format": 1', b"[]", b"{}", b"\xff"])
def test_a_damaged_record_is_named(tmp_path, content):
    (tmp_path / "record.json").write_bytes(content)
    with pytest.raises(StoreError, match=r"record\.json is damaged"):
        FolderStore(tmp_path).read("record.json", Record)
