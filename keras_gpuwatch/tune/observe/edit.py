"""An edit: the files that differ between two versions of a script. Imported as Python starts."""

import ast
import functools
import importlib.util
import os
from dataclasses import dataclass
from typing import Literal

Side = Literal["before", "after"]
SIDES: tuple[Side, Side] = ("before", "after")


@dataclass(frozen=True)
class ChangedFile:
    """One file in both versions. Only this class knows how a file's bytes become lines of Python.

    Attributes:
        path: Its real path.
        before: Its bytes, or None if that version has no such file. `after` is the same.
        is_tracked: False for a recent file of which no earlier version is on record. That is part
            of the edit only if the script reads it.
        obstacle: A clause that says why it cannot be swapped, if so.
    """

    path: str
    before: bytes | None
    after: bytes | None
    is_tracked: bool = True
    obstacle: str | None = None

    def __post_init__(self) -> None:
        if self._is_notebook:  # read it here, since a Python that is only starting has no IPython
            self.source("after")

    def content(self, side: Side) -> bytes | None:
        if side == "before":
            return self.before
        return self.after

    @property
    def is_python(self) -> bool:
        """Whether both versions are code whose statements can be followed."""
        return self._sources is not None

    def source(self, side: Side) -> str:
        """Return its Python, which is empty for any other file and for one that is absent."""
        return (self._sources or {}).get(side, "")

    @property
    def name(self) -> str:
        """Its path as the user would write it."""
        return self.path.removeprefix(os.path.realpath(os.getcwd()) + os.sep)

    def place(self, side: Side, line: int) -> str:
        """Name a line of `source`, such as "train.py:12"."""
        place = f"{self.name}:{line}"
        if self._is_notebook:
            from keras_gpuwatch.backends.cells import place_among_cells

            place = place_among_cells(self.path, self.source(side).split("\n"), line) or place
        if side == "before":
            return f"{place} as it was"
        return place

    @property
    def _is_notebook(self) -> bool:
        return self.path.lower().endswith(".ipynb")

    @functools.cached_property
    def _sources(self) -> dict[Side, str] | None:
        decode = _script_of_notebook if self._is_notebook else importlib.util.decode_source
        if not (self._is_notebook or self.path.endswith(".py")) or self.obstacle:
            return None
        try:
            sources = {side: decode(self.content(side) or b"") for side in SIDES}
            for source in sources.values():
                ast.parse(source)
        except (SyntaxError, ValueError, ImportError):
            return None
        return sources


def _script_of_notebook(data: bytes) -> str:
    from keras_gpuwatch.tune.notebook.cells import script_of
    from keras_gpuwatch.tune.notebook.file import cells_of

    return script_of(cells_of(data)) if data else ""


Edit = tuple[ChangedFile, ...]
