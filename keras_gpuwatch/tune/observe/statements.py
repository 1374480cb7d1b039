"""Finds the statements that an edit changes. Comments, layout and renaming change none."""

import ast
import difflib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from keras_gpuwatch.tune.observe.edit import ChangedFile, Side

BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

# A name that is missing from these two only makes the judge more careful.
_LOG_CALLS = frozenset(
    ["print", "pprint", "debug", "info", "warning", "warn", "error", "exception", "print_msg"]
)
_PURE_CALLS = frozenset(
    [
        "abs",
        "all",
        "any",
        "bool",
        "dict",
        "enumerate",
        "float",
        "format",
        "getattr",
        "int",
        "isinstance",
        "len",
        "list",
        "max",
        "min",
        "range",
        "repr",
        "round",
        "set",
        "sorted",
        "str",
        "sum",
        "tuple",
        "type",
        "zip",
        "argmax",
        "argmin",
        "get",
        "items",
        "join",
        "keys",
        "mean",
        "median",
        "monotonic",
        "now",
        "numpy",
        "perf_counter",
        "std",
        "strftime",
        "time",
        "tolist",
        "values",
    ]
)


@dataclass(frozen=True)
class Statement:
    """A statement, without the blocks that it may have."""

    number: int  # in the order of `statements_of`
    node: Any
    outline: tuple[str, ...]  # the kinds of the blocks around it


def statements_of(tree: ast.AST) -> list[Statement]:
    """Return all statements in the order of the source, with `except` and `case` clauses."""

    def inside(parent: ast.AST, outline: tuple[str, ...]) -> Iterator[tuple[Any, tuple[str, ...]]]:
        for block in BLOCKS:
            within = (*outline, f"{type(parent).__name__}.{block}")
            for node in getattr(parent, block, ()):
                if not does_nothing(node):
                    yield node, within
                    yield from inside(node, within)

    return [Statement(number, *found) for number, found in enumerate(inside(tree, ()))]


@functools.cache
def changed_statements(file: ChangedFile) -> dict[Side, list[Statement]]:
    """Return, for each version, the statements that the other does not have in that place."""
    old, new = (statements_of(ast.parse(file.source(side))) for side in ("before", "after"))
    old_names, new_names = _variables(old), _variables(new)
    gone, fresh = old_names - _mentioned(new), new_names - _mentioned(old)
    old_keys = [_key(statement, gone) for statement in old]
    new_keys = [_key(statement, fresh) for statement in new]
    matcher = difflib.SequenceMatcher(
        None, [text for text, _ in old_keys], [text for text, _ in new_keys], autojunk=False
    )
    renamed: dict[str, str] = {}
    renamed_from: dict[str, str] = {}
    kept: list[tuple[int, int]] = []
    for old_start, new_start, length in matcher.get_matching_blocks():
        for offset in range(length):
            names = zip(
                old_keys[old_start + offset][1], new_keys[new_start + offset][1], strict=True
            )
            if all(
                renamed.setdefault(was, now) == now and renamed_from.setdefault(now, was) == was
                for was, now in names
            ):
                kept.append((old_start + offset, new_start + offset))
    old_kept, new_kept = {pair[0] for pair in kept}, {pair[1] for pair in kept}
    return {
        "before": [statement for statement in old if statement.number not in old_kept],
        "after": [statement for statement in new if statement.number not in new_kept],
    }


def does_nothing(node: ast.AST) -> bool:
    """Whether it is `pass` or a docstring."""
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_text or isinstance(node, ast.Pass)


def only_logs(node: ast.AST) -> bool:
    """Whether a statement, with its blocks, can do nothing but print."""
    if isinstance(node, ast.If):
        return is_pure(node.test) and all(map(only_logs, (*node.body, *node.orelse)))
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        call = node.value
        return called_name(call) in _LOG_CALLS and all(map(is_pure, ast.iter_child_nodes(call)))
    return does_nothing(node)


def called_name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def own_nodes(node: ast.AST) -> Iterator[Any]:
    """Yield a statement and all that is in it, apart from its blocks."""
    yield node
    for name, value in ast.iter_fields(node):
        if name not in BLOCKS:
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from ast.walk(child)


def is_pure(expression: ast.AST) -> bool:
    for node in ast.walk(expression):
        if isinstance(node, (ast.NamedExpr, ast.Await, ast.Yield, ast.YieldFrom)):
            return False
        if isinstance(node, ast.Call) and called_name(node) not in _PURE_CALLS:
            return False
    return True


def _variables(statements: list[Statement]) -> set[str]:
    """Return the names that the file binds. A class's members go by their names, so not those."""
    names = set()
    for statement in statements:
        is_member = statement.outline[-1] == "ClassDef.body"
        for node in own_nodes(statement.node):
            if isinstance(node, ast.arg):
                names.add(node.arg)
            elif isinstance(node, DEFINITIONS) and not is_member:
                names.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and not is_member:
                names.add(node.id)
    return names


def _mentioned(statements: list[Statement]) -> set[str]:
    nodes = (node for statement in statements for node in own_nodes(statement.node))
    return {getattr(node, field) for node in nodes if (field := _name_field(node))}


def _name_field(node: ast.AST) -> str | None:
    if isinstance(node, DEFINITIONS):
        return "name"
    return {ast.Name: "id", ast.arg: "arg"}.get(type(node))


def _key(statement: Statement, masked: set[str]) -> tuple[str, list[str]]:
    """Return its text without the `masked` names, and those names in their order."""
    names: list[str] = []

    def text(value: Any) -> str:
        if isinstance(value, list):
            return f"[{','.join(map(text, value))}]"
        if not isinstance(value, ast.AST):
            return repr(value)
        fields = []
        for field, inner in ast.iter_fields(value):
            if field == _name_field(value) and inner in masked:
                names.append(inner)
            elif value is not statement.node or field not in BLOCKS:
                fields.append(text(inner))
        return f"{type(value).__name__}({','.join(fields)})"

    return f"{statement.outline}{text(statement.node)}", names
