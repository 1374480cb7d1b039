"""Reads where the process's other threads stand in their Python code."""

import gc
import sys
import threading
from types import CodeType, FrameType

Stack = list[tuple[CodeType, int]]  # each frame's code and line, the innermost first

# In these releases, collecting garbage inside `sys._current_frames` can deadlock (gh-106883).
_GARBAGE_MAY_DEADLOCK = (3, 11) <= sys.version_info[:3] < (3, 11, 9)


def stacks() -> dict[int, Stack]:
    """Return the stack of each thread but this one. It keeps no frame, and reads no variable."""
    pauses_collection = _GARBAGE_MAY_DEADLOCK and gc.isenabled()
    if pauses_collection:
        gc.disable()
    try:
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        return {thread: stack_of(frame) for thread, frame in frames.items()}
    finally:
        if pauses_collection:
            gc.enable()


def stack_of(frame: FrameType | None) -> Stack:
    stack = []
    while frame is not None:
        stack.append((frame.f_code, frame.f_lineno or 0))
        frame = frame.f_back
    return stack
