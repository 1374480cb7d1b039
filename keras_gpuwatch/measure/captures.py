"""Opens and closes the profiler on the chosen steps."""

import collections
import contextlib
import gc
import math
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from keras_gpuwatch.console import Console
from keras_gpuwatch.measure.step import Flight
from keras_gpuwatch.measure.stopwatch import Stopwatch
from keras_gpuwatch.options import StepRanges
from keras_gpuwatch.record.report import Capture
from keras_gpuwatch.system.background import Background

FETCH = "IteratorGetNext"  # by this name, XProf knows a wait for input
MAX_AUTO_CAPTURES = 3
_AUTO_STEPS, _AUTO_LEAST_S, _AUTO_ENOUGH_S = 6, 0.05, 1.0
_AUTO_LIMIT_S = 1.8  # ends one in mid-step, with time left to stop within 2 s
# Time by layer leaves out the first step and any disturbed one. Long steps need be fewer.
_LAYERS_STEPS, _LAYERS_LEAST_S, _LAYERS_ENOUGH_S, _LAYERS_LIMIT_S = 4, 0.02, 1.0, 30.0


class ProfilerBusy(Exception):
    """Someone else's capture is open."""


class Profiler(Protocol):
    name: str

    def start(self, folder: str, give_way: Callable[[], None]) -> None:
        """Until `stop` returns, `give_way` is called before anyone else's profiler starts."""

    def marker(self, step: int, batches: int) -> contextlib.AbstractContextManager[Any]: ...

    def fetch_marker(self) -> contextlib.AbstractContextManager[Any]: ...

    def stop(self) -> None: ...


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])


@dataclass
class _Open:
    folder: str
    reason: str
    first_step: int
    until_step: int | None  # None: until an automatic capture has seen enough
    started: float
    last_step: int = 0
    final: Flight | None = None  # once set, only the device is left to finish
    stopping: bool = False
    collections: int = field(default_factory=_full_collections)


class Captures:
    """Opens a profiler before the chosen steps, marks them, and stops it after them.

    The training thread opens every capture, and stops those that the user asked for. The supervisor
    requests and stops the automatic ones. TensorFlow then writes out every XLA program in the
    process, which can take a second, and training goes on meanwhile.

    A capture goes to a temporary folder of its own, so that none can overwrite another, and is
    then handed to `on_capture`.
    """

    def __init__(
        self,
        make_profiler: Callable[[str], Profiler],
        ranges: StepRanges,
        stopwatch: Stopwatch,
        console: Console,
        supervisor: Background,
        on_capture: Callable[[Capture], None],
        wait_for_device: Callable[[], None],
    ) -> None:
        self._make_profiler = make_profiler
        self._on_capture = on_capture
        self._wait_for_device = wait_for_device
        self._supervisor = supervisor
        self._ranges = collections.deque(ranges)
        self._stopwatch = stopwatch
        self._console = console
        self._profiler: Profiler | None = None
        self._open: _Open | None = None
        self._markers: list[contextlib.AbstractContextManager[Any]] = []  # the open one
        self._wanted: str | None = None
        self._auto_left = MAX_AUTO_CAPTURES
        self._is_closed = False
        self._has_retaken = False
        self.armed = bool(ranges)  # while False, steps need not call
        self.is_reading = False  # whether one is being read, which slows the steps beside it

    def request(self, reason: str) -> bool:
        """Ask for an automatic capture from the next step on. Return whether one will be tried."""
        if self.armed or not self._auto_left:
            return False
        self._auto_left -= 1
        self._wanted = reason
        self.armed = True
        return True

    def steps_until_next(self, trained: int) -> float:
        """How many steps can follow the first `trained` without a call to `before_step`."""
        if self._wanted or self._open:
            return 0
        return next((max(first - 1 - trained, 0) for first, _ in self._ranges.copy()), math.inf)

    def before_step(self, batches: int) -> bool:
        """Return whether the next call, of up to `batches` steps, runs under the profiler."""
        first = self._stopwatch.steps + 1
        opens = self._open is None and self._due(first + batches - 1)
        if opens and self._wanted in (None, "layers"):
            self._wait_for_device()  # or the capture would begin with earlier steps' work
        if opens or self._open:
            with self._stopwatch.watcher_time(), self._guard():
                self._close_marker()
                if opens:
                    self._start(first, first + batches - 1)
                capture = self._open
                if capture and self._profiler and not (capture.final or capture.stopping):
                    marker = self._profiler.marker(first, batches)
                    marker.__enter__()
                    self._markers.append(marker)
        return self._open is not None

    def after_step(self, flight: Flight | None) -> None:
        """End the step's mark, and have the capture stopped if it has seen enough.

        `flight` is the step's, where the device works on after the host.
        """
        capture = self._open
        if capture and capture.until_step and self._stopwatch.steps >= capture.until_step:
            self._wait_for_device()
        with self._stopwatch.watcher_time(), self._guard():
            self._close_marker()
            if capture and not (capture.final or capture.stopping):
                capture.last_step = self._stopwatch.steps
                if self._has_enough(capture):
                    capture.final = flight or Flight()
                    if capture.until_step is not None:
                        self._stop()
                    else:  # or it would fill with the next step until the next tick
                        self._supervisor.post(self.poll)

    def fetch_marker(self) -> contextlib.AbstractContextManager[Any]:
        if self._open and self._profiler:
            return self._profiler.fetch_marker()
        return contextlib.nullcontext()

    def end_marker(self) -> None:
        """End a step that never finished, as when the data ran out."""
        with self._guard():
            self._close_marker()

    def poll(self) -> None:
        """Stop an automatic capture whose last step has left the device, or whose time is up."""
        capture = self._open
        if capture is not None and capture.until_step is None:
            finished = capture.final is not None and capture.final.is_over
            limit_s = _LAYERS_LIMIT_S if capture.reason == "layers" else _AUTO_LIMIT_S
            if finished or self._age_s(capture) > limit_s:
                with self._guard():
                    self._stop()

    def close(self) -> None:
        """Save any open capture, and take no more."""
        self._ranges.clear()
        self._wanted = None
        self._auto_left = 0
        self._is_closed = True
        self.armed = False
        with self._console.guard("Profiling"):
            self._stop_soon()

    def _give_way(self) -> None:
        with self._guard():
            self._stop_soon()

    def _stop_soon(self) -> None:
        """Stop any capture from any thread, and return once the profiler is free."""
        capture = self._open
        if capture is not None and capture.until_step is None:
            self._supervisor.ask(self._stop)
        else:
            self._stop()

    def _close_marker(self) -> None:
        try:
            marker = self._markers.pop()
        except IndexError:  # no step is marked, or another thread came first
            return
        marker.__exit__(None, None, None)

    def _guard(self) -> contextlib.AbstractContextManager[None]:
        return self._console.guard("Profiling", self.close)

    def _due(self, last: int) -> bool:
        """Whether a capture should be open by step `last`."""
        return self._wanted is not None or (bool(self._ranges) and self._ranges[0][0] <= last)

    def _age_s(self, capture: _Open) -> float:
        return self._stopwatch.clock() - capture.started

    def _has_enough(self, capture: _Open) -> bool:
        if capture.until_step is not None:
            return capture.last_step >= capture.until_step
        steps = capture.last_step - capture.first_step + 1
        age_s = self._age_s(capture)
        if capture.reason == "layers":
            if self._stopwatch.runs_ahead:  # the host's clock says nothing of the device's work
                return steps >= _LAYERS_STEPS
            if steps >= _LAYERS_STEPS:
                return age_s >= _LAYERS_LEAST_S
            return age_s >= _LAYERS_ENOUGH_S
        return age_s >= _AUTO_ENOUGH_S or (steps >= _AUTO_STEPS and age_s >= _AUTO_LEAST_S)

    def _start(self, first: int, last: int) -> None:
        """Open a capture before the call that trains steps `first` to `last`."""
        reason = self._wanted or "requested"
        until = None
        while self._ranges and self._ranges[0][0] <= last:
            until = self._ranges.popleft()[1]
        with contextlib.ExitStack() as undo:
            try:
                self._profiler = self._make_profiler(reason)
                folder = self._supervisor.ask(_temporary_folder)  # `tempfile` takes a lock
                undo.callback(shutil.rmtree, folder, ignore_errors=True)
                self._profiler.start(folder, self._give_way)
                self._open = _Open(folder, reason, first, until, self._stopwatch.clock())
                undo.pop_all()
            except ProfilerBusy:
                if until is not None:
                    self._console.warn(
                        "profiler busy",
                        f"another profiler is running, so the capture at step {first} is skipped.",
                    )
            except AttributeError:  # it has started, but could not give way or mark the layers
                if self._profiler is not None:
                    self._profiler.stop()
                raise
            finally:
                self._wanted = None
                self.armed = bool(self._ranges or self._open)
        if self._is_closed:  # by another thread, meanwhile
            self._stop_soon()

    def _stop(self) -> None:
        """Stop the profiler, and hand the capture on unless it is to be taken again."""
        capture, profiler = self._open, self._profiler
        if capture is None or profiler is None or capture.stopping:
            return
        # Python's pause to collect garbage would pass for the time of whichever layer it fell in.
        was_paused = capture.reason == "layers" and _full_collections() > capture.collections
        with contextlib.ExitStack() as undo:
            undo.callback(shutil.rmtree, capture.folder, ignore_errors=True)
            try:
                capture.stopping = True
                self._close_marker()
                profiler.stop()
            finally:
                self._open = None
                self.armed = bool(self._ranges)
            if was_paused and not self._has_retaken and self.request(capture.reason):
                self._has_retaken = True
                return
            undo.pop_all()
        last = max(capture.last_step, capture.first_step)
        self._on_capture(
            Capture(capture.first_step, last, capture.folder, profiler.name, capture.reason)
        )


def _temporary_folder() -> str:
    return tempfile.mkdtemp(prefix="keras-gpuwatch-")
