"""Spread decoding over the cores. Threads suffice: GDAL, NumPy and hashlib release the GIL."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from cryobench.progress import task

T = TypeVar("T")
R = TypeVar("R")

# A pod may see every core of its node, and each thread holds a decoded tile.
MOST_THREADS = 32


def cores() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, MOST_THREADS)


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
