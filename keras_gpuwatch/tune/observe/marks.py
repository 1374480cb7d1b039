"""Notes which of an edit's statements ran and which of its files were used, in any process.

Each such event sets one byte of a file that the script's processes all map. A changed statement is
compiled with that assignment before it, which costs far less than tracing would.
"""

import ast
import builtins
import mmap
import os
from collections.abc import Iterable, Sequence
from types import CodeType
from typing import Any, Literal, NamedTuple

from keras_gpuwatch.tune.observe.edit import ChangedFile, Edit, Side
from keras_gpuwatch.tune.observe.statements import BLOCKS, changed_statements, statements_of

_BYTES = "__gpuwatch_marks__"  # a builtin, so that a module's own names stay as they are

Event = Literal["read", "rewritten", "ran", "true", "false"]
_OF_STATEMENTS: tuple[Event, ...] = ("ran", "true", "false")
_Slots = dict[tuple[ast.AST, Event], int]  # the byte for each event of each changed statement


class Mark(NamedTuple):
    """Something that happened to a file, or to a statement. An `if` is also `true` or `false`."""

    path: str
    event: Event
    statement: int | None = None


class Marks:
    """The marks of one side of an edit.

    Args:
        path: The shared file, which is a new one for each run of the script.
    """

    def __init__(self, edit: Edit, side: Side, path: str) -> None:
        self._side = side
        marks: list[Mark] = []
        for file in edit:
            marks += [Mark(file.path, "read"), Mark(file.path, "rewritten")]
            for statement in changed_statements(file)[side]:
                marks.append(Mark(file.path, "ran", statement.number))
                if isinstance(statement.node, ast.If):
                    marks.append(Mark(file.path, "true", statement.number))
                    marks.append(Mark(file.path, "false", statement.number))
        self._slots = {mark: slot for slot, mark in enumerate(marks)}
        with open(path, "a+b") as shared:
            if os.fstat(shared.fileno()).st_size == 0:
                shared.truncate(len(marks) + 1)
            self._bytes = mmap.mmap(shared.fileno(), len(marks) + 1)
        setattr(builtins, _BYTES, self._bytes)

    def note(self, mark: Mark) -> None:
        self._bytes[self._slots[mark]] = 1

    def has(self, mark: Mark) -> bool:
        return bool(self._bytes[self._slots[mark]])

    def noted(self) -> frozenset[Mark]:
        return frozenset(filter(self.has, self._slots))

    def note_lines(self, file: ChangedFile, first: int, last: int) -> None:
        """Count those lines as run, since AutoGraph runs them from the source."""
        for statement in changed_statements(file)[self._side]:
            if first <= getattr(statement.node, "lineno", 0) <= last:
                for event in _OF_STATEMENTS:
                    if (mark := Mark(file.path, event, statement.number)) in self._slots:
                        self.note(mark)

    def compiled(self, file: ChangedFile) -> CodeType:
        """Return this side's code for a file, which notes its changed statements as they run."""
        tree = ast.parse(file.source(self._side), file.path)
        slots: _Slots = {}
        for statement in statements_of(tree):
            for event in _OF_STATEMENTS:
                mark = Mark(file.path, event, statement.number)
                if mark not in self._slots:
                    continue
                if _is_future_import(statement.node):  # nothing may come before it
                    self.note(mark)
                else:
                    slots[statement.node, event] = self._slots[mark]
        _add_marks(tree, slots, is_in_loop=False)
        return compile(tree, file.path, "exec", dont_inherit=True)


def _add_marks(parent: Any, slots: _Slots, is_in_loop: bool) -> None:
    """Put an assignment before each statement in `parent` that has a slot, and in each branch."""
    is_in_loop = is_in_loop or isinstance(parent, (ast.For, ast.While))
    for name in BLOCKS:
        if nodes := getattr(parent, name, None):
            marked = [each for node in nodes for each in _with_marks(node, slots, is_in_loop)]
            setattr(parent, name, marked)
    if isinstance(parent, ast.If):
        parent.body[:0] = _setting(_slots_of([parent], ["true"], slots), parent)
        parent.orelse[:0] = _setting(_slots_of([parent], ["false"], slots), parent)


def _with_marks(node: Any, slots: _Slots, is_in_loop: bool) -> list[Any]:
    """Return what takes a statement's place."""
    if _is_for_numba(node) or (is_in_loop and _is_tight_loop(node)):
        return [*_setting(_slots_of(ast.walk(node), _OF_STATEMENTS, slots), node), node]
    _add_marks(node, slots, is_in_loop)
    own = _slots_of([node], ["ran"], slots)
    if isinstance(node, ast.stmt):
        return [*_setting(own, node), node]
    node.body[:0] = _setting(own, node.body[0])  # it is an `except` or a `case`
    return [node]


def _slots_of(nodes: Iterable[ast.AST], events: Sequence[Event], slots: _Slots) -> list[int]:
    return [slots[node, event] for node in nodes for event in events if (node, event) in slots]


def _is_future_import(node: ast.AST) -> bool:
    return isinstance(node, ast.ImportFrom) and node.module == "__future__"


def _setting(slots: list[int], beside: ast.AST) -> list[ast.stmt]:
    """Return statements that set those bytes, on the line of `beside`."""
    statements = [ast.parse(f"{_BYTES}[{slot}] = 1").body[0] for slot in slots]
    for statement in statements:
        for node in ast.walk(statement):
            ast.copy_location(node, beside)
    return statements


def _is_tight_loop(node: ast.AST) -> bool:
    """Whether it only assigns, as a loop over pixels does. Marks inside would slow it."""
    simple = (ast.Assign, ast.AugAssign)
    return isinstance(node, ast.For) and all(isinstance(inner, simple) for inner in node.body)


def _is_for_numba(node: ast.AST) -> bool:
    """Whether a decorator may compile its bytecode, in which a mark would be an error."""
    decorators = [ast.unparse(found) for found in getattr(node, "decorator_list", ())]
    names = ("numba.", "nb.", "njit", "jit", "vectorize", "guvectorize")
    return any(text.startswith(names) for text in decorators)
