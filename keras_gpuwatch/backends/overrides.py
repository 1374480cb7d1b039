"""Stands in for attributes of a framework's objects for a while, and puts them back."""

import functools
from collections.abc import Callable
from typing import Any

from keras_gpuwatch.measure.per_model import weakly

_ABSENT = object()


class NameMoved(AttributeError):
    """A framework no longer has a private name. Whatever needs it must abstain."""

    def __init__(self, owner: str, name: str) -> None:
        super().__init__(
            f"this version of {owner} has no `{name}`; a newer keras-gpuwatch may help"
        )


def required(owner: Any, name: str) -> Any:
    """Return an attribute that every known version has, or raise `NameMoved`."""
    if (value := getattr(owner, name, _ABSENT)) is _ABSENT:
        raise NameMoved(getattr(owner, "__name__", type(owner).__name__), name)
    return value


class Overrides:
    """Sets attributes on instances or modules, past any `__setattr__` that would track them."""

    def __init__(self) -> None:
        self._set: list[tuple[Callable[[], Any], str, int, Any]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._set.append((weakly(owner), name, id(value), vars(owner).get(name, _ABSENT)))
        vars(owner)[name] = value

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Have `wrapper` called instead of a method, with the method first.

        An `owner` of None, such as the optimizer of a model that has none, is left alone.

        Raises:
            NameMoved: The owner has no such method.
        """
        if owner is not None:
            self.set(owner, name, functools.partial(wrapper, required(owner, name)))

    def remove(self) -> None:
        """Put everything back, except what someone else has replaced meanwhile."""
        while self._set:
            owner, name, ours, earlier = self._set.pop()
            fields = getattr(owner(), "__dict__", {})
            if id(fields.get(name)) != ours:
                continue
            if earlier is _ABSENT:
                del fields[name]
            else:
                fields[name] = earlier
