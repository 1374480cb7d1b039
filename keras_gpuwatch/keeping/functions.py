"""Keeps what a function returns for each file, for as long as all that it goes by is the same."""

import enum
import functools
import hashlib
import inspect
import os
import pickle
import stat
import sys
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from keras_gpuwatch.backends.codes import codes_in, plain_constants
from keras_gpuwatch.backends.places import is_users
from keras_gpuwatch.keeping.store import Store

_PLAIN = (str, bytes, int, float, type(None), os.PathLike, enum.Enum, np.generic, np.dtype)
_MOST_ITEMS = 32  # of a list or the like, which is gone through for each call


class CannotKeep(Exception):
    """A change to what the function goes by could not be noticed. The message says what that is."""


def is_function(value: Any) -> bool:
    return isinstance(value, FunctionType)


def kept(function: Callable[..., Any], folder: str | None) -> Callable[..., Any]:
    """Return a function that gives copies of what that one has made for the same file."""
    store = Store(folder)

    @functools.wraps(function)
    def keeping(*args: Any, **kwargs: Any) -> Any:
        try:
            name, stamp = identify(function, args, kwargs)
        except CannotKeep as why:
            warnings.warn(f"`{function.__name__}` is not kept, since {why}.", stacklevel=2)
            return function(*args, **kwargs)
        pickled = store.get(name, stamp)
        if pickled is None:
            pickled = pickle.dumps(function(*args, **kwargs))
            store.put(name, stamp, pickled)
        return pickle.loads(pickled)  # a copy, which the caller may change in place

    return keeping


def identify(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, str]:
    """Return a call's name, and a stamp of its files, of its code and of the settings in that."""
    name = f"{function.__qualname__}{_described((args, kwargs), 'an argument')}"
    files = [found for value in (*args, *kwargs.values()) if (found := file_stamp(value))]
    if not files:
        raise CannotKeep("none of its arguments is the path of a file")
    return name, repr((files, list(_settings(function, set()))))


def file_stamp(value: Any) -> tuple[int, ...] | None:
    """Return what changes with a file's content, or None if the value is no file's path."""
    if not isinstance(value, (str, bytes, os.PathLike)):
        return None
    try:
        status = os.stat(value)
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _settings(function: FunctionType, seen: set[int]) -> Iterator[str]:
    """Describe a function's code, and all that it reads from outside itself."""
    code, names = _code_and_names(function.__code__)
    yield code
    yield _described((function.__defaults__, function.__kwdefaults__), "a default argument")
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    values = {name: function.__globals__[name] for name in names if name in function.__globals__}
    values.update((name, cell.cell_contents) for name, cell in cells)
    for name, value in values.items():
        yield from _setting(name, value, names, seen)


def _setting(name: str, value: Any, names: tuple[str, ...], seen: set[int]) -> Iterator[str]:
    """Describe one value that a function reads.

    Of the user's own modules and classes, the attributes with one of those names count.
    """
    if not (inspect.isroutine(value) or isinstance(value, (ModuleType, type, np.ufunc))):
        yield _described(value, f"`{name}`")
        return
    if id(value) in seen:
        return
    seen.add(id(value))
    if inspect.ismethod(value):
        raise CannotKeep(f"`{name}` is a method of an object that may change unnoticed")
    if isinstance(value, FunctionType):
        value = inspect.unwrap(value)
    if not _is_the_users(value):
        yield str(getattr(value, "__name__", name))
    elif is_function(value):
        yield from _settings(value, seen)
    else:
        for attribute in (each for each in names if hasattr(value, each)):
            yield from _setting(attribute, getattr(value, attribute), names, seen)


def _is_the_users(value: Any) -> bool:
    if is_function(value):
        return is_users(value.__code__.co_filename)
    module = sys.modules.get(value.__module__) if isinstance(value, type) else value
    if not isinstance(module, ModuleType):
        return False
    file = vars(module).get("__file__")
    return module.__name__ == "__main__" or (file is not None and is_users(file))


@functools.lru_cache(maxsize=256)
def _code_and_names(code: CodeType) -> tuple[str, tuple[str, ...]]:
    """Return a text that changes with the code, and the names that it looks up at any depth."""
    codes = list(codes_in(code))
    text = repr([(inner.co_code, inner.co_names, plain_constants(inner)) for inner in codes])
    names = {name for inner in codes for name in inner.co_names}
    return hashlib.sha256(text.encode()).hexdigest()[:16], tuple(sorted(names))


def _described(value: Any, what: str) -> str:
    """Return a text that changes with the value, or raise `CannotKeep`."""
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, np.ndarray) and value.size <= _MOST_ITEMS:
        return f"{value.dtype}{_described(value.tolist(), what)}"
    if isinstance(value, (tuple, list, dict)) and len(value) <= _MOST_ITEMS:
        items = value.items() if isinstance(value, dict) else value
        return f"({', '.join(_described(item, what) for item in items)})"
    raise CannotKeep(f"{what} is a `{type(value).__name__}`, which may change unnoticed")
