"""The command that runs a notebook under the guard."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from keras_gpuwatch.tune.notebook.file import NotANotebook, cells_of

_RUNNER = ["-m", "keras_gpuwatch.tune.notebook"]


def _can_read_notebooks() -> bool:
    return all(map(importlib.util.find_spec, ("IPython", "nbformat")))


def words_for(path: str) -> list[str]:
    """Return the command for a notebook, or raise `NotANotebook`."""
    if not _can_read_notebooks():
        raise NotANotebook(
            'needs IPython and nbformat, which `pip install "keras-gpuwatch[notebook]"` adds'
        )
    cells_of(Path(path).read_bytes())
    return [sys.executable, *_RUNNER, os.path.abspath(path)]


def notebook_in(words: Sequence[str]) -> str | None:
    """Return the notebook that a command runs, if it is one from `words_for`."""
    return words[3] if list(words[1:3]) == _RUNNER else None
