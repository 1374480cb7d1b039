"""Notes which of an edit's statements ran and which of its files were used, in any process.

Each such event sets one byte of a file that the script's processes all map. A changed statement is
compiled with that assignment before it, which costs far less than tracing would.
"""

import ast
import builtins
import mmap
import os
from types import CodeType
from typing import Any, Literal, NamedTuple

from keras_gpuwatch.tune.observe.edit import ChangedFile, Edit, Side
from keras_gpuwatch.tune.observe.statements import BLOCKS, changed_statements, statements_of

_BYTES = "__gpuwatch_marks__"  # a builtin, so that a module's own names stay as they are

Event = Literal["read", "rewritten", "ran", "true", "false"]


class Mark(NamedTuple):
    """Something that happened to a file, or to a statement. An `if` is also `true` or `false`."""

    path: str
    event: Event
    statement: int | None = None


class Marks:
    """Args:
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
                for event in ("ran", "true", "false"):
                    if (mark := Mark(file.path, event, statement.number)) in self._slots:
                        self.note(mark)

    def compiled(self, file: ChangedFile) -> CodeType:
        """Return this side's code for a file, which notes its changed statements as they run."""
        tree = ast.parse(file.source(self._side), file.path)
        numbers = {id(statement.node): statement.number for statement in statements_of(tree)}

        def slots(node: ast.AST, event: Event) -> list[int]:
            slot = self._slots.get(Mark(file.path, event, numbers.get(id(node), -1)))
            return [] if slot is None else [slot]

        def all_slots(node: ast.AST) -> list[int]:
            events: tuple[Event, ...] = ("ran", "true", "false")
            return [slot for inner in ast.walk(node) for e in events for slot in slots(inner, e)]

        def add_marks(parent: Any, loops: int) -> None:
            loops += isinstance(parent, (ast.For, ast.While))
            for name in BLOCKS:
                block = []
                for node in getattr(parent, name, ()):
                    if not isinstance(node, ast.stmt):  # `except` or `case`
                        add_marks(node, loops)
                        node.body[:0] = _setting(slots(node, "ran"), node.body[0])
                        block.append(node)
                    elif _is_for_numba(node) or (loops and _is_tight_loop(node)):
                        block += [*_setting(all_slots(node), node), node]
                    elif isinstance(node, ast.ImportFrom) and node.module == "__future__":
                        for slot in slots(node, "ran"):  # nothing may come before it
                            self._bytes[slot] = 1
                        block.append(node)
                    else:
                        add_marks(node, loops)
                        block += [*_setting(slots(node, "ran"), node), node]
                if block:
                    setattr(parent, name, block)
            if isinstance(parent, ast.If):
                parent.body[:0] = _setting(slots(parent, "true"), parent)
                parent.orelse[:0] = _setting(slots(parent, "false"), parent)

        add_marks(tree, 0)
        return compile(tree, file.path, "exec", dont_inherit=True)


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
