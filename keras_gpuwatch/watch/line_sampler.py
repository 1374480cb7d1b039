"""Samples where the user's code stands while training waits for a batch or runs a callback."""

import collections
import random
import threading
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import NamedTuple

from keras_gpuwatch.backends.lines import Line, function_to_name, line_to_name, loading_part
from keras_gpuwatch.measure.stopwatch import Stopwatch
from keras_gpuwatch.measure.ticks import GilWait, gil_wait_after
from keras_gpuwatch.record.inputs import Inputs, Loader
from keras_gpuwatch.record.places import Activity, SlowLine, Standstill
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.system.stacks import Stack, stack_of, stacks

_WORTH_SAMPLING = 0.03  # of the time so far, lost to loaders and callbacks
_LOOKS_IN_A_BURST = 16
_BETWEEN_LOOKS_S = (0.0005, 0.006)
_ON_TIME_S = 0.0003  # a look that waited no longer for the GIL
_FIRST_BURSTS = 20
_REST_AT_FIRST, _REST_LATER = 1, 50  # between two bursts, as a multiple of their length
_LEAST_LOOKS, _LEAST_SHARE = 3, 0.05  # for a line to be named
_MOST_LINES = 5
_STILL_S, _STILL_STEPS = 2.0, 10  # without a step for longer than both


class _Owner(NamedTuple):
    """The part of the call's time to which a line belongs."""

    during: Activity
    callback: str | None = None
    hook: str | None = None


class LineSampler:
    """Finds the lines that cost the most. Made on the training thread, used by the supervisor.

    It looks in short bursts, and each look stands for its part of the time since the last burst.

    Args:
        call: The frame of the Keras call, or None for a hand-written loop.
    """

    def __init__(self, stopwatch: Stopwatch, call: FrameType | None) -> None:
        self.standstill: Standstill | None = None
        self.inputs = Inputs()
        self._stopwatch = stopwatch
        self._thread = threading.get_ident()
        self._frames_outside = len(stack_of(call))
        self._seconds: dict[tuple[_Owner, Line], float] = collections.defaultdict(float)
        self._seen_s: dict[_Owner, float] = collections.defaultdict(float)
        self._looks: collections.Counter[tuple[_Owner, Line]] = collections.Counter()
        self._draw = random.Random()  # the module's own generator is the user's
        self._bursts = 0
        self._sampled_until = stopwatch.started
        self._due = 0.0  # the next burst
        self._is_wanted = False

    @property
    def is_learning(self) -> bool:
        """Whether there is a loss to explain, and there have been few looks so far."""
        return self._is_wanted and self._bursts < _FIRST_BURSTS

    def tick(self, waited_s: float, rest: Callable[[float], bool]) -> bool:
        """Take a burst of looks if one is due. Return True if `rest` did, which ends the burst.

        Args:
            waited_s: The input wait so far.
        """
        clock = self._stopwatch.clock
        began = clock()
        elapsed_s = began - self._stopwatch.started
        self._is_wanted = self._lost_s(waited_s) > _WORTH_SAMPLING * elapsed_s
        if not self._is_wanted or began < self._due:
            return False
        each_s = (began - self._sampled_until) / _LOOKS_IN_A_BURST
        if not self._bursts:  # what went before may have been anything, such as compiling
            each_s = min(each_s, 0.01)
        for _ in range(_LOOKS_IN_A_BURST):
            waited = gil_wait_after(self._draw.uniform(*_BETWEEN_LOOKS_S), rest)
            if waited is None:
                return True
            self._look(each_s, waited)
        self._bursts += 1
        self._sampled_until = began
        ended = clock()
        self._due = ended + (ended - began) * (_REST_AT_FIRST if self.is_learning else _REST_LATER)
        return False

    def note_standstill(self, last_step: float, step_s: float) -> None:
        """Look where the call stands, if its last step ended long ago."""
        stopwatch = self._stopwatch
        seconds = stopwatch.clock() - max(last_step, stopwatch.started)
        if seconds < max(_STILL_S, _STILL_STEPS * step_s):
            self.standstill = None
            return
        callback = stopwatch.in_callback
        threads = stacks()
        training = self._inside_the_call(threads)
        line = line_to_name(training)
        during: Activity | None = None
        if callback is not None:
            during = "callback"
        elif line is None and (loading := self._loading_lines(threads, line_to_name)):
            during = self._input()
            line = loading[0]
        elif loading_part(training, self._loader_calls_python()) is not None:
            during = self._input()
        elif stopwatch.steps_began is not None:
            during = "step"

        standstill = Standstill(seconds, during)
        if callback is not None:
            standstill = replace(standstill, callback=callback.name, hook=callback.hook)
        if line is not None:
            standstill = replace(
                standstill, place=line.place, function=line.function, text=line.text
            )
        self.standstill = standstill

    def slow_lines(self, report: Report) -> tuple[SlowLine, ...]:
        """Return the costliest lines. Together they get no more time than their owner cost."""
        costs = {
            (owner, line): seconds * self._scale(report, owner)
            for (owner, line), seconds in self._seconds.items()
        }
        total_s = sum(costs.values())
        named = [
            replace(
                line.as_slow(seconds / total_s),
                during=owner.during,
                callback=owner.callback,
                seconds=seconds,
            )
            for (owner, line), seconds in costs.items()
            if seconds > _LEAST_SHARE * total_s and self._looks[owner, line] >= _LEAST_LOOKS
        ]
        return tuple(sorted(named, key=lambda line: -line.share)[:_MOST_LINES])

    def _scale(self, report: Report, owner: _Owner) -> float:
        """Return the factor that fits an owner's sampled time to its measured time.

        A hook's time is known, so its looks only divide that. A wait may have other causes.
        """
        scale = _cost_s(report, owner) / self._seen_s[owner]
        return scale if owner.during == "callback" else min(scale, 1.0)

    def _lost_s(self, waited_s: float) -> float:
        """The time that lines of Python could explain."""
        stopwatch = self._stopwatch
        hooks_s = stopwatch.callback_seconds(stopwatch.clock())
        lost_s = sum(seconds for (name, _), seconds in hooks_s.items() if name != "ProgbarLogger")
        lost_s += stopwatch.loader_hooks_s
        if _runs_python(self.inputs.loader) or _runs_python(self.inputs.validation_loader):
            lost_s += waited_s
        return lost_s

    def _look(self, seconds: float, waited: GilWait) -> None:
        """Give `seconds` to the lines that are running.

        A look needs the GIL. If it waited, but not until Python took the GIL away, the code has
        moved on to a line that lets go of it. That line is not to blame, so only its function is
        named.
        """
        threads = stacks()
        callback = self._stopwatch.in_callback
        has_moved_on = waited.seconds > _ON_TIME_S and not waited.was_forced
        name = function_to_name if has_moved_on else line_to_name
        if callback is not None:
            owner = _Owner("callback", callback.name, callback.hook)
            lines = list(filter(None, [name(self._inside_the_call(threads))]))
        else:
            owner = _Owner(self._input())
            lines = self._loading_lines(threads, name)
        if lines or callback is not None:
            self._seen_s[owner] += seconds
        for line in lines:
            self._seconds[owner, line] += seconds / len(lines)
            self._looks[owner, line] += 1

    def _loading_lines(
        self, threads: dict[int, Stack], name: Callable[[Stack], Line | None]
    ) -> list[Line]:
        """Return a line for each thread that is making a batch."""
        graph_calls_load = self._loader_calls_python()
        threads = {**threads, self._thread: self._inside_the_call(threads)}
        parts = (loading_part(stack, graph_calls_load) for stack in threads.values())
        return [line for part in parts if part and (line := name(part))]

    def _inside_the_call(self, threads: dict[int, Stack]) -> Stack:
        """Return the training thread's stack, without the frames that made the call."""
        stack = threads.get(self._thread, [])
        return stack[: max(len(stack) - self._frames_outside, 0)]

    def _input(self) -> Activity:
        return "validation_input" if self._stopwatch.validating else "input"

    def _loader_calls_python(self) -> bool:
        loader = self.inputs.validation_loader if self._stopwatch.validating else self.inputs.loader
        return loader is not None and any(stage.calls_python for stage in loader.stages)


def _runs_python(loader: Loader | None) -> bool:
    if loader is None or loader.in_memory:
        return False
    return not loader.stages or any(stage.calls_python for stage in loader.stages)


def _cost_s(report: Report, owner: _Owner) -> float:
    """Return the measured time of that hook, or of that input's wait."""
    detail = report.time_detail
    if owner.during == "callback":
        hooks = (timed.hooks_s for timed in detail.callbacks if timed.name == owner.callback)
        return next(hooks, {}).get(owner.hook or "", 0.0)
    if owner.during == "validation_input":
        if detail.validation is None:
            return 0.0
        return detail.validation.input_wait_s or 0.0
    return report.time_s.input_wait or 0.0
