"""The one way to a framework's private names, which any of its releases may move."""

import importlib
from typing import Any

from keras_gpuwatch.console import ignoring


def private(owner: Any, *paths: str) -> Any:
    """Return the value at the first of the dotted `paths` that has one, or else None.

    There is no default to pass: a caller that gets None must abstain, and not guess.
    """
    for path in paths:
        value = owner
        for name in path.split("."):
            value = getattr(value, name, None)
        if value is not None:
            return value
    return None


def private_module(*names: str) -> Any:
    """Return the first of these modules that exists, or else None."""
    for name in names:
        with ignoring(ImportError):
            return importlib.import_module(name)
    return None
