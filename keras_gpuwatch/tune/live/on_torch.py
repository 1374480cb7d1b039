"""What a short fit needs around it where torch is loaded."""

import contextlib
import gc
import sys
import weakref
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    """Have torch compute on that many threads, if a count is given."""
    with contextlib.ExitStack() as undo:
        if count:
            torch = sys.modules["torch"]
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(count)
        yield


@contextlib.contextmanager
def ending_workers() -> Iterator[None]:
    """End the workers of a `DataLoader` whose epoch was cut short.

    Keras leaves their iterator in a reference cycle. If that is collected as a whole, the queues
    close first, and the iterator then waits 5 s for each worker that it can no longer tell to stop.
    So it is held while the cycle is collected, and let go by itself.
    """
    if "torch.utils.data" not in sys.modules:
        yield
        return
    loaders = sys.modules["torch.utils.data"].DataLoader
    own_iter = loaders.__iter__
    iterators: weakref.WeakSet[Any] = weakref.WeakSet()

    def noting_iterator(loader: Any) -> Any:
        iterator = own_iter(loader)
        if loader.num_workers:
            iterators.add(iterator)
        return iterator

    loaders.__iter__ = noting_iterator
    try:
        yield
    finally:
        loaders.__iter__ = own_iter
        if held := list(iterators):
            gc.collect()
            held.clear()
