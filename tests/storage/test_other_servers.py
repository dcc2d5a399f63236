"""S3 servers that are neither Amazon's nor MinIO."""

import pytest

from cryobench.config import S3Settings
from cryobench.core.errors import StoreError
from cryobench.runtime.doctor import probe
from cryobench.storage.bucket import CHECKSUM_VARIABLES, BucketStore, checksum_settings
from tests.support.buckets import CREDENTIALS, seaweed_server
from tests.support.servers import QuietFiles, serving
from tests.support.teams import add, table_in, use_remote


@pytest.fixture(autouse=True)
def _credentials(monkeypatch):
    for name, value in CREDENTIALS.items():
        monkeypatch.setenv(name, value)


def test_a_study_and_its_pinned_data_on_seaweedfs(study, tmp_path):
    study.run()
    with seaweed_server(tmp_path) as server:
        bucket = server.new_bucket()
        use_remote(study.folder, bucket)
        add(study, "lakes")
        study.data.rename(tmp_path / "so that it is pulled")
        study.change(**bucket.store_settings())
        said = study.command("doctor").out
        study.run()
        [theirs], [ours] = table_in(bucket), study.table()
    assert "gave back the 16.8 MB that were written" in said
    assert "has the pin of 26 files" in said
    assert theirs["data_pin"]
    assert theirs | {"data_pin": ""} == ours


def old_server(change=lambda content: content):
    """It refuses checksums that it does not know, as several real ones do."""
    objects = {}

    class Handler(QuietFiles):
        def answer(self, status, content=b""):
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content * (self.command != "HEAD"))

        def do_PUT(self):
            content = self.rfile.read(int(self.headers["Content-Length"]))
            if any("checksum" in name.lower() for name in self.headers):
                return self.answer(400, b"<Error><Code>InvalidArgument</Code></Error>")
            objects[self.path] = change(content)
            return self.answer(200)

        def do_GET(self):
            self.answer(200, b"<a/>" if "?" in self.path else objects[self.path])

        def do_DELETE(self):
            del objects[self.path]
            self.answer(204)

        do_HEAD = do_GET

    return serving(Handler), objects


def test_checksums_are_sent_only_if_the_user_asks(monkeypatch):
    server, objects = old_server()
    with server as endpoint:
        probe(BucketStore("s3://bucket", S3Settings(endpoint=endpoint)))
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        probe(BucketStore("s3://bucket", S3Settings()))
        monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
        with pytest.raises(StoreError, match="InvalidArgument"):
            probe(BucketStore("s3://bucket", S3Settings(endpoint=endpoint)))
    assert objects == {}


def test_amazon_keeps_its_checksums():
    assert checksum_settings(None) == checksum_settings("https://s3.eu-west-1.amazonaws.com") == {}
    assert checksum_settings("https://amazonaws.com.example.org").keys() == {*CHECKSUM_VARIABLES}


def test_the_probe_notices_a_server_that_keeps_other_bytes():
    server, objects = old_server(lambda content: b"3e8\r\n" + content)
    with server as endpoint, pytest.raises(StoreError, match="1,000 bytes, and gave back 1,005"):
        probe(BucketStore("s3://bucket", S3Settings(endpoint=endpoint)))
    assert objects == {}
