"""Tells waiting for a DataLoader's worker processes from receiving a batch that they have made.

Receiving takes about a millisecond per tensor, however many workers there are.
"""

import functools
from collections.abc import Callable
from typing import Any

from keras_gpuwatch.measure.step import Step


class Handover:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._queue: Any = None
        self._poll: Any = None  # the queue's own, while ours stands in for it
        self._polled_s = 0.0

    def note(self, iterator: Any, step: Step) -> None:
        """Call after each fetch from `iterator`. Any other kind of iterator is left alone."""
        queue = getattr(iterator, "_data_queue", None)
        if queue is not self._queue:
            self.release()
            self._watch(queue)
        elif self._poll is not None and not step.first_of_epoch:
            step.handover_s = max(step.wait_s - self._polled_s, 0.0)
        self._polled_s = 0.0

    def release(self) -> None:
        queue, poll, self._queue, self._poll = self._queue, self._poll, None, None
        if poll is not None:
            queue._poll = poll

    def _watch(self, queue: Any) -> None:
        # With `pin_memory`, a thread does the receiving, and this queue has no `_poll`.
        poll = getattr(queue, "__dict__", {}).get("_poll")
        self._queue, self._poll = queue, poll
        if poll is not None:
            queue._poll = functools.partial(self._timed, poll)

    def _timed(self, poll: Any, *args: Any, **kwargs: Any) -> Any:
        began = self._clock()
        ready = poll(*args, **kwargs)
        self._polled_s += self._clock() - began
        return ready
