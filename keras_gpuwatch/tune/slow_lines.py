"""Finds the costliest lines of the user's loaders and callbacks, by tracing a few steps.

Time in a library goes to the user's line that called it. A watched fit is never traced.
"""

import collections
import contextlib
import linecache
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from keras_gpuwatch.backends.places import is_users, place
from keras_gpuwatch.record.trials import SlowLine
from keras_gpuwatch.tune.observe.python_ops import around_python_ops

_MOST_LINES, _LEAST_SHARE = 5, 0.02
_LEAST_PART = 0.03  # of the traced steps, for the user's Python to be worth naming
_Line = tuple[str, int]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.lines: list[_Line] = []  # that are running, the innermost last
        self.since = 0.0


class Tracer:
    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.seconds: dict[_Line, float] = collections.defaultdict(float)
        self.events: collections.Counter[_Line] = collections.Counter()
        self._clock, self._thread, self._is_on = clock, _Thread(), True

    @contextlib.contextmanager
    def on_this_thread(self) -> Iterator[None]:
        earlier = sys.gettrace()
        sys.settrace(self._called)
        try:
            yield
        finally:
            sys.settrace(earlier)

    @contextlib.contextmanager
    def on_new_threads(self) -> Iterator[None]:
        earlier = threading.gettrace()
        threading.settrace(self._called)
        try:
            with around_python_ops(self.on_this_thread):
                yield
        finally:
            threading.settrace(earlier)
            self._is_on = False

    def _called(self, frame: FrameType, event: str, _: Any) -> Any:
        lines = self._thread.lines
        if self._is_on and is_users(frame.f_code.co_filename):
            return self._ran(frame, event, None)
        if lines:
            self.events[lines[-1]] += 1
        return None

    def _ran(self, frame: FrameType, event: str, _: Any) -> Any:
        thread, now = self._thread, self._clock()
        if thread.lines:
            self.seconds[thread.lines[-1]] += now - thread.since
            self.events[thread.lines[-1]] += 1
        if event != "call":
            del thread.lines[-1:]
        if event != "return":
            thread.lines.append((frame.f_code.co_filename, frame.f_lineno))
        thread.since = self._clock()
        return self._ran


def costliest(tracer: Tracer, traced_s: float, untraced_s: float) -> tuple[SlowLine, ...]:
    """Tracing slows a tight loop most, so what it added is taken off again, event by event.

    Args:
        traced_s: What the traced steps took.
        untraced_s: What as many steps take untraced.
    """
    events = dict(tracer.events)
    added_s = max(traced_s - untraced_s, 0.0) / max(sum(events.values()), 1)
    event_s = min(added_s, _event_s())
    seconds = {
        line: max(s - event_s * events[line], 0.0) for line, s in dict(tracer.seconds).items()
    }
    total_s = sum(seconds.values())
    if total_s <= _LEAST_PART * untraced_s:
        return ()
    ranked = sorted(seconds.items(), key=lambda item: -item[1])[:_MOST_LINES]
    return tuple(
        SlowLine(
            str(place(file, line)).rpartition(":")[0],
            line,
            linecache.getline(file, line).strip(),
            s / total_s,
        )
        for (file, line), s in ranked
        if s >= _LEAST_SHARE * total_s
    )


def _event_s() -> float:
    """What one event adds to a line's time here and now: no more than that is taken off."""
    tracer, scope = Tracer(), dict[str, Any]()
    exec(compile("def loop():\n for _ in range(2000):\n  pass", "calibration.py", "exec"), scope)
    with tracer.on_this_thread():
        scope["loop"]()
    return sum(tracer.seconds.values()) / max(tracer.events.total(), 1)
