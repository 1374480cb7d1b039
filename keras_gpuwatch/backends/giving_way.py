"""Lets the user's profiler start while a capture of ours is open, by ending ours first."""

import sys
from collections.abc import Callable
from typing import Any

from keras_gpuwatch.backends.overrides import NameMoved, Overrides, required


def give_way_to_others(stop_ours: Callable[[], None]) -> Overrides:
    """Have `stop_ours` called before any profiler starts, until the overrides are removed.

    All frameworks count, since their profilers cannot share a GPU either.
    """
    overrides = Overrides()

    def prepare(original: Any, *args: Any, **kwargs: Any) -> Any:
        stop_ours()
        return original(*args, **kwargs)

    def replace_lock(owner: Any, name: str) -> None:
        overrides.set(owner, name, _Lock(required(owner, name), stop_ours))

    try:
        if module := _loaded("tensorflow", "python.profiler.profiler_v2"):
            replace_lock(module, "_profiler_lock")
        if module := _loaded("jax", "_src.profiler"):
            replace_lock(required(module, "_profile_state"), "lock")
        overrides.wrap(_loaded("torch", "autograd.profiler"), "_prepare_profiler", prepare)
    except NameMoved:
        overrides.remove()
        raise
    return overrides


def _loaded(framework: str, module: str) -> Any:
    """Return a framework's module, or None where the program has not imported that framework."""
    if sys.modules.get(framework) and f"{framework}.{module}" not in sys.modules:
        raise NameMoved(framework, module)
    return sys.modules.get(f"{framework}.{module}")


class _Lock:
    """Stands in for the lock that TensorFlow and JAX take before they look for a running profiler.

    A `with` block gets that lock's own methods, so that no code of ours runs while it is held.
    """

    def __init__(self, lock: Any, before: Callable[[], None]) -> None:
        self._lock = lock
        self._before = before

    @property
    def __enter__(self) -> Any:
        self._before()
        return self._lock.__enter__

    @property
    def __exit__(self) -> Any:
        return self._lock.__exit__
