"""Runs a script with one side's version of each changed file, and leaves those files alone.

A module keeps its own `__file__` and its code's file name, so it finds its data where it always
does. A file that only native code opens is not swapped, and is then never noted as read.
"""

import builtins
import importlib.machinery
import importlib.util
import inspect
import io
import linecache
import os
import pathlib
import runpy
import sys
from collections.abc import Sequence
from types import CodeType
from typing import Any

from keras_gpuwatch.backends.overrides import Overrides
from keras_gpuwatch.backends.private import private
from keras_gpuwatch.tune.observe.edit import ChangedFile, Edit, Side
from keras_gpuwatch.tune.observe.marks import Mark, Marks


class StandIns:
    """Gives Python's `import` and `open` one side's version of each changed file.

    Args:
        prefix: What the paths of the stand-ins begin with.
    """

    def __init__(self, edit: Edit, side: Side, prefix: str, marks: Marks) -> None:
        self._side, self._marks = side, marks
        self._files = {file.path: file for file in edit}
        self._names = {os.path.basename(path) for path in self._files}
        self._prefix = prefix
        self._open = io.open

    def install(self) -> None:
        loaders: Any = importlib.machinery.SourceFileLoader
        get_code = loaders.get_code
        loaders.get_code = lambda loader, name: self._code(loader.path) or get_code(loader, name)
        overrides = Overrides()
        overrides.wrap(runpy, "_get_code_from_file", self._code_for_runpy)
        overrides.wrap(inspect, "findsource", self._find_source)
        # Python 3.10's pathlib keeps an `open` of its own.
        for owner in filter(None, (builtins, io, private(pathlib, "_normal_accessor"))):
            overrides.set(owner, "open", self.open)
        sys.addaudithook(self._run_main)
        sys.meta_path.append(self)

    def open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """Stand in for the built-in `open`."""
        changed = self._changed(file)
        if changed is None or self._marks.has(Mark(changed.path, "rewritten")):
            return self._open(file, mode, *args, **kwargs)
        if "w" in mode:  # what either version had in it is gone
            self._marks.note(Mark(changed.path, "rewritten"))
        elif set(mode) <= set("rbt"):
            self._marks.note(Mark(changed.path, "read"))
            file = self._path_to_read(changed)
        return self._open(file, mode, *args, **kwargs)

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        """Find a module that this side has, and the working tree does not."""
        for folder in path or sys.path:
            stem = os.path.join(os.path.realpath(folder), name.rpartition(".")[2])
            for file in (f"{stem}.py", os.path.join(stem, "__init__.py")):
                if file in self._files and self._files[file].content(self._side) is not None:
                    return importlib.util.spec_from_file_location(name, file)
        return None

    def _changed(self, file: Any) -> ChangedFile | None:
        if not isinstance(file, (str, bytes, os.PathLike)):
            return None
        path = os.fsdecode(file)
        if os.path.basename(path) not in self._names:
            return None
        return self._files.get(os.path.realpath(path))

    def _path_to_read(self, file: ChangedFile) -> str:
        """Return the path of a copy with this side's content, which is written once."""
        content = file.content(self._side)
        if content is None:
            return file.path
        path = f"{self._prefix}-{list(self._files).index(file.path)}-{os.path.basename(file.path)}"
        if not os.path.exists(path):
            partial = f"{path}-{os.urandom(4).hex()}"  # workers may get here at the same time
            with self._open(partial, "wb") as stand_in:
                stand_in.write(content)
            os.replace(partial, path)
        return path

    def _code(self, path: str) -> CodeType | None:
        """Return this side's code for a changed file, or None for any other file."""
        file = self._changed(os.path.realpath(path) if os.path.islink(path) else path)
        if file is None:
            return None
        self._marks.note(Mark(file.path, "read"))
        if (content := file.content(self._side)) is None:
            return None
        if not file.is_python:  # one of its versions has a syntax error
            return compile(content, file.path, "exec", dont_inherit=True)
        lines = io.StringIO(file.source(self._side)).readlines()
        linecache.cache[file.path] = len(content), None, lines, file.path  # None: it never expires
        return self._marks.compiled(file)

    def _run_main(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Run this side's main file, before Python opens the one on disk."""
        if event == "cpython.run_file" and (code := self._code(os.fsdecode(arguments[0]))):
            scope = vars(sys.modules["__main__"])
            scope.update(__file__=os.fsdecode(arguments[0]), __cached__=None)
            exec(code, scope)
            raise SystemExit

    def _code_for_runpy(self, own: Any, *arguments: Any) -> Any:
        result, code = own(*arguments), self._code(arguments[-1])
        if code is None:
            return result
        if isinstance(result, tuple):
            return code, *result[1:]
        return code

    def _find_source(self, own: Any, function: Any) -> Any:
        """Count a function as run when AutoGraph compiles it from its source, without the marks."""
        lines, first = own(function)
        is_compiler = "autograph" in sys._getframe(1).f_globals.get("__name__", "")
        if is_compiler and (file := self._changed(inspect.getsourcefile(function))):
            self._marks.note_lines(file, first + 1, first + len(inspect.getblock(lines[first:])))
        return lines, first
