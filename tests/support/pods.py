"""Run a pod as a process in an empty folder, with no credentials but its Secrets'."""

import os
import tempfile
from pathlib import Path

from tests.support.processes import Running


def start(pod, parent, prepare=None):
    folder = Path(tempfile.mkdtemp(prefix=f"{pod.stage}-", dir=parent))
    inherited = {k: v for k, v in os.environ.items() if "ACCESS_KEY" not in k}
    own = {"HOME": str(folder), "CRYOBENCH_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}
    environment = inherited | own | pod.environment
    return Running(*pod.words[1:], prepare=prepare, environment=environment, folder=folder)


def run(pod, parent):
    return start(pod, parent).wait()


def forked(pod, prepare=None):
    """For a study in a folder. No signal but SIGKILL ever reaches a real one."""
    return Running(*pod.words[1:], prepare=prepare, environment=os.environ | pod.environment)
