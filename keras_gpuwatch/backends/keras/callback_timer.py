"""Times a fit's other callbacks, by standing in for them in Keras's own list."""

import threading
from collections.abc import Callable
from typing import Any

from keras_gpuwatch.measure.stopwatch import Stopwatch

_HOOKS = (
    "on_train_begin",
    "on_train_end",
    "on_epoch_begin",
    "on_epoch_end",
    "on_train_batch_begin",
    "on_train_batch_end",
    "on_test_begin",
    "on_test_end",
    "on_test_batch_begin",
    "on_test_batch_end",
)


def is_empty_hook(callback: Any, hook: str) -> bool:
    """Whether Keras marks the hook, and the older name that it calls, as not overridden."""
    names = (hook, hook.replace("train_batch", "batch"))
    return all(getattr(getattr(callback, name, None), "_is_default", False) for name in names)


class TimedCallback:
    """Behaves as `callback` does. The callback and the user's own list are not touched."""

    def __init__(self, callback: Any, stopwatch: Stopwatch) -> None:
        self.timed_callback = callback
        self.background_s = 0.0  # on Keras's thread pool, where it holds up nothing by itself
        for hook in _HOOKS:
            if is_empty_hook(callback, hook):
                setattr(self, hook, getattr(callback, hook))
            elif hasattr(callback, hook):
                setattr(self, hook, self._timed(hook, stopwatch))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.timed_callback)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "timed_callback"), name)

    def release(self) -> Any:
        """Return the callback, and break the cycle that would keep its model alive."""
        for hook in _HOOKS:
            vars(self).pop(hook, None)
        return self.timed_callback

    def _timed(self, hook: str, stopwatch: Stopwatch) -> Callable[..., Any]:
        callback, clock, seconds = self.timed_callback, stopwatch.clock, stopwatch.hook_seconds
        key = (type(callback).__name__, hook)
        seconds.setdefault(key, 0.0)
        training_thread, this_thread = threading.get_ident(), threading.get_ident

        def timed(*args: Any, **kwargs: Any) -> Any:
            began = clock()
            try:
                return getattr(callback, hook)(*args, **kwargs)
            finally:
                elapsed_s = clock() - began
                if this_thread() == training_thread:
                    seconds[key] += elapsed_s
                    stopwatch.hooks_s += elapsed_s
                else:
                    self.background_s += elapsed_s

        return timed
