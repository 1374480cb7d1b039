"""Tells from a thread's stack whether it is making a batch, and at which of the user's lines."""

import enum
import functools
import linecache
import os
import sysconfig
from typing import NamedTuple

from keras_gpuwatch.backends.places import in_framework, is_users, place
from keras_gpuwatch.record.places import SlowLine
from keras_gpuwatch.system.stacks import Stack

# The frameworks' files, and ours, that call a loader.
_CALL_A_LOADER = (
    "data_adapter",
    "/epoch_iterator.py",
    "/utils/data_utils.py",
    "/torch/utils/data/",
    "/tensorflow/python/data/",
    "/backends/keras/feed.py",
    "/watch/loop.py",
)
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_CALLS_PYTHON_FROM_A_GRAPH = "/ops/script_ops.py"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


class Line(NamedTuple):
    file: str
    number: int
    function: str
    is_whole_function: bool = False  # then `number` is the function's first line

    @property
    def place(self) -> str:
        """Such as "train.py:12". A library's file is named from its package on."""
        if is_users(self.file):
            return str(place(self.file, self.number))
        return f"{self.file.rpartition('-packages' + os.sep)[2]}:{self.number}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()[:200]

    def as_slow(self, share: float) -> SlowLine:
        """Return it as a report has it, with that share of the time in loaders and callbacks."""
        return SlowLine(
            self.place.removesuffix(f":{self.number}"),
            self.number,
            self.text,
            share,
            place=self.place,
            function=self.function,
            whole_function=self.is_whole_function,
        )


class _File(enum.Enum):
    CALLS_A_LOADER = enum.auto()
    CALLS_FROM_A_GRAPH = enum.auto()
    PLUMBING = enum.auto()
    LIBRARY = enum.auto()
    USERS = enum.auto()


def loading_part(stack: Stack, graph_calls_load: bool) -> Stack | None:
    """Return the frames that are making a batch, or None if the thread is doing something else.

    Args:
        graph_calls_load: Whether Python that a TensorFlow graph calls is part of the input.
    """
    for depth in reversed(range(len(stack))):
        kind = _kind_of(stack[depth][0].co_filename)
        if kind is _File.CALLS_A_LOADER or (kind is _File.CALLS_FROM_A_GRAPH and graph_calls_load):
            return stack[:depth]
    return None


def line_to_name(stack: Stack) -> Line | None:
    """Return the innermost line of the user's own.

    In a library's loader or callback, it is the innermost line of the file that Keras called.
    """
    lines = []
    function = "?"
    for code, number in reversed(stack):
        if code.co_name not in _COMPREHENSIONS:  # those are part of the function around them
            function = code.co_name
        lines.append(Line(code.co_filename, number, function))
    lines.reverse()
    if own := next((line for line in lines if _kind_of(line.file) is _File.USERS), None):
        return own
    in_libraries = [line for line in lines if _kind_of(line.file) is _File.LIBRARY]
    return next((line for line in in_libraries if line.file == in_libraries[-1].file), None)


def function_to_name(stack: Stack) -> Line | None:
    """Return the outermost function of the user's own, or else of a library's loader."""
    for kind in (_File.USERS, _File.LIBRARY):
        for code, _ in reversed(stack):
            if _kind_of(code.co_filename) is kind:
                return Line(code.co_filename, code.co_firstlineno, code.co_name, True)
    return None


@functools.lru_cache(maxsize=4096)
def _kind_of(file: str) -> _File:
    path = file.replace(os.sep, "/")
    if is_users(file):
        return _File.USERS
    if not in_framework(file):
        is_pythons = file.startswith((_STANDARD_LIBRARY, "<")) and "-packages/" not in path
        return _File.PLUMBING if is_pythons else _File.LIBRARY
    if any(part in path for part in _CALL_A_LOADER):
        return _File.CALLS_A_LOADER
    if path.endswith(_CALLS_PYTHON_FROM_A_GRAPH):
        return _File.CALLS_FROM_A_GRAPH
    is_keras_loader = path.endswith(("/preprocessing/image.py", "/preprocessing/sequence.py"))
    return _File.LIBRARY if is_keras_loader else _File.PLUMBING
