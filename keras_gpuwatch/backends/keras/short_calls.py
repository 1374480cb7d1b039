"""Times only the steps of a call, at next to no cost, for calls that are made by the thousand."""

import time
from typing import Any

from keras_gpuwatch.backends.keras.call import MODES
from keras_gpuwatch.console import ignoring
from keras_gpuwatch.measure.completion import Fence
from keras_gpuwatch.record.report import CallKind


class StepsOnly:
    """Shadows a list's two batch hooks until `remove`, and adds up the steps and their time."""

    def __init__(self, callback_list: Any, kind: CallKind, fence: Fence | None) -> None:
        self.steps = 0
        self.seconds = 0.0
        self._fields = vars(callback_list)
        self._fence = fence
        self._last = callback_list.params["steps"] - 1
        self._names = f"on_{MODES[kind]}_batch_begin", f"on_{MODES[kind]}_batch_end"
        self._earlier = {name: self._fields[name] for name in self._names if name in self._fields}
        self._begin, self._end = (getattr(callback_list, name) for name in self._names)
        self._first = 0
        self._began = 0.0
        self._fields.update(zip(self._names, (self._batch_begin, self._batch_end), strict=True))

    def remove(self) -> None:
        for name in self._names:
            del self._fields[name]
        self._fields.update(self._earlier)

    def _batch_begin(self, batch: int, logs: Any = None) -> None:
        self._first = batch
        self._began = time.perf_counter()
        self._begin(batch, logs)

    def _batch_end(self, batch: int, logs: Any = None) -> None:
        self._end(batch, logs)
        if self._fence is not None and batch >= self._last:  # Keras is about to wait too
            with ignoring(Exception):  # and will then raise any error itself
                self._fence.wait(self._fence.mark(logs))
        self.steps += min(batch, self._last) - self._first + 1
        self.seconds += time.perf_counter() - self._began
