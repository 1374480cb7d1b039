"""A `ModelCheckpoint` that copies the model's state, and writes the file while training goes on.

Keras asks each part of a model for its variables through `save_own_variables`. On the writing
thread, that method gives the copies, so Keras writes the file that it would have written at once.
"""

import contextvars
import copy
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_gpuwatch.backends.keras.imports import import_keras
from keras_gpuwatch.backends.keras.layers import is_keras
from keras_gpuwatch.backends.keras.model import keras_of
from keras_gpuwatch.backends.overrides import Overrides

if TYPE_CHECKING:
    from keras.callbacks import ModelCheckpoint
else:
    ModelCheckpoint = import_keras().callbacks.ModelCheckpoint

SUFFIXES = (".keras", ".weights.h5")  # other formats read the variables themselves

_unfinished: list["_Write"] = []  # at most one, for all callbacks
_is_writing = contextvars.ContextVar("is_writing", default=False)


class BackgroundCheckpoint(ModelCheckpoint):  # type: ignore[misc]
    """Takes the arguments of Keras 3's `ModelCheckpoint`, and saves the same files.

    A file is complete by the next save, and by the end of the fit. One in the legacy `.h5` format
    is written at once.
    """

    @property
    def model(self) -> Any:
        model = super().model
        return None if model is None else _SavingLater(model)

    def on_train_end(self, logs: Any = None) -> None:
        _finish()
        super().on_train_end(logs)


class _SavingLater:
    """The model as the callback sees it."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.save = functools.partial(self._begin, model.save)
        self.save_weights = functools.partial(self._begin, model.save_weights)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _begin(self, save: Callable[..., Any], path: Any, **options: Any) -> None:
        _finish()
        if str(path).endswith(SUFFIXES):
            _unfinished.append(_Write(self._model, functools.partial(save, path, **options)))
        else:
            save(path, **options)


class _Write:
    """One save: it copies the model's state at once, and writes that on a thread of its own."""

    def __init__(self, model: Any, save: Callable[[], Any]) -> None:
        self._save = save
        self._overrides = Overrides()
        self._copies: dict[int, dict[str, Any]] = {}
        for part in _parts_of(model, set()):
            self._copies[id(part)] = _variables_of(part, keras_of(model))
            give = functools.partial(self._give_variables, id(part))
            self._overrides.wrap(part, "save_own_variables", give)
        self._compile_config = model.get_compile_config()  # it has the learning rate
        self._overrides.wrap(model, "get_compile_config", self._give_compile_config)
        writer = ThreadPoolExecutor(1, "gpuwatch-checkpoint")
        self._future = writer.submit(self._write)
        writer.shutdown(wait=False)

    def finish(self) -> None:
        """Wait for the file. If it failed, write it here, where an error reaches the user."""
        try:
            if self._future.exception() is not None:
                self._write()
        finally:
            self._overrides.remove()

    def _write(self) -> None:
        token = _is_writing.set(True)
        try:
            self._save()
        finally:
            _is_writing.reset(token)
        self._copies.clear()

    def _give_variables(self, part: int, own: Callable[[Any], None], store: Any) -> None:
        if not _is_writing.get():
            own(store)
            return
        for name, value in self._copies[part].items():
            store[name] = value

    def _give_compile_config(self, own: Callable[[], Any]) -> Any:
        return self._compile_config if _is_writing.get() else own()


def _finish() -> None:
    while _unfinished:
        _unfinished.pop().finish()


def _parts_of(value: Any, seen: set[int]) -> Iterator[Any]:
    """All that has variables to save: layers, optimizers and the like, at any depth."""
    if id(value) in seen:
        return
    if isinstance(value, (list, tuple, set, dict)):
        inner = list(value.values() if isinstance(value, dict) else value)
    elif is_keras(value, "KerasSaveable"):
        inner = list(vars(value).values())
    else:
        return
    seen.add(id(value))
    if hasattr(value, "save_own_variables"):
        yield value
    for item in inner:
        yield from _parts_of(item, seen)


def _variables_of(part: Any, keras: Any) -> dict[str, Any]:
    """Return copies, on the host, of what a part would save now."""
    store: dict[str, Any] = {}
    part.save_own_variables(store)
    for name, value in store.items():
        if isinstance(value, keras.Variable) or keras.ops.is_tensor(value):
            store[name] = np.array(keras.ops.convert_to_numpy(value))
        else:
            store[name] = copy.deepcopy(value)
    return store
