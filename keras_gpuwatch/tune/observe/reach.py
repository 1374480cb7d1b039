"""Reduces objects to a digest of all that they lead to: code, attributes, closures and globals.

Two versions whose digests agree run the same code on the same values, whatever their variables are
called. Where the walk cannot finish, the digest is random, and so agrees with no other.
"""

import collections
import contextlib
import functools
import hashlib
import inspect
import os
import re
import sys
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from keras_gpuwatch.backends.codes import codes_in
from keras_gpuwatch.backends.keras.layers import every_layer, is_keras
from keras_gpuwatch.backends.keras.loaders import is_a
from keras_gpuwatch.backends.places import is_users
from keras_gpuwatch.backends.randomness import random_generator
from keras_gpuwatch.keeping.store import Store
from keras_gpuwatch.record.observation import Code
from keras_gpuwatch.tune.observe.parts import config_of, is_configured, is_variable
from keras_gpuwatch.tune.observe.source import outline_of

_MOST_OBJECTS = 200_000
_HEAD = 16  # the first items of a table
_HASHED_BYTES = 2**29  # of an array; a larger one is sampled
_GLANCED_BYTES = 2**16  # the same, for a quick walk
_ATOMS = frozenset({str, bytes, int, float, bool, complex, type(None), range, slice})
_MACHINERY = frozenset({"IPython", "ipykernel", "tqdm", "matplotlib", "h5py", "jax", "jaxlib"}) | (
    sys.stdlib_module_names - {"types", "argparse", "configparser"}
)
_SET_BY_LIBRARIES = re.compile("__|_(abc|api|keras)_")  # on a class
_NAMED_BY_TEXT = ("pathlib", "enum", "re", "decimal", "fractions", "numpy")
# How a loader's batches are delivered, which is no part of what they are.
_DELIVERY = frozenset(
    [
        "_workers",
        "_use_multiprocessing",
        "_max_queue_size",
        "num_workers",
        "prefetch_factor",
        "persistent_workers",
        "pin_memory",
        "timeout",
        "_iterator",
    ]
)


class Reach:
    """All that some objects lead to. The walk is made at once.

    Args:
        skip: Objects that are left out, with all that only they lead to.
        is_quick: Whether to read only a sample of each large array.

    Attributes:
        functions: The user's functions.
        held: The ids of the objects that can be changed in place, apart from arrays.
        read_globals: The names of the globals and closures that those functions use.
    """

    def __init__(self, roots: Iterable[Any], skip: Iterable[Any] = (), is_quick: bool = False):
        self.functions: list[types.FunctionType] = []
        self.held: set[int] = set()
        self.read_globals: set[str] = set()
        self._words: list[str] = []
        self._numbers: list[float] = []
        self._tables: set[tuple[int, int]] = set()
        self._most_bytes = _GLANCED_BYTES if is_quick else _HASHED_BYTES
        self._walk(roots, skip)

    def _walk(self, roots: Iterable[Any], skip: Iterable[Any]) -> None:
        skipped = {id(value): value for value in skip}
        seen: dict[int, Any] = {}  # it keeps each alive, so that no id is used again
        places: dict[int, int] = {}
        pending = list(roots)[::-1]
        while pending and len(seen) < _MOST_OBJECTS:
            value = pending.pop()
            if type(value) in (int, float):
                self._numbers.append(value)
            elif type(value) in _ATOMS:
                self._words.append(repr(value))
            elif id(value) in skipped:
                self._words.append("skipped")
            elif id(value) in seen:
                self._words.append(f"again {places[id(value)]}")
            else:
                if type(value) is not tuple:  # Python may or may not share equal tuples
                    places[id(value)] = len(seen)
                    seen[id(value)] = value
                pending += [")", *list(self._inside(value))[::-1]]
        if pending:
            self._words.append(os.urandom(8).hex())

    @property
    def code(self) -> Code:
        outline = _digest(self._words)
        fractions = frozenset(abs(number) for number in self._numbers if type(number) is float)
        digest = _digest([outline, *(repr(float(number)) for number in self._numbers)])
        return Code(digest, outline, fractions, frozenset(self._tables))

    def _inside(self, value: Any) -> Iterable[Any]:
        """Return what stands for `value`: words, and the objects to go on to."""
        kind = type(value)
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.MethodType:
            return value.__func__, value.__self__
        if isinstance(value, type):
            return _class(value)
        if isinstance(value, types.ModuleType):
            return ["module", "own" if _is_own_module(value) else value.__name__]
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if kind is types.GeneratorType:
            return self._generator(value)
        return self._data(value)

    def _data(self, value: Any) -> Iterable[Any]:
        """Return what stands for a value that is no code."""
        if random_generator(value) is not None or is_keras(value, "SeedGenerator"):
            return ["random generator"]
        if isinstance(value, Store):  # it holds only what the code around it has made
            return ["store"]
        if is_variable(value):
            self.held.add(id(value))
        if (array := _as_array(value)) is not None:
            return [self._array(array)]
        if isinstance(value, (dict, list, tuple, set, frozenset, collections.deque)):
            return self._items(value)
        return self._instance(value)

    def _items(self, value: Any) -> Iterable[Any]:
        if not isinstance(value, (tuple, frozenset)):
            self.held.add(id(value))
        if isinstance(value, dict):
            items = [item for pair in value.items() for item in pair]
        elif isinstance(value, (set, frozenset)):
            items = sorted(value, key=repr)
        else:
            items = list(value)
        if len(items) > 4 * _HEAD and _is_plain(items[0]) and _is_plain(items[-1]):
            return [self._table(repr(items[:_HEAD]).encode(), _checksum_of_items(items))]
        return items

    def _array(self, array: Any) -> str:
        rows = np.atleast_1d(array)
        most_bytes = _GLANCED_BYTES if isinstance(array, np.memmap) else self._most_bytes
        sample = rows[:: rows.nbytes // most_bytes + 1]
        if rows.dtype == object:
            whole = _checksum_of_items(sample.ravel())
            head = repr(rows[:_HEAD].tolist()).encode()
        else:
            whole, head = zlib.crc32(_bytes_of(sample)), _bytes_of(rows[:_HEAD])
        return f"{rows.dtype}{rows.shape}{self._table(head, whole)}"

    def _table(self, head: Any, whole: int) -> str:
        self._tables.add((zlib.crc32(head), whole))
        return f"table {whole}"

    def _function(self, function: Any) -> Iterable[Any]:
        """Return the values that a function uses. Of a library's, only its closure counts."""
        code = function.__code__
        cells = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is empty
                cells[name] = cell.cell_contents
        if not is_users(code.co_filename):
            is_ours = str(function.__module__).startswith("keras_gpuwatch")
            if is_ours and "__wrapped__" in vars(function):
                return [function.__wrapped__]
            return [f"{function.__module__}.{function.__qualname__}", *cells.values()]
        self.functions.append(function)
        values = self._code(code, function.__globals__, cells)
        return [*values, function.__defaults__, list((function.__kwdefaults__ or {}).values())]

    def _generator(self, generator: Any) -> Iterable[Any]:
        """Return its code's values and its arguments. The rest depends on how far it has got."""
        code, frame = generator.gi_code, generator.gi_frame
        if frame is None or not is_users(code.co_filename):
            return [code.co_name]
        variables = dict(frame.f_locals)
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        cells = {name: variables.get(name) for name in code.co_freevars}
        return [*self._code(code, frame.f_globals, cells), *map(variables.get, arguments)]

    def _code(self, code: Any, scope: dict[str, Any], cells: dict[str, Any]) -> Iterator[Any]:
        """Note a function's outline, and yield the globals and closures that it reads."""
        outline = outline_of(code, code.co_filename)
        self._words += outline.words
        self._numbers += outline.numbers
        global_names = {name for inner in codes_in(code) for name in inner.co_names}
        for name in outline.variables:
            if name in cells or (name in global_names and name in scope):
                self.read_globals.add(name)
                value = cells[name] if name in cells else scope[name]
                yield value
                yield from self._members(value, outline.attributes, depth=3)
            elif name in global_names:  # a builtin
                yield name

    def _members(self, module: Any, names: frozenset[str], depth: int) -> Iterator[Any]:
        """Yield what a function may use of one of the user's modules."""
        if depth and isinstance(module, types.ModuleType) and _is_own_module(module):
            for name in sorted(names & vars(module).keys()):
                self.read_globals.add(name)
                yield vars(module)[name]
                yield from self._members(vars(module)[name], names, depth - 1)

    def _instance(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        package = kind.__module__.partition(".")[0]
        if is_a(value, "tensorflow", "DatasetV2"):
            from keras_gpuwatch.tune.observe.pipelines import making_of

            return making_of(value)
        if is_configured(value):
            self.held.add(id(value))
            return [kind, config_of(value), *own_attributes(value), *_parts_inside(value)]
        if package == "pandas" and hasattr(value, "to_numpy"):
            return [list(getattr(value, "columns", ())), value.to_numpy()]
        if package in _NAMED_BY_TEXT or isinstance(value, (types.BuiltinFunctionType, np.ufunc)):
            return [getattr(value, "__name__", None) or repr(value).partition(" at 0x")[0]]
        if package == "tensorflow":
            from keras_gpuwatch.backends.tensorflow.pipeline import held_by

            return [kind, *(held_by(value) or ())]
        if package in _MACHINERY:
            return [kind, getattr(value, "__wrapped__", None), getattr(value, "fget", None)]
        self.held.add(id(value))
        attributes = dict(getattr(value, "__dict__", {}))
        for base in kind.__mro__:
            attributes |= {
                name: getattr(value, name, None) for name in vars(base).get("__slots__", ())
            }
        return [kind, *(attributes[name] for name in sorted(attributes.keys() - _DELIVERY))]


def own_attributes(value: Any) -> list[Any]:
    """Return what the user's code has put on one of Keras's objects, or may read from it."""
    members = (member for base in _own_classes(type(value)) for member in vars(base).values())
    codes = [member.__code__ for member in members if inspect.isfunction(member)]
    named = {name for code in codes for name in outline_of(code, code.co_filename).attributes}
    named -= {"model", "params", "history", "name", "built"}  # Keras sets these
    return [
        attribute
        for name, attribute in sorted(vars(value).items())
        if name in named or _is_own_callable(attribute)
    ]


def has_own_code(value: Any) -> bool:
    """Whether any of an object's code is neither Keras's nor ours."""
    package = type(value).__module__.partition(".")[0]
    is_stock = package in ("keras", "tf_keras", "keras_gpuwatch")
    return not is_stock or any(map(_is_own_callable, vars(value).values()))


def _parts_inside(value: Any) -> list[Any]:
    """Return the layers directly inside a layer, and the values of its own weights."""
    if not is_keras(value, "Layer"):
        return []
    weights = value.weights if value.built and not is_keras(value, "Model", "Metric") else ()
    return [*every_layer(value)[1:], *weights]


def _class(kind: type) -> list[Any]:
    """Return the name of the nearest library's class, and the members that the user wrote."""
    own = _own_classes(kind)
    found: list[Any] = [base.__qualname__ for base in kind.__mro__ if base not in own][:1]
    for base in own:
        for name, member in sorted(vars(base).items()):
            if inspect.isroutine(member) or not _SET_BY_LIBRARIES.match(name):
                found += [name, member]
    return found


def is_own_class(kind: type) -> bool:
    return bool(_own_classes(kind))


def _own_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if _is_own_module(sys.modules.get(base.__module__))]


def _is_own_module(module: Any) -> bool:
    names = getattr(module, "__dict__", {})
    file = names.get("__file__") or next(iter(names.get("__path__", ())), "<string>")
    return names.get("__name__") == "__main__" or is_users(file)


def _is_own_callable(value: Any) -> bool:
    if isinstance(value, functools.partial):
        value = value.func
    code = getattr(value, "__code__", None)
    if isinstance(code, types.CodeType):
        return is_users(code.co_filename)
    is_plain = callable(value) and not is_configured(value) and not isinstance(value, type)
    return is_plain and bool(_own_classes(type(value)))


def _as_array(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, np.generic):
        return np.asarray(value)
    with contextlib.suppress(Exception):  # it may be symbolic, sparse or not yet built
        if is_a(value, "torch", "Tensor"):
            return value.detach().cpu().numpy()
        if is_variable(value) or is_a(value, "tensorflow", "EagerTensor"):
            return np.asarray(value.numpy())
        if type(value).__name__ == "ArrayImpl":  # JAX's
            return np.asarray(value)
    return None


def _is_plain(item: Any) -> bool:
    """Whether it is data such as a path, a label or a row of those, with no code to follow."""
    if isinstance(item, dict):
        item = list(item.values())
    if isinstance(item, (tuple, list)):
        return all(map(_is_plain, item[:_HEAD]))
    return type(item) in _ATOMS or isinstance(item, (os.PathLike, np.generic))


def _checksum_of_items(items: Iterable[Any]) -> int:
    checksum = 0
    for item in items:
        is_numbers = isinstance(item, np.ndarray) and item.dtype != object
        checksum = zlib.crc32(_bytes_of(item) if is_numbers else ascii(item).encode(), checksum)
    return checksum


def _bytes_of(array: Any) -> Any:
    return np.ascontiguousarray(array).reshape(-1).view("uint8")


def _digest(words: list[str]) -> str:
    return hashlib.sha256("\0".join(words).encode(errors="replace")).hexdigest()[:16]
