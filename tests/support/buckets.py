"""Loopback S3 servers: MinIO if it is on the path and otherwise moto, and SeaweedFS."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import boto3
import pytest

CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "cryobench-test",
    "AWS_SECRET_ACCESS_KEY": "only-for-the-loopback-server",
    "AWS_DEFAULT_REGION": "us-east-1",
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass
class Bucket:
    endpoint: str
    checks_secrets: bool
    name: str = ""

    @cached_property
    def client(self):
        key, secret, region = CREDENTIALS.values()
        session = boto3.Session(key, secret, region_name=region)
        return session.client("s3", endpoint_url=self.endpoint)

    def new_bucket(self):
        bucket = Bucket(self.endpoint, self.checks_secrets, f"test-{uuid.uuid4().hex[:12]}")
        self.client.create_bucket(Bucket=bucket.name)
        return bucket

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.name, Prefix=prefix
        )
        return [entry["Key"] for page in pages for entry in page.get("Contents", ())]

    def store_settings(self):
        return {"store": f"s3://{self.name}/runs", "s3": {"endpoint": self.endpoint}}


@contextmanager
def s3_server(folder):
    port, minio = free_port(), shutil.which("minio")
    assert minio or not os.environ.get("CRYOBENCH_REQUIRE_MINIO"), "minio is not on the path"
    if minio:
        command = [minio, "server", folder / "data", "--certs-dir", folder / "certs", "--quiet"]
        command += [
            "--address",
            f"127.0.0.1:{port}",
            "--console-address",
            f"127.0.0.1:{free_port()}",
        ]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    environment = os.environ | {
        "MINIO_ROOT_USER": CREDENTIALS["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": CREDENTIALS["AWS_SECRET_ACCESS_KEY"],
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    with _started(command, environment, port, folder):
        yield Bucket(f"http://127.0.0.1:{port}", bool(minio))


@contextmanager
def seaweed_server(folder):
    """The server that Kubeflow's own manifests bundle."""
    if not (weed := shutil.which("weed")):
        assert not os.environ.get("CRYOBENCH_REQUIRE_SEAWEEDFS"), "weed is not on the path"
        pytest.skip("weed is not on the path")
    keys = dict(zip(("accessKey", "secretKey"), CREDENTIALS.values(), strict=False))
    user = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    parts = "master", "volume", "filer", "s3"
    ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
    options = ports | {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1"}
    options |= {"master.telemetry": "false", "master.volumeSizeLimitMB": 64, "volume.max": 200}
    options |= {"s3": "true", "s3.config": folder / "s3.json", "s3.port.iceberg": 0}
    command = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
    with _started(command, os.environ, ports["s3.port"], folder):
        yield Bucket(f"http://127.0.0.1:{ports['s3.port']}", True)


@contextmanager
def _started(command, environment, port, folder):
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            _wait_for(port, process, folder / "log")
            yield
        finally:
            process.kill()


def _wait_for(port, process, log):
    for _ in range(600):
        assert process.poll() is None, log.read_text()
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    raise TimeoutError(log.read_text())
