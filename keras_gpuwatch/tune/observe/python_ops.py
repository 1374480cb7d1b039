"""Reaches the Python that TensorFlow calls back from its own threads, as for `numpy_function`."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from keras_gpuwatch.backends.private import private


@contextlib.contextmanager
def around_python_ops(
    context: Callable[[], contextlib.AbstractContextManager[None]],
) -> Iterator[None]:
    registry = private(sys.modules.get("tensorflow.python.ops.script_ops"), "FuncRegistry")
    if registry is None:
        yield
        return
    call = registry.__call__

    def within(*args: Any) -> Any:
        with context():
            return call(*args)

    registry.__call__ = within
    try:
        yield
    finally:
        registry.__call__ = call
