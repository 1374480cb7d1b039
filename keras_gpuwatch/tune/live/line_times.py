"""Times each line of a loader whose function alone could be named by watching.

Watching looks from another thread, and so cannot tell the lines apart where they keep letting go
of the GIL, as pandas does. Here the loader makes a few batches by itself, under a tracer.
"""

import collections
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

from keras_gpuwatch.backends.lines import Line, line_to_name
from keras_gpuwatch.backends.places import is_users
from keras_gpuwatch.record.places import SlowLine

_TRACING_S = 0.3  # after which no further batch is made
_LEAST_SHARE = 0.05  # of the loader's time, for a line to be named


def seconds_by_line(makers: Iterable[Callable[[], object]]) -> dict[Line, float]:
    """Make some batches, and return the time on each line of the user's.

    A library's time goes to the line that called it.
    """
    tracer = _Tracer()
    earlier = sys.gettrace()
    deadline = time.perf_counter() + _TRACING_S
    for make in makers:
        sys.settrace(tracer.on_call)
        try:
            make()
        finally:
            sys.settrace(earlier)
        if time.perf_counter() > deadline:
            break
    return tracer.seconds


def with_lines(slow_lines: Sequence[SlowLine], seconds: dict[Line, float]) -> tuple[SlowLine, ...]:
    """Divide what training's loader was seen to cost among its lines, by their traced times."""
    of_loader = [line for line in slow_lines if line.during == "input"]
    total_s = sum(seconds.values())
    if not of_loader or not total_s:
        return tuple(slow_lines)
    share = sum(line.share for line in of_loader)
    cost_s = sum(line.seconds or 0.0 for line in of_loader)
    named = [line for line in slow_lines if line.during != "input"]
    for line, line_s in seconds.items():
        part = line_s / total_s
        if part >= _LEAST_SHARE:
            named.append(replace(line.as_slow(part * share), during="input", seconds=part * cost_s))
    return tuple(sorted(named, key=lambda line: -line.share))


class _Tracer:
    """Gives the time between two events to the innermost line of the user's that was running."""

    def __init__(self) -> None:
        self.seconds: dict[Line, float] = collections.defaultdict(float)
        self._stack: list[FrameType] = []  # the user's frames, outermost first
        self._line: Line | None = None
        self._since = 0.0

    def on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        if not is_users(frame.f_code.co_filename):
            return None
        self._stack.append(frame)
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, _: Any) -> Any:
        if self._line is not None:
            self.seconds[self._line] += time.perf_counter() - self._since
        if event == "return":
            self._stack.pop()
        self._line = line_to_name([(each.f_code, each.f_lineno) for each in reversed(self._stack)])
        self._since = time.perf_counter()
        return self._on_event
