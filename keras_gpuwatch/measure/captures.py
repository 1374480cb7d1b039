"""Opens and closes the profiler on the chosen steps."""

import collections
import contextlib
import shutil
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from keras_gpuwatch.console import Console
from keras_gpuwatch.measure.step import Step
from keras_gpuwatch.measure.stopwatch import Stopwatch
from keras_gpuwatch.options import StepRanges
from keras_gpuwatch.record.report import Capture

FETCH = "IteratorGetNext"  # by this name, XProf knows a wait for input
MAX_AUTO_CAPTURES = 3
_AUTO_STEPS, _AUTO_LEAST_S, _AUTO_ENOUGH_S = 6, 0.05, 1.0
_AUTO_LIMIT_S = 1.8  # ends one in mid-step, with time left to stop within 2 s


class ProfilerBusy(Exception):
    """Someone else's capture is open."""


class Profiler(Protocol):
    name: str

    def start(self, folder: str, give_way: Callable[[], None]) -> None:
        """Until `stop` returns, `give_way` is called before anyone else's profiler starts."""

    def marker(self, step: int, batches: int) -> contextlib.AbstractContextManager[Any]: ...

    def fetch_marker(self) -> contextlib.AbstractContextManager[Any]: ...

    def stop(self) -> None: ...


@dataclass
class _Open:
    folder: str
    reason: str
    first_step: int
    until_step: int | None  # None: until an automatic capture has seen enough
    started: float
    last_step: int = 0
    final: Step | None = None  # once set, only the device is left to finish
    stopping: bool = False


class Captures:
    """`before_step` and `after_step` belong to the training thread; the rest to any.

    A capture goes to a temporary folder of its own, so that none can overwrite another, and is
    then handed to `on_capture`.
    """

    def __init__(
        self,
        make_profiler: Callable[[], Profiler],
        ranges: StepRanges,
        stopwatch: Stopwatch,
        console: Console,
        on_capture: Callable[[Capture], None],
        wait_for_device: Callable[[], None],
    ) -> None:
        self._make_profiler, self._on_capture = make_profiler, on_capture
        self._wait_for_device = wait_for_device
        self._ranges = collections.deque(ranges)
        self._stopwatch, self._console = stopwatch, console
        self._lock = threading.RLock()
        self._profiler: Profiler | None = None
        self._open: _Open | None = None
        self._marker = contextlib.ExitStack()
        self._wanted: str | None = None
        self._auto_left = MAX_AUTO_CAPTURES
        self.armed = bool(ranges)  # while False, steps need not call

    def request(self, reason: str) -> None:
        """Ask for an automatic capture from the next step on."""
        with self._lock:
            if self._auto_left and self._open is None and self._wanted is None:
                self._auto_left -= 1
                self._wanted, self.armed = reason, True

    def before_step(self, batches: int) -> bool:
        """Return whether the next call, of up to `batches` steps, runs under the profiler."""
        first = self._stopwatch.steps + 1
        if self._open is None and not self._due(first + batches - 1):
            return False
        if self._is_ending():
            return True
        if self._open is None and self._wanted is None:
            self._wait_for_device()  # or the capture would begin with earlier steps' work
        with self._stopwatch.watcher_time(), self._lock, self._guard():
            self._marker.close()
            if self._open is None and self._due(first + batches - 1):
                self._start(first, first + batches - 1)
            if self._open and self._profiler and not self._open.final:
                self._marker.enter_context(self._profiler.marker(first, batches))
        return self._open is not None

    def after_step(self, step: Step) -> None:
        if self._is_ending():
            return
        capture = self._open
        if capture and capture.until_step and self._stopwatch.steps >= capture.until_step:
            self._wait_for_device()
        with self._stopwatch.watcher_time(), self._lock, self._guard():
            self._marker.close()
            capture = self._open
            if capture and not capture.final:
                capture.last_step = self._stopwatch.steps
                if self._has_enough(capture):
                    capture.final = step
            if not self._is_ending():
                self.poll()

    def fetch_marker(self) -> contextlib.AbstractContextManager[Any]:
        profiler = self._profiler if self._open else None
        return profiler.fetch_marker() if profiler else contextlib.nullcontext()

    def end_marker(self) -> None:
        """End a step that never finished, as when the data ran out."""
        if not self._is_ending():
            with self._lock, self._guard():
                self._marker.close()

    def poll(self) -> None:
        """Stop a capture whose last step has left the device, or whose time is up."""
        with self._lock, self._guard():
            capture = self._open
            if capture is None:
                return
            finished = capture.final is not None and not capture.final.in_flight
            if finished or (capture.until_step is None and self._age_s(capture) > _AUTO_LIMIT_S):
                self._stop()

    def _give_way(self) -> None:
        with self._lock, self._guard():
            if self._open is not None and not self._open.stopping:
                self._stop()

    def close(self) -> None:
        """Save any open capture, and take no more."""
        with self._lock:
            self._ranges.clear()
            self._wanted, self._auto_left, self.armed = None, 0, False
            if self._open is not None:
                with self._console.guard("Profiling"):
                    self._stop()

    def _guard(self) -> contextlib.AbstractContextManager[None]:
        return self._console.guard("Profiling", self.close)

    def _is_ending(self) -> bool:
        """Whether an automatic capture is left for another thread's `poll` to stop.

        TensorFlow then writes out every XLA program in the process, which can take a second.
        Training goes on meanwhile, so it must keep off the lock.
        """
        capture = self._open
        if capture is None or capture.until_step is not None:
            return False
        return capture.final is not None or capture.stopping

    def _due(self, last: int) -> bool:
        return self._wanted is not None or (bool(self._ranges) and self._ranges[0][0] <= last)

    def _age_s(self, capture: _Open) -> float:
        return self._stopwatch.clock() - capture.started

    def _has_enough(self, capture: _Open) -> bool:
        if capture.until_step is not None:
            return capture.last_step >= capture.until_step
        steps, age_s = capture.last_step - capture.first_step + 1, self._age_s(capture)
        return age_s >= _AUTO_ENOUGH_S or (steps >= _AUTO_STEPS and age_s >= _AUTO_LEAST_S)

    def _start(self, first: int, last: int) -> None:
        reason, self._wanted, until = self._wanted or "requested", None, None
        while self._ranges and self._ranges[0][0] <= last:
            until = self._ranges.popleft()[1]
        self._profiler = self._profiler or self._make_profiler()
        with contextlib.ExitStack() as undo:
            folder = tempfile.mkdtemp(prefix="keras-gpuwatch-")
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
            try:
                self._profiler.start(folder, self._give_way)
            except ProfilerBusy:
                if until is not None:
                    skipped = f"the capture at step {first} is skipped"
                    self._console.warn(
                        "profiler busy", f"another profiler is running, so {skipped}."
                    )
                return
            self._open = _Open(folder, reason, first, until, self._stopwatch.clock())
            undo.pop_all()

    def _stop(self) -> None:
        capture, profiler = self._open, self._profiler
        assert capture is not None and profiler is not None
        capture.stopping = True
        with contextlib.ExitStack() as undo:
            undo.callback(shutil.rmtree, capture.folder, ignore_errors=True)
            try:
                self._marker.close()
                profiler.stop()
            finally:
                self._open = None
                self.armed = bool(self._ranges or self._wanted)
            undo.pop_all()
        last = max(capture.last_step, capture.first_step)
        self._on_capture(
            Capture(capture.first_step, last, capture.folder, profiler.name, capture.reason)
        )
