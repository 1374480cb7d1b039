"""Tells from the source whether a script may call Keras again after the call that it is making.

It goes by names, and errs towards "may": the script then merely runs on, under its guard.
"""

import ast
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.machinery import PathFinder
from types import CodeType, FrameType, FunctionType

import executing

from keras_gpuwatch.backends.codes import codes_in
from keras_gpuwatch.backends.places import is_users, place, users_frame

# Keras's own names, and those by which KerasTuner and scikit-learn run fits.
_FITS = frozenset({"fit", "fit_generator", "search", "cross_val_score", "cross_validate"})
_CALLS = _FITS | {"evaluate", "evaluate_generator", "predict", "predict_generator"}
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class LaterCalls:
    """The places of the lines that may still call Keras.

    Attributes:
        fits: Other lines that may lead to a `fit`.
        others: Other lines that may lead only to `evaluate` or `predict`.
        again: This call's own line, if it is in a loop or a library makes it.
    """

    fits: tuple[str, ...] = ()
    others: tuple[str, ...] = ()
    again: tuple[str, ...] = ()

    @property
    def places(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.again, *self.fits, *self.others)))


def users_stack(frame: FrameType) -> list[FrameType]:
    """Return the user's frames around a Keras call, innermost first.

    A program that is itself installed as a package has only its one call of Keras to go by.
    """
    frames = []
    caller: FrameType | None = frame
    while caller is not None:
        if is_users(caller.f_code.co_filename):
            frames.append(caller)
        caller = caller.f_back
    return frames or [users_frame(frame)]


def place_of(frame: FrameType) -> str:
    return place(frame.f_code.co_filename, frame.f_lineno) or "an unknown line"


def later_calls(frame: FrameType) -> LaterCalls:
    """Look at all that is left to run. `frame` is that of the Keras call."""
    stack = users_stack(frame)
    repeats = stack[0] is not users_frame(frame)  # a library calls Keras, as often as it likes
    left: list[tuple[str, Iterable[ast.AST]]] = []
    for caller in stack:
        nodes, is_in_loop = _left_to_run(caller)
        left.append((caller.f_code.co_filename, nodes))
        repeats |= is_in_loop
    uses = _names_used_by_functions(stack)
    to_fit, to_call = _leading_to(_FITS, uses), _leading_to(_CALLS, uses)
    fits, others = [], []
    for filename, nodes in left:
        for node in nodes:
            if _name_of(node) in to_fit or _imports_users_code(node):
                fits.append(place(filename, getattr(node, "lineno", 0)) or filename)
            elif _name_of(node) in to_call:
                others.append(place(filename, getattr(node, "lineno", 0)) or filename)
    again = (place_of(stack[0]),) if repeats else ()
    return LaterCalls(tuple(dict.fromkeys(fits)), tuple(dict.fromkeys(others)), again)


def _left_to_run(frame: FrameType) -> tuple[Iterable[ast.AST], bool]:
    """Return the nodes that a frame may still run, and whether its present call is in a loop."""
    running = executing.Source.executing(frame)
    present = running.node or max(running.statements or (), key=_end_of, default=None)
    if present is None:  # there is no source, as for `python -c`
        return (), False
    skipped: list[ast.AST] = [present]
    loop = None
    inner, scope = present, present.parent
    while not isinstance(scope, (*_DEFINITIONS, ast.Lambda, ast.Module)):
        if isinstance(scope, _LOOPS):
            loop, skipped = scope, [present]
        elif isinstance(scope, ast.If) and inner in scope.body:
            skipped += scope.orelse
        inner, scope = scope, scope.parent
    start = (loop.lineno, 0) if loop else _end_of(present)
    nodes = (node for node in _walk(scope, skipped) if _is_after(node, start))
    return nodes, loop is not None


def _walk(scope: ast.AST, skipped: list[ast.AST]) -> Iterator[ast.AST]:
    """Yield a scope's nodes, without those of the functions and classes that it defines."""
    for node in ast.iter_child_nodes(scope):
        if node not in skipped and not isinstance(node, _DEFINITIONS):
            yield node
            yield from _walk(node, skipped)


def _end_of(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0)


def _is_after(node: ast.AST, start: tuple[int, int]) -> bool:
    """Say whether a node runs after `start`. A called name does so once its arguments have."""
    parent = getattr(node, "parent", None)
    if isinstance(parent, ast.Call) and parent.func is node:
        return _end_of(parent) > start
    return _end_of(node) > start


def _name_of(node: ast.AST) -> str | None:
    """Return the name that a node reads. Any mention counts, since a function may be handed on."""
    if isinstance(node, ast.Attribute):
        return node.attr
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        return node.id
    return None


def _imports_users_code(node: ast.AST) -> bool:
    """Say whether it imports a module of the user's that has not been seen yet."""
    if isinstance(node, ast.Import):
        modules = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        if node.level:
            return True
        modules = [node.module or ""]
    else:
        return False
    specs = (
        PathFinder.find_spec(module.partition(".")[0])
        for module in modules
        if module not in sys.modules
    )
    return any(spec and spec.origin and is_users(spec.origin) for spec in specs)


def _leading_to(names: frozenset[str], uses: dict[str, set[str]]) -> set[str]:
    """Add the names of the functions that use one of these, directly or through others."""
    found = set(names)
    while more := {name for name, used in uses.items() if used & found} - found:
        found |= more
    return found


def _names_used_by_functions(stack: list[FrameType]) -> dict[str, set[str]]:
    """Return, by the name of each of the user's functions and classes, the names in its code."""
    uses: dict[str, set[str]] = {}
    outermost = [*(frame.f_code for frame in stack), *_users_functions(len(sys.modules))]
    for code in (inner for outer in outermost for inner in codes_in(outer)):
        names = uses.setdefault(code.co_name, set())
        for nested in codes_in(code):
            names.update(nested.co_names, nested.co_freevars)
    return uses


@functools.lru_cache(maxsize=1)
def _users_functions(modules: int) -> list[CodeType]:
    """Find them again whenever the number of imported modules has changed."""
    codes = []
    for name, module in list(sys.modules.items()):
        values = getattr(module, "__dict__", {})
        if name != "__main__" and not is_users(values.get("__file__") or "<frozen"):
            continue
        classes = [value for value in values.values() if type(value) is type]
        members = [member for kind in classes for member in vars(kind).values()]
        for value in (*values.values(), *members):
            if type(value) is FunctionType:
                code = getattr(inspect.unwrap(value), "__code__", value.__code__)
                if is_users(code.co_filename):
                    codes.append(code)
    return codes
