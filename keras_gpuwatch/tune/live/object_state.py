"""Puts the user's objects back as they were, whatever they are and however they were changed.

Everything that can be reached from them is walked: attributes, containers, closures, and the
globals that the user's functions name. Whatever holds state that cannot be put back is reported.
"""

import array
import builtins
import collections
import contextlib
import copy
import copyreg
import functools
import inspect
import io
import math
import operator
import os
import queue
import socket
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import psutil

from keras_gpuwatch.backends.codes import codes_in
from keras_gpuwatch.backends.keras.layers import is_keras
from keras_gpuwatch.backends.keras.loaders import is_a, package_of
from keras_gpuwatch.backends.places import is_users
from keras_gpuwatch.backends.private import private
from keras_gpuwatch.backends.randomness import RandomGenerator, global_generators, random_generator

_ATOMS = frozenset({str, bytes, int, float, bool, complex, type(None), range})
# Their objects are machinery, or cannot be changed. Those of any other package are walked.
_NOT_WALKED = frozenset(
    {"tensorflow", "jax", "jaxlib", "numpy", "pandas", "h5py", "matplotlib", "tqdm"}
    | {"IPython", "ipykernel", "keras_gpuwatch", "pytest"}
    | {"threading", "thread", "concurrent", "multiprocessing", "asyncio", "contextvars"}
    | {"logging", "warnings", "weakref", "typing", "abc", "enum", "inspect", "dataclasses"}
    | {"os", "pathlib", "importlib", "frozen_importlib", "frozen_importlib_external", "ctypes"}
)
_OF_PYTHON = frozenset(
    {kind for kind in (*vars(builtins).values(), *vars(types).values()) if isinstance(kind, type)}
    | {type({}.keys()), type({}.values()), type({}.items()), type(functools.cache(int))}
)
_CONTAINERS = collections.OrderedDict, dict, set, list, collections.deque, bytearray, array.array
_MEMORY_SHARE = 0.2  # of what is free, for copies of arrays
_BYTES_A_VALUE = 4  # of a variable, as a rule
_ABSENT = object()


class ObjectState:
    """The state of all that some objects lead to. It takes its copies when it is made.

    Args:
        roots: Where to start. A stream that the user's code can reach from them is an obstacle.
        skip: Objects that are left out, with all that only they lead to.

    Attributes:
        generators: The random generators that were found, and the global ones.
        layers: The Keras layers, such as those that a pipeline augments with.
        files: The files that are open for reading.
        snapshots: The folders in which pipelines keep snapshots.
        obstacles: For each thing that cannot be put back, a few words that name it.
        has_lock: Whether the user's code can reach a lock.
    """

    def __init__(self, roots: Iterable[Any], skip: Iterable[Any] = ()) -> None:
        self.generators: list[RandomGenerator] = global_generators()
        self.files: list[Any] = []
        self.layers: list[Any] = []
        self.snapshots: list[str] = []
        self.obstacles: list[str] = []
        self.has_lock = False
        self._undo: list[Callable[[], object]] = []
        self._undo_last: list[Callable[[], object]] = []
        self._too_large: list[Any] = []
        self._room = _MEMORY_SHARE * psutil.virtual_memory().available
        self._seen = {id(value): value for value in skip}
        pending = [(root, True) for root in (*roots, *_global_state())]
        while pending:
            value, is_reached_by_user = pending.pop()
            if type(value) not in _ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                by_user = (is_reached_by_user and not is_a(value, "keras", "")) or _is_users(value)
                pending += ((inner, by_user) for inner in self._take(value, by_user))
        for generator in self.generators:
            self._undo_last.append(functools.partial(generator.set, generator.get()))

    def restore(self) -> None:
        """Put everything back.

        Variables go last, since on JAX an attribute may hold an array that was donated.
        """
        for undo in (*self._undo, *self._undo_last):
            undo()

    @contextlib.contextmanager
    def large_arrays_locked(self) -> Iterator[None]:
        """Have a write raise an error in the arrays that there was no room to copy."""
        for values in self._too_large:
            values.flags.writeable = False
        try:
            yield
        finally:
            for values in sorted(self._too_large, key=lambda view: view.base is not None):
                values.flags.writeable = True

    def _take(self, value: Any, by_user: bool) -> Iterable[Any]:
        """Note how to put `value` back, and return what it holds."""
        kind = type(value)
        if self._take_whole(value):
            return ()
        if kind is types.FunctionType:
            return self._take_function(value)
        if issubclass(kind, (type, types.ModuleType)):
            return self._take_names(value, list(vars(value))) if _is_users(value) else ()
        if _is_stream(value):
            if by_user:
                self.obstacles.append(f"a {kind.__name__}, which can be read only once")
            return ()
        if by_user and _is_opaque(value):
            self.obstacles.append(f"a `{package_of(kind)}.{kind.__name__}`, which it cannot copy")
            return ()
        if is_keras(value, "Layer"):
            self.layers.append(value)
        if by_user and _is_lock(value):
            self.has_lock = True
        return [*self._take_items(value), *self._take_attributes(value)]

    def _take_whole(self, value: Any) -> bool:
        """Take a value that is put back as one piece. Return whether it is of such a kind."""
        kind = type(value)
        if (generator := random_generator(value)) is not None:
            self.generators.append(generator)
        elif issubclass(kind, np.ndarray):
            self._take_array(value)
        elif is_a(value, "torch", "Tensor"):
            self._take_tensor(value)
        elif is_keras(value, "Variable", "KerasVariable") or is_a(value, "tensorflow", "Variable"):
            self._take_variable(value)
        elif issubclass(kind, io.IOBase):
            self._take_file(value)
        elif is_a(value, "pandas", "NDFrame"):
            self._take_table(value)
        elif is_a(value, "h5py", "HLObject"):
            if value and value.file.mode != "r":  # one that is closed is false
                self.obstacles.append(f"the file {value.file.filename}, which is open for writing")
        else:
            return False
        return True

    def _take_items(self, value: Any) -> Iterable[Any]:
        """Note a container's items, and return them.

        This goes through the base class's methods, past any tracking that a subclass adds.
        """
        kind = type(value)
        if issubclass(kind, (tuple, frozenset)):
            return list(value)
        base: Any = next((base for base in _CONTAINERS if issubclass(kind, base)), None)
        if base is None:
            return ()
        if issubclass(base, dict):
            pairs = list(base.items(value))
            self._undo.append(functools.partial(_refill_mapping, base, value, pairs))
            return [item for _, item in pairs]
        items = list(base.__iter__(value))
        self._undo.append(functools.partial(_refill_collection, base, value, items))
        return items

    def _take_attributes(self, value: Any) -> Iterable[Any]:
        """Return what an object holds besides its items. Its `__dict__` is taken in its turn."""
        kind = type(value)
        if kind is types.MethodType:
            return value.__self__, value.__func__
        if issubclass(kind, functools.partial):
            return value.func, value.args, value.keywords
        if kind in (staticmethod, classmethod, property) or kind.__name__ == "_lru_cache_wrapper":
            return [getattr(value, "__wrapped__", None), getattr(value, "fget", None)]
        if is_a(value, "torch", "DataLoader"):  # trials use a copy, with workers of its own
            return [held for name, held in vars(value).items() if name != "_iterator"]
        if is_a(value, "tensorflow", "") and not is_keras(value, "Layer") and not _is_users(value):
            from keras_gpuwatch.backends.tensorflow.pipeline import held_by

            if kind.__name__.endswith("SnapshotDataset"):
                path = sys.modules["tensorflow"].get_static_value(private(value, "_path"))
                self.snapshots.append(os.fsdecode(np.asarray(path).item()))
            if (held := held_by(value)) is not None:
                return held
        elif _is_machinery(kind):
            return ()
        slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
        held = self._take_names(value, slots) if _is_users(value) else []
        return [*held, getattr(value, "__dict__", None), kind]

    def _take_names(self, owner: Any, names: Iterable[str]) -> list[Any]:
        """Note what these names hold, and return that.

        This is for classes, modules and slots, which have no plain dictionary to put back.
        """
        is_namespace = isinstance(owner, (type, types.ModuleType))

        def read(name: str) -> Any:
            return vars(owner).get(name, _ABSENT) if is_namespace else getattr(owner, name, _ABSENT)

        saved = {name: read(name) for name in names if name not in ("__dict__", "__builtins__")}

        def undo() -> None:
            for name, was in saved.items():
                if read(name) is was:
                    continue
                if was is _ABSENT:
                    delattr(owner, name)
                else:
                    setattr(owner, name, was)

        self._undo.append(undo)
        return list(saved.values())

    def _take_function(self, function: Any) -> Iterable[Any]:
        """Note a function's closure and the globals that it names, and return what it holds."""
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

    def _take_array(self, values: Any) -> None:
        """Copy an array, or have it locked if it is too large or lies in a file."""
        if not values.flags.writeable:
            return
        if not isinstance(values, np.memmap) and self._has_room(values.nbytes):
            self._undo.append(functools.partial(np.copyto, values, copy.copy(values)))
        else:
            self._too_large.append(values)

    def _take_tensor(self, tensor: Any) -> None:
        """Copy a tensor of torch's. Unlike an array, it cannot be locked."""
        if tensor.is_leaf:
            self._undo.append(functools.partial(setattr, tensor, "grad", tensor.grad))
        if tensor.is_meta or tensor.is_sparse:
            return
        if not self._has_room(tensor.nbytes):
            self.obstacles.append("a tensor, which is too large to copy")
            return
        saved = tensor.detach().to("cpu", copy=True)

        def undo() -> None:
            if not tensor.cpu().equal(saved):
                tensor.data.copy_(saved)

        self._undo.append(undo)

    def _take_variable(self, variable: Any) -> None:
        if private(variable, "_value", "_handle") is None:  # it is not built yet
            return
        if self._has_room(_BYTES_A_VALUE * math.prod(size or 1 for size in variable.shape or ())):
            self._undo_last.append(functools.partial(variable.assign, np.array(variable.numpy())))
        else:
            self.obstacles.append("weights that are too large to copy")

    def _take_table(self, table: Any) -> None:
        """Copy a pandas `DataFrame` or `Series`."""
        if not self._has_room(int(np.sum(table.memory_usage()))):
            self.obstacles.append(f"a {type(table).__name__}, which is too large to copy")
            return
        saved = table.copy(deep=True)

        def undo() -> None:
            with contextlib.suppress(ValueError):  # its cells hold arrays, which do not compare
                if table.equals(saved):
                    return
            table.__setstate__(saved.copy(deep=True).__getstate__())

        self._undo.append(undo)

    def _has_room(self, size: int) -> bool:
        """Take that many bytes from the room for copies. Return whether they were left."""
        if size > self._room:
            return False
        self._room -= size
        return True

    def _take_file(self, file: Any) -> None:
        """Note a file's position, and a buffer's content too."""
        if file.closed or file in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            return
        name = getattr(file, "name", "")
        is_buffer = isinstance(file, (io.BytesIO, io.StringIO))
        try:
            if is_buffer:
                self._undo.append(functools.partial(_refill_buffer, file, file.getvalue()))
            if file.writable() and not is_buffer:
                self.obstacles.append(f"the file {name}, which is open for writing")
            else:
                self._undo.append(functools.partial(_seek, file, file.tell()))
                self.files.append(file)
        except OSError:
            self.obstacles.append(f"the stream {name}, which can be read only once")


def _is_machinery(kind: type) -> bool:
    """Return whether the class is from a package whose objects are not walked.

    A package's native half has its name, after an underscore.
    """
    return package_of(kind).lstrip("_") in _NOT_WALKED


def _is_opaque(value: Any) -> bool:
    """Return whether native code holds its state and gives no copy, as a database's handle does."""
    kind = type(value)
    if kind in _OF_PYTHON or _is_machinery(kind) or hasattr(kind, "__get__"):
        return False
    if kind in copyreg.dispatch_table:
        return False
    native = next(base for base in kind.__mro__ if not _is_written_in_python(base))
    if native in _OF_PYTHON or _is_machinery(native):
        return False
    try:
        value.__reduce_ex__(4)
    except Exception:  # noqa: BLE001
        return True
    return False


def _is_written_in_python(kind: type) -> bool:
    """Return whether the class has a member that only a `class` statement leaves behind."""
    return not {"__dict__", "__weakref__", "__slots__"}.isdisjoint(vars(kind)) or any(
        isinstance(member, types.FunctionType) for member in vars(kind).values()
    )


def _is_lock(value: Any) -> bool:
    """Return whether it is a lock, and not a semaphore or a class such as `ResidualBlock`."""
    is_named_so = type(value).__name__.lower().endswith("lock")
    return is_named_so and inspect.getattr_static(value, "acquire", None) is not None


def _is_stream(value: Any) -> bool:
    """Return whether reading uses it up. The user's own iterator can be walked and put back."""
    kind = type(value)
    if issubclass(kind, (queue.Queue, queue.SimpleQueue, socket.socket)):
        return True
    return hasattr(kind, "__next__") and not _is_users(value) and not _is_read_by_index(value)


def _refill_mapping(base: Any, mapping: Any, pairs: list[tuple[Any, Any]]) -> None:
    """Give it those keys and values again, through the methods of its class `base`."""
    if not _are_same_objects(_flat(list(base.items(mapping))), _flat(pairs)):
        base.clear(mapping)
        base.update(mapping, pairs)


def _refill_collection(base: Any, collection: Any, items: list[Any]) -> None:
    """Give a set or a sequence those items again, through the methods of its class `base`."""
    if _are_same_objects(list(base.__iter__(collection)), items):
        return
    if base is array.array:  # it has no `clear`
        del collection[:]
    else:
        base.clear(collection)
    if base is set:
        base.update(collection, items)
    else:
        base.extend(collection, items)


def _are_same_objects(now: list[Any], saved: list[Any]) -> bool:
    return len(now) == len(saved) and all(map(operator.is_, now, saved))


def _refill_buffer(buffer: Any, content: Any) -> None:
    if not buffer.closed and buffer.getvalue() != content:
        buffer.seek(0)
        buffer.write(content)
        buffer.truncate()


def _seek(file: Any, position: int) -> None:
    if not file.closed:
        file.seek(position)


def _flat(pairs: list[tuple[Any, Any]]) -> list[Any]:
    return [item for pair in pairs for item in pair]


def _names_in(code: types.CodeType) -> Iterator[str]:
    for inner in codes_in(code):
        yield from inner.co_names


def _is_users(value: Any) -> bool:
    """Return whether the user wrote this function, module or class, or this object's class."""
    kind = type(value)
    if kind is types.FunctionType:
        return is_users(value.__code__.co_filename)
    if issubclass(kind, types.ModuleType):
        return is_users(vars(value).get("__file__") or "<string>")
    defined = value if issubclass(kind, type) else kind
    module = sys.modules.get(defined.__module__)
    return module is not None and (module.__name__ == "__main__" or _is_users(module))


def _global_state() -> list[Any]:
    """Return Keras's and TensorFlow's own generators, and Keras's counters for layers' names."""
    modules = sys.modules
    keras3 = private(modules.get("keras.src.backend.common.global_state"), "GLOBAL_STATE_TRACKER")
    in_tf = private(modules.get("tensorflow.python.ops.stateful_random_ops"), "global_generator")
    backends = (modules.get(name) for name in ("tf_keras.src.backend", "keras.backend"))
    keras2 = [private(backend, "_SEED_GENERATOR.generator") for backend in backends]
    eager = private(modules.get("tensorflow.python.eager.context"), "_context._rng")
    return [keras3 and vars(keras3), in_tf, *keras2, eager]


def _is_read_by_index(value: Any) -> bool:
    """Return whether a fit asks it for each index, as with `flow_from_directory`'s iterator."""
    return is_a(value, "keras", "PyDataset") or is_a(value, "keras", "Sequence")
