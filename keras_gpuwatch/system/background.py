"""A daemon thread that is freed as it ends."""

import threading
import weakref
from collections.abc import Callable


class Background:
    """Holds its thread weakly.

    Freeing a `Thread` runs Python code. Were that left to the garbage collector, it would drop
    the exception of any signal that came during the collection, such as the user's time limit.
    """

    def __init__(self, target: Callable[[], None], name: str) -> None:
        self._target: Callable[[], None] | None = target
        self._name = name
        self._thread: Callable[[], threading.Thread | None] = lambda: None

    def start(self) -> None:
        """Only the first call does anything."""
        target, self._target = self._target, None
        if target is not None:
            # A daemon, since a call that hangs must not keep the process alive.
            thread = threading.Thread(target=target, name=self._name, daemon=True)
            self._thread = weakref.ref(thread)
            thread.start()

    def is_alive(self) -> bool:
        thread = self._thread()
        return thread is not None and thread.is_alive()

    def join(self, timeout_s: float) -> bool:
        """Return whether nothing is left to wait for, as is so on the thread itself."""
        thread = self._thread()
        if thread is None or thread is threading.current_thread() or not thread.is_alive():
            return True
        thread.join(timeout_s)
        return not thread.is_alive()
