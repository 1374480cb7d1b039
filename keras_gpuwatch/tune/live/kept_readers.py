"""Runs the user's loader with the code that a `keep_decoded` patch would give it, for a while."""

import ast
import contextlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from keras_gpuwatch.backends.codes import inner_codes
from keras_gpuwatch.backends.overrides import Overrides
from keras_gpuwatch.keeping import keep_decoded
from keras_gpuwatch.record.look import Reader
from keras_gpuwatch.tune.patch.extract import region_of
from keras_gpuwatch.tune.patch.patch import read_cell
from keras_gpuwatch.tune.patch.source_file import SourceFile


class KeptReaders:
    """The edited code of some readers. What it keeps lasts from one use to the next."""

    def __init__(self, readers: Iterable[Reader], folder: str | None) -> None:
        self._globals: list[tuple[Any, str, Any]] = []  # a module, a name and its new value
        files: dict[str, SourceFile] = {}
        edited: dict[FunctionType, tuple[str, list[str]]] = {}
        for reader in dict.fromkeys(readers):
            file = files.setdefault(reader.file, SourceFile(read_cell(reader.file)))
            region, module = region_of(file, reader), sys.modules[reader.module]
            if region.called:
                name = region.called.name
                function = vars(module)[name]
            else:
                name = region.name()
                function = defined(region.function(name), reader.file, vars(module))
                region.call_in_its_place()
                around = function_around(file, region.nodes[0], vars(module))
                assert around is not None
                edited[around] = reader.file, _scope_of(file, region.nodes[0])
            self._globals.append((module, name, keep_decoded(function, folder=folder)))
        self._codes = {
            function: _code_in(compile(files[path].edited(), path, "exec"), scope)
            for function, (path, scope) in edited.items()
        }

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            overrides = Overrides()
            undo.callback(overrides.remove)
            for module, name, value in self._globals:
                overrides.set(module, name, value)
            for function, code in self._codes.items():
                undo.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = code
            yield


def defined(lines: list[str], filename: str, module_globals: dict[str, Any]) -> Any:
    """Return the function that those lines define. It sees those globals, and is not in them."""
    made: dict[str, Any] = {}
    exec(compile("\n".join(lines), filename, "exec"), module_globals, made)
    return next(iter(made.values()))


def function_around(
    file: SourceFile, node: ast.AST, module_globals: dict[str, Any]
) -> FunctionType | None:
    """Return the function or method that `node` is in, if the module's names lead to it."""
    found: Any = None
    names: Any = module_globals
    for name in _scope_of(file, node):
        found = names.get(name)
        names = vars(found) if isinstance(found, type) else {}
    found = inspect.unwrap(getattr(found, "__func__", found))
    return found if isinstance(found, FunctionType) else None


def _scope_of(file: SourceFile, node: ast.AST) -> list[str]:
    around = file.ancestors(node)
    return [each.name for each in around if isinstance(each, (ast.ClassDef, ast.FunctionDef))][::-1]


def _code_in(code: CodeType, scope: list[str]) -> CodeType:
    """Return the code that those names lead to. Of several with one name, the last one holds."""
    for name in scope:
        code = [inner for inner in inner_codes(code) if inner.co_name == name][-1]
    return code
