"""What the kernel knows of our threads."""

import sys
import threading
from collections.abc import Sequence
from pathlib import Path

if sys.platform == "linux":
    import resource


def times_blocked() -> int:
    """How often this thread has given up its core of its own accord. Always 0 off Linux."""
    if sys.platform == "linux":
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    return 0


def runnable(idents: Sequence[int]) -> int | None:
    """Count those that want a core: not asleep, nor waiting for I/O. None off Linux, or for a
    thread that Python did not start."""
    native_ids = {thread.ident: thread.native_id for thread in threading.enumerate()}
    try:
        stats = [Path(f"/proc/self/task/{native_ids[i]}/stat").read_bytes() for i in idents]
    except (KeyError, OSError):
        return None
    return sum(stat.rpartition(b") ")[2].startswith(b"R") for stat in stats)
