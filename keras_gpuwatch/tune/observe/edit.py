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
        if side == "before":
            return f"{self.name}:{line} as it was"
        return f"{self.name}:{line}"

    @functools.cached_property
    def _sources(self) -> dict[Side, str] | None:
        if not self.path.endswith(".py") or self.obstacle:
            return None
        try:
            sources = {
                side: importlib.util.decode_source(self.content(side) or b"") for side in SIDES
            }
            for source in sources.values():
                ast.parse(source)
        except (SyntaxError, ValueError):
            return None
        return sources


Edit = tuple[ChangedFile, ...]
