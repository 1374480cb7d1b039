"""The one place that reads the stacks of other threads.

On Python 3.11, reading a frame can start a garbage collection half-way. If that lets go of the GIL,
the frame's thread moves on, and the read crashes the process. So collection waits for the read.
"""

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Collection, Iterator
from types import CodeType, FrameType

_COLLECTS_IN_READS = sys.version_info[:2] == (3, 11)
_pausing = threading.RLock()

if _COLLECTS_IN_READS and hasattr(os, "register_at_fork"):  # no child may inherit a pause
    os.register_at_fork(
        before=_pausing.acquire, after_in_parent=_pausing.release, after_in_child=_pausing.release
    )


def threads_inside(codes: Collection[CodeType]) -> list[int]:
    """The threads that have one of `codes` on their stack."""
    with _collection_paused() if _COLLECTS_IN_READS else contextlib.nullcontext():
        return [thread for thread, top in sys._current_frames().items() if _reaches(top, codes)]


def _reaches(frame: FrameType | None, codes: Collection[CodeType]) -> bool:
    while frame is not None and frame.f_code not in codes:
        frame = frame.f_back
    return frame is not None


@contextlib.contextmanager
def _collection_paused() -> Iterator[None]:
    with _pausing:
        was_on = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_on:
                gc.enable()
