"""Time and memory of one cryobench command, from its start to its exit."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil


def measure(*arguments: str | Path) -> dict[str, float]:
    """Summed over its processes, 20 times a second. `own_mb` leaves out mapped files, whose pages
    the system takes back when it needs them."""
    started, peak, own = time.perf_counter(), 0, 0
    busy: dict[int, float] = {}
    command = [sys.executable, "-m", "cryobench", *arguments]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            memory = [member.memory_info() for member in family]
            peak = max(peak, sum(part.rss for part in memory))
            own = max(own, sum(part.rss - getattr(part, "shared", 0) for part in memory))
            busy |= {member.pid: sum(member.cpu_times()[:2]) for member in family}
        time.sleep(0.05)
    seconds = time.perf_counter() - started
    if process.returncode:
        sys.exit(f"cryobench {arguments[0]} failed")
    return {
        "seconds": round(seconds, 2),
        "cores_busy": round(sum(busy.values()) / seconds, 2),
        "peak_mb": round(peak / 1e6),
        "own_mb": round(own / 1e6),
    }
