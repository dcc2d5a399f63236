"""How much memory there is, in a container too, and how it is reused."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil

# Versions 2 and 1: the folder, the file of the limit, and the name of what processes hold.
CONTROL_GROUPS = (
    ("/sys/fs/cgroup", "memory.max", "anon"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
)

# glibc's names for two sizes: free memory beyond the first goes back to the system, and so does any
# block beyond the second. Left alone, they settle at these values.
TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3
USUAL_BLOCK = 2**25
# Of the free memory. The gaps between reused blocks add about ten such blocks to the peak.
LARGEST_BLOCK_REUSED = 1 / 64


def own_bytes(pid: int) -> int:
    """Without mapped files, which the system takes back when it needs the room."""
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return memory.rss - getattr(memory, "shared", 0)


def free_host_bytes() -> int:
    """In a container, psutil sees the whole node."""
    free = psutil.virtual_memory().available
    for folder, limit, own in CONTROL_GROUPS:
        with suppress(OSError, ValueError, KeyError):
            used = dict(map(str.split, Path(folder, "memory.stat").read_text().splitlines()))
            free = min(free, int(Path(folder, limit).read_text()) - int(used[own]))
    return free


def memory_limit() -> int:
    """In bytes: the container's, or else the machine's."""
    most = psutil.virtual_memory().total
    for folder, limit, _ in CONTROL_GROUPS:
        with suppress(OSError, ValueError):
            most = min(most, int(Path(folder, limit).read_text()))
    return most


@cache
def settle_allocator() -> None:
    """glibc keeps blocks up to the size of the largest that it has had back. Until it has had a
    large one, each tile's arrays get fresh pages, which takes a sixth of an ingest's time."""
    bytes(USUAL_BLOCK - 2**16)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Within the block, a large tensor takes the memory that an earlier one left.

    glibc would hand it back, and the system would then clear each page again in the next step,
    which takes a third of a U-Net's time.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    block = int(LARGEST_BLOCK_REUSED * free_host_bytes())
    libc.mallopt(MMAP_THRESHOLD, min(max(block, USUAL_BLOCK), 2**30))
    libc.mallopt(TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(MMAP_THRESHOLD, USUAL_BLOCK)
        libc.mallopt(TRIM_THRESHOLD, 2 * USUAL_BLOCK)
        libc.malloc_trim(0)
