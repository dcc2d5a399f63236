"""Spread work over the cores, and keep many files open at once."""

import math
import os
import resource
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TypeVar

from cryobench.core.memory import settle_allocator
from cryobench.core.progress import progress_bar

T = TypeVar("T")
R = TypeVar("R")

# Each thread holds a decoded tile.
MOST_THREADS = 32
FILES_WORTH_PROCESSES = 600
# Mapped tiles and a mosaic's scenes hold files open, and macOS allows 256 until asked for more.
OPEN_FILES = 10_240


def cores() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, _container_limit(), MOST_THREADS)


def _container_limit() -> int:
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    except (OSError, ValueError):
        return MOST_THREADS


def allow_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def map_on_cores(
    work: Callable[[T], R], items: Sequence[T], description: str = "", files: int = 0
) -> list[R]:
    """Results in the order of `items`. An error or Ctrl-C drops the items not yet started.

    `files` is how many rasters the work opens. Opening one holds the GIL, so many are worth the
    second that it takes to start processes. With no `description`, the work shows its own progress.
    """
    results, work = [], partial(_with_memory_reused, work)
    with ExitStack() as stack:
        advance = (
            stack.enter_context(progress_bar(description, len(items))) if description else None
        )
        if files >= FILES_WORTH_PROCESSES and cores() > 1:
            from joblib import Parallel, delayed

            outcomes = Parallel(cores(), return_as="generator")(map(delayed(work), items))
        else:
            pool = ThreadPoolExecutor(cores())
            stack.callback(pool.shutdown, cancel_futures=True)
            outcomes = pool.map(work, items)
        for result in outcomes:
            results.append(result)
            if advance:
                advance(1)
    return results


def _with_memory_reused(work: Callable[[T], R], item: T) -> R:
    settle_allocator()
    return work(item)


def ahead(
    work: Callable[[T], R],
    items: Iterable[T],
    threads: int = 1,
    start: Callable[[], None] | None = None,
) -> Generator[R, None, None]:
    """`map`, with the next few results made in threads while the caller uses this one. Each
    thread first calls `start`."""
    pool, coming = ThreadPoolExecutor(threads, initializer=start), deque[Future[R]]()
    try:
        for item in items:
            coming.append(pool.submit(work, item))
            if len(coming) > 3 * threads // 2:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
