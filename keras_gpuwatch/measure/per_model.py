"""State that lasts as long as a model, kept off the model so that saving never meets it."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def weakly(model: Any) -> Callable[[], Any]:
    """Return a getter that does not keep `model` alive, where its type allows that."""
    if type(model).__weakrefoffset__:
        return weakref.ref(model)
    return lambda: model


class PerModel(Generic[T]):
    """A mapping by identity that forgets a model when it is collected."""

    def __init__(self) -> None:
        self._values: dict[int, tuple[object, T]] = {}

    def get(self, model: Any) -> T | None:
        entry = self._values.get(id(model))
        return entry[1] if entry else None

    def clear(self) -> None:
        self._values.clear()

    def set(self, model: Any, value: T) -> T:
        """Remember `value`, unless `model` is of a type that cannot be followed."""
        if type(model).__weakrefoffset__:
            # No Python code in the callback: an exception from a signal would be lost there.
            forget = functools.partial(self._values.pop, id(model))
            self._values[id(model)] = weakref.ref(model, forget), value
        return value
