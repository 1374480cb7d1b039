"""Learns what workers would add to the cost of a Python loader's batches, in Keras 3.

Workers would make each batch beside the model, so its CPU time is noted, and processes would pickle
it, so its size is. On TensorFlow, so is the time that it takes to pass into the framework. A
prefetch hides that, but Keras drops it once there are workers.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_gpuwatch.measure.step import Step

# Keras's data adapters look these up anew for every epoch.
SOURCES = (
    "generator",
    "_finite_generator",
    "_infinite_generator",
    "_finite_enqueuer_generator",
    "_infinite_enqueuer_generator",
)
# The gap after a batch also holds any wait for room in the prefetch's buffer. So it counts only in
# a step that waited, and, since a stall on the GIL looks like that too, only up to these.
_WAITED_SHARE = 0.1
_MOST_S, _MOST_S_PER_BYTE = 0.002, 3e-9


class Passing:
    def __init__(self, clock: Callable[[], float], on_tensorflow: bool, has_workers: bool) -> None:
        self._clock, self._has_workers = clock, has_workers
        self._is_prefetched = on_tensorflow and not has_workers
        self._bytes, self._cpu_s = 0, 0.0  # all three of the latest batch
        self._gap_s: float | None = None

    def source(self, original: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """Stands in for one of `SOURCES`, on whichever thread reads it."""
        asked_cpu_s = time.thread_time()
        for batch in original(*args, **kwargs):
            self._cpu_s = time.thread_time() - asked_cpu_s
            self._bytes, given = _bytes_in(batch), self._clock()
            yield batch
            self._gap_s = min(self._clock() - given, _MOST_S + _MOST_S_PER_BYTE * self._bytes)
            asked_cpu_s = time.thread_time()  # another thread may ask for the next batch

    def note(self, step: Step) -> None:
        """Call when the train function returns."""
        gap_s, self._gap_s = self._gap_s, None
        step.batch_bytes = self._bytes
        step.batch_cpu_s = 0.0 if self._has_workers else self._cpu_s
        if self._is_prefetched and step.wait_s > _WAITED_SHARE * (self._clock() - step.start):
            step.passing_s = gap_s


def _bytes_in(batch: Any) -> int:
    if isinstance(batch, np.ndarray):
        return int(batch.nbytes)
    if isinstance(batch, dict):
        batch = tuple(batch.values())
    return sum(map(_bytes_in, batch)) if isinstance(batch, (tuple, list)) else 0
