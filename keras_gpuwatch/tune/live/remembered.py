"""Stands in for an iterator, which can be read only once, so that trials can read it again."""

import copy
import itertools
import math
import threading
import time
from collections.abc import Iterator
from typing import Any

from keras_gpuwatch.measure.step import leaves

_MOST_BYTES = 2**28
_BYTES_OF_A_VALUE = 4  # where a tensor does not say


class Remembered:
    """Keeps an iterator's first batches, and how long each took to make."""

    def __init__(self, source: Iterator[Any]) -> None:
        self.source = source
        self._kept: list[tuple[Any, float]] = []
        self._bytes = self._taken = 0
        self._lock = threading.Lock()  # an earlier fit's prefetching may still be inside it

    def onwards(self) -> Iterator[Any]:
        """Yield the batches that come next.

        If trials have used the iterator up, the kept batches come again, at their own pace, until
        this pass has had as many as there were. So it ends where the user's fit would.
        """
        yielded = 0
        while batch := self._take():
            yielded += 1
            yield batch[0]
        for kept, making_s in itertools.islice(itertools.cycle(self._kept), self._taken - yielded):
            time.sleep(making_s)
            yield kept

    def from_start(self) -> Iterator[Any]:
        """Yield the very first batches, as far as they fit in memory."""
        for index in itertools.count():
            if index == len(self._kept) and (self._bytes > _MOST_BYTES or not self._take()):
                return
            yield self._kept[index][0]

    def _take(self) -> list[Any]:
        """Return the next batch in a list, which is empty at the end."""
        with self._lock:
            began = time.perf_counter()
            batch = list(itertools.islice(self.source, 1))
            making_s = time.perf_counter() - began
            self._taken += len(batch)
            if batch and self._bytes <= _MOST_BYTES:
                # A generator may reuse its arrays.
                self._kept.append((copy.deepcopy(batch[0]), making_s))
                self._bytes += sum(map(_bytes_of, leaves(batch)))
            return batch


def _bytes_of(value: Any) -> int:
    """TensorFlow's tensors have no `nbytes`, and its types give their own `size`."""
    if hasattr(value, "nbytes"):
        return int(value.nbytes)
    count = math.prod(length or 1 for length in getattr(value, "shape", ()))
    return int(count * getattr(getattr(value, "dtype", None), "size", _BYTES_OF_A_VALUE))
