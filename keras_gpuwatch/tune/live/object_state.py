"""Puts the user's objects back as they were, whatever they are and however they were changed.

Everything that can be reached from them is walked: attributes, containers, closures, and the
globals that the user's functions name. Whatever holds state that cannot be put back is reported.
"""

import collections
import contextlib
import copy
import functools
import io
import queue
import socket
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import psutil

from keras_gpuwatch.backends.keras.layers import is_keras
from keras_gpuwatch.backends.keras.loaders import is_a, package_of
from keras_gpuwatch.backends.places import is_users
from keras_gpuwatch.backends.private import private
from keras_gpuwatch.backends.randomness import RandomGenerator, global_generators, random_generator

_ATOMS = frozenset({str, bytes, int, float, bool, complex, type(None), range})
# Their objects are machinery, or are only ever read by a fit.
_NOT_WALKED = frozenset(
    {
        "tensorflow",
        "jax",
        "jaxlib",
        "numpy",
        "pandas",
        "h5py",
        "IPython",
        "ipykernel",
        "tqdm",
        "matplotlib",
    }
    | {"keras_gpuwatch", "_pytest"}
    | sys.stdlib_module_names - {"types", "argparse", "collections"}
)
_MEMORY_SHARE = 0.2  # of what is free, for copies of arrays
_ABSENT = object()


class ObjectState:
    """Takes its copies when it is made.

    Args:
        roots: Where to start. A stream that the user's code can reach from them is an obstacle.
        skip: Objects that are left out, with all that only they lead to.

    Attributes:
        generators: The random generators that were found, and the global ones.
        layers: The Keras layers, such as those that a pipeline augments with.
        files: The files that are open for reading.
        obstacles: For each thing that cannot be put back, a few words that name it.
    """

    def __init__(self, roots: Iterable[Any], skip: Iterable[Any] = ()) -> None:
        self.generators: list[RandomGenerator] = global_generators()
        self.files: list[Any] = []
        self.layers: list[Any] = []
        self.obstacles: list[str] = []
        self.has_lock = False
        self._undo: list[Callable[[], object]] = []
        self._undo_last: list[Callable[[], object]] = []
        self._too_large: list[Any] = []
        self._room = _MEMORY_SHARE * psutil.virtual_memory().available
        self._seen = {id(one): one for one in skip}
        pending = [(root, True) for root in (*roots, *_global_state())]
        while pending:
            value, is_reached_by_user = pending.pop()
            if type(value) not in _ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                by_user = (is_reached_by_user and not is_a(value, "keras", "")) or _is_users(value)
                pending += ((inner, by_user) for inner in self._take(value, by_user))
        self._undo_last += [functools.partial(one.set, one.get()) for one in self.generators]

    def restore(self) -> None:
        """Variables go last, since on JAX an attribute may hold an array that was donated."""
        for undo in (*self._undo, *self._undo_last):
            undo()

    @contextlib.contextmanager
    def large_arrays_locked(self) -> Iterator[None]:
        """Those that there was no room to copy raise an error if anything writes to them."""
        for array in self._too_large:
            array.flags.writeable = False
        try:
            yield
        finally:
            for array in sorted(self._too_large, key=lambda one: one.base is not None):
                array.flags.writeable = True

    def _take(self, value: Any, by_user: bool) -> Iterable[Any]:
        """Note how to put `value` back, and return what it holds."""
        kind = type(value)
        if (generator := random_generator(value)) is not None:
            self.generators.append(generator)
        elif issubclass(kind, np.ndarray) or is_a(value, "torch", "Tensor"):
            self._take_array(value)
        elif is_keras(value, "Variable", "KerasVariable") or is_a(value, "tensorflow", "Variable"):
            if private(value, "_value", "_handle") is not None:
                self._undo_last.append(functools.partial(value.assign, np.array(value.numpy())))
        elif issubclass(kind, io.IOBase):
            self._take_file(value)
        elif kind is types.FunctionType:
            return self._take_function(value)
        elif issubclass(kind, (type, types.ModuleType)):
            return self._take_names(value, list(vars(value))) if _is_users(value) else ()
        elif issubclass(kind, (queue.Queue, queue.SimpleQueue, socket.socket)) or (
            hasattr(kind, "__next__") and not _is_users(value)
        ):
            self.obstacles += [f"a {kind.__name__}, which can be read only once"] if by_user else []
        else:
            self.layers += [value] if is_keras(value, "Layer") else []
            self.has_lock |= by_user and "lock" in kind.__name__.lower()
            return [*self._take_items(value), *self._take_attributes(value)]
        return ()

    def _take_items(self, value: Any) -> Iterable[Any]:
        """Through the base class's methods, past any tracking that a subclass adds."""
        kind = type(value)
        if issubclass(kind, (tuple, frozenset)):
            return list(value)
        bases = collections.OrderedDict, dict, list, set, collections.deque, bytearray
        base: Any = next((one for one in bases if issubclass(kind, one)), None)
        if base is None:
            return ()
        is_mapping = issubclass(base, dict)
        saved = list(base.items(value) if is_mapping else base.__iter__(value))
        refill = base.update if is_mapping or base is set else base.extend

        def undo() -> None:
            now = list(base.items(value) if is_mapping else base.__iter__(value))
            flat = (_flat(items) if is_mapping else items for items in (now, saved))
            if len(now) != len(saved) or any(a is not b for a, b in zip(*flat, strict=True)):
                base.clear(value)
                refill(value, saved)

        self._undo.append(undo)
        return [item for _, item in saved] if is_mapping else saved

    def _take_attributes(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind is types.MethodType:
            return value.__self__, value.__func__
        if issubclass(kind, functools.partial):
            return value.func, value.args, value.keywords
        if kind in (staticmethod, classmethod, property) or kind.__name__ == "_lru_cache_wrapper":
            return [getattr(value, "__wrapped__", None), getattr(value, "fget", None)]
        if is_a(value, "torch", "DataLoader"):  # trials use a copy, with workers of its own
            return [one for name, one in vars(value).items() if name != "_iterator"]
        if is_a(value, "tensorflow", "") and not is_keras(value, "Layer") and not _is_users(value):
            from keras_gpuwatch.backends.tensorflow.pipeline import held_by

            if (held := held_by(value)) is not None:
                return held
        elif package_of(kind) in _NOT_WALKED:
            return ()
        slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
        held = self._take_names(value, slots) if _is_users(value) else []
        return [*held, getattr(value, "__dict__", None), kind]

    def _take_names(self, owner: Any, names: Iterable[str]) -> list[Any]:
        """For classes, modules and slots, which have no plain dictionary to put back."""
        is_namespace = isinstance(owner, (type, types.ModuleType))

        def read(name: str) -> Any:
            return vars(owner).get(name, _ABSENT) if is_namespace else getattr(owner, name, _ABSENT)

        saved = {name: read(name) for name in names if name not in ("__dict__", "__builtins__")}

        def undo() -> None:
            for name, was in saved.items():
                if read(name) is not was:
                    delattr(owner, name) if was is _ABSENT else setattr(owner, name, was)

        self._undo.append(undo)
        return list(saved.values())

    def _take_function(self, function: Any) -> Iterable[Any]:
        held = [function.__defaults__, function.__kwdefaults__, vars(function)]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                held.append(cell.cell_contents)
                self._undo.append(functools.partial(setattr, cell, "cell_contents", held[-1]))
        if _is_users(function):
            scope = function.__globals__
            saved = {name: scope[name] for name in _names_in(function.__code__) if name in scope}
            self._undo.append(functools.partial(scope.update, saved))
            held += saved.values()
        return held

    def _take_array(self, array: Any) -> None:
        if not isinstance(array, np.ndarray):  # a torch tensor
            self._undo.append(
                functools.partial(setattr, array, "grad", array.grad) if array.is_leaf else int
            )
            if not array.is_meta and not array.is_sparse and self._has_room(array.nbytes):
                saved = array.detach().to("cpu", copy=True)
                self._undo.append(lambda: array.cpu().equal(saved) or array.data.copy_(saved))
        elif (
            array.flags.writeable
            and not isinstance(array, np.memmap)
            and self._has_room(array.nbytes)
        ):
            self._undo.append(functools.partial(np.copyto, array, copy.copy(array)))
        elif array.flags.writeable:
            self._too_large.append(array)

    def _has_room(self, size: int) -> bool:
        has_room = size <= self._room
        self._room -= size if has_room else 0
        return has_room

    def _take_file(self, file: Any) -> None:
        if file.closed or file in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            return
        name = getattr(file, "name", "")
        try:
            if file.writable() and not isinstance(file, (io.BytesIO, io.StringIO)):
                self.obstacles.append(f"the file {name}, which is open for writing")
            else:
                self._undo.append(functools.partial(_seek, file, file.tell()))
                self.files.append(file)
        except OSError:
            self.obstacles.append(f"the stream {name}, which can be read only once")


def _seek(file: Any, position: int) -> None:
    if not file.closed:
        file.seek(position)


def _flat(pairs: list[tuple[Any, Any]]) -> list[Any]:
    return [item for pair in pairs for item in pair]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names_in(constant) if isinstance(constant, types.CodeType) else ()


def _is_users(value: Any) -> bool:
    """Whether the user wrote this function, module or class, or this object's class."""
    kind = type(value)
    if kind is types.FunctionType:
        return is_users(value.__code__.co_filename)
    if issubclass(kind, types.ModuleType):
        return is_users(vars(value).get("__file__") or "<string>")
    module = sys.modules.get((value if issubclass(kind, type) else kind).__module__)
    return module is not None and (module.__name__ == "__main__" or _is_users(module))


def _global_state() -> list[Any]:
    """Keras's and TensorFlow's own generators, and Keras's counters for the names of layers."""
    modules = sys.modules
    keras3 = private(modules.get("keras.src.backend.common.global_state"), "GLOBAL_STATE_TRACKER")
    in_tf = private(modules.get("tensorflow.python.ops.stateful_random_ops"), "global_generator")
    backends = (modules.get(name) for name in ("tf_keras.src.backend", "keras.backend"))
    keras2 = [private(backend, "_SEED_GENERATOR.generator") for backend in backends]
    eager = private(modules.get("tensorflow.python.eager.context"), "_context._rng")
    return [keras3 and vars(keras3), in_tf, *keras2, eager]
