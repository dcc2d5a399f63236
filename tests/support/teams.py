"""A study whose data is pinned in a bucket, as a team's is."""

import csv
import hashlib
import io

from tests.support.buckets import CREDENTIALS
from tests.support.studies import run_cli, without_timing

PINNED_IMAGE = f"registry.example.org/cryobench@sha256:{hashlib.sha256(b'image').hexdigest()}"
SECRETS = {"bucket-keys": CREDENTIALS, "wandb-key": {"WANDB_API_KEY": "k" * 40}}


def use_remote(folder, bucket):
    (folder / ".dvc").mkdir(exist_ok=True)
    (folder / ".dvc/config").write_text(
        "[core]\nremote = team\nanalytics = false\ncheck_update = false\n"
        f"['remote \"team\"']\nurl = s3://{bucket.name}/dvc\nendpointurl = {bucket.endpoint}\n"
    )


def add(study, name, *arguments):
    outcome = run_cli("data", "add", name, "--params", study.params, *arguments)
    assert outcome.status == 0, outcome.err
    return outcome


def move_to_cluster(study, bucket):
    """Of a study whose data is pinned. A remote is laid out as DVC's cache is."""
    use_remote(study.folder, bucket)
    cache = study.folder / ".dvc/cache"
    for path in cache.glob("files/md5/*/*"):
        key = f"dvc/{path.relative_to(cache)}"
        bucket.client.put_object(Bucket=bucket.name, Key=key, Body=path.read_bytes())
    cluster = {"image": PINNED_IMAGE, "s3_secret": "bucket-keys", "gpu_count": 0}
    study.change(**bucket.store_settings(), cluster=cluster)


def table_in(bucket):
    body = bucket.client.get_object(Bucket=bucket.name, Key="runs/report/results.csv")["Body"]
    return without_timing(csv.DictReader(io.StringIO(body.read().decode())))
