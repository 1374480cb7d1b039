"""Learns when an asynchronous device finishes each step, so the training thread need not wait."""

import collections
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from keras_gpuwatch.console import Console, pass_on_interruption
from keras_gpuwatch.measure.step import Fetches, Flight, StepPlace
from keras_gpuwatch.system.background import Background, resting

_GROUP_S = 0.008
_LONG_FETCH_S = 0.002
# Long enough for a waiting thread to get a core. On Windows, any sleep may last 15 ms.
_YIELD_S = 0.0 if sys.platform == "win32" else 0.0002


class Fence(Protocol):
    def mark(self, logs: Any) -> Any:
        """Return a token for the work queued so far. `logs` are the step's, or None."""

    def is_ready(self, token: Any) -> bool:
        """Whether that work is known to be finished. Never blocks."""

    def wait(self, token: Any) -> None:
        """Block until it is, without holding the GIL."""


class _Queued(NamedTuple):
    flight: Flight
    token: Any
    fetches: Fetches
    place: StepPlace


class Completions:
    """Ends each step's `Flight`, from a thread of its own.

    Args:
        on_error: Told of the first step that failed on the device. The host learns of that late.
    """

    def __init__(
        self,
        fence: Fence,
        clock: Callable[[], float],
        console: Console,
        on_error: Callable[[Exception, StepPlace], None],
    ) -> None:
        self._fence = fence
        self._clock = clock
        self._console = console
        self._on_error = on_error
        self._pending: collections.deque[_Queued] = collections.deque()
        self._stopping = False
        self._waiting = True
        self._latest = Flight()
        self._thread = Background(self._run, "gpuwatch-device")
        self._thread.start()

    @property
    def lags(self) -> bool:
        """Whether the device has more to do than the step that was just launched."""
        return len(self._pending) > 1

    def follow(self, fetches: Fetches, logs: Any, place: StepPlace) -> Flight:
        """Return the flight of a step that has just been launched."""
        token = self._fence.mark(logs)
        flight = Flight()
        is_done = self._waiting and not self._pending and self._fence.is_ready(token)
        if is_done and self._error_of(token) is None:
            flight.done = self._clock()
        else:
            flight.is_over = False
            self._latest = flight
            self._pending.append(_Queued(flight, token, fetches, place))
            if len(self._pending) == 1:  # otherwise the thread has yet to come to this one
                self._thread.wake()
        return flight

    def catch_up(self) -> None:
        """Wait until the device has finished all steps so far."""
        while not self._latest.is_over and self._thread.is_alive():
            time.sleep(0.0005)

    def stop(self, timeout_s: float) -> None:
        self._stopping = True
        self._thread.wake()
        self._thread.join(timeout_s)
        self._give_up()

    def _give_up(self) -> None:
        self._waiting = False

    def _run(self) -> None:
        """End the pending flights as the device finishes their steps, until `stop`."""
        pending = self._pending
        free = 0.0  # when the device finished the latest of them
        step_s = float("inf")
        while pending or not self._stopping:
            if not pending:
                self._thread.serve(None)
                continue
            # Quick steps that are queued already run back to back: wake once for several.
            count = max(min(int(_GROUP_S / max(step_s, 1e-6)) + 1, len(pending) - 1), 1)
            start = max(free, pending[0].fetches.launched)
            done = None
            if self._waiting:
                with self._console.guard("Input wait", self._give_up):
                    count, free = self._wait_for(count)
                    step_s = max(free - start, 0.0) / count
                    done = free if self._went_well(count) else None
            for behind in reversed(range(count)):
                flight = pending.popleft().flight
                flight.done = None if done is None else done - behind * step_s
                flight.is_over = True

    def _wait_for(self, count: int) -> tuple[int, float]:
        """Return how many steps have finished, `count` or more, and when the last one did."""
        fence, pending = self._fence, self._pending
        missed = fence.is_ready(pending[count - 1].token)
        if not missed:
            with resting():
                self._error_of(pending[count - 1].token)
        # If this thread was held up, later steps are done too, and they share the time.
        while count < len(pending) and fence.is_ready(pending[count].token):
            count += 1
            missed = True
        done = self._clock()
        fetches = pending[count - 1].fetches
        # A loader in pure Python keeps the GIL, and so makes this thread late.
        if (fetches.fetch_s or 0.0) > _LONG_FETCH_S and _gil_is_kept():
            done -= sys.getswitchinterval() * (0.5 if missed else 1.0)
        return count, max(done, fetches.launched)

    def _went_well(self, count: int) -> bool:
        """Whether the first `count` pending steps succeeded. If not, report the first error.

        A failure spoils every later step, so the last one shows it.
        """
        if self._error_of(self._pending[count - 1].token) is None:
            return True
        self._give_up()
        errors = ((self._error_of(step.token), step.place) for step in self._pending.copy())
        self._on_error(*next((error, place) for error, place in errors if error))
        return False

    def _error_of(self, token: Any) -> Exception | None:
        """Wait for that work, and return what it raised."""
        try:
            self._fence.wait(token)
        except Exception as error:  # noqa: BLE001
            pass_on_interruption(error)
            return error
        return None


def _gil_is_kept() -> bool:
    """Whether the GIL, once let go, comes back only when Python forces it to."""
    start = time.perf_counter()
    time.sleep(_YIELD_S)
    return time.perf_counter() - start > max(0.8 * sys.getswitchinterval(), _LONG_FETCH_S)
