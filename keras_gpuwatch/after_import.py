"""Runs a function once a module has been imported.

It uses only the standard library, because it is needed while Python is still reading its `.pth`
files, when other packages may not be on the path yet.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[Any], object]]] = {}


def after_import(name: str, hook: Callable[[Any], object]) -> None:
    """Call `hook` with the module `name`: now if it is imported, or else as soon as it is.

    What `hook` raises comes out of the program's own `import` statement.
    """
    if (module := sys.modules.get(name)) is not None:
        hook(module)
        return
    _waiting.setdefault(name, []).append(hook)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _Finder:
    """Finds an awaited module as the finders after it would, and gives it a `_Loader`."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if not hasattr(finder, "find_spec"):
                continue
            if (spec := finder.find_spec(name, path, target)) is not None:
                if hasattr(spec.loader, "exec_module"):  # a bare folder of that name has no loader
                    loader: Any = _Loader(spec)
                    spec.loader = loader
                return spec
        return None


class _Loader:
    """Stands in for a module's loader until the module runs, and then calls its hooks."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        name = self._spec.name
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for hook in _waiting.pop(name, ()):
            hook(sys.modules.get(name, module))  # a module may put another in its own place


_FINDER = _Finder()
