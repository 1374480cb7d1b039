"""How hard the host worked while steps were running."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil

from keras_gpuwatch.record.inputs import Load
from keras_gpuwatch.system import cgroup, threads

_FIRST_CHECKPOINTS_S, _LATER_CHECKPOINTS_S = 0.05, 1.0
_LEAST_S = 0.2  # the kernel counts CPU time in ticks, so a shorter reading is noise
_LEAST_WAKES = 8
_LOOP_TURNS, _LOOP_TRIES = 500, 3  # some 70 µs in all

_cpu_quota = functools.cache(cgroup.cpu_quota)


class _Counters(NamedTuple):
    wall_s: float = 0.0
    process_s: float = 0.0
    busy_s: float = 0.0
    disk_bytes: float = 0.0
    file_bytes: float = 0.0
    training_s: float = 0.0  # CPU time, like the next three
    loading_s: float = 0.0  # part of `training_s`
    new_threads_s: float = 0.0
    children_s: float = 0.0
    wakes: float = 0.0
    late_wakes: float = 0.0
    loop_ns_s: float = 0.0  # `python_loop_ns`, integrated over time


class LoadMeter:
    """Adds up the host's counters over stretches of steady steps.

    Make it on the training thread, and use it on another.

    Args:
        native_loader: Whether the input may run on threads that Python did not start.
        loading_s: Gives the training thread's CPU time inside the loader, as far as that is seen.
    """

    def __init__(self, native_loader: bool, loading_s: Callable[[], float] = float) -> None:
        self._loading_s = loading_s
        self._process = psutil.Process()
        self._cpus = _allowed_cpus(self._process)
        self._training_thread = threading.get_native_id()
        self._new_threads = threads.NewThreads(native_loader)
        self.counts_children = False  # whether the loader has processes
        self._children_s: dict[int, float] = {}
        self._wakes = self._late_wakes = 0
        self._mark: _Counters | None = None
        self._sums = _Counters()
        self._has_io = False
        self._free_mib: float | None = None

    @property
    def late_wakes_are_few(self) -> bool:
        """Whether the GIL has been seen taken, and its share is still too rough to judge by."""
        return self._late_wakes > 0 and self._sums.wakes < 60

    def woke(self, late: bool) -> None:
        """Count a wake of a thread of ours, which is `late` if it had to wait for the GIL."""
        self._wakes += 1
        self._late_wakes += late

    def pause(self) -> None:
        """Drop the time since the last checkpoint: it held compilation, the profiler or a break."""
        self._mark = None
        self._children_s.clear()

    def checkpoint(self) -> bool:
        """Count the time up to now as steady. Return whether the counters were read."""
        mark = self._mark
        every_s = min(max(self._sums.wall_s / 4, _FIRST_CHECKPOINTS_S), _LATER_CHECKPOINTS_S)
        if mark is not None and time.perf_counter() - mark.wall_s < every_s:
            return False
        self._mark = now = self._read()
        if mark is not None:
            now = now._replace(loop_ns_s=python_loop_ns() * (now.wall_s - mark.wall_s))
            sums = zip(self._sums, now, mark, strict=True)
            self._sums = _Counters(*(total + new - old for total, new, old in sums))
        return True

    def load(self, wait_share: float) -> Load | None:
        """Return the host's load over the steady steps, or None while they are too few."""
        sums = self._sums
        if sums.wall_s < _LEAST_S:
            return None
        quota = _cpu_quota()
        self._free_mib = self._free_mib or cgroup.free_memory_mib()
        limited = quota is not None and quota < len(self._cpus)
        per_mib_s = 1 / (2**20 * sums.wall_s)
        ours_s = sums.process_s + sums.children_s
        # What the training thread computes while the model waits for input is the loader's work.
        in_waits_s = max(sums.training_s - (1 - wait_share) * sums.wall_s, sums.loading_s)
        in_process = (sums.new_threads_s + in_waits_s) / sums.wall_s
        sees_gil = threads.IS_KNOWN and sums.wakes >= _LEAST_WAKES
        taken = sums.late_wakes / sums.wakes if sees_gil else None
        # Without a clock for each thread, only a loader that has its own processes can be seen.
        sees_loader = threads.IS_KNOWN or sums.children_s > 0
        sees_files = self._has_io and not psutil.WINDOWS  # which counts pipes and sockets too
        # Under a quota, the host's figure is mostly other containers'.
        busy_s = ours_s if limited else max(sums.busy_s, ours_s)
        return Load(
            cores=quota if quota and limited else float(len(self._cpus)),
            process_cores=sums.process_s / sums.wall_s,
            busy_cores=busy_s / sums.wall_s,
            disk_read_mib_per_s=sums.disk_bytes * per_mib_s if sees_files else None,
            file_read_mib_per_s=sums.file_bytes * per_mib_s if sees_files else None,
            gil_taken_share=taken,
            loader_gil_share=taken and min(taken, in_process),
            loader_cores=in_process + sums.children_s / sums.wall_s if sees_loader else None,
            python_loop_ns=sums.loop_ns_s / sums.wall_s,
            free_memory_mib=self._free_mib,
        )

    def _read(self) -> _Counters:
        cpus = [
            times for cpu, times in enumerate(psutil.cpu_times(percpu=True)) if cpu in self._cpus
        ]
        busy_s = sum(times.user + times.system + getattr(times, "nice", 0.0) for times in cpus)
        disk = file = 0
        with contextlib.suppress(AttributeError, NotImplementedError, OSError, psutil.Error):
            io = self._process.io_counters()  # macOS has none
            disk, file = io.read_bytes, getattr(io, "read_chars", io.read_bytes)
            self._has_io = True
        if self.counts_children:
            for child in self._process.children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    self._children_s[child.pid] = sum(child.cpu_times()[:2])
        new_threads_s = self._new_threads.cpu_s()
        return _Counters(
            wall_s=time.perf_counter(),
            process_s=time.process_time(),
            busy_s=busy_s,
            disk_bytes=disk,
            file_bytes=file,
            training_s=threads.cpu_seconds(self._training_thread) or 0.0,
            loading_s=self._loading_s(),
            new_threads_s=new_threads_s,
            children_s=sum(self._children_s.values()),
            wakes=self._wakes,
            late_wakes=self._late_wakes,
        )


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
