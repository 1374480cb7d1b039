"""What the kernel knows of this process's threads. Linux only: elsewhere all is zero."""

import contextlib
import os
import sys
import threading
import time
from pathlib import Path

if sys.platform == "linux":
    import resource

IS_KNOWN = sys.platform == "linux"
_THREAD_CPU_CLOCK = 6
_FRAMEWORK_NAMES = ("tf_", "pt_", "cuda", "jax", "llvm", "py_xla", "pjrt")  # as their names begin


def times_blocked() -> int:
    """How often this thread has given up its core of its own accord."""
    if sys.platform == "linux":
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    return 0


def cpu_seconds(native_id: int) -> float | None:
    """A living thread's CPU time so far.

    `time.pthread_getcpuclockid` can crash on a thread that has just ended, so this makes Linux's
    id for the clock itself.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return time.clock_gettime(~native_id << 3 | _THREAD_CPU_CLOCK)
    return None


def all_ids() -> set[int]:
    with contextlib.suppress(OSError):
        return set(map(int, os.listdir("/proc/self/task")))
    return set()


class NewThreads:
    """The CPU time of the threads that start from now on, apart from ours and the framework's.

    A model's thread pools are there before it trains, and the input's start with each epoch.

    Args:
        native: Whether to count threads that Python did not start.
    """

    def __init__(self, native: bool) -> None:
        self._native = native
        self._others = all_ids()
        self._clocks: dict[int, float] = {}
        self._total_s = 0.0

    def cpu_s(self) -> float:
        """Return their CPU time so far."""
        names = {thread.native_id: thread.name for thread in threading.enumerate()}
        living = all_ids() if self._native else set(filter(None, names))
        for new in living - self._others - self._clocks.keys():
            if names.get(new, "").startswith("gpuwatch") or _is_the_frameworks(new):
                self._others.add(new)
            else:
                self._clocks[new] = 0.0
        for thread, before in list(self._clocks.items()):
            if (now := cpu_seconds(thread)) is None:
                del self._clocks[thread]
            else:
                self._clocks[thread] = now
                self._total_s += max(now - before, 0.0)
        return self._total_s


def _is_the_frameworks(native_id: int) -> bool:
    with contextlib.suppress(OSError):
        name = Path(f"/proc/self/task/{native_id}/comm").read_text(errors="replace")
        return name.startswith(_FRAMEWORK_NAMES) and not name.startswith("tf_data")
    return False
