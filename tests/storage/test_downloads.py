import random
import shutil
from types import SimpleNamespace

import pytest

from cryobench.storage import downloads
from cryobench.storage.downloads import DownloadError, download
from tests.support.servers import QuietFiles, serving

PIECE = 2 * downloads.CHUNK


@pytest.fixture
def server(monkeypatch):
    """Sends at most `limit` bytes a request, then drops the connection."""
    monkeypatch.setattr(downloads, "RETRY_SECONDS", (0, 0))
    state = SimpleNamespace(
        content=random.Random(0).randbytes(5 * PIECE), etag='"1"', limit=None, answers=99, starts=[]
    )

    class Ranges(QuietFiles):
        def do_GET(self):
            if len(state.starts) >= state.answers:
                return self.send_error(404)
            resumes = self.headers["Range"] and self.headers["If-Range"] == state.etag
            start = int(self.headers["Range"][6:-1]) if resumes else 0
            state.starts.append(start)
            self.send_response(206 if resumes else 200)
            self.send_header("ETag", state.etag)
            self.send_header("Content-Length", str(len(state.content) - start))
            self.end_headers()
            return self.wfile.write(state.content[start:][: state.limit])

    with serving(Ranges) as state.url:
        yield state


def test_dropped_connections_are_resumed(server, tmp_path):
    server.limit = PIECE
    assert download(server.url, tmp_path, "file").read_bytes() == server.content
    assert server.starts == [n * PIECE for n in range(5)]


@pytest.mark.parametrize("changed", [False, True])
def test_a_later_run_resumes_unless_the_file_has_changed(server, tmp_path, changed):
    server.limit, server.answers = PIECE, 1
    with pytest.raises(DownloadError, match="HTTP 404"):
        download(server.url, tmp_path, "file")
    assert not list(tmp_path.rglob("file"))

    server.limit, server.answers = None, 99
    if changed:
        server.content, server.etag = server.content[::-1], '"2"'
    assert download(server.url, tmp_path, "file").read_bytes() == server.content
    assert server.starts == [0, 0 if changed else PIECE]


def test_a_server_that_never_delivers_is_given_up(server, tmp_path):
    server.limit = 0
    with pytest.raises(DownloadError, match="cannot download"):
        download(server.url, tmp_path, "file")
    assert len(server.starts) == 3


def test_free_space_is_checked_first(server, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10))
    with pytest.raises(DownloadError, match="GB is free"):
        download(server.url, tmp_path, "file")
