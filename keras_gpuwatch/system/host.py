"""The host's CPU, memory and disk figures. One that this platform lacks is absent."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import psutil

_MIB = 2**20
_SHORTEST_WINDOW_S = 0.05  # the kernel counts CPU time in ticks of about 10 ms
_UNAVAILABLE = (psutil.Error, OSError, AttributeError, NotImplementedError, RuntimeError)


class HostReader:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._process = psutil.Process()
        self._before: dict[str, float] = {}

    def read(self) -> dict[str, float]:
        """Return the levels now, and the rates since the last call that gave rates."""
        values = {}
        with contextlib.suppress(*_UNAVAILABLE):
            values["rss_mib"] = self._process.memory_info().rss / _MIB
        with contextlib.suppress(*_UNAVAILABLE):
            values["memory_used_pct"] = psutil.virtual_memory().percent
        if self._before and self._clock() - self._before["wall_s"] < _SHORTEST_WINDOW_S:
            return values
        before, self._before = self._before, self._counters()
        grown = {name: now - before[name] for name, now in self._before.items() if name in before}
        if grown.get("cpu_s", 0) > 0:
            values["cpu_pct"] = min(max(100 * (1 - grown["idle_s"] / grown["cpu_s"]), 0.0), 100.0)
        if grown:
            values["process_cores"] = grown["process_s"] / grown["wall_s"]
        if grown.get("read_mib", -1) >= 0:
            values["disk_read_mib_per_s"] = grown["read_mib"] / grown["wall_s"]
        return values

    def _counters(self) -> dict[str, float]:
        # Our own differences: psutil's percentages keep state that the user's calls share.
        counters = {"wall_s": self._clock(), "process_s": time.process_time()}
        with contextlib.suppress(*_UNAVAILABLE):
            cores = self._usable(psutil.cpu_times(percpu=True))
            counters["idle_s"] = sum(_seconds(core, "idle", "iowait") for core in cores)
            # Linux counts guests' time in `user` as well.
            counters["cpu_s"] = sum(
                sum(times) - _seconds(times, "guest", "guest_nice") for times in cores
            )
        with contextlib.suppress(*_UNAVAILABLE):
            disks = psutil.disk_io_counters(perdisk=True, nowrap=False)
            if read := [disk.read_bytes for name, disk in disks.items() if _is_whole_disk(name)]:
                counters["read_mib"] = sum(read) / _MIB
        return counters

    def _usable(self, cores: list[Any]) -> list[Any]:
        """Return those of the cores' times that are of cores which this process may use."""
        with contextlib.suppress(IndexError, *_UNAVAILABLE):
            return [cores[number] for number in self._process.cpu_affinity()]
        return cores


@functools.cache
def _is_whole_disk(name: str) -> bool:
    """Whether a block device is a physical disk.

    On Linux, a read through a partition, LVM, RAID or LUKS is counted for the disk as well.
    """
    return sys.platform != "linux" or os.path.exists(f"/sys/block/{name}/device")


def _seconds(core: Any, *states: str) -> float:
    return sum(float(getattr(core, state, 0.0)) for state in states)
