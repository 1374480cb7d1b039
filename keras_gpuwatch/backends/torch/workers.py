"""Tells waiting for a DataLoader's worker processes from receiving a batch that they have made.

Receiving takes about a millisecond per tensor, however many workers there are.
"""

import queue
from typing import Any

from keras_gpuwatch.backends.adapter import Adapter
from keras_gpuwatch.backends.overrides import Overrides, required


def _has_workers(iterator: Any) -> bool:
    return type(iterator).__name__.startswith("_MultiProcessing")


class WorkerWaits:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._overrides = Overrides()
        self._queue: Any = None

    def follow(self, iterator: Any) -> None:
        """From now on, tell the adapter how long this iterator waits for workers, if it has any."""
        batches = required(iterator, "_data_queue") if _has_workers(iterator) else None
        if batches is not self._queue:
            self.release()
            self._queue = batches
            if not isinstance(batches, queue.Queue):  # with `pin_memory`, a thread receives them
                self._overrides.wrap(batches, "_poll", self._timed)

    def release(self) -> None:
        self._overrides.remove()
        self._queue = None

    def _timed(self, poll: Any, *args: Any, **kwargs: Any) -> Any:
        adapter = self._adapter
        began = adapter.clock()
        ready = poll(*args, **kwargs)
        adapter.for_workers_s = (adapter.for_workers_s or 0.0) + adapter.clock() - began
        return ready
