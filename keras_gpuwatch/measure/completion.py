"""Learns when an asynchronous device finishes each step, so the training thread need not wait."""

import queue
import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol

from keras_gpuwatch.console import Console
from keras_gpuwatch.measure import gil
from keras_gpuwatch.measure.step import Step

_GROUP_S = 0.008


class Fence(Protocol):
    def mark(self, logs: Any) -> Any:
        """Return a token for the work queued so far. `logs` are the step's, or None."""

    def is_ready(self, token: Any) -> bool:
        """Whether that work is known to be finished. Never blocks."""

    def wait(self, token: Any) -> None:
        """Block until it is, without holding the GIL."""


class Completions:
    """Sets `Step.done` from a thread of its own."""

    def __init__(self, fence: Fence, clock: Callable[[], float], console: Console) -> None:
        self._fence, self._clock, self._console = fence, clock, console
        self._queue: queue.SimpleQueue[tuple[Step, Any] | None] = queue.SimpleQueue()
        self._waiting = True
        self._thread = threading.Thread(target=self._run, name="gpuwatch-device", daemon=True)
        self._thread.start()

    def follow(self, step: Step, logs: Any) -> None:
        token = self._fence.mark(logs)
        if self._waiting and self._fence.is_ready(token):
            step.done = self._clock()
        else:
            step.in_flight = True
            self._queue.put((step, token))

    def stop(self, timeout_s: float) -> None:
        self._queue.put(None)
        self._thread.join(timeout_s)
        self._give_up()

    def _give_up(self) -> None:
        self._waiting = False

    def _run(self) -> None:
        free, step_s = 0.0, float("inf")
        while (item := self._queue.get()) is not None:
            # Quick steps that are queued already run back to back: wake once for several.
            group = [item]
            while step_s * len(group) < _GROUP_S and self._queue.qsize() > 1:
                group.append(self._queue.get() or item)  # never the last, so never the stop
            step, token = group[-1]
            start, done = max(free, item[0].launched), None
            if self._waiting:
                with self._console.guard("Input wait", self._give_up):
                    free = done = self._finish_time(step, token)
                    step_s = max(done - start, 0.0) / len(group)
            for behind, (step, _) in enumerate(reversed(group)):
                if done is None:
                    step.fetch_s = None  # no way to tell what the fetch overlapped
                else:
                    step.done = done - behind * step_s
                step.in_flight = False

    def _finish_time(self, step: Step, token: Any) -> float:
        missed = self._fence.is_ready(token)
        if not missed:
            self._fence.wait(token)
        done = self._clock()
        # A loader in pure Python keeps the GIL, and so makes this thread late.
        if (step.fetch_s or 0.0) > gil.LAG_S and gil.is_contended():
            interval_s = sys.getswitchinterval()
            done = max(done - interval_s * (0.5 if missed else 1.0), step.launched)
        return done
