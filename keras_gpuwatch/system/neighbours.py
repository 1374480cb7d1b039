"""How much of a card other processes take. Every figure is a lower bound."""

import collections
import os
import statistics
from typing import Any

import psutil

from keras_gpuwatch.system.nvml import MIB, call


class Neighbours:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._cursor = 0
        self._lists_us = False  # in a container, NVML may list the host's process ids

    def memory(self, version: str) -> dict[str, float]:
        processes = call(f"DeviceGetComputeRunningProcesses_{version}", self._handle)
        used = {process.pid: process.usedGpuMemory for process in processes}
        self._lists_us |= os.getpid() in used
        if not used or None in used.values():
            return {}
        return {"others_memory_mib": self._not_ours(used) / MIB}

    def utilization(self) -> dict[str, float]:
        samples = call("DeviceGetProcessUtilization", self._handle, self._cursor)
        stale = not self._cursor  # the first answer averages over the driver's whole history
        by_process = collections.defaultdict(list)
        for sample in samples:
            if sample.pid and sample.smUtil <= 100:
                self._cursor = max(self._cursor, sample.timeStamp)
                by_process[sample.pid].append(sample.smUtil)
        if stale or not by_process:
            return {}
        means = {pid: statistics.fmean(values) for pid, values in by_process.items()}
        return {"others_utilization_pct": min(self._not_ours(means), 100.0)}

    def _not_ours(self, amounts: dict[int, float]) -> float:
        """Add up the other processes' amounts.

        While this process is idle, it is missing from the list of utilization.
        """
        others = [amount for pid, amount in amounts.items() if not _is_ours(pid)]
        if self._lists_us or os.getpid() in amounts:
            return float(sum(others))
        return sum(others) - max(others, default=0.0)  # any entry could be this process


def _is_ours(pid: int) -> bool:
    try:
        return pid == os.getpid() or psutil.Process(pid).ppid() == os.getpid()
    except (psutil.Error, OSError, OverflowError):
        return False
