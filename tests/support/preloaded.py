"""What the fork server of `processes` loads, so that no process forked from it has to."""

import gc
import json
import os
import pkgutil
from importlib import import_module
from tempfile import TemporaryDirectory

from tests.support import savings

LIBRARIES = (
    *("torch._dynamo", "timm"),
    *("boto3", "dvc.cli", "dvc.repo", "dvc_s3", "s3fs"),
)

gc.disable()
# Read on import. As a pod may be, these processes are cut off from the Hub and its cache.
os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=os.devnull)
savings.apply()

from tests.support.buckets import Bucket
from tests.support.studies import LAKES, run_cli

for name in (*LIBRARIES, "tests.support.processes"):
    import_module(name)
for module in pkgutil.walk_packages(import_module("cryobench").__path__, "cryobench."):
    if not module.name.endswith("__main__"):
        import_module(module.name)
# These fill caches. Making a client sends nothing.
Bucket("http://127.0.0.1:1", checks_secrets=False).client.close()
with TemporaryDirectory() as folder:
    # A report of nothing. A training would start threads that a fork cannot have.
    settings = {"grid": {"datasets": ["lakes"], "encoders": ["unet"]}, "datasets": {"lakes": LAKES}}
    run_cli("aggregate", "--settings-json", json.dumps(settings), "--root", folder)
# Or each process would copy every page that the collector visits.
gc.freeze()
gc.enable()
