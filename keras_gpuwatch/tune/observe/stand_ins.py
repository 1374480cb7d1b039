"""Runs a script with other versions of some of its Python files, and leaves those files alone.

A module keeps its own `__file__`, so that it finds its data where it always does.
"""

import importlib.machinery
import importlib.util
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from keras_gpuwatch.backends.overrides import Overrides


def install(
    sources: dict[str, str], audit_handlers: dict[str, Any], on_use: Callable[[str], None]
) -> None:
    """`sources` has, by the real path of each file, the file to read in its place."""
    if not sources:
        return
    names, loaders = (
        {os.path.basename(path) for path in sources},
        importlib.machinery.SourceFileLoader,
    )

    def code_for(path: str) -> Any:
        if os.path.basename(path) not in names and not os.path.islink(path):
            return None
        if (other := sources.get(real := os.path.realpath(path))) is None:
            return None
        on_use(real)
        return compile(Path(other).read_bytes(), other, "exec", dont_inherit=True)

    def get_code(loader: Any, name: str, own: Any = loaders.get_code) -> Any:
        return code_for(loader.path) or own(loader, name)

    def run_main(_: str, arguments: tuple[Any, ...]) -> None:
        """Python opens the main file itself, just after this event."""
        path = os.fsdecode(arguments[0])
        if code := code_for(path):
            scope = vars(sys.modules["__main__"])
            scope.update(__file__=path, __cached__=None)
            exec(code, scope)
            raise SystemExit

    def read_for_spawning(own: Any, *arguments: Any) -> Any:
        result, code = own(*arguments), code_for(arguments[-1])
        return (
            result if code is None else (code, *result[1:]) if isinstance(result, tuple) else code
        )

    loaders.get_code = get_code  # type: ignore[assignment, method-assign]
    Overrides().wrap(runpy, "_get_code_from_file", read_for_spawning)
    audit_handlers["cpython.run_file"] = run_main
    sys.meta_path.append(_RemovedModules(sources))


class _RemovedModules:
    """Finds those that the other version has, and the working tree no longer does."""

    def __init__(self, sources: dict[str, str]) -> None:
        self._sources = sources

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        for folder in path or sys.path:
            stem = os.path.join(os.path.realpath(folder), name.rpartition(".")[2])
            for file in (f"{stem}.py", os.path.join(stem, "__init__.py")):
                if file in self._sources:
                    return importlib.util.spec_from_file_location(name, file)
        return None
