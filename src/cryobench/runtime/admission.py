"""How many trainings run at once, and where: by the cores, the GPUs and measured memory."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

MOST_ON_A_GPU = 4
# Validation and saving take more than the first steps show.
USABLE_SHARE = 0.85
HOST = "host"


class Layout(NamedTuple):
    """At most `workers` trainings at once, over these devices, each with `threads`."""

    workers: int
    devices: tuple[str, ...]
    threads: int


def lay_out(wanted: int | str, devices: Sequence[str], cores: int) -> Layout:
    """On a CPU, `auto` gives each the square root of the cores: few threads waste the least,
    and few workers take the least memory."""
    if isinstance(wanted, int):
        workers = wanted
    elif devices[0] == "cpu":
        workers = cores // math.isqrt(cores)
    elif devices[0] == "mps":
        workers = 1
    else:
        workers = max(len(devices), min(MOST_ON_A_GPU * len(devices), cores))
    # Those that share a GPU also share its pace, so together they load no more than one would.
    sharing = workers if devices[0] == "cpu" else min(workers, len(devices))
    return Layout(workers, tuple(devices), max(1, cores // sharing))


@dataclass
class Tenant:
    """A running training. Those of one `kind` need the same memory. `used` is in bytes, by the
    place: the host, or its device. `most` is the peak of that."""

    kind: Hashable
    device: str
    used: dict[str, int] = field(default_factory=dict)
    most: dict[str, int] = field(init=False)

    def __post_init__(self) -> None:
        self.most = dict(self.used)

    def note(self, place: str, used: int) -> None:
        self.used[place], self.most[place] = used, max(used, self.most.get(place, 0))


class Admission:
    """Lets a training start only where the memory that its kind has been seen to take is free."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._peaks: dict[Hashable, tuple[int, int]] = {}

    def measure(self, tenant: Tenant) -> None:
        """Of one that has taken its first steps."""
        host, device = self._peaks.get(tenant.kind, (0, 0))
        now = tenant.most.get(HOST, 0), tenant.most.get(tenant.device, 0)
        self._peaks[tenant.kind] = max(host, now[0]), max(device, now[1])

    def device_for(
        self, kind: Hashable, running: Sequence[Tenant], free: Mapping[str, int]
    ) -> str | None:
        """The emptiest that has room. `free` has the host, and each GPU that has been used."""
        if len(running) >= self._layout.workers:
            return None
        tenants = Counter(tenant.device for tenant in running)
        for device in sorted(self._layout.devices, key=tenants.__getitem__):
            newcomer, is_empty = Tenant(kind, device), not tenants[device]
            # What one takes is only known once it runs, so a device gets one unknown at a time.
            has_unknown = any(t.device == device and t.kind not in self._peaks for t in running)
            places = [HOST] if is_empty or device not in free else [HOST, device]
            if not running or (
                not has_unknown
                and all(
                    sum(self._still_to_take(t, place) for t in (*running, newcomer))
                    <= USABLE_SHARE * free[place]
                    for place in places
                )
            ):
                return device
        return None

    def _still_to_take(self, tenant: Tenant, place: str) -> int:
        """An unknown kind is taken to be as large as the largest known."""
        if place not in (HOST, tenant.device):
            return 0
        known = [self._peaks[tenant.kind]] if tenant.kind in self._peaks else self._peaks.values()
        peak = max((both[place != HOST] for both in known), default=0)
        return max(peak - tenant.used.get(place, 0), 0)
