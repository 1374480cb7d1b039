"""Reads a function from its source, in a form that renaming and logging leave alone."""

import ast
import functools
import linecache
from dataclasses import dataclass
from types import CodeType
from typing import Any

from keras_gpuwatch.backends.codes import codes_in, plain_constants
from keras_gpuwatch.tune.observe.statements import (
    DEFINITIONS,
    called_name,
    is_pure,
    only_logs,
    statements_of,
)

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_UNREAD_FIELDS = ("ctx", "annotation", "returns", "decorator_list", "type_comment", "kind")


@dataclass(frozen=True)
class Outline:
    words: tuple[str, ...]
    numbers: tuple[float, ...]
    variables: tuple[str, ...]  # in the order of their first use, by which the words name them
    attributes: frozenset[str]  # the names after a dot, and the strings that could be such names
    stored: frozenset[str]  # the attributes and globals that it assigns


@functools.lru_cache(maxsize=1024)
def outline_of(code: CodeType, filename: str) -> Outline:
    """Return a function's outline. `filename` is for the cache, since code compares without it."""
    nodes = _nodes_of(code)
    if not nodes:
        words = [repr(inner.co_code) for inner in codes_in(code)]
        for inner in codes_in(code):
            words += map(repr, plain_constants(inner))
        names = tuple(name for inner in codes_in(code) for name in inner.co_names)
        every = frozenset(names)
        return Outline((*words, *names), (), (*names, *code.co_freevars), every, every)
    reader = _Reader()
    reader.read(nodes)
    return Outline(
        tuple(reader.words),
        tuple(reader.numbers),
        tuple(reader.variables),
        frozenset(reader.attributes),
        frozenset(reader.stored),
    )


def acting_lines(code: CodeType) -> list[range]:
    """Return the lines of each statement in a function that may do more than log."""
    lines = []
    for function in _nodes_of(code):
        if not isinstance(function, ast.Lambda):
            for node in (statement.node for statement in statements_of(function)):
                is_declaration = isinstance(node, (ast.Global, ast.Nonlocal))
                if isinstance(node, ast.stmt) and not (only_logs(node) or is_declaration):
                    lines.append(range(node.lineno, (node.end_lineno or node.lineno) + 1))
    return lines


def branches_within_a_line(code: CodeType) -> bool:
    """Whether a function may skip an action and still run its line, as in `done and stop()`."""
    for node in (inner for function in _nodes_of(code) for inner in ast.walk(function)):
        if isinstance(node, ast.BoolOp):
            acts = not all(map(is_pure, node.values[1:]))
        elif isinstance(node, ast.IfExp):
            acts = not (is_pure(node.body) and is_pure(node.orelse))
        elif isinstance(node, ast.If):
            acts = node.body[0].lineno == node.test.end_lineno and not only_logs(node)
        else:
            acts = False
        if acts:
            return True
    return False


class _Reader:
    def __init__(self) -> None:
        self.words: list[str] = []
        self.numbers: list[float] = []
        self.variables: dict[str, int] = {}
        self.attributes: set[str] = set()
        self.stored: set[str] = set()

    def read(self, value: Any) -> None:
        if isinstance(value, list):
            for item in value:
                if not (isinstance(item, ast.AST) and only_logs(item)):
                    self.read(item)
            self.words.append("]")
        elif isinstance(value, ast.AST):
            self._read_node(value)
        elif type(value) in (int, float):
            self.numbers.append(value)
        else:
            self.words.append(repr(value))

    def _read_node(self, node: ast.AST) -> None:
        self.words.append(type(node).__name__)
        if isinstance(node, ast.Attribute):
            self.attributes.add(node.attr)
            if isinstance(node.ctx, ast.Store):
                self.stored.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            self.attributes.add(node.value)
        elif isinstance(node, ast.Call) and called_name(node) == "setattr":
            self.stored.update(str(getattr(name, "value", "")) for name in node.args[1:2])
        elif isinstance(node, (ast.Global, ast.Nonlocal)):
            self.stored.update(node.names)
            return
        is_named = isinstance(node, (ast.Name, ast.arg, *DEFINITIONS))
        for field, value in ast.iter_fields(node):
            if is_named and field in ("id", "arg", "name"):
                self.words.append(f"${self.variables.setdefault(value, len(self.variables))}")
            elif field not in _UNREAD_FIELDS:
                self.read(value)


def _nodes_of(code: CodeType) -> list[Any]:
    """Return its definition. All the lambdas that begin on one line stand for each of them."""
    found = _definitions("".join(linecache.getlines(code.co_filename))).get(code.co_firstlineno, [])
    return [node for node in found if getattr(node, "name", "<lambda>") == code.co_name]


@functools.lru_cache(maxsize=64)
def _definitions(source: str) -> dict[int, list[Any]]:
    found: dict[int, list[Any]] = {}
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return found
    for node in ast.walk(tree):
        if isinstance(node, _FUNCTIONS):
            first = (getattr(node, "decorator_list", None) or [node])[0]
            found.setdefault(first.lineno, []).append(node)
    return found
