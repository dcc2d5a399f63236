"""Spread decoding over the cores. Threads suffice: GDAL, NumPy and hashlib release the GIL."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from cryobench.progress import task

T = TypeVar("T")
R = TypeVar("R")

# Each thread holds a decoded tile.
MOST_THREADS = 32


def cores() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, _container_limit(), MOST_THREADS)


def _container_limit() -> int:
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    except (OSError, ValueError):
        return MOST_THREADS


def map_on_cores(work: Callable[[T], R], items: Sequence[T], description: str) -> list[R]:
    """Results in the order of `items`. An error or Ctrl-C drops the items not yet started."""
    pool = ThreadPoolExecutor(cores())
    results = []
    try:
        with task(description, len(items)) as advance:
            for result in pool.map(work, items):
                results.append(result)
                advance(1)
    finally:
        pool.shutdown(cancel_futures=True)
    return results
