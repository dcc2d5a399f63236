"""This machine's cache: downloads, copies from a bucket, and features. It is safe to delete."""

import os
from pathlib import Path


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cryobench"
    return Path(os.environ.get("CRYOBENCH_CACHE") or default)


def features_folder() -> Path:
    return cache_folder() / "features"
