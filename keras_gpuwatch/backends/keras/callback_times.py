"""Times each callback of a Keras `CallbackList`, touching neither them nor the list's contents.

Keras's own hooks are run on a twin of the list, which shares all its attributes. Only the twin's
`callbacks` differ: they are yielded one by one, and the time between two is the first one's.
"""

import collections
import functools
import threading
from collections.abc import Iterator
from typing import Any

from keras_gpuwatch.measure.listener import Listener


class CallbackTimes:
    def __init__(self, callback_list: Any, listener: Listener) -> None:
        self.hook = ""  # the one that is running on the training thread
        # On Keras's thread pool, where a hook holds up nothing by itself.
        self.background_s: dict[str, float] = collections.defaultdict(float)
        self.first_began: float | None = None  # the first callback, since this was last reset
        self._fields = vars(callback_list)
        self._listener = listener
        self._thread = threading.get_ident()
        kind: type = type(callback_list)
        self.twin: Any = object.__new__(_twin_class(kind))
        self.twin.__dict__ = self._fields
        self.twin.times = self
        self.untimed_twin: Any = object.__new__(kind)
        self.untimed_twin.__dict__ = self._fields

    def each(self) -> Iterator[Any]:
        """Yield the callbacks for Keras to run, and time each until the next is asked for."""
        clock, listener = self._listener.clock, self._listener
        hook = self.hook if threading.get_ident() == self._thread else None
        for callback in self._fields["callbacks"]:
            name = type(callback).__name__
            began = clock()
            if hook is None:
                yield callback
                self.background_s[name] += clock() - began
                continue
            if hook == "on_epoch_end" and self.first_began is None:
                self.first_began = began
            listener.callback_began(name, hook, began)
            yield callback
            listener.callback_ran(name, hook, clock() - began)

    def as_one(self, hook: Any, name: str, *args: Any, **kwargs: Any) -> None:
        """Run a hook of a list of the user's own class, which counts as a single callback."""
        began = self._listener.clock()
        hook_name = self.hook
        self._listener.callback_began(name, hook_name, began)
        hook(*args, **kwargs)
        self._listener.callback_ran(name, hook_name, self._listener.clock() - began)

    def release(self, forget_all: bool) -> None:
        """Let go of the twins.

        With `forget_all`, the list is gone, and only the twin holds its callbacks.
        """
        if forget_all:
            self._fields.clear()
        self.twin = self.untimed_twin = None


@functools.cache
def _twin_class(kind: type) -> Any:
    callbacks = property(lambda twin: twin.times.each())
    return type(kind.__name__, (kind,), {"__slots__": ("times",), "callbacks": callbacks})
