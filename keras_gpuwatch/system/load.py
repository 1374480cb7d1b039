"""How hard the host worked while steps were running."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from keras_gpuwatch.record.inputs import Load

_FIRST_CHECKPOINTS_S, _LATER_CHECKPOINTS_S = 0.05, 1.0
_LEAST_S = 0.2  # the kernel counts CPU time in ticks, so a shorter reading is noise
_LOOP_TURNS, _LOOP_TRIES = 500, 3  # some 70 µs in all


class _Counters(NamedTuple):
    wall_s: float = 0.0
    process_s: float = 0.0
    busy_s: float = 0.0
    disk_bytes: float = 0.0
    file_bytes: float = 0.0
    loop_ns_s: float = 0.0  # `python_loop_ns`, integrated over time


class LoadMeter:
    """Adds up the host's counters over stretches of steady steps. Not for the training thread."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._cpus = _allowed_cpus(self._process)
        self._mark: _Counters | None = None
        self._sums = _Counters()
        self._has_io = False

    def pause(self) -> None:
        """Drop the time since the last checkpoint: it held compilation, the profiler or a break."""
        self._mark = None

    def checkpoint(self) -> None:
        """Count the time up to now as steady."""
        mark = self._mark
        every_s = min(max(self._sums.wall_s / 4, _FIRST_CHECKPOINTS_S), _LATER_CHECKPOINTS_S)
        if mark is None or time.perf_counter() - mark.wall_s >= every_s:
            self._mark = now = self._read()
            if mark is not None:
                now = now._replace(loop_ns_s=python_loop_ns() * (now.wall_s - mark.wall_s))
                sums = zip(self._sums, now, mark, strict=True)
                self._sums = _Counters(*(total + new - old for total, new, old in sums))

    def load(self, **of_loader: float | None) -> Load | None:
        """`of_loader` are the fields that the probes of the loader supply."""
        sums = self._sums
        if sums.wall_s < _LEAST_S:
            return None
        quota = _cpu_quota()
        limited = quota is not None and quota < len(self._cpus)
        per_mib_s = 1 / (2**20 * sums.wall_s)
        return Load(
            cores=quota if quota and limited else float(len(self._cpus)),
            process_cores=sums.process_s / sums.wall_s,
            # Under a quota, the host's figure is mostly other containers'.
            busy_cores=None if limited else sums.busy_s / sums.wall_s,
            disk_read_mib_per_s=sums.disk_bytes * per_mib_s if self._has_io else None,
            file_read_mib_per_s=sums.file_bytes * per_mib_s if self._has_io else None,
            python_loop_ns=sums.loop_ns_s / sums.wall_s,
            **of_loader,
        )

    def _read(self) -> _Counters:
        cpus = [t for cpu, t in enumerate(psutil.cpu_times(percpu=True)) if cpu in self._cpus]
        busy_s = sum(t.user + t.system + getattr(t, "nice", 0.0) for t in cpus)
        disk = file = 0
        with contextlib.suppress(AttributeError, NotImplementedError, OSError, psutil.Error):
            io = self._process.io_counters()  # macOS has none
            disk, file = io.read_bytes, getattr(io, "read_chars", io.read_bytes)
            self._has_io = True
        return _Counters(time.perf_counter(), time.process_time(), busy_s, disk, file)


def python_loop_ns(clock: Callable[[], float] = time.perf_counter) -> float:
    """Time a fixed loop. The best try counts, since any one may lose the GIL or its core."""
    tries_s = []
    for _ in range(_LOOP_TRIES):
        start = clock()
        sum(i * i for i in range(_LOOP_TURNS))
        tries_s.append(clock() - start)
    return 1e9 * min(tries_s) / _LOOP_TURNS


def _allowed_cpus(process: psutil.Process) -> frozenset[int]:
    with contextlib.suppress(AttributeError, OSError, psutil.Error):
        return frozenset(process.cpu_affinity() or ())
    return frozenset(range(os.cpu_count() or 1))


def _cpu_quota() -> float | None:
    """The cores that a container allows, under cgroup 2 or 1."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names)
            quota, period = map(int, text.split())
            return quota / period if quota > 0 else None
    return None
