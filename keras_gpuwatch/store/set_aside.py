"""Tells whether `try` or `verify` has the user's files set aside, with the standard library."""

import contextlib
import os
from collections.abc import Iterator

FOLDER = ".keras-gpuwatch"  # in the folder in which the command runs
JOURNAL = "journal"  # in that: what there is to undo
CHANGED = "changed"  # in that too, for as long as a real run could meet a trial's file

_is_trying = False


def warning() -> str | None:
    """Return what a real run in this folder must hear before it trains, if anything."""
    if _is_trying or os.environ.get("KERAS_GPUWATCH_TRY"):
        return None
    if not os.path.exists(os.path.join(FOLDER, CHANGED)):
        return None
    return (
        "Some files here may be a trial's and not yours, since `keras-gpuwatch try` or `verify` "
        f"was cut off or is still running. Yours are safe in {FOLDER}. Stop this run, and run "
        "that command again, which first puts them back."
    )


@contextlib.contextmanager
def trying_here() -> Iterator[None]:
    """Mark this process's own fits as trials, which need no warning."""
    global _is_trying
    _is_trying = True
    try:
        yield
    finally:
        _is_trying = False
