"""What the kernel knows of our threads."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

if sys.platform == "linux":
    import resource

_THREAD_CPU_CLOCK = 6


def times_blocked() -> int:
    """How often this thread has given up its core of its own accord. Always 0 off Linux."""
    if sys.platform == "linux":
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    return 0


def runnable(idents: Sequence[int]) -> int | None:
    """Count those that want a core: not asleep, nor waiting for I/O. None off Linux, or for a
    thread that Python did not start."""
    try:
        stats = [Path(folder, "stat").read_bytes() for folder in _folders(idents)]
    except (KeyError, OSError):
        return None
    return sum(stat.rpartition(b") ")[2].startswith(b"R") for stat in stats)


def blocked(idents: Sequence[int]) -> int | None:
    """Count those that sleep or wait for I/O. A wait for a lock, such as the GIL, does not count.
    None where `runnable` is."""
    if sys.platform != "linux":
        return None
    try:
        places = [_read_with_gil(f"{folder}/wchan") for folder in _folders(idents)]
    except (KeyError, OSError):
        return None
    return sum(place not in (b"", b"0") and b"futex" not in place for place in places)


def native_ids(idents: Sequence[int]) -> set[int]:
    """The kernel's ids of those that Python knows."""
    known = _native_ids_by_ident()
    return {known[ident] for ident in idents if ident in known}


def cpu_seconds(ids: Iterable[int]) -> dict[int, float]:
    """The CPU time so far of each that is alive, by the kernel's id. Empty off Linux.

    `time.pthread_getcpuclockid` can crash on a thread that has just ended, so this makes Linux's
    id for the clock itself.
    """
    seconds = {}
    if sys.platform == "linux":
        for native_id in ids:
            with contextlib.suppress(OSError):
                seconds[native_id] = time.clock_gettime(~native_id << 3 | _THREAD_CPU_CLOCK)
    return seconds


def _folders(idents: Sequence[int]) -> list[str]:
    known = _native_ids_by_ident()
    return [f"/proc/self/task/{known[ident]}" for ident in idents]


def _native_ids_by_ident() -> dict[int | None, int]:
    return {thread.ident: thread.native_id for thread in threading.enumerate() if thread.native_id}


def _read_with_gil(path: str) -> bytes:
    """`open` lets go of the GIL, which among busy threads takes tens of ms to come back."""
    libc, buffer = _libc(), ctypes.create_string_buffer(128)
    descriptor = libc.open(path.encode(), os.O_RDONLY | os.O_CLOEXEC)
    if descriptor < 0:
        raise OSError(path)
    size = libc.read(descriptor, buffer, ctypes.c_size_t(len(buffer)))
    libc.close(descriptor)
    return buffer.raw[: max(size, 0)]


@functools.cache
def _libc() -> ctypes.PyDLL:
    return ctypes.PyDLL(None)
