"""What the fork server of `processes` loads, so that no process forked from it has to."""

import gc
import os
import pkgutil
from importlib import import_module

from tests.support import savings

LIBRARIES = (
    *("torch._dynamo", "timm", "matplotlib.backends.backend_svg"),
    *("boto3", "dvc.cli", "dvc.repo", "dvc_s3", "s3fs"),
)

gc.disable()
# Read on import. As a pod may be, these processes are cut off from the Hub and its cache.
os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=os.devnull)
savings.apply()

from tests.support.buckets import Bucket
from tests.support.studies import run_cli

for name in (*LIBRARIES, "tests.support.processes"):
    import_module(name)
for module in pkgutil.walk_packages(import_module("cryobench").__path__, "cryobench."):
    if not module.name.endswith("__main__"):
        import_module(module.name)
# These fill caches. Making a client sends nothing.
Bucket("http://127.0.0.1:1", checks_secrets=False).client.close()
run_cli("--version")
# Or each process would copy every page that the collector visits.
gc.freeze()
gc.enable()
