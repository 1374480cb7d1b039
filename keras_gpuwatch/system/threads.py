"""Which Python threads want a core right now."""

import threading
from collections.abc import Sequence
from pathlib import Path


def runnable(idents: Sequence[int]) -> int | None:
    """Count those that are not asleep or waiting for I/O. None off Linux, or for a thread that
    Python did not start."""
    native_ids = {thread.ident: thread.native_id for thread in threading.enumerate()}
    try:
        stats = [Path(f"/proc/self/task/{native_ids[i]}/stat").read_bytes() for i in idents]
    except (KeyError, OSError):
        return None
    return sum(stat.rpartition(b") ")[2].startswith(b"R") for stat in stats)
