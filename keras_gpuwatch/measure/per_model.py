"""State that lasts as long as a model, kept off the model so that saving never meets it."""

import weakref
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class PerModel(Generic[T]):
    """A mapping by identity that forgets a model when it is collected."""

    def __init__(self) -> None:
        self._values: dict[int, T] = {}

    def get(self, model: Any) -> T | None:
        return self._values.get(id(model))

    def set(self, model: Any, value: T) -> T:
        """Remember `value`, unless `model` is of a type that cannot be followed."""
        if id(model) not in self._values:
            try:
                weakref.finalize(model, self._values.pop, id(model), None).atexit = False
            except TypeError:
                return value
        self._values[id(model)] = value
        return value
